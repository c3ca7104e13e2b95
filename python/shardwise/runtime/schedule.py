"""A chunk's steps as a fixed list of calls on local tensors, each of which is freed after its last use."""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwise.runtime import kernels, lookups, moves
from shardwise.runtime.kernels import Context
from shardwise.runtime.region import DTYPES, Region, saturated
from shardwise.runtime.steps import ABSENT, Overlap, Step, without_casts_before_collectives, without_zero_gradients
from shardwise.runtime.tasks import Task, compiled, with_frees

# The number under which tasks find the frame.
FRAME = -2


@dataclass(eq=False, repr=False)
class Frame:
    """What the passes of one step share. Each microbatch has a copy of it for each chunk."""

    inputs: Mapping[str, Tensor]
    # This rank's shards of the parameters, and whole buffers.
    state: Mapping[str, Tensor]
    # Adds to a parameter's gradient. The second gives this rank's shard of the gradient, to be added to.
    deliver: Callable[[str, Tensor], None]
    gradient: Callable[[str], Tensor]
    # Whether a backward pass follows.
    keeps: bool
    compiles: bool = False
    seed: int = 0
    outputs: dict[int, Tensor] = field(default_factory=dict)
    seeds: dict[int, Tensor] = field(default_factory=dict)
    # Running totals, and what the first microbatch makes for all.
    lasting: dict[int, Any] = field(default_factory=dict)
    # What finishes each chunk's early gathers, and the last sums of gradients.
    gathering: dict[Schedule, Callable[[], None]] = field(default_factory=dict)
    unfinished: list[Callable[[], None]] = field(default_factory=list)

    microbatch: int = 0
    tensors: dict[int, Any] = field(default_factory=dict)
    # The bytes from and for the neighbouring chunks, in the pass that is running.
    arrived: Any = None
    leaving: Any = None

    def of(self, microbatch: int) -> Frame:
        return replace(self, microbatch=microbatch, tensors={}, seeds=dict(self.seeds))

    def finish(self) -> None:
        """Waits for the last sums of gradients, which run on while other chunks work."""
        while self.unfinished:
            self.unfinished.pop(0)()
        self.lasting.clear()


class Tasks(NamedTuple):
    body: list[Task]
    # These only finish collectives and hand over their results.
    tail: list[Task]
    # What they make for all microbatches.
    lasting: Collection[int]


class Schedule:
    """The passes of one chunk, for one graph and one shape of its inputs."""

    def __init__(
        self,
        steps: Sequence[Mapping[str, Any]],
        context: Context,
        microbatches: int,
        smaller: Sequence[int],
        messages: Sequence[int],
    ) -> None:
        """`messages` has the bytes of those to the chunk before and to the next, or 0 if there is none."""
        self.context, self._edges, self._messages = context, [0, *smaller, microbatches], messages
        self._forward = [Step.of(step) for step in steps if not step["is_backward"]]
        self._backward = [Step.of(step) for step in steps if step["is_backward"]]
        both = self._forward + self._backward
        self._kept = {own for step in self._backward for own in step.inputs}
        self._lasting = {own for step in both if step.when == "first" for own in step.outputs}
        self._lasting &= {own for step in both if step.when != "first" for own in step.inputs}
        # Inputs and buffers, which may be masks.
        self._loaded = {step.outputs[0] for step in both if step.action == "load"}
        self._passes: dict[object, Tasks] = {}
        self.parameters = [step.work["name"] for step in both if step.action == "parameter"]
        self.may_draw = any(kernels.may_draw(step.work["call"]) for step in self._forward if step.action == "forward")

    def gather_early(self, frame: Frame) -> None:
        """Starts now on what the first microbatch would make for all. In its turn, every later stage would wait."""
        if "early" not in self._passes:
            steps, needed = [], set(self._lasting)
            for step in reversed(self._forward):
                if not needed.isdisjoint(step.outputs):
                    steps.append(step)
                    needed.update(step.inputs)
            self._passes["early"] = self._tasks(steps[::-1], (), replace(frame, compiles=False))
        (body, tail, lasting), own = self._passes["early"], frame.of(0)
        self._run(body, own)
        frame.gathering[self] = partial(self._conclude, tail, lasting, own)

    def forward(self, frame: Frame, arrived: Tensor | None = None) -> Tensor | None:
        """Gives the message for the next chunk. The frame is left with what the backward pass needs, if one follows."""
        return self._pass(frame, arrived, is_backward=False)

    def backward(self, frame: Frame, arrived: Tensor | None = None) -> Tensor | None:
        """Starts from the frame's seeds too. Gives the message for the chunk before."""
        return self._pass(frame, arrived, is_backward=True)

    def _pass(self, frame: Frame, arrived: Tensor | None, is_backward: bool) -> Tensor | None:
        is_first, is_last = frame.microbatch == 0, frame.microbatch == self._edges[-1] - 1
        if conclude := frame.gathering.pop(self, None):
            conclude()
            is_first = False
        edge = bisect(self._edges, frame.microbatch)
        alike, seeded = range(*self._edges[edge - 1 : edge + 1]), frozenset(frame.seeds) if is_backward else None
        if (key := (is_first, is_last, alike, seeded, frame.keeps, frame.compiles)) not in self._passes:
            runs = {"each": True, "first": is_first, "last": is_last}
            steps = [own.within(alike) for own in (self._backward if is_backward else self._forward) if runs[own.when]]
            steps = steps if seeded is None else list(without_zero_gradients(steps, seeded))
            self._passes[key] = self._tasks(steps, self._kept if frame.keeps and not is_backward else (), frame)
        body, tail, lasting = self._passes[key]
        size = self._messages[not is_backward]
        # It is made when it is first written to. A gradient that nothing writes is zero.
        leaving = cache(partial(torch.zeros, size, dtype=torch.uint8, device=self.context.device))
        frame.arrived, frame.leaving = arrived, leaving
        frame.tensors.update(frame.lasting)
        self._run(body, frame)
        if is_backward and is_last:
            frame.unfinished.append(partial(self._run, tail, frame))
        else:
            self._conclude(tail, lasting, frame)
        frame.arrived, frame.leaving = None, None
        if is_backward and not is_last:
            frame.tensors.clear()
        return leaving() if size else None

    def _conclude(self, tail: list[Task], lasting: Collection[int], frame: Frame) -> None:
        self._run(tail, frame)
        frame.lasting.update({own: frame.tensors[own] for own in lasting})

    def _run(self, tasks: list[Task], frame: Frame) -> None:
        tensors, self.context.seed = frame.tensors, frame.seed
        tensors[ABSENT], tensors[FRAME] = None, frame
        try:
            with torch.no_grad(), torch.autocast(self.context.device.type, enabled=False):
                for task in tasks:
                    task.perform(tensors)
        finally:
            del tensors[FRAME]

    def _tasks(self, steps: list[Step], later: Collection[int], frame: Frame) -> Tasks:
        lasting = self._lasting.intersection(own for step in steps for own in step.outputs)
        kept = {*later, *self._lasting, ABSENT, FRAME}
        order = Overlap(without_casts_before_collectives(steps, kept))
        tasks = [self._varying_task(step, frame.keeps) for step in order.steps]
        body, tail = tasks[: order.tail], tasks[order.tail :]
        if frame.compiles:
            body = compiled(body, kept.union(*(task.inputs for task in tail)))
        with_frees(body + tail, kept)
        return Tasks(body, tail, lasting)

    def _varying_task(self, step: Step, keeps: bool) -> Task:
        first, works = self._task(step, keeps), dict(step.variants)
        if not works:
            return first

        @cache
        def task(microbatch: int) -> Task:
            return self._task(replace(step, work=works[microbatch]), keeps) if microbatch in works else first

        return Task(lambda frame, *given: task(frame.microbatch).run(*given), [FRAME, *first.inputs], first.outputs)

    def _task(self, step: Step, keeps: bool) -> Task:
        work, context, inputs, outputs = step.work, self.context, step.inputs, step.outputs
        device = context.device

        def on_frame(run: Callable[..., Sequence[Tensor] | None]) -> Task:
            return Task(lambda *given: run(*given) or (), [FRAME, *inputs], outputs)

        match step.action:
            case "forward":
                return kernels.forward(work["call"], context, inputs, outputs, keeps)
            case "backward":
                return kernels.backward(work["call"], context, inputs, outputs)
            case "tables":
                return Task(lookups.step(work, context), inputs, outputs)
            case "add":
                return Task(lambda *terms: [reduce(torch.add, terms)], inputs, outputs, is_pure=True)
            case "cast":
                dtype = DTYPES[work["dtype"]]
                cast = saturated if inputs[0] in self._loaded else Tensor.to
                return Task(lambda tensor: [cast(tensor, dtype)], inputs, outputs, is_pure=True)
            case "move" if not step.is_collective:
                return Task(moves.local_move(work), inputs, outputs, is_pure=True)
            case "move" | "sum" | "start":
                group = context.groups(work["axes"], step.background)
                start = moves.sum_in_place(group) if work["action"] == "sum" else moves.move(work, group)
                if step.action == "start":
                    return Task(lambda *tensors: [start(*tensors)], inputs, outputs)
                return Task(lambda *tensors: start(*tensors)(), inputs, outputs)
            case "finish":
                return Task(lambda finish: finish(), inputs, outputs)
            case "halo":
                return Task(moves.halo(work, context.groups(work["axes"], False)), inputs, outputs)
            case "constant":
                numbers = torch.tensor(
                    work["floats"] or work["integers"], dtype=torch.float64 if work["floats"] else None
                )
                constant = saturated(numbers, DTYPES[work["dtype"]]).to(device).view(work["shape"])
                return Task(lambda: [constant], inputs, outputs)
            case "load" if work["is_input"]:
                return on_frame(lambda frame: [frame.inputs[work["name"]].to(device)])
            case "load" | "parameter":
                return on_frame(lambda frame: [frame.state[work["name"]]])
            case "deal":
                regions = list(map(Region.of, work["regions"]))
                return Task(lambda whole: [[region.take(whole) for region in regions]], inputs, outputs)
            case "pick":
                return on_frame(lambda frame, shards: [shards[frame.microbatch]])
            case "accumulate":
                return on_frame(partial(_accumulate, work, outputs[0]))
            case "send":
                return on_frame(partial(_send, work["offset"]))
            case "receive":
                place = work["offset"], work["shape"], DTYPES[work["dtype"]]
                return on_frame(lambda frame: [_within(frame.arrived, *place)])
            case "emit":
                return on_frame(lambda frame, tensor: frame.outputs.update({work["output"]: tensor}))
            case "seed":
                return on_frame(lambda frame: [frame.seeds.pop(work["output"]).to(DTYPES[work["dtype"]])])
            case "deliver":
                return on_frame(lambda frame, gradient: frame.deliver(work["name"], gradient))
        raise AssertionError(f"no step does '{step.action}'")


def _accumulate(work: Mapping[str, Any], total: int, frame: Frame, term: Tensor) -> list[Tensor]:
    if total in frame.lasting:
        frame.lasting[total].add_(term)
    elif home := work["home"]:
        gradient = frame.gradient(home["name"])
        frame.lasting[total] = gradient.add_(term) if home["is_first"] else gradient.copy_(term)
    else:
        frame.lasting[total] = term.to(DTYPES[work["dtype"]], copy=True, memory_format=torch.contiguous_format)
    return [frame.lasting[total]]


def _within(message: Tensor, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return message.narrow(0, offset, math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def _send(offset: int, frame: Frame, tensor: Tensor) -> None:
    _within(frame.leaving(), offset, tensor.shape, tensor.dtype).copy_(tensor)
