"""A step's microbatches through the chunks: in turn on one stage, and under PyTorch's schedules on several."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise.runtime.kernels import Context
from shardwise.runtime.schedule import Frame, Schedule


class Stage:
    """What one rank does for one graph and one shape of its inputs. `run/step.rs` describes the fields."""

    def __init__(self, fields: Mapping[str, Any], context: Context) -> None:
        self.context, self.microbatches, self.outputs = context, fields["microbatches"], fields["outputs"]
        self.trained, self.buffers, self.groups = fields["trained"], fields["buffers"], fields["groups"]
        self.messages: list[int] = [0, *fields["messages"], 0]
        steps: dict[int, list[Mapping[str, Any]]] = {}
        for step in fields["steps"]:
            steps.setdefault(step["chunk"], []).append(step)
        self.chunks = [
            Schedule(
                steps.get(chunk, []), context, self.microbatches, fields["smaller"], self.messages[chunk : chunk + 2]
            )
            for chunk in range(len(fields["messages"]) + 1)
        ]
        self.parameters = [name for chunk in self.chunks for name in chunk.parameters]


def in_turn(chunks: Sequence[tuple[Schedule, Frame]], microbatches: int) -> None:
    """Takes each microbatch through all the chunks, and back."""
    for microbatch in range(microbatches):
        turns, message = [(chunk, frame.of(microbatch)) for chunk, frame in chunks], None
        for chunk, frame in turns:
            message = chunk.forward(frame, message)
        for chunk, frame in reversed(turns):
            message = chunk.backward(frame, message) if frame.keeps else None


class Pipeline:
    """A stage under a schedule of `torch.distributed.pipelining`, which holds for one shape of the batch."""

    def __init__(self, stage: Stage, group: Any, trains: bool) -> None:
        from torch.distributed import pipelining

        # The stages use different groups, and every rank must take part in making each.
        for axes, is_background in stage.groups:
            stage.context.groups(axes, is_background)
        self.device, self.microbatches, count = stage.context.device, stage.microbatches, len(stage.chunks)
        messages = [_as_floats(torch.empty(size, dtype=torch.uint8, device="meta")) for size in stage.messages[1:-1]]
        ends = [torch.empty((), device="meta"), *messages, torch.empty((), device="meta")]
        ends = [own.requires_grad_(trains) for own in ends]
        self.own = stage.chunks[group.rank() :: group.size()]
        self.chunks = [
            pipelining.PipelineStage(
                _Chunk(stage.chunks[at]), at, count, self.device, ends[at], ends[at + 1], group=group
            )
            for at in range(group.rank(), count, group.size())
        ]
        # The graph is the global batch's, so its gradients are divided by the global count already.
        options: dict[str, Any] = {"loss_fn": (lambda end, _: end) if trains else None, "scale_grads": False}
        self.schedule: Any
        if len(self.chunks) > 1:
            self.schedule = pipelining.ScheduleInterleaved1F1B(self.chunks, self.microbatches, **options)  # type: ignore[arg-type]
            _torch.release_sent_gradients(self.schedule)
        else:
            kind = pipelining.ScheduleGPipe if self.microbatches < count else pipelining.Schedule1F1B
            self.schedule = kind(self.chunks[0], self.microbatches, **options)

    def run(self, frame: Frame) -> None:
        start, numbers = torch.zeros((), device=self.device), range(self.microbatches)
        for own in self.own:
            own.gather_early(frame)
        try:
            self.schedule.step(
                arg_mbs=[(start,) for _ in numbers],
                kwarg_mbs=[{"frame": frame, "microbatch": number} for number in numbers],
                target_mbs=[start for _ in numbers],
                return_outputs=False,
            )
        except RuntimeError as error:
            # PyTorch hides a chunk's error, such as running out of memory, behind a list of its arguments.
            raise error.__cause__ or error from None
        for chunk in self.chunks:
            chunk.clear_runtime_states()


def _as_floats(message: Tensor) -> Tensor:
    """Autograd hands on only what could have a gradient. It never looks at the numbers."""
    return message.view(torch.float32)


class _Chunk(nn.Module):
    """From the message that arrives to the one that leaves. The ends of the pipeline have a scalar in its place."""

    def __init__(self, schedule: Schedule) -> None:
        super().__init__()
        self.schedule = schedule

    def __call__(self, arrived: Tensor, frame: Frame, microbatch: int) -> Tensor:
        """No hook is called, since this is none of the user's modules."""
        leaving = _Turn.apply(arrived.new_empty(0, requires_grad=True), arrived, self.schedule, frame.of(microbatch))
        if not frame.keeps and arrived.dim():
            # With no backward pass to come, the stage would hold every microbatch's message to the end.
            arrived.data = arrived.new_empty(0)
        return leaving


class _Turn(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _anchor: Tensor, arrived: Tensor, schedule: Schedule, frame: Frame) -> Tensor:
        context.turn = schedule, frame
        leaving = schedule.forward(frame, arrived.detach().view(-1).view(torch.uint8))
        return arrived.new_zeros(()) if leaving is None else _as_floats(leaving).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor | None, None, None]:
        schedule, frame = context.turn
        leaving = schedule.backward(frame, gradients[0].view(-1).view(torch.uint8))
        return None, None if leaving is None else _as_floats(leaving), None, None
