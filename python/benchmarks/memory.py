"""One rank of a full-size model under the fake process group: its measured peak beside the predicted one.

    python python/benchmarks/memory.py CONFIG [RECIPE ...]

Tensors are fake, so it needs no GPU and no memory. `search` stands for the plan that the search chooses. In a pipeline,
the prediction is that of the rank's stage.
"""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

import shardwise
from shardwise.runtime.stages import rows


def peaks(config: PreTrainedConfig, cluster: str, shape: tuple[int, int], recipe: str | None) -> tuple[int, int]:
    """The predicted bytes, and those that PyTorch's memory tracker sees in the second step with AdamW."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    ids = torch.zeros(shape, dtype=torch.int64)
    plan = shardwise.plan(model, {"input_ids": ids, "labels": ids}, cluster=cluster, recipe=recipe)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model = shardwise.parallelize(model, plan, device="cpu")
        optimizer, tracker, ids = torch.optim.AdamW(model.parameters()), MemTracker(), torch.zeros_like(ids)
        # In the first step DTensor works out its rules on fake tensors of the global size, which would be counted.
        for context in (nullcontext(), tracker):
            tracker.track_external(model, optimizer, ids)
            with context:
                model.step({"input_ids": ids, "labels": ids})
                optimizer.step()
                optimizer.zero_grad()
    stage = next(row.index(dist.get_rank()) for row in rows(plan) if dist.get_rank() in row)
    return plan.predicted.stages[stage].peak_bytes, tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def main() -> None:
    pipelines = [f"pp=4,{kind}=16,microbatch=1,recompute=full" for kind in ("dp", "fsdp")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a Hugging Face folder or config.json")
    parser.add_argument("recipes", nargs="*", default=["search", "fsdp=64", "fsdp=8,tp=8,sp=1", *pipelines])
    parser.add_argument("--devices", type=int, default=64)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--shape", type=int, nargs=2, default=[64, 4096], metavar=("BATCH", "SEQ"))
    options = parser.parse_args()
    dist.init_process_group("fake", store=FakeStore(), rank=options.rank, world_size=options.devices)
    config = AutoConfig.from_pretrained(options.config)
    for recipe in options.recipes:
        predicted, measured = peaks(
            config, f"h100:{options.devices}", options.shape, None if recipe == "search" else recipe
        )
        print(
            f"{recipe:<42} predicted {predicted / 2**30:6.2f} GiB  measured {measured / 2**30:6.2f} GiB  "
            f"{measured / predicted - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
