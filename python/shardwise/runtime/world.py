"""The processes that run a plan, and how they make sure that they do the same."""

from __future__ import annotations

import atexit
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch
from shardwise.errors import BadInputError

# Each rank adds this and a checksum below it to one counter.
ARRIVAL = 1 << 44
CHECKSUMS = 1 << 24
# A batch is compared by about this many elements of each tensor.
SAMPLED = 4096
ENDED = "has ended, so the others cannot go on"


def join(devices: int, device: torch.device | str | None) -> torch.device:
    """Starts `torch.distributed` unless the user has, and gives this rank's device."""
    if device is None:
        has_gpu = torch.cuda.is_available() and not (dist.is_initialized() and dist.get_backend() == "gloo")
        device = "cuda" if has_gpu else "cpu"
    device = torch.device(device)
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if device.index is None else device.index
        torch.cuda.set_device(device := torch.device("cuda", index))
    if dist.is_initialized():
        return device
    backend = dist.get_default_backend_for_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend)
    elif devices == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        raise BadInputError(f"the plan is for {devices} devices: start this script with torchrun, one process for each")
    return device


def is_alone() -> bool:
    return dist.get_world_size() == 1 or dist.get_backend() == "fake"


class _Meetings:
    """Ranks meet in the store, which leaves the devices and their links to the plan."""

    def __init__(self) -> None:
        self.store, self.rank = dist.PrefixStore("shardwise", _torch.default_store()), dist.get_rank()
        # The numbers of the meetings whose keys are still there.
        self.numbers = [0]
        atexit.register(self._leave)

    @staticmethod
    def of_world() -> _Meetings:
        if dist.group.WORLD not in _meetings:
            _meetings[dist.group.WORLD] = _Meetings()
        return _meetings[dist.group.WORLD]

    def open(self) -> int:
        self.numbers.append(self.numbers[-1] + 1)
        return self.numbers[-1]

    def say(self, text: str) -> None:
        self.store.set(f"{self.numbers[-1]}/said", text)

    def hear(self) -> str:
        said = self.store.get(f"{self.numbers[-1]}/said").decode()
        if said.endswith(ENDED):
            raise dist.DistError(said)
        return said

    def _leave(self) -> None:
        """A collective fails when a peer's process ends, but a store would wait on."""
        self.open()
        # The process that serves the store may have ended first.
        with suppress(dist.DistError):
            self.say(f"rank {self.rank} {ENDED}")


_meetings: WeakKeyDictionary[object, _Meetings] = WeakKeyDictionary()


def all_equal(value: object) -> bool:
    """Whether every rank gives the same value."""
    if is_alone():
        return True
    meetings, ranks = _Meetings.of_world(), dist.get_world_size()
    own = ARRIVAL + zlib.crc32(repr(value).encode()) % CHECKSUMS
    total = meetings.store.add(str(meetings.open()), own)
    if total // ARRIVAL == ranks:
        meetings.say("yes" if total == own * ranks else "no")
        # All have arrived here, so all are done with the meetings before.
        for number in meetings.numbers[:-1]:
            meetings.store.delete_key(str(number))
            meetings.store.delete_key(f"{number}/said")
    del meetings.numbers[:-1]
    return meetings.hear() == "yes"


def shared_seed() -> int:
    """The next number of rank 0's generator. Every rank's moves on, so those that were in step stay so."""
    with _torch.plain_modes():
        seed = int(torch.randint(1 << 62, ()))
    if is_alone():
        return seed
    (meetings := _Meetings.of_world()).open()
    if dist.get_rank() == 0:
        meetings.say(str(seed))
    return int(meetings.hear())


def any_complaint(own: str | None) -> str | None:
    """That of this rank, or else of another."""
    if is_alone():
        return own
    store = _Meetings.of_world().store
    if own:
        store.set("complaint", own)
    return own if all_equal(bool(own)) or own else store.get("complaint").decode()


@contextmanager
def together(claim: list[object], complaint: str) -> Iterator[None]:
    """Fails on every rank if the block fails on any, or if they leave different things in `claim`."""
    try:
        yield
    except Exception:
        all_equal(None)
        raise
    if not all_equal(claim):
        raise BadInputError(complaint)


def sample(tensor: Tensor) -> bytes:
    if is_alone():
        return b""
    flat = tensor.detach().flatten()
    # An odd step does not keep to one column.
    picked = flat[:: len(flat) // SAMPLED | 1].clone(memory_format=torch.contiguous_format)
    return picked.view(torch.uint8).cpu().numpy().tobytes()


def from_first_rank(tensor: Tensor, device: torch.device) -> Tensor:
    """Ranks that were seeded differently have built different weights."""
    tensor = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    if not is_alone():
        dist.broadcast(tensor.view(-1).view(torch.uint8), 0)
    return tensor
