"""The manual against the product: its blocks run, its links lead somewhere, and its references are complete."""

import inspect
import re
import shutil
from itertools import pairwise

import pytest

import pages
import shardwise
from pages import ROOT, Page, tokens

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name in ("examples", "testdata"):
        shutil.copytree(ROOT / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_runs(page, folder):
    Page().run(page.read_text())


OP = "shardwise op Relu --input 4 --devices 2"


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("", OP, "nothing runs a block"),
        ("sh", "make", "nothing runs `make`"),
        ("sh", f"{OP} --rank 7", "fails"),
        ("sh", "# Needs luck.\nmake", "nothing runs"),
        ("sh", f"# Needs GPUs.\n{OP} --objective speed", "invalid value"),
        ("sh", "# Needs GPUs.\ntorchrun --nproc-per-node 8 -m shardwise calibrate --prest h100", "--prest"),
        ("sh", "# Needs minutes.\ncargo bench --bench absent", "there is no absent"),
        ("console", f"$ {OP}\nSigmoid on ...", "but the command prints"),
        ("console", "$ shardwise op\n...", "fails"),
        ("python", "assert 1 > 2, 'it ran'", "it ran"),
        ("python", "# Needs TorchRec.\nimport", "invalid syntax"),
        ("pycon", ">>> 1 + 1\n3", "Expected"),
        ('toml title="unused.toml"', "devices = 8", "no later block uses"),
    ],
)
def test_a_wrong_block_fails(language, text, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((AssertionError, SyntaxError), match=complaint):
        Page().run(f"```{language}\n{text}\n```\n")


def anchors(page):
    headings = (text.content for start, text in pairwise(tokens(page.read_text())) if start.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    inline = (child for token in tokens(page.read_text()) for child in token.children or ())
    targets = (own.attrGet("href") or own.attrGet("src") for own in inline)
    return [target.partition("#")[::2] for target in targets if target and "://" not in target]


def test_every_link_leads_somewhere_and_the_readme_lists_every_page():
    known = {page: anchors(page) for page in PAGES}
    targets = [(page, page.parent / path if path else page, anchor) for page in PAGES for path, anchor in links(page)]
    assert [
        f"{page.name}: {path.name}#{anchor}"
        for page, path, anchor in targets
        if not path.exists() or (anchor and anchor not in known[path.resolve()])
    ] == []
    assert set(PAGES[1:]) <= {path for page, path, _ in targets if page == PAGES[0]}
    sources = [*ROOT.glob("crates/**/*.rs"), *ROOT.glob("crates/**/*.toml"), *ROOT.glob("python/shardwise/**/*.py")]
    named = {name for source in sources for name in re.findall(r"(?<![\w/])docs/[\w-]+\.md", source.read_text())}
    assert {ROOT / name for name in named} <= set(PAGES)


def options(subcommand):
    """Each one's values, if it has a list of them."""
    entries = re.split(r"\n +(?:-\w, )?(?=--)", pages.shardwise(subcommand, "-h").out.split("\nOptions:")[1])[1:]
    values = {entry.split()[0]: re.findall(r"\[possible values: (.*?)\]", entry) for entry in entries}
    return {name: own[0].split(", ") if own else [] for name, own in values.items() if name != "--help"}


def test_the_command_reference_has_the_real_commands_options_and_values():
    sections = re.split(r"^## (.*)\n", (ROOT / "docs/commands.md").read_text(), flags=re.MULTILINE)[1:]
    sections = {name: text for name, text in zip(sections[::2], sections[1::2], strict=True) if name.islower()}
    listed = pages.shardwise("-h").out.split("Commands:\n")[1].split("\n\n")[0]
    assert sections.keys() == {line.split()[0] for line in listed.splitlines()} - {"help"}

    def rows(name):
        cells = re.findall(r"^\| (`-.*?) \| ", sections[name], re.MULTILINE)
        return {option: cell for cell in cells for option in re.findall(r"--[\w-]+", cell)}

    for name, text in sections.items():
        real, own = options(name), rows(name)
        shared = rows("plan") if "[options of `plan`](#plan)" in text else {}
        assert own.keys() <= real.keys() <= own.keys() | shared.keys(), (name, own.keys() ^ real.keys())
        for option, values in real.items():
            assert set(values) <= set(re.findall(r"[\w-]+", (shared | own)[option])), (name, option, values)


def call(name, function):
    parameters = (own for own in inspect.signature(function).parameters.values() if own.name != "self")
    return f"{name}{inspect.Signature([own.replace(annotation=own.empty) for own in parameters])}"


def test_the_python_reference_has_the_real_names_and_signatures():
    text = (ROOT / "docs/python.md").read_text()
    public = {name: getattr(shardwise, name) for name in (*shardwise.__all__, *shardwise._RUNTIME)}
    functions = {f"shardwise.{name}": own for name, own in public.items() if inspect.isfunction(own)}
    methods = inspect.getmembers(shardwise.Plan, inspect.isfunction)
    functions |= {f"Plan.{name}": own for name, own in methods if not name.startswith("_")}
    shown = re.findall(r"^(?:\| )?`((?:shardwise|Plan)\.\w+\(.*?\))`(?: \||$)", text, re.MULTILINE)
    assert sorted(shown) == sorted(call(name, own) for name, own in functions.items())
    assert [name for name, own in public.items() if inspect.isclass(own) and f"`{name}`" not in text] == []
