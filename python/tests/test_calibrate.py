"""`shardwise calibrate` on real processes."""

import torch.distributed as dist

import shardwise
from ranks import on_ranks
from shardwise import _native
from test_planning import DECODER


def calibrate(folder):
    return _native.run(["shardwise", "calibrate", "-o", str(folder / f"{dist.get_rank()}.toml")])


def test_rank_0_writes_a_cluster_that_plans(tmp_path):
    assert on_ranks(2, calibrate, tmp_path) == [0, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["0.toml"]
    text = (tmp_path / "0.toml").read_text()
    assert "\ndevices = 2\n" in text and "\nsize = 2\n" in text
    assert all(kind in text for kind in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute"))
    options = {"dims": {"batch": 2, "seq": 16}, "recipe": "tp=2", "memory": "64GiB"}
    assert shardwise.plan(DECODER, cluster=str(tmp_path / "0.toml"), **options).predicted.step_seconds > 0
