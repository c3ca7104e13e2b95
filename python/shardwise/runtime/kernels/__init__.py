"""Each operator on local shards, as ATen operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwise.errors import BadInputError
from shardwise.runtime.kernels import (
    attention,
    drawn,
    elementwise,
    experts,
    index,
    linear,
    loss,
    norm,
    reduction,
    shape,
    window,
)
from shardwise.runtime.kernels.call import KERNELS, Call, Context, Kernel, Operand, Saved, variant
from shardwise.runtime.kernels.tape import listed, taped
from shardwise.runtime.region import saturated
from shardwise.runtime.tasks import Task

__all__ = [
    "Context",
    "attention",
    "backward",
    "drawn",
    "elementwise",
    "experts",
    "forward",
    "index",
    "linear",
    "loss",
    "may_draw",
    "norm",
    "reduction",
    "shape",
    "window",
]


def draws(fields: Mapping[str, Any]) -> bool:
    kind, attributes = variant(fields["op"])
    return kind in ("Dropout", "Random") or (kind == "Attention" and attributes["dropout"] is not None)


def may_draw(fields: Mapping[str, Any]) -> bool:
    return draws(fields) or variant(fields["op"])[0] in ("Opaque", "Declared")


def _kernel(call: Call, keeps: bool) -> tuple[Kernel, bool]:
    """The kernel, and whether it is pure."""
    if call.kind not in KERNELS:
        raise BadInputError(f"'{call.name}' is a {call.kind}, which can be planned and verified but not run on PyTorch")
    if call.group is None and not any(output.region.elements for output in call.outputs):
        nothing = Kernel(lambda *_: list(map(call.zeros, call.outputs)), lambda *_: [None] * len(call.inputs))
        return nothing, True
    kernel, is_pure = (
        KERNELS[call.kind](call),
        call.group is None and call.kind != "Unique" and not may_draw(call.fields),
    )
    if kernel.backward is None and keeps:
        return taped(kernel, call), False
    if prepare := kernel.prepare:
        return Kernel(lambda *inputs: kernel.forward(*prepare(*inputs))), is_pure
    return kernel, is_pure and kernel.is_static


def _typed(tensor: Tensor | None, operand: Operand, call: Call) -> Tensor:
    if tensor is None:
        return call.zeros(operand)
    return tensor if tensor.dtype == operand.dtype else tensor.to(operand.dtype)


def forward(fields: Mapping[str, Any], context: Context, inputs: list[int], outputs: list[int], keeps: bool) -> Task:
    # An operator that will run again has no place for what else it leaves.
    keeps = keeps and len(outputs) > len(fields["outputs"])
    call = Call(fields, context, keeps)
    count, dtype = len(call.outputs), call.output.dtype
    if (
        fields["on_demand"]
        and count == 1
        and dtype == torch.bfloat16
        and all(own.dtype != dtype for own in call.inputs)
    ):
        # Masks and angles are worked out in fp32, and narrowed only at the end.
        wide = forward(
            {**fields, "outputs": [{**fields["outputs"][0], "dtype": "F32"}]}, context, inputs, outputs, keeps
        )
        return replace(wide, run=lambda *operands: [saturated(wide.run(*operands)[0], dtype)])
    kernel, is_pure = _kernel(call, keeps)

    def run(*operands: Tensor) -> list[Any]:
        results = listed(kernel.forward(*operands))
        typed: list[Any] = [_typed(result, own, call) for result, own in zip(results, call.outputs, strict=False)]
        return [*typed, results[count:]] if keeps else typed

    return Task(run, inputs, outputs if keeps else outputs[:count], is_pure)


def backward(fields: Mapping[str, Any], context: Context, inputs: list[int], outputs: list[int]) -> Task:
    call = Call(fields, context)
    kernel, is_pure = _kernel(call, keeps=True)
    differentiate, first_output = kernel.backward, len(call.inputs)
    first_gradient = first_output + len(call.outputs)
    assert differentiate is not None

    def run(*given: Any) -> Sequence[Tensor | None]:
        saved = Saved(given[:first_output], given[first_output:first_gradient], given[-1])
        gradients = zip(listed(differentiate(saved, *given[first_gradient:-1])), call.inputs, strict=True)
        return [_typed(gradient, own, call) if own.gradient else None for gradient, own in gradients]

    return Task(run, inputs, outputs, is_pure)
