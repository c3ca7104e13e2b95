"""Ctrl-C, a full disk and a model without end, in a Python call."""

import subprocess
import sys
from pathlib import Path

import pytest

import shardwise

EXAMPLES = Path(__file__).parents[2] / "examples"

INTERRUPTED = """
import os, signal, sys, threading, time, shardwise

def is_busy():
    before = time.process_time()
    time.sleep(0.1)
    return time.process_time() > before + 0.005

def interrupt():
    start = time.process_time()
    while time.process_time() < start + 0.2:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt).start()
job = dict(dims={"batch": 720720, "seq": 64}, threads=1)
try:
    shardwise.plan(sys.argv[1], cluster="h100:720720", emit_problem="problem.json", **job)
except KeyboardInterrupt:
    print("interrupted")
while is_busy():
    pass
print(shardwise.plan(sys.argv[1], cluster="h100:2", recipe="dp=2", dims={"batch": 2, "seq": 8}).mesh)
"""

FULL = """
import pathlib, resource, sys, shardwise

plan = shardwise.plan(sys.argv[1], cluster="h100:2", recipe="dp=2", dims={"batch": 2, "seq": 8})
pathlib.Path("plan.json").write_text("earlier")
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
try:
    plan.save("plan.json")
except shardwise.BadInputError as error:
    print(error)
"""


def run(script, folder):
    words = [
        sys.executable,
        "-B",
        "-c",
        f"import os; os.chdir({str(folder)!r})\n{script}",
        EXAMPLES / "decoder-1b.toml",
    ]
    done = subprocess.run(words, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout, {path.name: path.read_text() for path in folder.iterdir()}


def test_ctrl_c_stops_a_search_which_writes_nothing_and_the_next_one_works(tmp_path):
    assert run(INTERRUPTED, tmp_path) == ("interrupted\n[2]\n", {})


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    printed, files = run(FULL, tmp_path)
    assert printed.startswith("cannot write plan.json: File too large") and files == {"plan.json": "earlier"}


def test_a_config_of_endless_layers_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2", "num_hidden_layers": 1000000000}')
    with pytest.raises(shardwise.ModelError, match="at most 10000"):
        shardwise.plan(tmp_path, cluster="cpu:2", dims={"batch": 4, "seq": 8})
