"""Compares the cut program with the eager module, with all ranks as threads of this process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwise import _native
from shardwise.capture import Capture, Loss, split
from shardwise.capture.outputs import named_outputs
from shardwise.capture.snapshot import without_caches
from shardwise.errors import BadInputError, MismatchError
from shardwise.planning import Plan, plan, random_plan
from shardwise.runtime.groups import Groups
from shardwise.runtime.kernels import Context, draws
from shardwise.runtime.pipeline import Stage, in_turn
from shardwise.runtime.region import Region
from shardwise.runtime.schedule import Frame
from shardwise.runtime.slots import slots
from shardwise.runtime.stages import devices, rows
from shardwise.runtime.threads import on_every_rank

MOST_RANKS = 64
# Only a random plan is sure to try a declared rule's every cut.
RANDOM_PLANS, WITH_RULES = 2, 24
TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-6}


@dataclass(frozen=True)
class Verdict:
    """Errors are shares of the largest element of their tensor."""

    plans: int
    tensors: int
    largest_error: float
    # False if dropout made it compare in eval mode.
    training: bool


class Reference(NamedTuple):
    outputs: dict[str, Tensor]
    # The gradients that arrive at the outputs, and those of the parameters.
    seeds: dict[str, Tensor]
    gradients: dict[str, Tensor]


def verify(
    model: nn.Module,
    batch: Any,
    *,
    cluster: str | os.PathLike[str],
    loss: Loss | None = None,
    random: int | None = None,
    seed: int = 0,
    tolerance: float | None = None,
    **options: Any,
) -> Verdict:
    """Runs the chosen plan and `random` random ones, and raises `MismatchError` unless each gives the module's loss,
    or else its outputs, and its gradients. It needs no `torchrun`, and leaves the module as it was.

    `options` are those of `shardwise.plan`.
    """
    state = {name: slot.get().detach() for name, slot in slots(model).items()}
    dtypes = {tensor.dtype for name, tensor in model.named_parameters()}
    if any(tensor.device.type != "cpu" for tensor in state.values()) or not dtypes <= TOLERANCES.keys():
        raise BadInputError("verify runs the module itself: give a small one with fp32 or fp64 weights on the CPU")
    if options.setdefault("precision", "fp32") != "fp32":
        raise BadInputError("verify compares in the module's own precision; leave precision= out")
    tolerance = tolerance or max(map(TOLERANCES.__getitem__, dtypes), default=TOLERANCES[torch.float32])
    count = (WITH_RULES if options.get("rules") else RANDOM_PLANS) if random is None else random
    chosen = plan(model, batch, cluster=cluster, loss=loss, **options)
    if devices(chosen) > MOST_RANKS:
        raise BadInputError(f"verify runs every rank in this process, so give a cluster of at most {MOST_RANKS}")
    assert chosen.capture is not None
    capture, modes = chosen.capture, {own: own.training for own in model.modules()}
    inputs = capture.inputs(*split(batch))
    shapes = {name: tuple(tensor.shape) for name, tensor in inputs.items()}
    graph_of = partial(capture.graph, shapes, loss_only=not chosen.job.inference)
    try:
        if model.training == chosen.job.inference:
            model.train(not chosen.job.inference)
        graph = graph_of(training=model.training)
        if _is_random(chosen, graph):
            graph = graph_of(training=model.eval().training)
        if _is_random(chosen, graph):
            raise BadInputError("the module draws random numbers even in eval mode, so there is nothing to compare")
        reference, training = _eager(capture, graph, inputs, state, seed), model.training
    finally:
        for module, mode in modes.items():
            module.training = mode
    errors = compare(chosen, graph, inputs, state, reference, tolerance, "the chosen plan")
    for number in range(seed, seed + count):
        drawn = random_plan(model, batch, cluster=cluster, loss=loss, seed=number, capture=capture, **options)
        errors += compare(drawn, graph, inputs, state, reference, tolerance, f"the random plan of seed {number}")
    return Verdict(1 + count, len(reference.outputs) + len(reference.gradients), max(errors), training)


def _is_random(chosen: Plan, graph: _native.Graph) -> bool:
    ranks = (_native.Rank(chosen.native, rank, devices(chosen)) for rank in rows(chosen)[0])
    steps = (step for rank in ranks for step in rank.steps(graph, [])["steps"])
    return any(draws(step["work"]["call"]) for step in steps if "call" in step["work"])


def _eager(
    capture: Capture, graph: _native.Graph, inputs: Mapping[str, Tensor], state: Mapping[str, Tensor], seed: int
) -> Reference:
    module = capture.module
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    trained = {name: own for name, own in module.named_parameters() if own.requires_grad}
    try:
        with torch.enable_grad(), without_caches(module):
            outputs = named_outputs(*capture.example.call(module, capture.loss, inputs), capture.loss is not None)[0]
            outputs = {name: outputs[name] for name in graph.outputs}
        generator = torch.Generator().manual_seed(seed)
        seeds = {
            name: torch.randn(own.shape, generator=generator, dtype=own.dtype) if own.dim() else torch.ones_like(own)
            for name, own in outputs.items()
            if own.requires_grad
        }
        ends, leaves = [outputs[name] for name in seeds], list(trained.values())
        found = torch.autograd.grad(ends, leaves, list(seeds.values()), allow_unused=True) if seeds else ()
        updates = {name: module.get_buffer(name).clone() for name in graph.updates if name in buffers}
    finally:
        with torch.no_grad():
            for name, before in buffers.items():
                state[name].copy_(before)
                module.get_buffer(name).copy_(before)
    gradients = {name: own.to_dense() for name, own in zip(trained, found, strict=False) if own is not None}
    return Reference({name: own.detach() for name, own in outputs.items()} | updates, seeds, gradients)


def compare(
    own: Plan,
    graph: _native.Graph,
    inputs: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    reference: Reference,
    tolerance: float,
    title: str,
) -> list[float]:
    """The error of each tensor on each device of a stage's mesh. One thread plays that device in all the stages."""
    assert own.capture is not None
    capture, planned, names = own.capture, own.capture.planned(), [*graph.outputs, *graph.updates]
    largest = max((float(it.abs().max()) for it in reference.gradients.values() if it.numel()), default=0)

    def run(number: int, groups: Groups) -> list[tuple[float, str]]:
        ranks = [_native.Rank(own.native, rank, devices(own)) for rank in rows(own)[number]]
        context = Context(torch.device("cpu"), groups)
        stages = [Stage(rank.steps(graph, []), context) for rank in ranks]
        stored, first = ranks[0].parameters(planned), stages[0]
        regions = {name: Region.of(fields["placed"]["region"]) for name, fields in stored.items()}
        shown = {name: Region.of(it["placed"]["region"]) for name, it in zip(names, first.outputs, strict=True)}
        read = {name for stage in stages for name in (*stage.parameters, *stage.buffers)}
        whole = {name: state[name] if name in state else capture.constant(name) for name in read}
        shards = {name: regions[name].take(tensor) if name in regions else tensor for name, tensor in whole.items()}
        seeds = {names.index(name): shown[name].take(seed) for name, seed in reference.seeds.items()}
        terms: list[dict[str, Tensor]] = [{} for _ in stages]
        frames = [_frame(inputs, shards, seeds, gradients, bool(first.trained)) for gradients in terms]
        turns = enumerate(islice(cycle(zip(stages, frames, strict=True)), len(first.chunks)))
        in_turn([(stage.chunks[at], frame) for at, (stage, frame) in turns], first.microbatches)
        for frame in frames:
            frame.finish()
        if context.complaint:
            raise BadInputError(context.complaint)
        results = {names[at]: output for frame in frames for at, output in frame.outputs.items()}
        errors = [(_error(results[name], shown[name], due, 0), f"`{name}`") for name, due in reference.outputs.items()]
        if own.job.inference:
            return errors
        for name, due in reference.gradients.items():
            if not stored.get(name, {}).get("is_frozen"):
                region = regions.get(name) or Region.all(tuple(due.shape))
                given = (term.to_dense() for it in terms if (term := it.get(name)) is not None)
                found = sum(given, due.new_zeros(region.shape))
                # A gradient that is zero but for rounding, such as a key bias's, has no scale of its own.
                errors.append((_error(found, region, due, largest / 100), f"the gradient of `{name}`"))
        return errors

    errors = [error for rank in on_every_rank(own.mesh, run) for error in rank]
    if wrong := next(((error, what) for error, what in errors if not error <= tolerance), None):
        declared = {it.kind for it in own.operators if "." in it.kind and any(it.cuts)}
        hint = f". Check the rule declared for {', '.join(sorted(declared))}, which it cuts" if declared else ""
        raise MismatchError(
            f"under {title}, on the mesh {'x'.join(map(str, own.mesh))}, {wrong[1]} differs from the eager module's by "
            f"{wrong[0]:.2g} of its size{hint}"
        )
    return [error for error, _ in errors]


def _frame(
    inputs: Mapping[str, Tensor],
    shards: Mapping[str, Tensor],
    seeds: dict[int, Tensor],
    gradients: dict[str, Tensor],
    keeps: bool,
) -> Frame:
    def gradient(name: str) -> Tensor:
        return gradients.setdefault(name, shards[name].new_zeros(shards[name].shape))

    def deliver(name: str, term: Tensor) -> None:
        gradients[name] = gradients[name] + term if name in gradients else term

    return Frame(inputs, shards, deliver, gradient, keeps, seeds=seeds)


def _error(shard: Tensor, region: Region, due: Tensor, least_scale: float) -> float:
    found, own = shard.double(), region.take(due).double()
    differences = (found - own).abs().masked_fill((found == own) | (found.isnan() & own.isnan()), 0)
    if not differences.numel():
        return 0.0
    scale = float(due.double().nan_to_num(0, 0, 0).abs().max())
    return float(differences.max()) / (max(scale, least_scale) or 1)
