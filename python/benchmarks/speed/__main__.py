"""Times each feature through the command line, Python and the Rust API: `python python/benchmarks/speed [WORD ...]`.

The command and the Rust API are built here, in release. Python uses the package that is installed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jobs import FACES, JOBS, WRITTEN, Job

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
MADE = ROOT / "target/speed"
OUTPUT = MADE / "output"
FIGURES = ["CPU s", "MB", "predicted step, gap"]
TITLES = {
    "command": ["command, s", *FIGURES],
    "other": ["the other command, s", *FIGURES],
    "python": ["Python, CPU s"],
    "rust": ["Rust, CPU s"],
}
NOTHING_FITS = 3
# The unit of `ru_maxrss`.
RESIDENT_BYTES = 1 if sys.platform == "darwin" else 1024


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def run(words: list[str]) -> Run:
    """What it prints is left in `OUTPUT`."""
    with OUTPUT.open("w") as output, (MADE / "errors").open("w+") as errors:
        start = time.perf_counter()
        child = subprocess.Popen(words, stdout=output, stderr=errors, cwd=ROOT)
        _, status, used = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if child.returncode not in (0, NOTHING_FITS):
            errors.seek(0)
            sys.exit(f"{' '.join(words)} failed:\n{errors.read()}")
    return Run(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * RESIDENT_BYTES)


def build() -> dict[str, list[str]]:
    """The first words of a command line on each face."""
    cargo = "cargo build --release --package shardwise-cli --bins --bench api --message-format json-render-diagnostics"
    lines = subprocess.run(cargo.split(), stdout=subprocess.PIPE, cwd=ROOT, check=True).stdout.splitlines()
    built = {own["target"]["name"]: own["executable"] for own in map(json.loads, lines) if own.get("executable")}
    return {"command": [built["shardwise"]], "rust": [built["api"]], "python": [sys.executable, str(HERE / "api.py")]}


def resolve(line: str, command: list[str], folders: list[Path]) -> list[str]:
    """The words with real paths. Raises `FileNotFoundError` for data that is in no folder."""

    def path(word: str) -> str:
        place, _, name = word.partition("/")
        if place == "data":
            if found := [folder / name for folder in folders if (folder / name).exists()]:
                return str(found[0].resolve())
            raise FileNotFoundError(name)
        if place != "made":
            return word
        if not (MADE / name).exists():
            if name in WRITTEN:
                run([*command, *resolve(WRITTEN[name], command, folders), str(MADE / name)])
            else:
                run([sys.executable, str(HERE / "make.py"), str(MADE), name])
        return str(MADE / name)

    return [path(word) for word in line.split()]


def outcome() -> str:
    """The predicted step of the plan in `OUTPUT`, and its gap."""
    if not (text := OUTPUT.read_text()):
        return "nothing fits"
    plan = json.loads(text)
    gap = 1 - plan["search"]["lower_bound"] / max(plan["search"]["objective"], 1)
    return f"{1e3 * plan['predicted']['step_seconds']:.5g} ms, {gap:.2%}"


def of_command(words: list[str], is_plan: bool, runs: int) -> list[str]:
    timings = [run([*words, "--json"] if is_plan else words) for _ in range(runs)]
    seconds, cpu_seconds, peak_bytes = map(statistics.median, zip(*timings, strict=True))
    # A child's peak memory starts from its parent's, so plans are read in another process.
    with ProcessPoolExecutor(1) as elsewhere:
        result = elsewhere.submit(outcome).result() if is_plan else ""
    return [f"{seconds:.3f}", f"{cpu_seconds:.3f}", f"{peak_bytes / 1e6:.0f}", result]


def of_api(words: list[str], runs: int) -> list[str]:
    def phases() -> list[float]:
        run(words)
        return [float(word) for word in OUTPUT.read_text().splitlines()[-1].split()]

    timings = [phases() for _ in range(runs)]
    return [" + ".join(f"{statistics.median(phase):.3f}" for phase in zip(*timings, strict=True))]


def cells(job: Job, words: list[str], face: str, first_words: list[str], runs: int) -> list[str]:
    if face in ("python", "rust"):
        return of_api([*first_words, *words], runs) if face in job.faces else [""]
    return of_command([*first_words, *words], words[0] == "plan", runs) if "command" in job.faces else [""] * 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs whose feature or name has one of these")
    parser.add_argument("--faces", nargs="+", choices=FACES, default=FACES)
    parser.add_argument("--runs", type=int, default=1, help="the figures are medians of so many")
    parser.add_argument(
        "--data", nargs="+", type=Path, default=[], metavar="FOLDER", help="further models and problems"
    )
    parser.add_argument("--against", type=Path, metavar="COMMAND", help="another build, to time beside this one")
    options = parser.parse_args()
    jobs = [job for job in JOBS if any(word in f"{job.feature} {job.name}" for word in options.words or [""])]
    if not (jobs := [job for job in jobs if set(job.faces) & set(options.faces)]):
        parser.error(
            f"no job has these words and faces; the features are {', '.join({job.feature: 0 for job in JOBS})}"
        )

    MADE.mkdir(parents=True, exist_ok=True)
    for name in WRITTEN:
        (MADE / name).unlink(missing_ok=True)
    built = build()
    faces = {face: built[face] for face in options.faces}
    faces |= {"other": [str(options.against.resolve())]} if options.against else {}
    titles = [title for face in faces for title in TITLES[face]]
    print(f"| feature | job | {' | '.join(titles)} |\n{'| --- ' * (2 + len(titles))}|")
    for job in jobs:
        try:
            words = resolve(job.line, built["command"], options.data)
        except FileNotFoundError as error:
            print(f"skipped {job.feature}, {job.name}: no folder of --data has {error}", file=sys.stderr)
            continue
        row = [cell for face, first in faces.items() for cell in cells(job, words, face, first, options.runs)]
        print(f"| {job.feature} | {job.name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
