"""The ranks that take part in a collective."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy
import torch.distributed as dist
from torch import Tensor

Wait = Callable[[], object]


class Group(Protocol):
    """Each call starts a collective on flat tensors, and gives the function that waits for it."""

    size: int
    member: int

    def all_gather(self, received: Tensor, sent: Tensor) -> Wait: ...
    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Wait: ...
    def all_reduce(self, tensor: Tensor, combine: str = "SUM") -> Wait: ...
    def all_to_all(self, received: Tensor, sent: Tensor, counts: tuple[list[int], list[int]]) -> Wait: ...


# From mesh axes, and whether the collective runs behind compute.
Groups = Callable[[Sequence[int], bool], Group]


def ranks_along(mesh: Sequence[int], axes: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Every group of ranks that differ only along `axes`."""
    ranks = numpy.moveaxis(numpy.arange(math.prod(mesh)).reshape(mesh), sorted(axes), range(-len(axes), 0))
    return tuple(map(tuple, ranks.reshape(-1, math.prod(mesh[axis] for axis in axes)).tolist()))


def _waiter(work: Any) -> Wait:
    return work.wait


class Processes:
    """A group of `torch.distributed`."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.size, self.member = group.size(), group.rank()

    def all_gather(self, received: Tensor, sent: Tensor) -> Wait:
        return _waiter(dist.all_gather_into_tensor(received, sent, self.group, async_op=True))

    def reduce_scatter(self, received: Tensor, sent: Tensor) -> Wait:
        return _waiter(dist.reduce_scatter_tensor(received, sent, group=self.group, async_op=True))

    def all_reduce(self, tensor: Tensor, combine: str = "SUM") -> Wait:
        return _waiter(dist.all_reduce(tensor, getattr(dist.ReduceOp, combine), self.group, async_op=True))

    def all_to_all(self, received: Tensor, sent: Tensor, counts: tuple[list[int], list[int]]) -> Wait:
        return _waiter(dist.all_to_all_single(received, sent, *counts, self.group, async_op=True))


_made: WeakKeyDictionary[object, dict[object, Any]] = WeakKeyDictionary()


def among(ranks: tuple[tuple[int, ...], ...], purpose: object) -> Any:
    """This rank's process group of these, if it is in one. All ranks must ask for the same ones in the same order."""
    made = _made.setdefault(dist.group.WORLD, {})
    if (ranks, purpose) not in made:
        made[ranks, purpose] = dist.new_subgroups_by_enumeration(list(map(list, ranks)))[0]
    return made[ranks, purpose]


def processes(mesh: Sequence[int]) -> Groups:
    own: dict[object, Processes] = {}

    def group(axes: Sequence[int], is_background: bool) -> Group:
        # A group runs its collectives in order, so one that a rank waits for must not queue behind prefetches.
        if (key := (tuple(axes), is_background)) not in own:
            own[key] = Processes(among(ranks_along(mesh, axes), is_background))
        return own[key]

    return group
