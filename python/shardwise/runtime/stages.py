"""Where a rank stands among a plan's stages, and what passes between them besides microbatches."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardwise.runtime.groups import Groups, among, processes, ranks_along

if TYPE_CHECKING:
    from shardwise.planning import Plan

# The axes of a stage's device mesh are named so.
AXIS = "axis_of_stage_"

_of_module: WeakKeyDictionary[nn.Module, Stages] = WeakKeyDictionary()


def devices(plan: Plan) -> int:
    return math.prod(plan.mesh) * plan.pipeline.stages


def _mesh(plan: Plan) -> list[int]:
    """That of all the devices."""
    axis = plan.pipeline.stage_axis
    return [*plan.mesh[:axis], plan.pipeline.stages, *plan.mesh[axis:]]


def rows(plan: Plan) -> tuple[tuple[int, ...], ...]:
    """For each device of a stage's mesh, its rank in each stage."""
    return ranks_along(_mesh(plan), [plan.pipeline.stage_axis])


class Stages:
    """Every rank must make it, and call each of its collectives."""

    def __init__(self, plan: Plan, device_type: str) -> None:
        self.count, axis, sizes = plan.pipeline.stages, plan.pipeline.stage_axis, _mesh(plan)
        self._row = next(row for row in rows(plan) if dist.get_rank() in row)
        self.own, self._all = self._row.index(dist.get_rank()), tuple(range(self.count))
        self._storing = {own.name: tuple(own.stages) for own in plan.parameters}
        shared = sorted(stages for stages in {self._all, *self._storing.values()} if len(stages) > 1)
        # Messages have a group of their own, so that nothing else queues with them.
        self._groups: dict[tuple[int, ...], Any] = {
            stages: among(tuple(tuple(row[stage] for stage in stages) for row in rows(plan)), "stages")
            for stages in shared
        }
        within = processes(sizes)
        self.groups: Groups = lambda axes, background: within([own + (own >= axis) for own in axes], background)
        self.mesh: DeviceMesh
        if self.count == 1:
            self.mesh = init_device_mesh(device_type, tuple(plan.mesh))
        else:
            names = tuple(f"{AXIS}{at}" for at in range(len(plan.mesh)))
            named = (*names[:axis], "stage", *names[axis:])
            self.mesh = init_device_mesh(device_type, tuple(sizes), mesh_dim_names=named)[names]

    @staticmethod
    def of(model: nn.Module) -> Stages | None:
        """Those of a model, or of a part of one, that has several."""
        return next((_of_module[own] for own in model.modules() if own in _of_module), None)

    def adopt(self, model: nn.Module) -> None:
        _of_module.update(dict.fromkeys(model.modules(), self))

    @property
    def group(self) -> Any:
        """This rank and its counterparts in the other stages."""
        return self._groups[self._all]

    def storing(self, name: str) -> tuple[int, ...]:
        """All stages store a buffer, and a parameter that the plan does not read."""
        return self._storing.get(name, self._all)

    def stores(self, name: str) -> bool:
        return self.own in self.storing(name)

    def shared(self, names: Iterable[str]) -> Collection[str]:
        """The parameters that this stage and another both store."""
        return sorted(name for name in names if self.stores(name) and len(self.storing(name)) > 1)

    def pool(self, name: str, gradient: Tensor) -> None:
        dist.all_reduce(gradient, group=self._groups[self.storing(name)])

    def spread(self, tensor: Tensor, stage: int) -> Tensor:
        """Fills `tensor` on the other stages with what it holds on that one."""
        if self.count > 1:
            tensor = tensor.contiguous()
            dist.broadcast(tensor, self._row[stage], self.group)
        return tensor

    def listed(self, value: Any) -> list[Any]:
        """What each stage gives."""
        values = [value] * self.count
        dist.all_gather_object(values, value, self.group)
        return values
