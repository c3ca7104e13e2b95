"""A placed table as optimizers and checkpoints see it. DTensor cannot hold blocks of any size on any ranks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.nn import functional

from shardwise import _torch
from shardwise.capture.tree import tensors_in
from shardwise.errors import BadInputError
from shardwise.runtime.region import Region

# Beside the element-wise operators, those that act on a block as on the whole.
BLOCKWISE = {"alias", "clone", "copy", "detach", "fill", "to_copy", "zero"}
BLOCKWISE |= {f"{kind}_like" for kind in ("empty", "full", "ones", "zeros")}


def sparse_rows(rows: Tensor, values: Tensor, height: int) -> Tensor:
    """`rows` are distinct and ascending."""
    # PyTorch takes the width of a single row from its stride, and so would write past a slice of columns.
    values, shape = values.clone(memory_format=torch.contiguous_format), (height, values.shape[1])
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=True, check_invariants=rows.is_cpu)


class PlacedTable:
    """The block of a table that this rank has, which may be no rows."""

    def __init__(self, fields: Mapping[str, Any], mesh: DeviceMesh) -> None:
        self.region, self.mesh = Region.of(fields["region"]), mesh
        self.is_repeated, self.is_sparse = fields["table"]["is_repeated"], fields["table"]["is_sparse"]
        self.rows, self.columns = (slice(part.start, part.stop) for part in self.region.parts)

    def __deepcopy__(self, _: object) -> PlacedTable:
        return self

    def wrap(self, shard: Tensor) -> TableShard:
        wrapped = _torch.without_storage(TableShard, shard.new_empty(self.region.whole, device="meta"), shard.device)
        wrapped.block, wrapped.placed = shard, self
        return wrapped

    def sparse(self, rows: Tensor, values: Tensor) -> Tensor:
        """Some of the table's rows, from this rank's columns of them."""
        values = functional.pad(values, (self.columns.start, self.region.whole[1] - self.columns.stop))
        return sparse_rows(rows[0], values, self.region.whole[0])

    def local(self, operand: Tensor) -> Tensor:
        if isinstance(operand, TableShard) and operand.placed.region == self.region:
            return operand.block
        operand = operand.full_tensor() if isinstance(operand, DTensor) else operand
        if not operand.dim():
            return operand
        if isinstance(operand, TableShard) or operand.shape != self.region.whole:
            raise _refusal("combined with a tensor of another shape or placement")
        if not operand.is_sparse:
            return operand[self.rows, self.columns]
        rows, values = (operand := operand.coalesce()).indices() - self.rows.start, operand.values()[:, self.columns]
        return sparse_rows(rows[0], values, self.region.shape[0])

    def deliver(self, parameter: Tensor, gradient: Tensor | None, room: Tensor | None) -> None:
        """Adds the block's gradient, which may be sparse, to the parameter's."""
        if not parameter.requires_grad:
            return
        block = self.local(parameter)
        if not self.is_sparse:
            if parameter.grad is None:
                parameter.grad = self.wrap(torch.zeros_like(block) if room is None else room.zero_())
            if gradient is not None:
                self.local(parameter.grad).add_(gradient.to(block.dtype))
            return
        gradient = block.to_sparse(1) if gradient is None else gradient
        term = self.sparse(gradient.indices() + self.rows.start, gradient.values().to(block.dtype))
        parameter.grad = term if parameter.grad is None else parameter.grad + term


class TableShard(Tensor):
    """It has the table's shape and this rank's block. Element-wise operators work on it, and so do norms."""

    block: Tensor
    placed: PlacedTable

    def to_local(self) -> Tensor:
        return self.block

    def full_tensor(self) -> Tensor:
        """All ranks must call it."""
        whole = self.block.new_zeros(self.shape)
        whole[self.placed.rows, self.placed.columns] = self.block
        if not self.placed.is_repeated:
            dist.all_reduce(whole)
        return whole

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        rows, columns = (f"{own.start}:{own.stop}" for own in (self.placed.rows, self.placed.columns))
        return f"TableShard([{rows}, {columns}] of {list(self.shape)}, {self.block})"

    def _norm(self, order: float = 2) -> DTensor:
        if not order > 0:
            raise _refusal(f"given to a norm of order {order}")
        norm = torch.linalg.vector_norm(self.block, order) if self.block.numel() else self.block.new_zeros(())
        if not self.placed.is_repeated:
            power, how = (1, dist.ReduceOp.MAX) if math.isinf(order) else (order, dist.ReduceOp.SUM)
            dist.all_reduce(total := norm.double() ** power, how)
            norm = (total ** (1 / power)).to(norm.dtype)
        return DTensor.from_local(norm, self.placed.mesh)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = next(own for own in tensors_in((args, kwargs)) if isinstance(own, TableShard))
        placed, name = first.placed, function.overloadpacket.__name__.strip("_")
        if name == "linalg_vector_norm" and len(args) <= 2 and not kwargs:
            return first._norm(*args[1:])
        if name == "sparse_mask":
            rows = args[1].coalesce().indices()
            return placed.sparse(rows, first.block[rows[0] - placed.rows.start])
        if not _is_blockwise(name) or (function.overloadpacket.__name__.endswith("_") and args[0] is not first):
            raise _refusal(f"given to {function}")
        positional, named = _torch.mapped(Tensor, placed.local, (args, kwargs or {}))
        result = function(*positional, **named)
        written = _torch.written_argument(function, args, kwargs or {})
        return placed.wrap(result) if written is None else written

    # What `torch.distributed.checkpoint` asks of a tensor.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        offsets = torch.Size([self.placed.rows.start, self.placed.columns.start])
        return [ChunkStorageMetadata(offsets, self.block.shape)] if self.block.numel() else []

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from shardwise.runtime.checkpoint import write_items

        return write_items(self, name, self.__create_chunk_list__())

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self.block


@cache
def _is_blockwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    forms = [getattr(packet, own) for own in packet.overloads()] if packet else []
    return name in BLOCKWISE or any(torch.Tag.pointwise in form.tags for form in forms)


def _refusal(what: str) -> BadInputError:
    return BadInputError(
        f"a placed table cannot be {what}. Use shardwise.whole(table) or table.to_local(), and give its optimizer "
        "neither foreach=True nor fused=True"
    )
