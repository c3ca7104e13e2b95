"""A rank that dies ends the others, and leaves the last checkpoint whole."""

import ctypes
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import shardwise
from ranks import exit_statuses, on_ranks, torchrun
from shardwise.runtime.tasks import Task

BATCH = torch.arange(64.0).view(8, 8).sin()
RAISED, NOTICED = 10, 11


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4)))


def loss(output):
    return output.square().mean()


def planned(recipe, devices):
    return shardwise.plan(layers(), BATCH, cluster=f"cpu:{devices}", loss=loss, precision="fp32", recipe=recipe)


class Fault(Exception):
    pass


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise Fault


def before_call(number, owner, name, die):
    """Rank 1 dies in place of that call of a method."""
    usual, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(1)
        return die() if len(calls) == number and dist.get_rank() == 1 else usual(*arguments)

    setattr(owner, name, counted)


def as_script(work, *arguments):
    """A forked process would skip what an interpreter does when it ends."""
    status = 0
    try:
        work(*arguments)
    except Fault:
        status = RAISED
    except (RuntimeError, dcp.CheckpointException):
        status = NOTICED
    # After Python's own ending, onnxruntime would wait for a thread that the fork does not have.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    ctypes.pythonapi.Py_Exit(status)


def in_a_step(plan, die):
    model = shardwise.parallelize(layers(), plan, loss=loss)
    model.step(BATCH)
    before_call(12, Task, "perform", die)
    for _ in range(2):
        model.step(BATCH)


@pytest.mark.parametrize(("recipe", "count"), [("fsdp=2", 2), ("pp=2,dp=2,microbatch=1", 4)])
@pytest.mark.parametrize(("die", "status"), [(kill, -signal.SIGKILL), (fail, RAISED)])
def test_a_rank_that_dies_in_a_step_ends_the_others(recipe, count, die, status):
    statuses = exit_statuses(count, as_script, in_a_step, planned(recipe, count), die)
    assert statuses == [status if rank == 1 else NOTICED for rank in range(count)]


def out_of_data(plan):
    model = shardwise.parallelize(layers(), plan, loss=loss)
    model.step(BATCH)
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistError, match="rank 1 has ended"):
            model.step(BATCH)


def test_a_rank_that_ends_between_steps_is_not_waited_for():
    assert exit_statuses(2, as_script, out_of_data, planned("fsdp=2", 2)) == [0, 0]


def in_a_save(plan, folder, die):
    model = shardwise.parallelize(layers(), plan, loss=loss)
    dcp.save(model.state_dict(), checkpoint_id=folder / "earlier")
    model.step(BATCH)
    torch.optim.SGD(model.parameters(), lr=1).step()
    # Its file is half written by then.
    before_call(3, dcp.DefaultSavePlanner, "resolve_data", die)
    dcp.save(model.state_dict(), checkpoint_id=folder / "later")


def restored(plan, folder):
    with torch.device("meta"):
        blank = layers()
    model = shardwise.parallelize(blank, plan, loss=loss)
    with pytest.raises(dcp.CheckpointException, match="metadata"):
        dcp.load(model.state_dict(), checkpoint_id=folder / "later")
    dcp.load(model.state_dict(), checkpoint_id=folder / "earlier")
    torch.testing.assert_close(shardwise.full_state_dict(model), dict(layers().state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(("die", "status"), [(kill, -signal.SIGKILL), (fail, NOTICED)])
def test_a_rank_that_dies_in_a_save_leaves_the_earlier_checkpoint_whole(die, status, tmp_path):
    plan = planned("fsdp=2", 2)
    assert exit_statuses(2, as_script, in_a_save, plan, tmp_path, die) == [NOTICED, status]
    assert any((tmp_path / "later").glob("*.distcp"))
    on_ranks(2, restored, plan, tmp_path)


RESTARTED = """
import os, torch.distributed as dist, shardwise
from test_failures import BATCH, kill, layers, loss, planned

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
model = shardwise.parallelize(layers(), planned("fsdp=2", 2))
for step in range(3):
    if (attempt, step, dist.get_rank()) == (0, 1, 1):
        kill()
    model.step(BATCH)
print("finished attempt", attempt)
"""


def test_torchrun_stops_and_restarts_the_ranks_when_one_is_killed_between_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    (tmp_path / "script.py").write_text(RESTARTED)
    status, printed, error = torchrun("--nproc-per-node=2", "--max-restarts=1", tmp_path / "script.py")
    assert (status, printed) == (0, "finished attempt 1\n" * 2), error
