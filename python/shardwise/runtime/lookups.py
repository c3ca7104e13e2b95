"""The steps of placed tables, which `TableStep` in `crates/spmd/src/tables` describes.

A rank has a parcel for each lookup and each block of its table. All parcels of a step travel in one all-to-all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.runtime.groups import Group
from shardwise.runtime.kernels import Context
from shardwise.runtime.region import DTYPES
from shardwise.runtime.table_shard import sparse_rows

# A lookup's number, and a rank at the other end.
Address = tuple[int, int]


class OutOfRangeError(IndexError, RuntimeError):
    """One process raises the first, and a lookup in a table that is not placed the second."""


class Block(NamedTuple):
    device: int
    rows: range
    columns: range

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Block:
        return Block(fields["device"], *(range(fields[it]["start"], fields[it]["end"]) for it in ("rows", "columns")))


class Lookup:
    """`crates/shardwise/src/run/tables.rs` describes the fields."""

    def __init__(self, fields: Mapping[str, Any], table: Mapping[str, Any], place: int, rank: int) -> None:
        self.fields, self.table, self.place = fields, table, place
        self.blocks = [Block.of(block) for block in table["blocks"]]
        self.own = next((block for block in self.blocks if block.device == rank), None)
        self.is_by_rows = len(self.blocks[0].rows) < table["rows"]
        self.pools, self.is_weighted = fields["answer"] in ("sums", "means"), len(fields["is_cut"]) > 1
        self.count = fields["bags"][1] - fields["bags"][0]

    def entries(self, sources: Iterator[Tensor]) -> tuple[Tensor, Tensor | None, Tensor]:
        """The ids and weights of this rank's bags, and the length of each bag."""
        (first, last), size, ids = self.fields["bags"], self.fields["bag_size"], next(sources).flatten().long()
        if size is None:
            edges = functional.pad(next(sources).long(), (0, 1), value=len(ids))
            if edges[0] != 0 or (edges.diff() < 0).any():
                raise OutOfRangeError(
                    f"the offsets of '{self.fields['name']}' must ascend from 0 to at most {len(ids)}"
                )
            own, lengths = slice(int(edges[first]), int(edges[last])), edges[first : last + 1].diff()
        else:
            own, lengths = slice(first * size, last * size), ids.new_full((self.count,), size)
        given = [ids, *([next(sources).flatten()] if self.is_weighted else [])]
        ids, *weights = (it if is_cut else it[own] for it, is_cut in zip(given, self.fields["is_cut"], strict=True))
        return ids, next(iter(weights), None), lengths


class Request(NamedTuple):
    """What a rank asks of one table, and must remember to use the answers."""

    # By block: each id together with the row of the answer that it adds to, then any weights; and that answer's height.
    words: list[Tensor]
    heights: list[int]
    # For means, the bags' lengths. Without pooling, where each id's row is among the answers, unless they are in order.
    divisors: Tensor | None
    places: Tensor | None
    is_wrong: Tensor


def _request(lookup: Lookup, sources: Iterator[Tensor]) -> Request:
    (ids, weights, lengths), rows, places = lookup.entries(sources), lookup.table["rows"], None
    is_wrong = ((ids < (0 if lookup.fields["indexes_from_zero"] else -rows)) | (ids >= rows)).any()
    ids = ids % rows
    if lookup.fields["answer"] == "distinct":
        ids, places = ids.unique(return_inverse=True)
    columns = [ids]
    if lookup.pools:
        bags = torch.arange(lookup.count, device=ids.device).repeat_interleave(lengths, output_size=len(ids))
        columns = [bags * rows + ids, *([] if weights is None else [weights.double().view(torch.int64)])]
    words = torch.stack(columns, 1)
    pieces = [words] * len(lookup.blocks)
    if lookup.is_by_rows:
        owners = torch.bucketize(ids, ids.new_tensor([block.rows.stop for block in lookup.blocks]), right=True)
        order = owners.argsort(stable=True)
        pieces = list(words[order].split(owners.bincount(minlength=len(pieces)).tolist()))
        # Distinct ids are in order already.
        places = order.argsort() if places is None and not lookup.pools else places
    divisors = lengths.clamp(min=1)[:, None] if lookup.fields["answer"] == "means" else None
    heights = [lookup.count if lookup.pools else len(piece) for piece in pieces]
    return Request(pieces, heights, divisors, places, is_wrong)


class Exchange:
    """Who asks whom, which is the same in every step."""

    def __init__(self, fields: Mapping[str, Any], context: Context) -> None:
        self.tables, self.dtype, self.is_sparse = fields["tables"], DTYPES[fields["dtype"]], fields["is_sparse"]
        self.device, self.group = context.device, context.groups(fields["axes"], False)
        self.behind = context.groups(fields["axes"], True)
        rank, tables = self.group.member, enumerate(self.tables)
        self.lookups = [Lookup(own, table, place, rank) for place, table in tables for own in table["lookups"]]
        asked = {(at, block.device): block for at, own in enumerate(self.lookups) for block in own.blocks}
        served = {
            (at, peer): own.own
            for at, own in enumerate(self.lookups)
            for peer in ([rank] if own.table["is_repeated"] else range(self.group.size))
            if own.own
        }
        # Both are in the order of a message.
        self.asked, self.served = (dict(sorted(it.items(), key=lambda own: own[0][::-1])) for it in (asked, served))

    def send(
        self, group: Group, sent: Mapping[Address, Tensor], due: Mapping[Address, tuple[int, int]], dtype: torch.dtype
    ) -> Callable[[], dict[Address, Tensor]]:
        """Starts an all-to-all of matrices. `due` has the shapes of those that come."""
        counts: tuple[list[int], list[int]] = ([0] * group.size, [0] * group.size)
        for (_, peer), (height, width) in due.items():
            counts[0][peer] += height * width
        for (_, peer), parcel in sent.items():
            counts[1][peer] += parcel.numel()
        received, message = (torch.empty(sum(own), dtype=dtype, device=self.device) for own in counts)
        for room, parcel in zip(message.split([it.numel() for it in sent.values()]), sent.values(), strict=False):
            room.view(parcel.shape).copy_(parcel)
        wait = group.all_to_all(received, message, counts)

        def finish() -> dict[Address, Tensor]:
            wait()
            parcels = received.split([height * width for height, width in due.values()])
            return {address: own.view(shape) for (address, shape), own in zip(due.items(), parcels, strict=False)}

        return finish


@dataclass
class Sorted:
    exchange: Exchange
    requests: list[Request]
    # The shapes of the answers that this rank gives, once the ids have come.
    answered: dict[Address, tuple[int, int]] = field(default_factory=dict)

    def by_address(self, of: Callable[[int, Request], Sequence[Any]]) -> dict[Address, Any]:
        """In the order of a message, from a list by block for each lookup."""
        pairs = enumerate(zip(self.exchange.lookups, self.requests, strict=True))
        found = {
            (at, block.device): own
            for at, (lookup, request) in pairs
            for block, own in zip(lookup.blocks, of(at, request), strict=False)
        }
        return {address: found[address] for address in self.exchange.asked if address in found}

    def shapes(self) -> dict[Address, tuple[int, int]]:
        heights = self.by_address(lambda _, request: request.heights)
        return {address: (heights[address], len(block.columns)) for address, block in self.exchange.asked.items()}


class Entries(NamedTuple):
    """What all ranks ask of this rank's block in one lookup."""

    rows: Tensor
    # The row of the answers that each adds to, ascending, and the height of each rank's answer.
    slots: Tensor
    weights: Tensor | None
    heights: dict[int, int]


@dataclass
class Asked:
    own: Sorted
    entries: dict[int, Entries]


class Parcels(NamedTuple):
    exchange: Exchange
    sent: dict[Address, Tensor]
    due: dict[Address, tuple[int, int]]


def sort(exchange: Exchange, *sources: Tensor) -> list[Sorted]:
    given = iter(sources)
    return [Sorted(exchange, [_request(lookup, given) for lookup in exchange.lookups])]


def send_ids(own: Sorted) -> list[Asked]:
    exchange, words = own.exchange, own.by_address(lambda _, request: request.words)
    sizes = _send_sizes(own, words)
    due = {at: (count, 1 + exchange.lookups[at[0]].is_weighted) for at, (count, _) in sizes.items()}
    own.answered = {at: (height, len(exchange.served[at].columns)) for at, (_, height) in sizes.items()}
    came: dict[int, dict[int, Tensor]] = {}
    for (at, peer), parcel in exchange.send(exchange.group, words, due, torch.int64)().items():
        came.setdefault(at, {})[peer] = parcel
    entries = {}
    for at, parcels in came.items():
        lookup, heights = exchange.lookups[at], {peer: sizes[at, peer][1] for peer in parcels}
        assert lookup.own is not None
        rows, start, shifted = lookup.table["rows"], 0, []
        for peer, parcel in parcels.items():
            shifted.append(parcel[:, 0] // rows + start)
            start += heights[peer]
        joined = torch.cat(list(parcels.values()))
        slots = torch.cat(shifted) if lookup.pools else torch.arange(len(joined), device=exchange.device)
        weights = joined[:, 1].contiguous().view(torch.float64) if lookup.is_weighted else None
        entries[at] = Entries(joined[:, 0] % rows - lookup.own.rows.start, slots, weights, heights)
    return [Asked(own, entries)]


def _send_sizes(own: Sorted, words: Mapping[Address, Tensor]) -> dict[Address, list[int]]:
    """The number of ids in each parcel that will come, and the height of its answer.

    Each rank also tells the others of an id that is out of range, so that all stop and none is left waiting.
    """
    exchange, shapes, peers = own.exchange, own.shapes(), range(own.exchange.group.size)
    wrong = torch.stack([request.is_wrong for request in own.requests]).nonzero().flatten().tolist()
    sizes: list[list[tuple[int, int]]] = [[(len(wrong), next(iter(wrong), 0))] for _ in peers]
    for address, parcel in words.items():
        sizes[address[1]].append((len(parcel), shapes[address][0]))
    served: list[list[Address]] = [[] for _ in peers]
    for address in exchange.served:
        served[address[1]].append(address)
    sent = {(0, peer): torch.tensor(sizes[peer]) for peer in peers}
    came = exchange.send(exchange.group, sent, {(0, it): (1 + len(served[it]), 2) for it in peers}, torch.int64)()
    found: dict[Address, list[int]] = {}
    for addresses, parcel in zip(served, came.values(), strict=True):
        (count, first), *rest = parcel.tolist()
        if count:
            lookup = exchange.lookups[first]
            raise OutOfRangeError(
                f"an index of '{lookup.fields['name']}' is out of range: there are {lookup.table['rows']}"
            )
        found |= dict(zip(addresses, rest, strict=True))
    return found


def _pooled(source: Tensor, picks: Tensor, starts: Tensor, weights: Tensor | None) -> Tensor:
    if not len(picks):
        return source.new_zeros((len(starts), source.shape[1]))
    weights = None if weights is None else weights.to(source.dtype)
    return functional.embedding_bag(picks, source, starts, mode="sum", per_sample_weights=weights)


def read(asked: Asked, *blocks: Tensor) -> list[Parcels]:
    exchange, answers = asked.own.exchange, dict[Address, Tensor]()
    for at, (rows, slots, weights, heights) in asked.entries.items():
        starts = torch.searchsorted(slots, torch.arange(sum(heights.values()), device=slots.device))
        pooled = _pooled(blocks[exchange.lookups[at].place], rows, starts, weights).to(exchange.dtype)
        answers |= {(at, peer): own for peer, own in zip(heights, pooled.split(list(heights.values())), strict=True)}
    return [Parcels(exchange, {address: answers[address] for address in exchange.served}, asked.own.shapes())]


def send_rows(parcels: Parcels) -> list[Callable[[], dict[Address, Tensor]]]:
    exchange = parcels.exchange
    return [exchange.send(exchange.behind, parcels.sent, parcels.due, exchange.dtype)]


def assemble(finish: Callable[[], dict[Address, Tensor]], own: Sorted) -> list[Tensor]:
    came, outputs = finish(), []
    for at, (lookup, request) in enumerate(zip(own.exchange.lookups, own.requests, strict=True)):
        answers = [came[at, block.device] for block in lookup.blocks]
        if lookup.is_by_rows and lookup.pools:
            rows = torch.stack(answers).sum(0)
        else:
            rows = torch.cat(answers, 0 if lookup.is_by_rows else 1)
        rows = rows if request.places is None else rows[request.places]
        rows = rows if request.divisors is None else rows / request.divisors
        outputs.append(rows.to(DTYPES[lookup.fields["dtype"]]).view(lookup.fields["shape"]))
    return outputs


def scatter(own: Sorted, *gradients: Tensor | None) -> list[Parcels]:
    """A gradient is `None` if the loss does not depend on that output."""
    exchange, given = own.exchange, iter(gradients)

    def by_block(at: int, request: Request) -> Sequence[Tensor]:
        lookup = exchange.lookups[at]
        if not lookup.fields["has_gradient"]:
            return []
        rows, shape = next(given), (lookup.count, lookup.table["columns"])
        if rows is None or not lookup.fields["returns_gradient"]:
            rows = torch.zeros(shape, dtype=exchange.dtype, device=exchange.device)
        rows = rows.reshape(shape) if request.divisors is None else rows.reshape(shape) / request.divisors
        if request.places is not None:
            height = sum(request.heights) if lookup.is_by_rows else request.heights[0]
            wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
            rows = wide.new_zeros((height, shape[1])).index_add_(0, request.places, wide)
        if not lookup.is_by_rows:
            return rows.split([len(block.columns) for block in lookup.blocks], 1)
        return [rows] * len(lookup.blocks) if lookup.pools else rows.split(request.heights)

    due = {at: shape for at, shape in own.answered.items() if exchange.lookups[at[0]].fields["has_gradient"]}
    return [Parcels(exchange, own.by_address(by_block), due)]


def accumulate(finish: Callable[[], dict[Address, Tensor]], asked: Asked) -> list[Tensor | None]:
    """Each block's gradient has only the rows that were read. It is `None` on a rank that has no block."""
    exchange, came = asked.own.exchange, finish()
    gradients: dict[int, Any] = {place: None for place, table in enumerate(exchange.tables) if table["is_trained"]}
    for at, (rows, slots, weights, heights) in asked.entries.items():
        lookup = exchange.lookups[at]
        if not lookup.fields["has_gradient"] or lookup.own is None:
            continue
        arrived = torch.cat([came[at, peer] for peer in heights]).to(torch.promote_types(exchange.dtype, torch.float32))
        rows, order = rows.sort(stable=True)
        touched = rows.unique_consecutive()
        starts = torch.searchsorted(rows, touched)
        sums = _pooled(arrived, slots[order], starts, None if weights is None else weights[order])
        term, earlier = sparse_rows(touched, sums, len(lookup.own.rows)), gradients[lookup.place]
        gradients[lookup.place] = term if earlier is None else (earlier + term).coalesce()
    return list(gradients.values())


def sum_copies(group: Group, is_sparse: bool, *terms: Tensor) -> list[Tensor]:
    """A further column tells which rows any rank has read."""
    shapes = [(len(term), term.shape[1] + is_sparse) for term in terms]
    sizes = [height * width for height, width in shapes]
    message = terms[0].values().new_zeros(sum(sizes))
    sums = [own.view(shape) for own, shape in zip(message.split(sizes), shapes, strict=True)]
    for own, term in zip(sums, terms, strict=True):
        own[term.indices()[0]] = functional.pad(term.values(), (0, int(is_sparse)), value=1)
    group.all_reduce(message)()
    if not is_sparse:
        return sums
    touched = (own[:, -1].nonzero().flatten() for own in sums)
    return [sparse_rows(rows, own[rows, :-1], len(own)) for rows, own in zip(touched, sums, strict=True)]


def step(work: Mapping[str, Any], context: Context) -> Callable[..., Sequence[Any]]:
    match work["step"]:
        case "sort":
            exchange = Exchange(work["exchange"], context)
            return lambda *sources: sort(exchange, *sources)
        case "sum":
            fields = work["exchange"]
            group = context.groups(fields["axes"], False)
            return lambda *terms: sum_copies(group, fields["is_sparse"], *terms)
    steps: dict[str, Callable[..., Sequence[Any]]] = {
        "send_ids": send_ids,
        "read": read,
        "send_rows": send_rows,
        "assemble": assemble,
        "scatter": scatter,
        "send_gradients": send_rows,
        "accumulate": accumulate,
    }
    return steps[work["step"]]
