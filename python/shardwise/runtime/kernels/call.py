"""What a kernel is told, and what it is."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.runtime.groups import Groups
from shardwise.runtime.region import DTYPES, Region


@dataclass
class Context:
    device: torch.device
    groups: Groups
    # Of the pass that is running. It is the same on all ranks.
    seed: int = 0
    # What a kernel found wrong with its data. The pass goes on to its end, so that no other rank is left waiting.
    complaint: str | None = None


class Operand(NamedTuple):
    region: Region
    dtype: torch.dtype
    gradient: bool
    kept: bool

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Operand:
        return Operand(Region.of(fields["region"]), DTYPES[fields["dtype"]], fields["gradient"], fields["kept"])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.region.shape


def variant(value: str | Mapping[str, Any]) -> tuple[str, Any]:
    """A Rust enum's variant and its fields."""
    return (value, {}) if isinstance(value, str) else next(iter(value.items()))


class Call:
    """One operator on this rank's shards. Its attributes, which `crates/graph/src/ops` describes, are its items.

    The operators that `run/export/microbatches.rs` lists are told only the size of their microbatch, not its place.
    """

    def __init__(self, fields: Mapping[str, Any], context: Context, keeps: bool = True) -> None:
        """`keeps` says whether a backward pass follows."""
        self.fields, self.context, self.device, self.keeps = fields, context, context.device, keeps
        self.name: str = fields["name"]
        self.kind, self.attributes = variant(fields["op"])
        self.inputs = [Operand.of(operand) for operand in fields["inputs"]]
        self.outputs = [Operand.of(operand) for operand in fields["outputs"]]
        self.output = self.outputs[0]
        if covered := fields["covered"]:
            first = self.inputs[0]
            widened = (*first.shape[:2], *(stop - start for start, stop in covered))
            self.inputs[0] = first._replace(region=first.region._replace(shape=widened))
        self.wants = [operand.gradient for operand in self.inputs]
        axes = fields["statistics_axes"]
        self.group = context.groups(axes, False) if axes else None

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def combine(self, share: Tensor, how: str = "SUM") -> Tensor:
        """One round of statistics among the shards of a normalised dimension. It may overwrite `share`."""
        if self.group is not None:
            share = share.contiguous()
            self.group.all_reduce(share.view(-1), how)()
        return share

    @cached_property
    def wide(self) -> torch.dtype:
        """The type of statistics."""
        return torch.promote_types(self.inputs[0].dtype, torch.float32)

    def seed(self, region: Region) -> int:
        """Equal on the ranks that hold `region`, and different on all others."""
        return zlib.crc32(repr((self.context.seed, self.name, region.parts)).encode())

    def zeros(self, operand: Operand) -> Tensor:
        return torch.zeros(operand.shape, dtype=operand.dtype, device=self.device)

    def each_wanted(self, *gradients: Callable[[], Tensor]) -> list[Tensor | None]:
        """The gradients that are asked for, summed over the dimensions along which their inputs were broadcast."""
        pairs = zip(self.inputs, gradients, strict=False)
        return [gradient().sum_to_size(own.shape) if own.gradient else None for own, gradient in pairs]


class Saved(NamedTuple):
    """What the plan does not keep for the backward pass is `None`."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    extras: Sequence[Any]


class Kernel(NamedTuple):
    # From the inputs, to the outputs and then any extras.
    forward: Callable[..., Tensor | Sequence[Any]]
    # From what is saved and the outputs' gradients, to the inputs' gradients. Without one, autograd gives them.
    backward: Callable[..., Tensor | Sequence[Tensor | None]] | None = None
    # From the inputs, all of which are kept, to what `forward` is given in their place.
    prepare: Callable[..., Sequence[Tensor]] | None = None
    # Its operators and their shapes do not depend on the numbers, so it can be traced.
    is_static: bool = True


KERNELS: dict[str, Callable[[Call], Kernel]] = {}


def kernel(*kinds: str) -> Callable[[Callable[[Call], Kernel]], Callable[[Call], Kernel]]:
    def register(make: Callable[[Call], Kernel]) -> Callable[[Call], Kernel]:
        KERNELS.update(dict.fromkeys(kinds, make))
        return make

    return register


def largest(x: Tensor, dimensions: list[int]) -> Tensor:
    """The maximum of a shard that may be empty, with its dimensions kept."""
    return x.amax(dimensions, keepdim=True) if x.numel() else x.sum(dimensions, keepdim=True) - torch.inf
