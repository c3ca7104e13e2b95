"""Products in which an id picks each row's matrix. Messages have the sizes that the ids give, so no row is dropped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from shardwise.runtime.kernels.call import Call, Kernel, Saved, kernel, variant
from shardwise.runtime.kernels.elementwise import UNARY_GRADIENTS, unary_function


class Routes:
    """Where this rank's rows go, and which come to its experts. A row is one slot of one token."""

    def __init__(self, call: Call, ids: Tensor, matrices: int) -> None:
        self.group, self.rows, region = call.group, ids.numel(), call.inputs[matrices].region
        experts, held = region.whole[0], region.span(0)
        stretches = call.fields["experts"] if self.group else [(held.start, held.stop)]
        ids = ids.flatten().long()
        keys, order = torch.where(ids < 0, ids + experts, ids).sort(stable=True)
        edges = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device))
        counts = torch.cat([edges[start : stop + 1].diff() for start, stop in stretches])
        if self.group:
            sent, counts = counts, counts.new_empty(self.group.size * len(held))
            sizes = [len(held)] * self.group.size, [stop - start for start, stop in stretches]
            self.group.all_to_all(counts, sent, sizes)()
        # The one wait for the device.
        numbers = torch.cat([edges, counts]).tolist()
        starts, arriving = numbers[: experts + 1], numbers[experts + 1 :]
        if starts[-1] - starts[0] < self.rows:
            call.context.complaint = f"an expert's id in '{call.name}' is out of range: there are {experts}"

        self.order = torch.cat([order[starts[start] : starts[stop]] for start, stop in stretches])
        self.sent = [starts[stop] - starts[start] for start, stop in stretches]
        self.received = [sum(arriving[at * len(held) : (at + 1) * len(held)]) for at in range(len(stretches))]
        self.per_expert = [sum(arriving[expert :: len(held)]) for expert in range(len(held))]
        # Rows arrive by sender, and are wanted by expert.
        self.regrouped = None
        if self.group and len(held) > 1:
            owners = torch.arange(len(held), device=ids.device).repeat(self.group.size)
            self.regrouped = owners.repeat_interleave(counts, output_size=sum(arriving)).argsort(stable=True)

    def _exchanged(self, rows: Tensor, received: list[int], sent: list[int]) -> Tensor:
        if self.group is None:
            return rows
        arrived, width = rows.new_empty(sum(received), rows.shape[1]), rows.shape[1]
        sizes = [count * width for count in received], [count * width for count in sent]
        self.group.all_to_all(arrived.view(-1), rows.view(-1), sizes)()
        return arrived

    def dispatch(self, rows: Tensor) -> Tensor:
        """From rows in `order` to those of this rank's experts, one expert after another."""
        rows = self._exchanged(rows, self.received, self.sent)
        return rows if self.regrouped is None else rows.index_select(0, self.regrouped)

    def collect(self, results: Tensor) -> Tensor:
        """From a result for each row that arrived to one for each of this rank's own. Other ranks' terms are zero."""
        if self.regrouped is not None:
            results = torch.empty_like(results).index_copy_(0, self.regrouped, results)
        results = self._exchanged(results, self.sent, self.received)
        room = results.new_empty if len(results) == self.rows else results.new_zeros
        return room(self.rows, results.shape[1]).index_copy_(0, self.order, results)

    def turns(self) -> Iterator[tuple[int, slice]]:
        """Each of this rank's experts, with its rows."""
        return enumerate(slice(*ends) for ends in pairwise(accumulate(self.per_expert, initial=0)))


class Layer:
    """A stack of matrices, and its gradient if that is wanted."""

    def __init__(self, call: Call, at: int, transposed: bool, matrices: Tensor | None, backward: bool = False) -> None:
        own, dtype = call.inputs[at], call.output.dtype
        self.transposed, self.outputs = transposed, own.shape[1 if transposed else 2]
        self.matrices = None if matrices is None else matrices.to(dtype)
        self.gradient = torch.empty(own.shape, dtype=dtype, device=call.device) if backward and own.gradient else None

    def __getitem__(self, expert: int) -> Tensor:
        assert self.matrices is not None
        return self.matrices[expert].mT if self.transposed else self.matrices[expert]

    def learn(self, expert: int, rows: Tensor, arriving: Tensor) -> None:
        """An expert without rows gets zeros, as an empty sum."""
        assert self.gradient is not None
        left, right = (arriving, rows) if self.transposed else (rows, arriving)
        torch.mm(left.mT, right, out=self.gradient[expert])


@kernel("GroupedMatMul")
def grouped_product(call: Call) -> Kernel:
    def forward(x: Tensor, ids: Tensor, matrices: Tensor) -> list[object]:
        routes, layer = Routes(call, ids, 2), Layer(call, 2, call["transposed"], matrices)
        rows = routes.dispatch(x.to(call.output.dtype).index_select(0, routes.order))
        results = rows.new_empty(len(rows), layer.outputs)
        for expert, own in routes.turns():
            torch.mm(rows[own], layer[expert], out=results[own])
        return [routes.collect(results), routes, rows if call.wants[2] else None]

    def backward(saved: Saved, arriving: Tensor) -> list[Tensor | None]:
        (routes, rows), layer = saved.extras, Layer(call, 2, call["transposed"], saved.inputs[2], backward=True)
        arriving = routes.dispatch(arriving.index_select(0, routes.order))
        of_rows = arriving.new_empty(len(arriving) * call.wants[0], call.inputs[0].shape[1])
        for expert, own in routes.turns():
            if call.wants[0]:
                torch.mm(arriving[own], layer[expert].mT, out=of_rows[own])
            if call.wants[2]:
                layer.learn(expert, rows[own], arriving[own])
        return [routes.collect(of_rows) if call.wants[0] else None, None, layer.gradient]

    return Kernel(forward, backward, is_static=False)


class Activation:
    """From what the first layer's matrices give, to the hidden rows."""

    def __init__(self, call: Call) -> None:
        name, attributes = variant(call["activation"])
        self.function, self.derivative = unary_function(name, attributes, call.output.dtype), UNARY_GRADIENTS.get(name)
        self.gate: int | None = call["gate"]

    def _halves(self, first: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        if self.gate is None:
            return first[0], None
        halves = first if len(first) == 2 else first[0].tensor_split(2, 1)
        return halves[self.gate], halves[1 - self.gate]

    def forward(self, first: Sequence[Tensor]) -> Tensor:
        gate, other = self._halves(first)
        return self.function(gate) if other is None else self.function(gate) * other

    def backward(self, first: Sequence[Tensor], of_hidden: Tensor) -> Sequence[Tensor]:
        """It overwrites `of_hidden`."""
        gate, other = self._halves(first)
        with torch.set_grad_enabled(self.derivative is None):
            activated = self.function(gate := gate.detach().requires_grad_(self.derivative is None))
        of_other = None if other is None else of_hidden * activated
        arriving = of_hidden if other is None else of_hidden.mul_(other)
        if self.derivative:
            of_gate = self.derivative(arriving, gate, activated)
        else:
            (of_gate,) = torch.autograd.grad(activated, gate, arriving)
        del activated
        if of_other is None:
            return [of_gate]
        halves = [of_other, of_gate] if self.gate else [of_gate, of_other]
        return halves if len(first) == 2 else [torch.cat(halves, 1)]


@kernel("Experts")
def experts(call: Call) -> Kernel:
    (tokens, slots), features, activation = call.inputs[1].shape, call.output.shape[1], Activation(call)
    wants_x, _, wants_scores, wants_down, *wants_ups = call.wants
    passes_down = wants_x or any(wants_ups)

    def layers(matrices: Sequence[Tensor | None], backward: bool = False) -> list[Layer]:
        return [Layer(call, at, call["transposed"][at == 3], own, backward) for at, own in enumerate(matrices, 3)]

    def forward(x: Tensor, ids: Tensor, scores: Tensor, *matrices: Tensor) -> list[object]:
        routes, (down, *ups) = Routes(call, ids, 3), layers(matrices)
        rows = routes.dispatch(x.to(call.output.dtype).index_select(0, routes.order // slots))
        results, firsts = torch.empty_like(rows), []
        for expert, own in routes.turns():
            first = [rows[own] @ up[expert] for up in ups]
            torch.mm(activation.forward(first), down[expert], out=results[own])
            firsts.append(first if call.keeps and (passes_down or wants_down) else [])
        kept = rows if any(wants_ups) else None
        del rows
        results = routes.collect(results).view(tokens, slots, features)
        total = results.new_zeros(tokens, features, dtype=call.wide)
        for slot in range(slots):
            total.addcmul_(results[:, slot], scores[:, slot, None])
        return [total, routes, kept, firsts, results if wants_scores else None]

    def backward(saved: Saved, arriving: Tensor) -> list[Tensor | None]:
        (routes, rows, firsts, results), of_scores = saved.extras, None
        if wants_scores:
            of_scores = torch.stack([(own.to(call.wide) * arriving).sum(1) for own in results.unbind(1)], 1)
        down, *ups = layers(saved.inputs[3:], backward=True)
        if not (passes_down or wants_down):
            return [None, None, of_scores, None, *(None for _ in ups)]
        scores = saved.inputs[2].flatten()[routes.order, None]
        arriving = routes.dispatch(arriving.index_select(0, routes.order // slots).mul_(scores))
        for expert, own in routes.turns():
            first = firsts[expert]
            if wants_down:
                down.learn(expert, activation.forward(first), arriving[own])
            if not passes_down:
                continue
            for at, (up, of_first) in enumerate(
                zip(ups, activation.backward(first, arriving[own] @ down[expert].mT), strict=True)
            ):
                if wants_ups[at]:
                    up.learn(expert, rows[own], of_first)
                # The rows' gradient takes the place of the one that arrived.
                if wants_x:
                    arriving[own].addmm_(of_first, up[expert].mT, beta=at)
        of_x = routes.collect(arriving).view(tokens, slots, features).sum(1) if wants_x else None
        return [of_x, None, of_scores, down.gradient, *(up.gradient for up in ups)]

    return Kernel(forward, backward, is_static=False)
