"""One rank's forward and backward passes of a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardwise import _native, _torch
from shardwise.capture import Capture, split
from shardwise.errors import BadInputError
from shardwise.runtime import world
from shardwise.runtime.kernels import Context
from shardwise.runtime.local import whole_shape
from shardwise.runtime.pipeline import Pipeline, Stage, in_turn
from shardwise.runtime.placed import Placed
from shardwise.runtime.region import DTYPES
from shardwise.runtime.schedule import Frame
from shardwise.runtime.slots import Slot
from shardwise.runtime.stages import Stages
from shardwise.runtime.state import whole
from shardwise.runtime.table_shard import PlacedTable

if TYPE_CHECKING:
    from shardwise.planning import Plan

# Schedules are kept for this many shapes of the batch.
SHAPES = 64
DIFFERENT_BATCHES = (
    "the ranks were given different batches, are in different modes, or another refused its batch. Give every rank the "
    "same global batch, or the tensors that plan.local(batch) returns, as they are"
)


class Prepared(NamedTuple):
    graph: _native.Graph
    stage: Stage
    outputs: list[Placed]
    # With a backward pass and without.
    pipelines: dict[bool, Pipeline]


class Pass(NamedTuple):
    prepared: Prepared
    frame: Frame


class Runner:
    def __init__(
        self,
        capture: Capture,
        rank: _native.Rank,
        slots: Mapping[str, Slot],
        placed: Mapping[str, Placed],
        stages: Stages,
        context: Context,
        plan: Plan,
    ) -> None:
        """`slots` are those that this stage stores."""
        self.capture, self.rank, self.slots, self.placed, self.context = capture, rank, slots, placed, context
        self.module, self.is_inference, self.compiles = capture.module, plan.job.inference, False
        self.stages, self.microbatches = stages, plan.pipeline.microbatches
        self.has_experts = plan.model.get("imbalance") is not None
        self.frozen = [slot for slot in slots.values() if slot.is_parameter and not slot.get().requires_grad]
        self.prepare = lru_cache(SHAPES)(self._prepare)
        self.constants: dict[str, Tensor] = {}
        # Held from the start of a step, so that a step that fits also fits when gradients accumulate.
        self.gradient_room: dict[str, Tensor] = {}

    def _prepare(
        self, shapes: tuple[tuple[str, tuple[int, ...]], ...], local: tuple[str, ...], loss_only: bool, _modes: object
    ) -> Prepared:
        graph = self.capture.graph(dict(shapes), training=self.module.training, loss_only=loss_only)
        if loss_only and graph.outputs != ["loss"]:
            raise BadInputError("the model returns no loss: give it labels, or give shardwise.plan a loss= function")
        stage = Stage(self.rank.steps(graph, list(local)), self.context)
        return Prepared(graph, stage, [Placed.of(output["placed"], self.stages.mesh) for output in stage.outputs], {})

    def begin(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], loss_only: bool, compiles: bool) -> Pass:
        claim: list[object] = [self.capture.modes(), torch.is_grad_enabled()]
        with world.together(claim, DIFFERENT_BATCHES):
            inputs = dict(sorted(self.capture.inputs(args, kwargs).items()))
            shapes = tuple((name, whole_shape(tensor) or tuple(tensor.shape)) for name, tensor in inputs.items())
            local = tuple(name for name, tensor in inputs.items() if whole_shape(tensor))
            claim += [shapes, *(world.sample(tensor) for name, tensor in inputs.items() if name not in local)]
            prepared = self.prepare(shapes, local, loss_only, claim[0])
            if torch.is_grad_enabled() and (thawed := [own for own in self.frozen if own.get().requires_grad]):
                raise BadInputError(f"`{thawed[0].names[0]}` is frozen in the plan; to train it, plan again")
            stage = prepared.stage
            trained = list(filter(self.stages.stores, stage.trained))
            if hooked := [name for name in trained if _torch.has_backward_hooks(self.slots[name].get())]:
                raise BadInputError(f"`{hooked[0]}` has a gradient hook, which would never be called; use its .grad")
        # Taken now, since a later pass may replace a buffer that this one's backward pass reads.
        state = {name: self._state(name) for name in (*stage.parameters, *stage.buffers)}
        keeps = torch.is_grad_enabled() and bool(stage.trained)
        for name in trained if keeps else ():
            is_sparse = getattr(self.placed[name], "is_sparse", False)
            if self.slots[name].get().grad is None and name not in self.gradient_room and not is_sparse:
                self.gradient_room[name] = torch.empty_like(self._state(name))
        # A stage cannot tell whether another draws.
        seed = world.shared_seed() if self.stages.count > 1 or stage.chunks[0].may_draw else 0
        return Pass(
            prepared, Frame(inputs, state, self._deliver, self._gradient, keeps, compiles or self.compiles, seed)
        )

    @torch.no_grad()
    def _state(self, name: str) -> Tensor:
        if (slot := self.slots.get(name)) is not None:
            return slot.get().to_local() if slot.is_parameter else slot.get().detach()
        if name not in self.constants:
            with torch.inference_mode(False):
                self.constants[name] = world.from_first_rank(self.capture.constant(name), self.context.device)
        return self.constants[name]

    def forward(self, own: Pass) -> list[Tensor]:
        own.prepared.stage.chunks[0].forward(own.frame)
        return self._outputs(own)

    def _outputs(self, own: Pass) -> list[Tensor]:
        """This rank's shards of the module's outputs, whichever stage gave them. Its buffers are updated."""
        complaint, self.context.complaint = self.context.complaint, None
        if self.has_experts and (complaint := world.any_complaint(complaint)):
            raise BadInputError(f"{complaint}. If this was a step, its gradients lack that token: zero them")
        (graph, stage, placed, _), results = own.prepared, []
        for at, (fields, layout) in enumerate(zip(stage.outputs, placed, strict=True)):
            if fields["stage"] == self.stages.own:
                shard = own.frame.outputs.pop(at)
            else:
                shard = torch.empty(layout.region.shape, dtype=DTYPES[fields["dtype"]], device=self.context.device)
            results.append(self.stages.spread(shard, fields["stage"]))
        count = len(graph.outputs)
        with torch.inference_mode(False), torch.no_grad():
            for name, shard, layout in zip(graph.updates, results[count:], placed[count:], strict=True):
                value = whole(layout.wrap(shard)) if layout.is_cut else shard
                if name in self.slots:
                    buffer = self.slots[name].get()
                    buffer.data = value.to(buffer.dtype, copy=True)
                else:
                    self.constants[name] = value.clone()
                    self.capture.constant(name).copy_(value)
        return results[:count]

    def backward(self, own: Pass, gradients: Sequence[Tensor | None]) -> None:
        own.frame.seeds = {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}
        own.prepared.stage.chunks[0].backward(own.frame)
        own.frame.finish()
        own.frame.tensors.clear()

    @torch.no_grad()
    def _gradient(self, name: str) -> Tensor:
        """This rank's shard of `.grad`. That of a parameter that has been frozen since is thrown away."""
        parameter, room = self.slots[name].get(), self.gradient_room.pop(name, None)
        if parameter.grad is not None and parameter.requires_grad:
            return parameter.grad.to_local()
        room = torch.zeros_like(parameter.to_local()) if room is None else room.zero_()
        if parameter.requires_grad:
            parameter.grad = self.placed[name].wrap(room)
        return room

    def _deliver(self, name: str, gradient: Tensor) -> None:
        parameter, room = self.slots[name].get(), self.gradient_room.pop(name, None)
        if isinstance(table := self.placed[name], PlacedTable):
            table.deliver(parameter, gradient, room)
        elif parameter.grad is not None and parameter.requires_grad:
            parameter.grad.to_local().add_(gradient)
        elif parameter.requires_grad:
            room = torch.empty_like(parameter.to_local()) if room is None else room
            parameter.grad = self.placed[name].wrap(room.copy_(gradient))

    def step(self, batch: Any, compiles: bool) -> Tensor:
        if self.is_inference:
            raise BadInputError("the plan is for inference; to train, plan again without inference=True")
        own = self.begin(*split(batch), loss_only=True, compiles=compiles)
        (_, stage, placed, pipelines), frame = own
        if torch.is_grad_enabled() and not stage.trained:
            raise BadInputError("the loss depends on no parameter that requires a gradient")
        frame.seeds = {0: torch.ones(placed[0].region.shape, device=self.context.device)}
        if self.stages.count == 1:
            in_turn([(stage.chunks[0], frame)], stage.microbatches)
            frame.finish()
            return self._outputs(own)[0]
        if frame.keeps not in pipelines:
            pipelines[frame.keeps] = Pipeline(stage, self.stages.group, frame.keeps)
        tied = self.stages.shared(stage.trained if frame.keeps else ())
        for name in tied:
            # What is there already is equal on these stages, and their sum must have it once.
            if self.stages.storing(name)[0] != self.stages.own:
                self._gradient(name).zero_()
        pipelines[frame.keeps].run(frame)
        frame.finish()
        for name in tied:
            self.stages.pool(name, self._gradient(name))
        return self._outputs(own)[0]

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], compiles: bool) -> Any:
        if self.stages.count > 1 or self.microbatches > 1:
            raise BadInputError(
                f"the plan has stages={self.stages.count} and microbatches={self.microbatches}, so the model cannot be "
                "called: use model.step(batch), or plan with stages=1, microbatches=1"
            )
        own = self.begin(args, kwargs, loss_only=False, compiles=compiles)
        graph, _, placed, _ = own.prepared
        if own.frame.keeps:
            shards = _Differentiable.apply(torch.empty(0, requires_grad=True), self, own)
        else:
            shards = self.forward(own)
        outputs = (
            layout.wrap(shard.contiguous()) if layout.is_cut else shard
            for shard, layout in zip(shards, placed, strict=False)
        )
        return self.capture.result(dict(zip(graph.outputs, outputs, strict=True)), training=self.module.training)


class _Differentiable(torch.autograd.Function):
    """The whole module as one node. Its backward pass writes the parameters' gradients itself, as they arrive."""

    @staticmethod
    def forward(context: Any, _anchor: Tensor, runner: Runner, own: Pass) -> tuple[Tensor, ...]:
        # Scalars are copied, since users divide a loss in place.
        outputs = [output.detach() if output.dim() else output.clone() for output in runner.forward(own)]
        pairs = zip(outputs, own.prepared.stage.outputs, strict=False)
        context.mark_non_differentiable(*(output for output, fields in pairs if not fields["has_gradient"]))
        parameters = (runner.slots[name].get() for name in own.prepared.stage.trained)
        inputs = (tensor for tensor in own.frame.inputs.values() if not tensor.is_inference())
        context.save_for_backward(*(output for output in outputs if output.dim()), *parameters, *inputs)
        context.set_materialize_grads(False)
        context.pending = [(runner, own)]
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[None, None, None]:
        if not context.pending or torch.is_grad_enabled():
            raise BadInputError(
                "a parallel module has one backward pass for each forward pass, and no second derivative"
            )
        # Reading them makes autograd check that none has been changed in place.
        _ = context.saved_tensors
        runner, own = context.pending.pop()
        pairs = zip(gradients, own.prepared.stage.outputs, strict=False)
        runner.backward(own, [gradient if fields["has_gradient"] else None for gradient, fields in pairs])
        return None, None, None
