"""Reductions, top-k and running sums."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from shardwise.runtime.kernels.call import Call, Kernel, Saved, kernel, largest, variant


@kernel("Reduce")
def reduce(call: Call) -> Kernel:
    (name, fields), x, output = variant(call["reduction"]), call.inputs[0], call.output
    # One more dimension is always reduced, since to PyTorch an empty list means all.
    dimensions = [*call["dimensions"], len(x.shape)]
    kept = [1 if at in dimensions else size for at, size in enumerate((*x.shape, 1))]
    count = math.prod(x.region.whole[at] for at in call["dimensions"]) if name == "Mean" else 1

    def total(terms: Tensor) -> Tensor:
        return terms[..., None].sum(dimensions, keepdim=True, dtype=call.wide if terms.is_floating_point() else None)

    def shared(share: Tensor) -> Tensor:
        """All shards have the sum's gradient, and it is also that of their share."""
        return share if call.group is None else call.combine(share.detach().clone()) + (share - share.detach())

    def top(tensor: Tensor) -> Tensor:
        return call.combine(largest(tensor.detach()[..., None], dimensions).to(call.wide), "MAX")

    def log_sum_exp(tensor: Tensor) -> Tensor:
        shift = top(tensor).nan_to_num(posinf=0, neginf=0)
        return shared(total((tensor - shift[..., 0]).exp())).log() + shift

    def norm(tensor: Tensor) -> Tensor:
        squares = shared(total(tensor.square()))
        return squares.where(squares != 0, 1).sqrt().where(squares != 0, 0)

    def extreme(tensor: Tensor) -> list[Tensor]:
        if call.group is None:
            result = (torch.amax if name == "Max" else torch.amin)(tensor[..., None], dimensions, keepdim=True)
        else:
            result = top(tensor.to(call.wide)) if name == "Max" else -top(-tensor.to(call.wide))
        return [result.reshape(output.shape), tensor == result[..., 0]]

    def between_ties(saved: Saved, g: Tensor) -> Tensor:
        is_tie = saved.extras[0]
        return (g.reshape(kept) / call.combine(total(is_tie).to(call.wide)))[..., 0] * is_tie

    def place(tensor: Tensor) -> Tensor:
        find, at = torch.argmax if name == "ArgMax" else torch.argmin, dimensions[0]
        return tensor.shape[at] - 1 - find(tensor.flip(at), at) if fields["last"] else find(tensor, at)

    def product(tensor: Tensor) -> Tensor:
        for at in call["dimensions"]:
            tensor = tensor.prod(at, keepdim=True)
        return tensor

    if name in ("Max", "Min"):
        return Kernel(extreme, between_ties)
    if name in ("Sum", "Mean"):
        return Kernel(
            lambda tensor: (total(tensor) if count == 1 else total(tensor) / count).reshape(output.shape),
            lambda saved, g: (g / count).reshape(kept[:-1]).expand(x.shape),
        )
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "L1": lambda tensor: total(tensor.abs()),
        "SumSquare": lambda tensor: total(tensor.square()),
        "LogSum": lambda tensor: shared(total(tensor)).log(),
        "L2": norm,
        "LogSumExp": log_sum_exp,
        "Prod": product,
        "ArgMax": place,
        "ArgMin": place,
    }
    return Kernel(lambda tensor: functions[name](tensor).reshape(output.shape))


@kernel("TopK")
def top_k(call: Call) -> Kernel:
    at = call["dimension"]
    if call["k"] == call.inputs[0].shape[at]:
        # This is how a sort is imported, and `topk` would not keep equal values in their order.
        return Kernel(lambda x: x.sort(stable=True, dim=at, descending=call["largest"]))
    return Kernel(lambda x: x.topk(call["k"], at, call["largest"]))


@kernel("CumSum")
def cumulative_sum(call: Call) -> Kernel:
    at = call["dimension"]

    def summed(x: Tensor, is_reversed: bool) -> Tensor:
        sums = x.flip(at).cumsum(at).flip(at) if is_reversed else x.cumsum(at)
        return sums - x if call["exclusive"] else sums

    return Kernel(lambda x: summed(x, call["reverse"]), lambda saved, g: summed(g, not call["reverse"]))
