"""Does what a command line does through the Python API, and prints the CPU seconds of each phase but imports."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeVar

import shardwise

T = TypeVar("T")


def timed(call: Callable[[], T]) -> T:
    start = time.process_time()
    try:
        return call()
    finally:
        print(time.process_time() - start, end=" ")


def keywords(words: list[str]) -> dict[str, Any]:
    options: dict[str, Any] = {"dims": [], "pins": []}
    for word, following in pairwise([*words, "--"]):
        if word in ("--dim", "--pin"):
            options[f"{word[2:]}s"].append(following)
        elif word.startswith("--"):
            options[word[2:].replace("-", "_")] = following.startswith("--") or following
    return options


def plan(model: str, *words: str) -> None:
    with suppress(shardwise.NothingFitsError):
        timed(lambda: shardwise.plan(model, **keywords(list(words))))


def explain(path: str, operator: str | None = None) -> None:
    loaded = timed(lambda: shardwise.Plan.load(path))
    timed(lambda: loaded.explain(operator))


def diff(*paths: str) -> None:
    one, other = timed(lambda: [shardwise.Plan.load(path) for path in paths])
    timed(lambda: one.diff(other))


def report(path: str) -> None:
    timed(timed(lambda: shardwise.Plan.load(path)).report)


def export(path: str, _: str, target: str) -> None:
    loaded = timed(lambda: shardwise.Plan.load(path))
    timed(lambda: loaded.export(target))


def llama(layers: str, shape: tuple[int, int], device: str, **sizes: int) -> tuple[Any, dict[str, Any]]:
    """Llama-3-8B with so many layers, and a batch for it."""
    import torch
    import torch._dynamo
    import transformers

    config = transformers.AutoConfig.from_pretrained("examples/llama-3-8b.json", num_hidden_layers=int(layers), **sizes)
    with torch.device(device):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    ids = torch.zeros(shape, dtype=torch.int64)
    return module, {"input_ids": ids, "labels": ids}


def capture(layers: str) -> None:
    """From a module to a plan, and again with the export cached."""
    module, batch = llama(layers, (64, 4096), "meta")
    for _ in range(2):
        timed(lambda: shardwise.plan(module, batch, cluster="h100:64"))


def parallelize(layers: str) -> None:
    """Rank 0 under the fake process group, with fake tensors, and then its first step, which lists its calls."""
    import torch.distributed as dist
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    module, batch = llama(layers, (64, 4096), "meta")
    planned = shardwise.plan(module, batch, cluster="h100:64")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    with FakeTensorMode(allow_non_fake_inputs=True):
        parallel = timed(lambda: shardwise.parallelize(module, planned, device="cpu"))
        timed(lambda: parallel.step({name: tensor.new_zeros(tensor.shape) for name, tensor in batch.items()}))


def verify_module(layers: str) -> None:
    module, batch = llama(layers, (8, 16), "cpu", vocab_size=128, hidden_size=64, head_dim=2, intermediate_size=128)
    timed(lambda: shardwise.verify(module, batch, cluster="cpu:4"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["SHARDWISE_CACHE"]:
        globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
