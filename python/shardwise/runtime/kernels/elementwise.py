"""Operators that work on each element alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardwise.runtime.kernels.call import Call, Kernel, Saved, kernel, variant
from shardwise.runtime.region import saturated

aten = torch.ops.aten

# Those that are not here have their name in `torch` or `torch.nn.functional`.
UNARY: dict[str, Callable[..., Tensor]] = {
    "Identity": lambda x: x,
    "GeluTanh": partial(functional.gelu, approximate="tanh"),
    "HardSigmoid": lambda x, alpha, beta: (x * alpha + beta).clamp(0, 1),
    "LeakyRelu": lambda x, alpha: functional.leaky_relu(x, alpha),
    "ThresholdedRelu": lambda x, alpha: functional.threshold(x, alpha, 0),
    "Selu": lambda x, alpha, gamma: functional.elu(x, alpha) * gamma,
    "Shrink": lambda x, bias, **rest: torch.where(x.abs() > rest["lambda"], x - bias * x.sign(), 0),
    "Not": torch.logical_not,
    "BitwiseNot": torch.bitwise_not,
    "IsInf": lambda x, negative, positive: (x.isneginf() & negative) | (x.isposinf() & positive),
}

# From the output's gradient, the input and the output.
UNARY_GRADIENTS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "Identity": lambda g, x, y: g,
    "Neg": lambda g, x, y: -g,
    "Relu": lambda g, x, y: aten.threshold_backward(g, y, 0),
    "Sigmoid": lambda g, x, y: aten.sigmoid_backward(g, y),
    "Tanh": lambda g, x, y: aten.tanh_backward(g, y),
    "Exp": lambda g, x, y: g * y,
    "Silu": lambda g, x, y: aten.silu_backward(g, x),
    "Gelu": lambda g, x, y: aten.gelu_backward(g, x),
    "GeluTanh": lambda g, x, y: aten.gelu_backward(g, x, approximate="tanh"),
}

BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "DivNoNan": lambda a, b: torch.where(b == 0, 0, a / torch.where(b == 0, 1, b)),
    "FloorDiv": torch.floor_divide,
    "Mod": torch.remainder,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "PRelu": lambda a, b: torch.where(a > 0, a, a * b),
    "SigmoidCrossEntropy": lambda a, b: (1 - b) * a - functional.logsigmoid(a),
    "Equal": torch.eq,
    "NotEqual": torch.ne,
    "LessOrEqual": torch.le,
    "GreaterOrEqual": torch.ge,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "ShiftLeft": torch.bitwise_left_shift,
    "ShiftRight": torch.bitwise_right_shift,
}

# For each input, from the output's gradient, the inputs and the output.
BINARY_GRADIENTS: dict[str, list[Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]]] = {
    "Add": [lambda g, a, b, y: g, lambda g, a, b, y: g],
    "Sub": [lambda g, a, b, y: g, lambda g, a, b, y: -g],
    "Mul": [lambda g, a, b, y: g * b, lambda g, a, b, y: g * a],
    "Div": [lambda g, a, b, y: g / b, lambda g, a, b, y: -g * y / b],
}


def unary_function(name: str, attributes: Mapping[str, float], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    if name == "Clip":
        convert = float if dtype.is_floating_point else int
        bounds = {side: convert(bound) for side, bound in attributes.items() if abs(bound) != torch.inf}
        return lambda x: x.clamp(**bounds) if bounds else x
    function = UNARY.get(name) or getattr(torch, name.lower(), None) or getattr(functional, name.lower())
    return partial(function, **attributes)


@kernel("Unary")
def unary(call: Call) -> Kernel:
    name, attributes = variant(call.attributes)
    function = unary_function(name, attributes, call.output.dtype)
    if name not in UNARY_GRADIENTS:
        return Kernel(function)
    return Kernel(function, lambda saved, g: UNARY_GRADIENTS[name](g, *saved.inputs, *saved.outputs))


@kernel("Binary")
def binary(call: Call) -> Kernel:
    name, dtype = call.attributes, call.output.dtype
    function = BINARY.get(name) or getattr(torch, name.lower())

    def forward(a: Tensor, b: Tensor) -> Tensor:
        if dtype == torch.bool:
            return function(a, b)
        # A scalar keeps its precision, as a Python number does.
        return function(*(own if own.dim() == 0 and own.is_floating_point() else own.to(dtype) for own in (a, b)))

    def backward(saved: Saved, g: Tensor) -> list[Tensor | None]:
        return call.each_wanted(*(partial(own, g, *saved.inputs, *saved.outputs) for own in BINARY_GRADIENTS[name]))

    return Kernel(forward, backward if name in BINARY_GRADIENTS else None)


@kernel("Cast")
def cast(call: Call) -> Kernel:
    return Kernel(lambda x: x, lambda saved, g: g)


@kernel("Where")
def where(call: Call) -> Kernel:
    def backward(saved: Saved, g: Tensor) -> list[Tensor | None]:
        condition = saved.inputs[0].bool()
        return call.each_wanted(lambda: g, lambda: g.where(condition, 0), lambda: g.masked_fill(condition, 0))

    def forward(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.where(condition.bool(), saturated(a, call.output.dtype), saturated(b, call.output.dtype))

    return Kernel(forward, backward)


@kernel("Trilu")
def trilu(call: Call) -> Kernel:
    def forward(x: Tensor) -> Tensor:
        rows, columns = (call.output.region.positions(x.dim() - back, x.device) for back in (2, 1))
        diagonals = columns - rows[:, None]
        return x.masked_fill(diagonals < call["diagonal"] if call["upper"] else diagonals > call["diagonal"], 0)

    return Kernel(forward, lambda saved, g: forward(g))


@kernel("Range")
def counted(call: Call) -> Kernel:
    def forward() -> Tensor:
        positions = call.output.region.positions(0, call.device)
        if call.output.dtype.is_floating_point:
            return positions.double() * call["step"] + call["start"]
        return positions * int(call["step"]) + int(call["start"])

    return Kernel(forward)


@kernel("Fill")
def fill(call: Call) -> Kernel:
    def forward() -> Tensor:
        value = torch.full((), call["value"], dtype=torch.float64, device=call.device)
        return saturated(value, call.output.dtype).expand(call.output.shape)

    return Kernel(forward)
