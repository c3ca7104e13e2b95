"""Changes of layout. A collective is started, and then gives the function that finishes it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwise.runtime.groups import Group
from shardwise.runtime.region import DTYPES, Region

Finish = Callable[[], Sequence[Tensor]]
Start = Callable[..., Finish]


class Pieces:
    """The stretch of one part that each member of a group has. In a message all are as long as the longest."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.part: int = fields["part"]
        first = min(start for start, _ in fields["stretches"])
        self.stretches = [(start - first, stop - start) for start, stop in fields["stretches"]]
        self.longest = max(length for _, length in self.stretches)
        self.are_regular = all(own == (at * self.longest, self.longest) for at, own in enumerate(self.stretches))


class Cargo:
    """One tensor of a message. A message has a row for each member, or one for all."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.source, self.target = Region.of(fields["source"]), Region.of(fields["target"])
        self.joined, self.split = (fields[side] and Pieces(fields[side]) for side in ("joined", "split"))
        self.padded = self.source.lengths
        for pieces in filter(None, (self.joined, self.split)):
            self.padded[pieces.part] = pieces.longest
        self.elements = math.prod(self.padded)
        self.is_regular = all(pieces.are_regular for pieces in filter(None, (self.joined, self.split)))

    def rows(self, tensor: Tensor) -> Tensor:
        """Only if it is regular."""
        parted = tensor.reshape(self.source.lengths)
        if self.split is None:
            return parted[None]
        part = self.split.part
        return parted.unflatten(part, (len(self.split.stretches), self.split.longest)).movedim(part, 0)

    def pack(self, tensor: Tensor, columns: Tensor) -> None:
        rows = columns.view(len(columns), *self.padded)
        if self.is_regular:
            rows.copy_(self.rows(tensor))
            return
        parted = tensor.reshape(self.source.lengths)
        pieces = [parted.narrow(self.split.part, *own) for own in self.split.stretches] if self.split else [parted]
        for row, piece in zip(rows, pieces, strict=True):
            row[tuple(map(slice, piece.shape))] = piece

    def unpack(self, columns: Tensor) -> Tensor:
        rows = columns.view(len(columns), *self.padded)
        if self.split:
            rows = rows.narrow(self.split.part + 1, 0, self.target.lengths[self.split.part])
        if self.joined is None or self.joined.are_regular:
            return rows.movedim(0, self.joined.part if self.joined else 0).reshape(self.target.shape)
        part, members = self.joined.part, sorted(enumerate(self.joined.stretches), key=lambda own: own[1])
        return torch.cat([rows[at].narrow(part, 0, size) for at, (_, size) in members], part).reshape(self.target.shape)


def move(work: Mapping[str, Any], group: Group) -> Start:
    """Tensors of one type travel together."""
    kind, dtypes = work["kind"], [DTYPES[dtype] for dtype in work["dtypes"]]
    if kind == "permute":
        places = [[at] for at in range(len(dtypes))]
        starts = [_permute(cargo, dtype, group) for cargo, dtype in zip(work["cargo"], dtypes, strict=True)]
    else:
        places = [[at for at, own in enumerate(dtypes) if own == dtype] for dtype in dict.fromkeys(dtypes)]
        starts = [_message(kind, [Cargo(work["cargo"][at]) for at in own], dtypes[own[0]], group) for own in places]
    if len(starts) == 1:
        return starts[0]

    def start(*tensors: Tensor) -> Finish:
        finishes = [each(*(tensors[at] for at in own)) for each, own in zip(starts, places, strict=True)]

        def finish() -> list[Tensor]:
            pairs = (zip(own, each(), strict=True) for own, each in zip(places, finishes, strict=True))
            results = {at: tensor for own in pairs for at, tensor in own}
            return [results[at] for at in range(len(results))]

        return finish

    return start


def sum_in_place(group: Group) -> Start:
    def start(*totals: Tensor) -> Finish:
        waits = [group.all_reduce(total.view(-1)) for total in totals]

        def finish() -> Sequence[Tensor]:
            for wait in waits:
                wait()
            return totals

        return finish

    return start


def _message(kind: str, cargo: list[Cargo], dtype: torch.dtype, group: Group) -> Start:
    counts = [own.elements for own in cargo]
    length = sum(counts)
    rows_sent = group.size if kind in ("reduce_scatter", "all_to_all") else 1
    rows_received = group.size if kind in ("all_gather", "all_to_all") else 1
    # An all-reduce overwrites what it is given.
    may_send_as_is = len(cargo) == 1 and cargo[0].is_regular and kind != "all_reduce"
    even = ([length] * group.size,) * 2

    def start(*tensors: Tensor) -> Finish:
        if may_send_as_is and tensors[0].dtype == dtype:
            sent = cargo[0].rows(tensors[0]).contiguous().view(-1)
        else:
            sent = tensors[0].new_empty(rows_sent * length, dtype=dtype)
            for own, tensor, columns in zip(cargo, tensors, sent.view(rows_sent, length).split(counts, 1), strict=True):
                own.pack(tensor, columns)
        if kind == "all_reduce":
            received, wait = sent, group.all_reduce(sent)
        else:
            received = sent.new_empty(rows_received * length)
            wait = getattr(group, kind)(received, sent, *([even] if kind == "all_to_all" else []))
        in_flight = [sent]

        def finish() -> list[Tensor]:
            wait()
            in_flight.clear()
            columns = received.view(rows_received, length).split(counts, 1)
            return [own.unpack(column) for own, column in zip(cargo, columns, strict=True)]

        return finish

    return start


def _permute(cargo: Mapping[str, Any], dtype: torch.dtype, group: Group) -> Start:
    source, target = Region.of(cargo["source"]), Region.of(cargo["target"])
    receiver, sender = cargo["peers"]
    members = range(group.size)
    counts = (
        [target.elements * (at == sender) for at in members],
        [source.elements * (at == receiver) for at in members],
    )

    def start(tensor: Tensor) -> Finish:
        received = tensor.new_empty(target.elements, dtype=dtype)
        wait = group.all_to_all(received, tensor.to(dtype).contiguous().view(-1), counts)

        def finish() -> list[Tensor]:
            wait()
            return [received.view(target.shape)]

        return finish

    return start


def local_move(work: Mapping[str, Any]) -> Callable[..., list[Tensor]]:
    """A slice, or a repeated tensor as a sum to which only the first member adds anything."""
    if work["kind"] == "zero":
        return lambda *tensors: [tensor if work["is_first"] else torch.zeros_like(tensor) for tensor in tensors]
    regions = [(Region.of(cargo["source"]), Region.of(cargo["target"])) for cargo in work["cargo"]]
    return lambda *tensors: [to.take(tensor, source) for tensor, (source, to) in zip(tensors, regions, strict=True)]


def halo(work: Mapping[str, Any], group: Group) -> Callable[[Tensor], list[Tensor]]:
    """Each member adds up what the others have of the block that it wants."""
    had, wanted = work["had"][group.member], work["wanted"][group.member]

    def overlap(own: list[tuple[int, int]], other: list[tuple[int, int]]) -> tuple[Any, ...]:
        pairs = zip(own, other, strict=True)
        return (..., *(slice(max(start - first, 0), max(stop - first, 0)) for (first, _), (start, stop) in pairs))

    outgoing = [overlap(had, other) for other in work["wanted"]]
    incoming = [overlap(wanted, other) for other in work["had"]]

    def exchange(tensor: Tensor) -> list[Tensor]:
        result = tensor.new_zeros((*tensor.shape[:2], *(stop - start for start, stop in wanted)))
        pieces, places = [tensor[own] for own in outgoing], [result[own] for own in incoming]
        places[group.member] += pieces[group.member]
        pieces[group.member] = places[group.member] = tensor.new_empty(0)
        counts = [place.numel() for place in places], [piece.numel() for piece in pieces]
        received = tensor.new_empty(sum(counts[0]))
        group.all_to_all(received, torch.cat([piece.flatten() for piece in pieces]), counts)()
        for place, piece in zip(places, received.split(counts[0]), strict=True):
            place += piece.view(place.shape)
        return [result]

    return exchange
