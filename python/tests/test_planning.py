"""Planning files, which needs no torch."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import shardwise

ROOT = Path(__file__).parents[2]
DECODER = ROOT / "examples/decoder-1b.toml"
DIMS = {"batch": 16, "seq": 1024}


def command(*words):
    return subprocess.run([sys.executable, "-m", "shardwise", *map(str, words)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def plan():
    return shardwise.plan(DECODER, cluster="h100:8", dims=DIMS, mesh=(2, 4), precision="fp32", memory="60GiB")


def test_keywords_mean_what_the_command_line_does(plan):
    options = "--cluster h100:8 --dim batch=16 --dim seq=1024 --mesh 2x4 --precision fp32 --memory 60GiB --json"
    printed = json.loads(command("plan", DECODER, *options.split()).stdout)
    assert plan.mesh == [2, 4]
    assert plan.predicted.limit_bytes == 60 * 2**30
    assert (printed["predicted"], printed["operators"]) == (plan.predicted, plan.operators)


def test_a_plan_survives_a_file_and_a_pickle(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    for copy in shardwise.Plan.load(tmp_path / "plan.json"), pickle.loads(pickle.dumps(plan)):
        assert (copy.to_json(), str(copy)) == (plan.to_json(), str(plan))


def test_a_newer_format_is_refused_by_name(tmp_path):
    (tmp_path / "plan.json").write_text('{"format": 2}')
    with pytest.raises(shardwise.BadInputError, match="format 2"):
        shardwise.Plan.load(tmp_path / "plan.json")


def test_errors_have_types():
    with pytest.raises(shardwise.ModelError, match="seq"):
        shardwise.plan(DECODER, cluster="h100:8", dims={"batch": 16})
    with pytest.raises(shardwise.BadInputError, match="precision"):
        shardwise.plan(DECODER, cluster="h100:8", dims=DIMS, precison="fp32")
    with pytest.raises(shardwise.NothingFitsError) as caught:
        shardwise.plan(DECODER, cluster="h100:2", dims=DIMS, memory=2**30)
    assert caught.value.least_bytes > caught.value.limit_bytes == 2**30


def test_the_command_keeps_its_exit_statuses():
    assert command("--version").returncode == 0
    assert command("plan", "absent.onnx", "--cluster", "h100:8").returncode == 2


def test_planning_a_file_imports_no_torch():
    script = f"import shardwise, sys; shardwise.plan({str(DECODER)!r}, cluster='h100:2', dims={DIMS}); "
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules"], check=True)


def test_a_sweep_has_a_row_for_each_count():
    job = {"dims": {"batch": 64, "seq": 2048}, "memory": "12GiB", "tokens": "1T", "price": 2.5}
    sweep = shardwise.sweep(ROOT / "examples/decoder-1b.toml", cluster="h100:1,8", **job)
    alone = shardwise.plan(ROOT / "examples/decoder-1b.toml", cluster="h100:8", **job)
    assert (sweep.plans[1], sweep.plans[8].predicted) == (None, alone.predicted)
    assert sweep.peak_bytes[1] > 12 << 30
    assert "does not fit" in str(sweep)
    with pytest.raises(shardwise.BadInputError, match=r"shardwise\.sweep"):
        shardwise.plan(ROOT / "examples/decoder-1b.toml", cluster="h100:1,8", **job)
