"""A rank's steps as the planner gives them, and the order in which they really run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

# The number of a tensor that is not there.
ABSENT = -1


@dataclass(eq=False)
class Step:
    """Inputs and outputs are the numbers of local tensors. `crates/shardwise/src/run/step.rs` describes the work."""

    action: str
    work: Mapping[str, Any]
    inputs: list[int]
    outputs: list[int]
    background: bool = False
    when: str = "each"
    # The work of later microbatches, each with the first that it holds for.
    variants: Sequence[tuple[int, Mapping[str, Any]]] = ()

    @staticmethod
    def of(fields: Mapping[str, Any]) -> Step:
        inputs, outputs = ([ABSENT if own is None else own for own in fields[side]] for side in ("inputs", "outputs"))
        work, marks = fields["work"], (fields[key] for key in ("background", "when", "variants"))
        return Step(work["action"], work, inputs, outputs, *marks)

    def within(self, microbatches: range) -> Step:
        """As it is in the first of these, with the variants of the others."""
        if not self.variants:
            return self
        earlier = [self.work, *(work for start, work in self.variants if start <= microbatches.start)]
        return replace(self, work=earlier[-1], variants=[own for own in self.variants if own[0] in microbatches[1:]])

    @property
    def is_collective(self) -> bool:
        return self.action == "sum" or (self.action == "move" and self.work["kind"] not in ("slice", "zero"))


def without_casts_before_collectives(steps: list[Step], later: Collection[int]) -> list[Step]:
    """A message is cast as it is packed. `later` is what the next pass reads."""
    readers = Counter(own for step in steps if step.action != "wait" for own in step.inputs)
    packed = {own for step in steps if step.is_collective for own in step.inputs if own not in later}
    casts = {step.outputs[0]: step for step in steps if step.action == "cast"}
    sources = {own: step.inputs[0] for own, step in casts.items() if own in packed and readers[own] == 1}
    skipped = {casts[own] for own in sources}
    return [
        replace(step, inputs=[sources.get(own, own) for own in step.inputs]) if step.is_collective else step
        for step in steps
        if step not in skipped
    ]


def without_zero_gradients(steps: list[Step], seeded: Collection[int]) -> Iterator[Step]:
    """Leaves out the backward pass of the outputs that the loss does not depend on."""
    zeros: set[int] = set()
    for step in steps:
        if step.action == "seed" and step.work["output"] not in seeded:
            zeros.update(step.outputs)
        elif step.action == "wait" or zeros.isdisjoint(step.inputs):
            yield step
        elif (rest := _without(step, zeros)) is None:
            zeros.update(set(step.outputs) - {ABSENT})
        else:
            zeros.update(set(step.outputs) - set(rest.outputs))
            yield rest


def _without(step: Step, zeros: set[int]) -> Step | None:
    places = [at for at, own in enumerate(step.inputs) if own not in zeros]
    if step.action == "backward":
        inputs = [ABSENT if own in zeros else own for own in step.inputs]
        arriving = inputs[-1 - len(step.work["call"]["outputs"]) : -1]
        return replace(step, inputs=inputs) if set(arriving) != {ABSENT} else None
    if step.action == "tables":
        inputs = [ABSENT if own in zeros else own for own in step.inputs]
        return replace(step, inputs=inputs) if step.work["step"] == "scatter" and len(places) > 1 else None
    if not places:
        return None
    rest = replace(step, inputs=[step.inputs[at] for at in places])
    if step.action in ("move", "sum"):
        rest.outputs = [step.outputs[at] for at in places]
    if step.action == "move":
        rest.work = {**step.work, **{key: [step.work[key][at] for at in places] for key in ("cargo", "dtypes")}}
    return rest


class Overlap:
    """Splits each background collective into a `start` and a `finish`, as far apart as the steps allow.

    What merely carries its result further is put off with it. Once the next collective of its kind has started, it is
    finished all the same, so that few messages are ever held at once.
    """

    def __init__(self, steps: list[Step]) -> None:
        self.steps: list[Step] = []
        self._flying: list[Step] = []
        self._put_off: list[Step] = []
        self._writers: dict[int, Step] = {}
        for step in steps:
            if (step.background or step.action == "deliver") and not self._is_ready(step):
                self._put_off.append(step)
                self._writers.update(dict.fromkeys(step.outputs, step))
            else:
                self._wait_for(step.inputs)
                self._run(step)
        # The steps from this one on only see the last collectives to their end.
        self.tail = len(self.steps)
        while self._flying:
            self._finish(self._flying[0])

    def _is_ready(self, step: Step) -> bool:
        return not any(own in self._writers for own in step.inputs)

    def _wait_for(self, tensors: list[int]) -> None:
        for own in tensors:
            while writer := self._writers.get(own):
                if writer in self._flying:
                    self._finish(writer)
                else:
                    self._wait_for(writer.inputs)

    def _run(self, step: Step) -> None:
        if step.is_collective and step.background:
            self._start(step)
        elif step.action != "wait":
            self.steps.append(step)
            self._written(step)

    def _start(self, step: Step) -> None:
        self.steps.append(replace(step, action="start", outputs=step.outputs[:1]))
        self._writers.update(dict.fromkeys(step.outputs, step))
        awaited = {own for later in self._put_off for own in later.inputs}
        alike = [
            own for own in self._flying if all(own.work.get(key) == step.work.get(key) for key in ("kind", "axes"))
        ]
        self._flying.append(step)
        for earlier in alike:
            if earlier in self._flying and not awaited.isdisjoint(earlier.outputs):
                self._finish(earlier)

    def _finish(self, step: Step) -> None:
        self._flying.remove(step)
        self.steps.append(replace(step, action="finish", inputs=step.outputs[:1]))
        self._written(step)

    def _written(self, step: Step) -> None:
        awaited = [own for own in step.outputs if self._writers.pop(own, None)]
        while awaited and (ready := next(filter(self._is_ready, self._put_off), None)):
            self._put_off.remove(ready)
            self._run(ready)
