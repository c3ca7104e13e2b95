"""Runs the fenced blocks of a page of the manual. `docs/architecture.md` says how they are written."""

import doctest
import re
import runpy
import shlex
import sys
from pathlib import Path

from markdown_it import MarkdownIt
from torch.distributed.run import get_args_parser

from ranks import Outcome, command, torchrun
from shardwise import cli

ROOT = Path(__file__).parents[2]
NEEDS = re.compile(r"(#|//) Needs (the network|GPUs|MindSpore|TorchRec|outside data|minutes)\b")
FILE = re.compile(r'(\w+) title="([\w.-]+)"')
CARGO_RUN = ["cargo", "run", "--release", "--"]


def tokens(text):
    return MarkdownIt().enable("table").parse(text)


def shardwise(*words):
    return command(cli.main, "shardwise", *words)


def commands(text):
    """The words of each command."""
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines())
    return [["shardwise", *words[4:]] if words[:4] == CARGO_RUN else words for words in lines if words]


def _script():
    runpy.run_path(sys.argv[0], run_name="__main__")


class Page:
    """Its blocks share the working folder, Python's names, and the outcome of the last command."""

    def __init__(self):
        self.names, self.last, self.unread = {"__name__": "__main__"}, None, set()

    def run(self, text):
        for token in tokens(text):
            assert token.type != "code_block", f"line {token.map[0] + 1}: fence this block, and name its language"
            if token.type == "fence":
                try:
                    self.block(token.info.strip(), token.content)
                except Exception as error:
                    error.add_note(f"in the block at line {token.map[0] + 1}")
                    raise
        assert not self.unread, f"no later block uses {self.unread}"

    def block(self, language, text):
        self.unread = {name for name in self.unread if name not in text}
        if file := FILE.fullmatch(language):
            language = file[1]
            Path(file[2]).write_text(text)
            self.unread.add(file[2])
        if language == "python" and (file or NEEDS.match(text)):
            compile(text, "block", "exec")
        elif language in ("sh", "console") and NEEDS.match(text):
            shown = re.findall(r"^\$ ((?:.*\\\n)*.*)", text, re.MULTILINE)
            for words in commands(text if language == "sh" else "\n".join(shown)):
                self.parse(*words)
        elif not file and language != "mermaid":
            runners = {"sh": self.sh, "console": self.console, "python": self.python, "pycon": self.pycon}
            assert language in runners, f"nothing runs a block of `{language}`"
            runners[language](text)

    def sh(self, text):
        for words in commands(text):
            assert self.execute(*words).status == 0, f"{shlex.join(words)} fails:\n{self.last.error}"

    def console(self, text):
        """What precedes the first command is the output of the last one before this block."""
        earlier, *rest = re.split(r"^\$ ((?:.*\\\n)*.*)\n", text, flags=re.MULTILINE)
        if earlier:
            self.compare(earlier)
        lines = rest[::2]
        for line, shown, following in zip(lines, rest[1::2], [*lines[1:], None], strict=False):
            [words] = commands(line)
            self.execute(*words)
            assert self.last.status == 0 or following == "echo $?", f"{line} fails:\n{self.last.error}"
            self.compare(shown)

    def compare(self, shown):
        printed = "".join(line.rstrip() + "\n" for line in (self.last.out + self.last.error).splitlines())
        agrees = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.DONT_ACCEPT_BLANKLINE)
        assert agrees, f"it shows\n{shown}\nbut the command prints\n{printed}"

    def python(self, text):
        exec(compile(text, "block", "exec"), self.names)

    def pycon(self, text):
        test, report = doctest.DocTestParser().get_doctest(text, self.names, "block", None, 0), []
        results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test, out=report.append, clear_globs=False)
        assert results.attempted and not results.failed, "".join(report)
        self.names = test.globs

    def execute(self, *words):
        match words:
            case [*inner, ">", path]:
                Path(path).write_text(self.execute(*inner).out)
                self.last = self.last._replace(out="")
            case ["shardwise", *rest]:
                self.last = shardwise(*rest)
            case ["torchrun", *rest]:
                self.last = torchrun(*rest)
            case ["python", script, *rest]:
                self.last = command(_script, script, *rest)
            case ["cat", path]:
                self.last = Outcome(0, Path(path).read_text(), "")
            case ["echo", "$?"]:
                self.last = Outcome(0, f"{self.last.status}\n", "")
            case _:
                raise AssertionError(f"nothing runs `{shlex.join(words)}`")
        return self.last

    def parse(self, *words):
        """Checks what can be checked of a command that cannot run here."""
        match words:
            case [*inner, ">", _]:
                self.parse(*inner)
            case ["shardwise", *rest] | ["python", "-m", "shardwise", *rest]:
                # The parser reads from the left, and checks all that precedes this option.
                outcome = shardwise(*rest, "--help")
                assert outcome.status == 0, outcome.error
            case ["torchrun", *rest]:
                own = get_args_parser().parse_args(rest)
                self.parse("python", *["-m"] * own.module, own.training_script, *own.training_script_args)
            case ["python", path, *_] | [path, *_] if path.endswith(".py") or path.startswith("./"):
                assert Path(path).exists() or (ROOT / path).exists(), f"there is no {path}"
            case ["cargo", *rest]:
                for option, folder in (("--bench", "benches"), ("--example", "examples")):
                    for name in (rest[at + 1] for at, word in enumerate(rest) if word == option):
                        assert name in {own.stem for own in ROOT.glob(f"crates/*/{folder}/*")}, f"there is no {name}"
