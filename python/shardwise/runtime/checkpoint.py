"""Lets `torch.distributed.checkpoint` store a shard that is several stretches of a dimension, such as QKV by heads.

DTensor describes every shard to a checkpoint as one chunk, and so cannot save these. Optimizers make plain DTensors of
their own for their state, which is why the methods are replaced and not overridden. Other DTensors go their usual way.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def _stretches(tensor: DTensor, dimension: int) -> Iterator[tuple[int, slice]]:
    """Where each of this rank's stretches starts in the whole, and where it lies in the shard."""
    start, length, count, mesh = 0, tensor.shape[dimension], 1, tensor.device_mesh
    cuts = [(axis, own) for axis, own in enumerate(tensor.placements) if getattr(own, "dim", None) == dimension]
    for axis, placement in cuts:
        count = getattr(placement, "split_factor", 1)
        piece = -(-length // (count * mesh.size(axis)))
        skipped = min(piece * mesh.get_local_rank(axis), length)
        start, length = start + skipped, min(piece, length - skipped)
    for at in range(count):
        yield start + at * tensor.shape[dimension] // count, slice(at * length, (at + 1) * length)


def _has_stretches(tensor: DTensor) -> bool:
    """With further cuts of its dimension, a strided placement only gives the order of the axes."""
    dimensions = [getattr(own, "dim", None) for own in tensor.placements]
    return any(getattr(own, "split_factor", 1) > 1 and dimensions.count(own.dim) == 1 for own in tensor.placements)  # type: ignore[attr-defined]


def _chunks(tensor: DTensor) -> dict[torch.Size, Tensor]:
    shard, blocks = tensor.to_local().detach(), product(*(_stretches(tensor, at) for at in range(tensor.dim())))
    return {torch.Size(start for start, _ in block): shard[tuple(place for _, place in block)] for block in blocks}


def write_items(tensor: Any, name: str, chunks: list[Any]) -> list[Any]:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(tensor.to_local())
    described = (TensorWriteData(chunk, properties, tensor.shape) for chunk in chunks)
    return [WriteItem(MetadataIndex(name, it.chunk.offsets), WriteItemType.SHARD, tensor_data=it) for it in described]


@cache
def save_stretches_as_chunks() -> None:
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

    def chunk_list(tensor: DTensor) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, chunk.shape) for offsets, chunk in _chunks(tensor).items()]

    def replace(name: str, ours: Callable[..., Any]) -> None:
        usual = getattr(DTensor, name)
        setattr(DTensor, name, lambda tensor, *rest: (ours if _has_stretches(tensor) else usual)(tensor, *rest))

    replace("__create_chunk_list__", chunk_list)
    replace("__create_write_items__", lambda tensor, name, _: write_items(tensor, name, chunk_list(tensor)))
    replace("__get_tensor_shard__", lambda tensor, index: _chunks(tensor)[index.offset])
