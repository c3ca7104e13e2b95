"""Calls on numbered tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from shardwise import _torch
from shardwise.capture.tree import tensors_in
from shardwise.runtime.steps import ABSENT


@dataclass(slots=True)
class Task:
    run: Callable[..., Sequence[Any]]
    inputs: list[int]
    outputs: list[int]
    # It is nothing but operators on its inputs, so a compiler may have it.
    is_pure: bool = False
    frees: Collection[int] = ()

    def perform(self, tensors: dict[int, Any]) -> None:
        for own, result in zip(self.outputs, self.run(*[tensors[own] for own in self.inputs]), strict=True):
            if own != ABSENT:
                tensors[own] = result
        for own in self.frees:
            del tensors[own]


def with_frees(tasks: list[Task], kept: Collection[int]) -> list[Task]:
    needed = set(kept)
    for task in reversed(tasks):
        task.frees = {*task.inputs, *task.outputs} - needed
        needed.update(task.frees)
    return tasks


def compiled(tasks: list[Task], kept: Collection[int]) -> list[Task]:
    """Joins each run of pure tasks into one that `torch.compile` makes. What is sent and kept stays as planned."""
    needed, joined = set(kept), []
    for is_pure, run in groupby(reversed(tasks), lambda task: task.is_pure):
        members = list(run)
        joined += [_joined(members[::-1], needed)] if is_pure and len(members) > 1 else members
        needed.update(own for task in members for own in task.inputs)
    return joined[::-1]


# By code and inputs, so that equal layers are compiled once.
_compiled: dict[object, Callable[..., Sequence[Any]]] = {}


def _joined(tasks: list[Task], needed: Collection[int]) -> Task:
    written = dict.fromkeys(own for task in tasks for own in task.outputs if own != ABSENT)
    inputs = list(dict.fromkeys(own for task in tasks for own in task.inputs if own not in written))
    outputs = [own for own in written if own in needed]

    def plain(given: Sequence[Any]) -> list[Any]:
        tensors = dict(zip(inputs, given, strict=True))
        for member in tasks:
            member.perform(tensors)
        return [tensors[own] for own in outputs]

    made: list[Callable[..., Sequence[Any]]] = []

    def run(*given: Any) -> Sequence[Any]:
        if not made:
            graph = _torch.traced(plain, given)
            types = tuple((own.shape, own.dtype) for own in tensors_in(given))
            made.append(_compiled.setdefault((graph.code, types), torch.compile(graph, dynamic=False)))
        return made[0](given)

    return Task(run, inputs, outputs)
