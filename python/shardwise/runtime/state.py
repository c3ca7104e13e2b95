"""A module's parameters as DTensors, and its buffers whole on every rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate, Shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise import _torch
from shardwise.errors import BadInputError
from shardwise.runtime import checkpoint
from shardwise.runtime.region import Region
from shardwise.runtime.stages import Stages
from shardwise.runtime.table_shard import PlacedTable, TableShard

_REPLACED = "_shardwise_replaced"
Sharded = DTensor | TableShard


class Placed(NamedTuple):
    """How users see a tensor of which each rank has a region."""

    region: Region
    mesh: DeviceMesh
    placements: tuple[Placement, ...]

    @staticmethod
    def of(fields: Mapping[str, Any], mesh: DeviceMesh) -> Any:
        if fields.get("table"):
            return PlacedTable(fields, mesh)

        def placement(dimension: int, stretches: int) -> Placement:
            return Shard(dimension) if stretches == 1 else _torch.strided_shard(dimension, stretches)

        if any(cut and cut[1] > 1 for cut in fields["placements"]):
            checkpoint.save_stretches_as_chunks()
        placements = tuple(placement(*cut) if cut else Replicate() for cut in fields["placements"])
        return Placed(Region.of(fields["region"]), mesh, placements)

    @staticmethod
    def repeated(shape: torch.Size, mesh: DeviceMesh) -> Placed:
        return Placed(Region.all(tuple(shape)), mesh, (Replicate(),) * mesh.ndim)

    @property
    def is_cut(self) -> bool:
        return not all(placement.is_replicate() for placement in self.placements)

    def wrap(self, shard: Tensor) -> DTensor:
        shape = torch.Size(self.region.whole)
        stride = tuple(shape[at + 1 :].numel() for at in range(len(shape)))
        return DTensor.from_local(shard, self.mesh, self.placements, shape=shape, stride=stride)


class Slot:
    """A parameter or a buffer, and every attribute that refers to it. It goes by the first of their names."""

    def __init__(self, tensor: Tensor) -> None:
        self.names: list[str] = []
        self.homes: list[tuple[nn.Module, str]] = []
        self.is_parameter = isinstance(tensor, nn.Parameter)

    def get(self) -> Any:
        return getattr(*self.homes[0])

    def set(self, tensor: Tensor | None) -> None:
        for module, attribute in self.homes:
            setattr(module, attribute, tensor)


def slots(root: nn.Module) -> dict[str, Slot]:
    found: dict[int, Slot] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        tables = (
            table(recurse=False, remove_duplicate=False) for table in (module.named_parameters, module.named_buffers)
        )
        for attribute, tensor in (entry for table in tables for entry in table):
            slot = found.setdefault(id(tensor), Slot(tensor))
            slot.names.append(f"{path}.{attribute}".lstrip("."))
            slot.homes.append((module, attribute))
    return {slot.names[0]: slot for slot in found.values()}


def mark_replaced(parameter: nn.Parameter) -> None:
    setattr(parameter, _REPLACED, True)


def _refuse_replaced(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if any(hasattr(parameter, _REPLACED) for group in optimizer.param_groups for parameter in group["params"][:1]):
        raise BadInputError("this optimizer has the parameters from before shardwise.parallelize; make it afterwards")


register_optimizer_step_pre_hook(_refuse_replaced)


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
