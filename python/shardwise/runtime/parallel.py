"""Turns a module into one rank of a plan."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from shardwise import _native, _torch
from shardwise.capture import Capture, Loss
from shardwise.planning import Plan
from shardwise.runtime import clipping, world
from shardwise.runtime import weights as files
from shardwise.runtime.initialise import Workbench, initialise
from shardwise.runtime.kernels import Context
from shardwise.runtime.module import install
from shardwise.runtime.placed import Placed
from shardwise.runtime.region import DTYPES, Region
from shardwise.runtime.runner import Runner
from shardwise.runtime.slots import mark_replaced, slots
from shardwise.runtime.stages import Stages, devices

Model = TypeVar("Model", bound=nn.Module)

DIFFERENT_PLANS = (
    "the ranks have different plans or models, or another rank refused its own. Build the same model on every rank, "
    "and plan it the same way or load one saved plan"
)


def parallelize(
    model: Model,
    plan: Plan,
    *,
    weights: str | os.PathLike[str] | None = None,
    strict: bool = True,
    init: Callable[[Model], object] | None = None,
    loss: Loss | None = None,
    device: torch.device | str | None = None,
    compile: bool = False,
) -> Model:
    """Cuts `model` in place as `plan` says, gives it `step(batch)`, and returns it. Every rank must call this.

    Tensors take their values from `weights`, a safetensors file or a folder of them, which with `strict` must lack
    none. Otherwise they keep rank 0's, and those on the meta device are initialised as their modules would do it, and
    then by `init(model)`. `loss` is the loss function, for a plan that was made with one and read from a file.
    `compile` runs `torch.compile` on the work between collectives.
    """
    plan.native.check_runs()
    device = world.join(devices(plan), device)
    claim: list[object] = [
        plan.mesh,
        plan.pipeline,
        plan.job,
        plan.operators,
        plan.holdings,
        plan.routes,
        plan.fields.get("tables"),
        weights is None,
    ]
    with world.together(claim, DIFFERENT_PLANS):
        rank = _native.Rank(plan.native, dist.get_rank(), dist.get_world_size())
        capture = Capture.for_plan(model, plan, loss)
        stored = rank.parameters(capture.planned())
        state = slots(model)
        claim += [(name, slot.get().shape, slot.get().is_meta) for name, slot in state.items()]
    with _torch.plain_modes():
        stages = Stages(plan, device.type)
    mesh = stages.mesh
    placed = {
        name: Placed.of(stored[name]["placed"], mesh) if name in stored else Placed.repeated(slot.get().shape, mesh)
        for name, slot in state.items()
    }
    elsewhere = [name for name in state if not stages.stores(name)]
    placed |= {name: placed[name]._replace(region=Region.none(placed[name].region.whole)) for name in elsewhere}
    with world.together([], "another rank could not read the weights"):
        readers = {} if weights is None else files.load(weights, model, state, placed, strict)
    blank = [name for name, slot in state.items() if slot.get().is_meta and name not in readers]
    originals = {name: slot.get() for name, slot in state.items()}

    def given(name: str) -> torch.Tensor:
        with torch.device("cpu"):
            if name in readers:
                return readers[name]() if stages.stores(name) else torch.empty(0)
        return placed[name].region.take(world.from_first_rank(originals[name], device))

    bench = Workbench(placed, blank, given, stages, device)
    drawn = initialise(model, state, bench, init, world.shared_seed()) if blank else {}  # type: ignore[arg-type]

    for name, slot in state.items():
        shard = drawn.pop(name) if name in drawn else given(name)
        old = originals.pop(name)
        fields: dict[str, Any] = stored.get(name, {})
        shard = shard.to(device, DTYPES.get(fields.get("dtype", ""), old.dtype))
        if not stages.stores(name):
            slot.set(None)
            mark_replaced(old)
        elif slot.is_parameter:
            is_trained = old.requires_grad and not plan.job.inference and not fields.get("is_frozen")
            slot.set(nn.Parameter(placed[name].wrap(shard), is_trained))
            mark_replaced(old)
        else:
            slot.set(shard)
    own = {name: slot for name, slot in state.items() if stages.stores(name)}
    runner = Runner(capture, rank, own, placed, stages, Context(device, stages.groups), plan)
    runner.compiles = compile
    install(runner, [alias for name in elsewhere for alias in state[name].names])
    if stages.count > 1:
        stages.adopt(model)
        copies = (slot for name, slot in own.items() if slot.is_parameter and stages.storing(name)[0] != stages.own)
        clipping.count_all_stages((slot.get() for slot in copies), device)
    return model
