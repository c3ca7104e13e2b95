"""A rank's shard as a DTensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate, Shard

from shardwise import _torch
from shardwise.runtime import checkpoint
from shardwise.runtime.region import Region
from shardwise.runtime.table_shard import PlacedTable, TableShard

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
