"""A plan's placement of tables as TorchRec takes it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import types

from shardwise.errors import BadInputError
from shardwise.planning import Plan


def sharding_plan(
    model: nn.Module,
    placement: Plan | str | os.PathLike[str],
    *,
    names: Mapping[str, str] | None = None,
    device_type: str = "cuda",
) -> types.ShardingPlan:
    """The `plan` for `DistributedModelParallel`, from one of ours or from the file that `shardwise export` wrote.

    TorchRec's table `user` is the plan's `user.weight` or `*.user.weight`, and `tables_0` is its `tables.0.weight`.
    `names` gives the plan's name for any other.
    """
    exported = json.loads(placement.export("torchrec") if isinstance(placement, Plan) else Path(placement).read_bytes())
    if "world_size" not in exported:
        raise BadInputError(f"{placement} is no export: write one with `shardwise export PLAN --to torchrec -o FILE`")
    known: dict[str, list[Any]] = {}
    for table in exported["tables"]:
        module = table["name"].removesuffix(".weight")
        for name in {table["name"], module, module.replace(".", "_"), module.rpartition(".")[2]}:
            known.setdefault(name, []).append(table)

    def sharding(config: Any) -> types.ParameterSharding:
        found = known.get((names or {}).get(config.name, config.name), [])
        if len(found) != 1:
            raise BadInputError(
                f"the plan has {len(found)} tables for `{config.name}`: say which it is, as in "
                f"names={{'{config.name}': '{exported['tables'][0]['name']}'}}"
            )
        planned, real = (
            [found[0]["num_embeddings"], found[0]["embedding_dim"]],
            [config.num_embeddings, config.embedding_dim],
        )
        if planned != real:
            raise BadInputError(f"`{config.name}` has shape {real}, but `{found[0]['name']}` in the plan has {planned}")
        return _sharding(found[0], device_type, exported["local_world_size"])

    plans = {}
    for path, module in model.named_modules():
        if isinstance(module, EmbeddingBagCollection | EmbeddingCollection):
            is_pooled = isinstance(module, EmbeddingBagCollection)
            configs = module.embedding_bag_configs() if is_pooled else module.embedding_configs()
            plans[path] = types.EmbeddingModuleShardingPlan({config.name: sharding(config) for config in configs})
    if not plans:
        raise BadInputError(f"{type(model).__name__} has no EmbeddingBagCollection or EmbeddingCollection")
    return types.ShardingPlan(plans)


def _sharding(table: Mapping[str, Any], device_type: str, node_size: int) -> types.ParameterSharding:
    def metadata(shard: Mapping[str, Any]) -> types.ShardMetadata:
        device = "cpu" if device_type == "cpu" else f"{device_type}:{shard['rank'] % node_size}"
        return types.ShardMetadata(shard["offsets"], shard["sizes"], f"rank:{shard['rank']}/{device}")

    is_repeated, cache = table["sharding_type"] == "data_parallel", table["cache_load_factor"]
    return types.ParameterSharding(
        sharding_type=table["sharding_type"],
        compute_kernel=table["compute_kernel"],
        ranks=[shard["rank"] for shard in table["shards"]],
        sharding_spec=None if is_repeated else types.EnumerableShardingSpec(list(map(metadata, table["shards"]))),
        cache_params=None if cache is None else types.CacheParams(load_factor=cache),
    )
