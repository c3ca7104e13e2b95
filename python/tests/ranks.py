"""Runs a function on real gloo processes, over loopback."""

import fcntl
import gc
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwise.capture import Capture

# Ranks are forked from a process that has imported these once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "peft",
        "pytest",
        "shardwise.runtime.parallel",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
    ]
)


def _export_in_turn(lock):
    """The first rank to need an export makes it, and the others find it in the cache."""
    export = Capture._export

    def in_turn(*arguments, **keywords):
        with open(lock, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return export(*arguments, **keywords)

    Capture._export = in_turn


def _rank(rank, count, store, environment, results, work, arguments):
    # A full collection would walk all that was imported, and so copy every page that the fork shares.
    gc.freeze()
    _export_in_turn(f"{store}.exporting")
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=3), count, rank)
        result = work(*arguments)
        dist.barrier()
        results.put((rank, result, None))
    except BaseException:
        results.put((rank, None, traceback.format_exc()))


def on_ranks(count, work, *arguments):
    """What `work` returns on each rank."""
    results, found = _context.Queue(), {}
    with tempfile.TemporaryDirectory() as folder:
        shared = (count, f"{folder}/store", dict(os.environ), results, work, arguments)
        ranks = [_context.Process(target=_rank, args=(rank, *shared)) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            while len(found) < count:
                rank, found[rank], failure = results.get(timeout=600)
                assert failure is None, f"on rank {rank}:\n{failure}"
        finally:
            for process in ranks:
                process.kill()
    return [found[rank] for rank in range(count)]
