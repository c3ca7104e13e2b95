"""Puts shards back together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.runtime.placed import Sharded
from shardwise.runtime.stages import Stages


def whole(value: Any) -> Any:
    """`value` with every DTensor in it put back together. All ranks must call it, and gradients flow through it."""
    return _torch.mapped(Tensor, lambda own: own.full_tensor() if isinstance(own, Sharded) else own, value)


@torch.no_grad()
def full_state_dict(model: nn.Module, *, rank0_only: bool = False) -> dict[str, Tensor]:
    """The state that the unsharded model loads, on the CPU. All ranks must call it.

    With `rank0_only` the others get an empty dict, and never hold more than one whole tensor.
    """
    is_kept, found = not rank0_only or dist.get_rank() == 0, dict[str, Tensor]()
    for names, gathered in _wholes(model):
        if is_kept:
            found |= dict.fromkeys(names, gathered.to("cpu", copy=True) if isinstance(gathered, Tensor) else gathered)
    return found


def _wholes(model: nn.Module) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each tensor of the state, from whichever stage stores it, with all its names."""
    state, stages, by_identity = model.state_dict(keep_vars=True), Stages.of(model), dict[int, list[str]]()
    for name, tensor in state.items():
        by_identity.setdefault(id(tensor), []).append(name)
    own = {tuple(names): state[names[0]] for names in by_identity.values()}
    if stages is None:
        yield from ((names, whole(tensor)) for names, tensor in own.items())
        return
    kinds = {names: (tensor.shape, tensor.dtype) for names, tensor in own.items() if isinstance(tensor, DTensor)}
    listed = stages.listed(kinds)
    for names, stage in {names: stage for stage, theirs in enumerate(listed) for names in theirs}.items():
        shape, dtype = listed[stage][names]
        tensor = (
            whole(own[names])
            if stage == stages.own
            else torch.empty(shape, dtype=dtype, device=stages.mesh.device_type)
        )
        yield names, stages.spread(tensor, stage)
    yield from ((names, tensor) for names, tensor in own.items() if names not in kinds)
