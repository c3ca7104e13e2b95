"""Reading and writing at indices. A rank gives zeros for, or ignores, the rows that another holds."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from shardwise import _torch
from shardwise.runtime.kernels.call import Call, Kernel, Saved, kernel, variant

SCATTERS = {"Add": "sum", "Mul": "prod", "Min": "amin", "Max": "amax"}


def check_range(call: Call, indices: Tensor, start: int, stop: int) -> None:
    """An index that no rank holds is an error, as it is on one device."""
    message = f"an index or label of '{call.name}' is out of range: there are {stop}"
    _torch.assert_on_device(((indices >= start) & (indices < stop)).all(), message)


def located(call: Call, dimension: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """In the first input."""
    region = call.inputs[0].region
    least = 0 if call.fields["indexes_from_zero"] else -region.whole[dimension]
    check_range(call, indices := indices.long(), least, region.whole[dimension])
    return region.locate(dimension, indices % region.whole[dimension])


def flattened(call: Call, first: int, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Indices into several dimensions from `first` on, as indices into their product."""
    places, inside = torch.zeros_like(indices[..., 0], dtype=torch.int64), torch.ones_like(indices[..., 0]).bool()
    for dimension, own in enumerate(indices.unbind(-1), first):
        place, is_held = located(call, dimension, own)
        places, inside = places * call.inputs[0].shape[dimension] + place, inside & is_held
    return places, inside


def lookup(call: Call, table: Tensor, places: Tensor, inside: Tensor) -> Tensor:
    """From a table `[batch, others, rows, columns]` and places `[batch, count]`."""
    if not table.numel():
        return call.zeros(call.output)
    batch, others, _, columns = table.shape
    rows = table.gather(2, places.reshape(batch, 1, -1, 1).expand(-1, others, -1, columns))
    return rows.masked_fill(~inside.reshape(batch, 1, -1, 1), 0).reshape(call.output.shape)


def merged(tensor: Tensor, *ends: int) -> Tensor:
    """With one dimension for each run of its own."""
    edges = [0, *ends, tensor.dim()]
    return tensor.reshape([math.prod(tensor.shape[edges[at] : edges[at + 1]]) for at in range(len(ends) + 1)])


@kernel("Gather")
def gather(call: Call) -> Kernel:
    at, table = call["dimension"], call.inputs[0]
    if at > 0 or not table.region.elements:
        ends = (call["batch_dimensions"], at, at + 1)
        return Kernel(lambda x, indices: lookup(call, merged(x, *ends), *located(call, at, indices)))
    is_cut = table.region.is_cut(0)

    def forward(x: Tensor, indices: Tensor) -> list[Tensor]:
        places, inside = located(call, 0, indices.flatten())
        rows = merged(x, 1).index_select(0, places)
        return [(rows.masked_fill_(~inside[:, None], 0) if is_cut else rows).view(call.output.shape), places, inside]

    def backward(saved: Saved, g: Tensor) -> list[Tensor | None]:
        places, inside = saved.extras
        rows = g.reshape(len(places), -1)
        rows = rows.masked_fill(~inside[:, None], 0) if is_cut else rows
        return [
            torch.ops.aten.embedding_dense_backward(rows, places, table.shape[0], -1, False).view(table.shape),
            None,
        ]

    return Kernel(forward, backward)


@kernel("GatherNd")
def gather_nd(call: Call) -> Kernel:
    first = call["batch_dimensions"]
    ends = (first, first, first + call.inputs[1].shape[-1])
    return Kernel(lambda x, indices: lookup(call, merged(x, *ends), *flattened(call, first, indices)))


@kernel("GatherElements")
def gather_elements(call: Call) -> Kernel:
    def forward(x: Tensor, indices: Tensor) -> Tensor:
        places, inside = located(call, call["dimension"], indices)
        return x.gather(call["dimension"], places).masked_fill(~inside, 0) if x.numel() else call.zeros(call.output)

    return Kernel(forward)


@kernel("Unique")
def unique(call: Call) -> Kernel:
    """The importer lets only a lookup read the values, so zeros can fill them up to their bound."""

    def forward(ids: Tensor) -> list[Tensor | None]:
        distinct, inverse = ids.flatten().unique(return_inverse=True)
        return [functional.pad(distinct, (0, ids.numel() - len(distinct))), None, inverse, None]

    return Kernel(forward)


@kernel("OneHot")
def one_hot(call: Call) -> Kernel:
    def forward(indices: Tensor) -> Tensor:
        at, depth = call["dimension"], call["depth"]
        check_range(call, indices, 0, depth)
        is_on = indices[..., None] == call.output.region.positions(at, call.device)
        return torch.where(is_on, call["on"], call["off"]).movedim(-1, at)

    return Kernel(forward)


def scatter(call: Call, data: Tensor, at: int, found: tuple[Tensor, Tensor], updates: Tensor) -> Tensor:
    # What is meant for other ranks goes to one more row, which is then dropped.
    rows = data.shape[at]
    data = torch.cat([data, data.new_zeros((*data.shape[:at], 1, *data.shape[at + 1 :]))], at)
    places, updates = found[0].where(found[1], rows).expand(updates.shape), updates.to(data.dtype)
    if call["update"] == "Replace":
        return data.scatter(at, places, updates).narrow(at, 0, rows)
    return data.scatter_reduce(at, places, updates, SCATTERS[call["update"]]).narrow(at, 0, rows)


@kernel("ScatterElements")
def scatter_elements(call: Call) -> Kernel:
    at = call["dimension"]
    return Kernel(lambda data, indices, updates: scatter(call, data, at, located(call, at, indices), updates))


@kernel("ScatterNd")
def scatter_nd(call: Call) -> Kernel:
    def forward(data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        places, inside = (own.reshape(-1, 1) for own in flattened(call, 0, indices))
        rows, listed = merged(data, indices.shape[-1]), merged(updates, indices.dim() - 1)
        return scatter(call, rows, 0, (places, inside), listed).reshape(data.shape)

    return Kernel(forward)


@kernel("EmbeddingBag")
def embedding_bag(call: Call) -> Kernel:
    (bags, fields), pooling = variant(call["bags"]), call["pooling"]

    def forward(table: Tensor, indices: Tensor, *rest: Tensor) -> Tensor:
        places, inside = located(call, 0, indices.flatten())
        if bags == "Fixed":
            edges = torch.arange(math.prod(indices.shape[:-1]) + 1, device=call.device) * indices.shape[-1]
        else:
            edges = (
                rest[0].long() if fields["includes_end"] else functional.pad(rest[0].long(), (0, 1), value=len(places))
            )
        if not table.numel():
            return call.zeros(call.output)
        weights = rest[-1].flatten() * inside if len(rest) > (bags != "Fixed") else inside.to(table.dtype)
        mode, weighted = ("max", None) if pooling == "Max" else ("sum", weights)
        pooled = functional.embedding_bag(places, table, edges, None, 2, False, mode, False, weighted, True)
        pooled = pooled / edges.diff().clamp(min=1)[:, None] if pooling == "Mean" else pooled
        # With offsets a rank pools every bag, since its own may lie anywhere.
        return (
            pooled.view(call.output.shape) if bags == "Fixed" else pooled[call.output.region.positions(0, call.device)]
        )

    return Kernel(forward)
