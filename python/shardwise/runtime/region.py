"""What one rank holds of a tensor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = {
    "Bool": torch.bool,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I16": torch.int16,
    "U16": torch.uint16,
    "I32": torch.int32,
    "U32": torch.uint32,
    "I64": torch.int64,
    "U64": torch.uint64,
    "F16": torch.float16,
    "Bf16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that leaves finite numbers finite. Models mask with the least fp32, which would be infinite in bf16."""
    if tensor.itemsize <= dtype.itemsize or not (tensor.is_floating_point() and dtype.is_floating_point):
        return tensor.to(dtype)
    limits = torch.finfo(dtype)
    return tensor.where(tensor.isinf(), tensor.clamp(limits.min, limits.max)).to(dtype)


class Part(NamedTuple):
    """A dimension is the product of its parts, and a rank has one stretch of each."""

    dimension: int
    size: int
    start: int
    stop: int


class Region(NamedTuple):
    whole: tuple[int, ...]
    shape: tuple[int, ...]
    parts: tuple[Part, ...]

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Region:
        return Region(tuple(fields["whole"]), tuple(fields["shape"]), tuple(Part(**part) for part in fields["parts"]))

    @staticmethod
    def all(shape: tuple[int, ...]) -> Region:
        return Region(shape, shape, tuple(Part(at, size, 0, size) for at, size in enumerate(shape)))

    @staticmethod
    def none(shape: tuple[int, ...]) -> Region:
        return Region(shape, (0,) * len(shape), tuple(Part(at, size, 0, 0) for at, size in enumerate(shape)))

    @property
    def lengths(self) -> list[int]:
        """The shard's shape with a dimension for each part."""
        return [part.stop - part.start for part in self.parts]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def is_cut(self, dimension: int) -> bool:
        return self.shape[dimension] != self.whole[dimension]

    def parts_of(self, dimension: int) -> list[Part]:
        return [part for part in self.parts if part.dimension == dimension]

    def span(self, dimension: int) -> range:
        """The shortest stretch of a dimension that holds all this rank's indices."""
        first = last = 0
        for part in self.parts_of(dimension):
            first, last = first * part.size + part.start, last * part.size + part.stop - 1
        return range(first, last + 1) if self.shape[dimension] else range(0)

    def positions(self, dimension: int, device: torch.device) -> Tensor:
        """This rank's indices of a dimension."""
        positions = torch.zeros(1, dtype=torch.int64, device=device)
        for part in self.parts_of(dimension):
            positions = (positions[:, None] * part.size + torch.arange(part.start, part.stop, device=device)).flatten()
        return positions

    def locate(self, dimension: int, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Where this rank has each index of a dimension, or 0, and whether it has it."""
        local, inside = torch.zeros_like(indices), torch.ones_like(indices, dtype=torch.bool)
        stride = self.whole[dimension]
        for part in self.parts_of(dimension):
            stride //= part.size
            digit = indices // stride % part.size
            inside = inside & (digit >= part.start) & (digit < part.stop)
            local = local * (part.stop - part.start) + digit - part.start
        return local * inside, inside

    def take(self, tensor: Tensor, source: Region | None = None) -> Tensor:
        """A copy of this region, out of a tensor that is whole or else holds `source`."""
        held = source.parts if source else [part._replace(start=0, stop=part.size) for part in self.parts]
        pairs = zip(self.parts, held, strict=True)
        stretches = tuple(slice(own.start - outer.start, own.stop - outer.start) for own, outer in pairs)
        parted = tensor.reshape([part.stop - part.start for part in held])
        return parted[stretches].clone(memory_format=torch.contiguous_format).view(self.shape)
