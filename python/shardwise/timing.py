"""The timings that `shardwise calibrate` fits a cluster to. All ranks work at once, as they do in training."""

from __future__ import annotations

import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise.errors import BadInputError
from shardwise.runtime.world import join

Work = Callable[[], object]
Record = dict[str, Any]

BATCHES = 3
# Fewer than a GPU can queue.
MOST_CALLS = 100
# Every collective is timed at least this far, however slow it is.
LARGE_BYTES = 1 << 22


class Clock:
    """Every rank gets the same times, so all take the same decisions."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        # A GPU needs long batches to reach the clock rate that it can sustain.
        self.batch_seconds = 0.1 if self.is_gpu else 0.01
        self.ballast = torch.ones((4096, 4096) if self.is_gpu else 0, device=device)

    def seconds(self, work: Work) -> float:
        """The median over batches of one call on the slowest rank."""
        calls = max(1, min(MOST_CALLS, int(self.batch_seconds / self._batch(work, 1))))
        return statistics.median(self._batch(work, calls) for _ in range(BATCHES))

    def growing(self, sizes: Iterable[int], make: Callable[[int], Work], enough: int) -> Iterator[tuple[int, float]]:
        """Times each size, and from `enough` on stops at one that is slow."""
        for size in sizes:
            yield size, (seconds := self.seconds(make(size)))
            if size >= enough and seconds > 2 * self.batch_seconds:
                return

    def _batch(self, work: Work, calls: int) -> float:
        seconds = self._on_gpu(work, calls) if self.is_gpu else self._on_cpu(work, calls)
        slowest = torch.tensor(seconds / calls, device=self.device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return max(float(slowest), 1e-9)

    def _on_cpu(self, work: Work, calls: int) -> float:
        # The first call warms up, and brings the ranks into step.
        work()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return time.perf_counter() - start

    def _on_gpu(self, work: Work, calls: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # Python queues the calls while these run, so its own overhead is not timed.
        for _ in range(8):
            torch.mm(self.ballast, self.ballast)
        work()
        start.record()
        for _ in range(calls):
            work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def _kernels(clock: Clock, most_bytes: int) -> Iterator[Record]:
    def product(dtype: torch.dtype, side: int) -> Work:
        # Random operands draw more power than zeros, and so run slower.
        left, right, result = torch.randn(3, side, side, dtype=dtype, device=clock.device)
        return partial(torch.mm, left, right.T, out=result)

    for dtype in (torch.bfloat16, torch.float32):
        sides = (256 << doublings for doublings in range(6))
        for side, seconds in list(clock.growing(sides, partial(product, dtype), 0))[-2:]:
            moved = 3 * side**2 * dtype.itemsize
            yield {"is_bf16": dtype == torch.bfloat16, "flops": 2 * side**3, "bytes": moved, "seconds": seconds}
    # The sizes between would be served from caches.
    for size in (4, most_bytes // 2, most_bytes):
        left, right, result = torch.ones(3, size // 4, device=clock.device)
        seconds = clock.seconds(partial(torch.add, left, right, out=result))
        yield {"is_bf16": False, "flops": 0, "bytes": 3 * size, "seconds": seconds}


def _host_bandwidth(clock: Clock) -> float:
    source = torch.ones(1 << 24, pin_memory=clock.is_gpu)
    target = torch.empty_like(source, device=clock.device)
    return source.nbytes / clock.seconds(partial(target.copy_, source, non_blocking=True))


def _swap(received: Tensor, sent: Tensor, group: Any) -> None:
    peer = dist.get_global_rank(group, 1 - group.rank())
    both = [dist.P2POp(dist.isend, sent, peer, group), dist.P2POp(dist.irecv, received, peer, group)]
    for request in dist.batch_isend_irecv(both):
        request.wait()


def _collective(kind: str, group: Any, device: torch.device, size: int) -> Work:
    """`size` is the bytes of the whole tensor."""
    whole, other = torch.zeros(2, size // 4, device=device)
    shard = other[: len(other) // group.size()]
    calls: dict[str, Work] = {
        "all_gather": partial(dist.all_gather_into_tensor, whole, shard, group),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, shard, whole, group=group),
        "all_reduce": partial(dist.all_reduce, whole, group=group),
        "all_to_all": partial(dist.all_to_all_single, other, whole, group=group),
        "permute": partial(_swap, other, whole, group),
    }
    return calls[kind]


def _collectives(clock: Clock, nodes: int, per_node: int, node_size: int, most_bytes: int) -> Iterator[Record]:
    members = nodes * per_node
    places = torch.arange(dist.get_world_size()).view(-1, nodes, node_size // per_node, per_node)
    group, _ = dist.new_subgroups_by_enumeration(places.transpose(1, 2).reshape(-1, members).tolist())
    # Shards that are not aligned take a slower path.
    unit = 16 * members
    sizes = sorted({-(-(1 << power) // unit) * unit for power in range(14, most_bytes.bit_length(), 2)})
    for kind in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", *["permute"] * (members == 2)):
        for size, seconds in clock.growing(sizes, partial(_collective, kind, group, clock.device), LARGE_BYTES):
            yield {"collective": kind, "nodes": nodes, "per_node": per_node, "bytes": size, "seconds": seconds}
    dist.destroy_process_group(group)


def _counts(total: int) -> list[int]:
    """Sizes of groups that share out `total`."""
    return [count for count in range(2, total + 1) if count == total or (total % count == 0 and count.bit_count() == 1)]


def _survey(device: torch.device) -> tuple[str, int, int]:
    """The devices' name, the least memory of any, and how many a node has."""
    if device.type == "cuda":
        name, memory = torch.cuda.get_device_name(device), torch.cuda.get_device_properties(device).total_memory
    else:
        name, memory = "CPU process", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, ((socket.gethostname(), os.environ.get("GROUP_RANK")), name, memory))
    nodes, names, memories = zip(*ranks, strict=True)
    if len(set(names)) > 1:
        raise BadInputError(f"a cluster has one kind of device, but this job has {' and '.join(sorted(set(names)))}")
    sizes = [len(list(run)) for _, run in groupby(nodes)]
    if len(set(sizes)) > 1 or len(sizes) > len(set(nodes)):
        raise BadInputError("every node must have the same number of ranks, numbered one node after another")
    return name, min(memories) // (1 if device.type == "cuda" else sizes[0]), sizes[0]


def _tell(news: str) -> None:
    if dist.get_rank() == 0:
        print(f"timing {news}", file=sys.stderr, flush=True)


def _timings(device: torch.device) -> Record:
    clock, (name, memory, node_size) = Clock(device), _survey(device)
    nodes = dist.get_world_size() // node_size
    most_bytes = min(1 << (30 if clock.is_gpu else 26), memory // 8)
    _tell(f"kernels on {name}")
    kernels, host_bandwidth = list(_kernels(clock, most_bytes)), _host_bandwidth(clock)
    groups = [(1, count) for count in _counts(node_size)]
    groups += [(count, per_node) for count in _counts(nodes) for per_node in sorted({1, node_size})]
    collectives: list[Record] = []
    for count, per_node in groups:
        _tell(f"collectives on {count} x {per_node} devices")
        collectives += _collectives(clock, count, per_node, node_size, most_bytes)
    source = f"{nodes} x {node_size} {name}, PyTorch {torch.__version__} on {dist.get_backend()}, {time.strftime('%F')}"
    own = {"name": name, "is_cpu": not clock.is_gpu, "memory_bytes": memory, "host_bandwidth": host_bandwidth}
    return {
        "sources": [source],
        "node_size": node_size,
        "device": own | {"kernels": kernels},
        "collectives": collectives,
    }


def timings() -> Record | None:
    """On rank 0, the fields of Rust's `Timings`."""
    is_ours = not dist.is_initialized()
    found, rank = _timings(join(1, None)), dist.get_rank()
    if is_ours:
        dist.destroy_process_group()
    return found if rank == 0 else None
