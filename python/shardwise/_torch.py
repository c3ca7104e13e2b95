"""Every use that we make of PyTorch's private modules."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.utils._python_dispatch import _disable_current_modes

__all__ = ["FakeTensor", "FakeTensorMode"]


@contextmanager
def plain_modes() -> Iterator[None]:
    """Leaves the caller's fake tensors, autocast, default device and `no_grad` behind."""
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch._C._DisableAutocast(),
        torch.device("cpu") if torch.get_default_device().type != "cpu" else nullcontext(),
    ):
        yield


@contextmanager
def without_extras() -> Iterator[None]:
    """Export need not keep stack traces, nor write its graph out as Python after each pass."""
    with mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True), _use_lazy_graph_module(True):
        yield


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Two things that change no result and do not export: looking whether a mask is causal, and checkpointing."""
    with (
        mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", lambda _, hint=None, size=None: bool(hint)),
        mock.patch("torch.utils.checkpoint.CheckpointFunction.apply", lambda run, _, *inputs: run(*inputs)),
    ):
        yield


@contextmanager
def noting_branches(conditions: list[Any]) -> Iterator[None]:
    """Collects what the model's own code finds true of its sizes. Export forgets all that holds for 2 and more."""
    decide = torch.SymBool.__bool__

    def noted(condition: torch.SymBool) -> bool:
        holds = decide(condition)
        if not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            conditions.append(condition.node.expr if holds else sympy.Not(condition.node.expr))
        return holds

    with mock.patch.object(torch.SymBool, "__bool__", noted):
        yield


def unite(size: int | torch.SymInt, other: int | torch.SymInt) -> None:
    """Gives two sizes one symbol, if both have one and they are equal in the example."""
    if isinstance(size, torch.SymInt) and isinstance(other, torch.SymInt) and size.node.hint == other.node.hint:
        torch._check(size == other)


def guards(program: torch.export.ExportedProgram, branches: list[Any]) -> list[str]:
    """What the sizes must satisfy for the program to be right, as SymPy writes it."""
    values = (node.meta.get("val") for node in program.graph.find_nodes(op="placeholder"))
    sizes: Iterator[Any] = (size for value in values if isinstance(value, torch.Tensor) for size in value.shape)
    shapes = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    if shapes is None:
        return []
    asserted = [check.expr for check in shapes.deferred_runtime_asserts.get(None, [])]
    conditions = map(shapes.replace, [*(guard.expr for guard in shapes.guards), *asserted, *branches])
    return sorted({sympy.srepr(condition) for condition in conditions if condition is not sympy.true})


def serialised(program: torch.export.ExportedProgram) -> bytes:
    """The program as a `.pt2` file holds it, without the checks and the tensors that take most of the time."""
    from torch._export.serde import serialize

    graph = serialize.GraphModuleSerializer(program.graph_signature, []).serialize(program.graph_module)
    ranges = serialize.serialize_range_constraints(program.range_constraints)
    return serialize._to_json_bytes({"graph_module": graph, "range_constraints": ranges})


def custom_function(node: Any) -> type | None:
    """The `autograd.Function` behind a node of the backward graph, unless it belongs to a `torch.library` operator."""
    function = getattr(node, "_forward_cls", None)
    return None if function is None or function.__name__.startswith("GeneratedBackwardFor") else function


def has_backward_hooks(holder: torch.nn.Module | torch.Tensor) -> bool:
    kinds = ("_backward_hooks", "_backward_pre_hooks", "_post_accumulate_grad_hooks")
    return any(getattr(holder, kind, None) for kind in kinds)


def has_global_backward_hooks() -> bool:
    return bool(torch.nn.modules.module._global_backward_hooks or torch.nn.modules.module._global_backward_pre_hooks)


def global_forward_hooks() -> list[Any]:
    hooks = torch.nn.modules.module
    return [*hooks._global_forward_pre_hooks.values(), *hooks._global_forward_hooks.values()]


def written_arguments(operator: Any) -> list[str]:
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else []
    return [argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write]


def call_original(call: str, inputs: Sequence[torch.Tensor], device: torch.device | str) -> list[torch.Tensor]:
    """Runs an operator that has no rule of ours, from the `call` that the importer kept. Its inputs do not change."""
    original = json.loads(call)
    namespace, name, overload = original["target"].split(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    arguments = {name: _decoded(value, inputs, device) for name, value in original["arguments"].items()}
    written = [name for name in written_arguments(operator) if isinstance(arguments.get(name), torch.Tensor)]
    arguments |= {name: arguments[name].clone() for name in written}
    results = operator(**arguments)
    flat = torch.utils._pytree.tree_leaves(results)
    return [result for result in flat if isinstance(result, torch.Tensor)]


def _decoded(value: Any, inputs: Sequence[torch.Tensor], device: torch.device | str) -> Any:
    if isinstance(value, list):
        return [_decoded(item, inputs, device) for item in value]
    if not isinstance(value, dict):
        return value
    from torch._export.serde import serialize

    ((kind, code),) = value.items()
    readers: dict[str, Any] = {
        "input": inputs.__getitem__,
        "float": float,
        "device": lambda _: torch.device(device),
        "dtype": serialize._SERIALIZE_TO_TORCH_DTYPE.get,
        "layout": serialize._SERIALIZE_TO_TORCH_LAYOUT.get,
        "memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT.get,
    }
    return readers[kind](code)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Does not wait for a GPU."""
    torch._assert_async(condition, message)


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def strided_shard(dimension: int, stretches: int) -> Any:
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dimension, split_factor=stretches)


def wrap_total_norm(wrapped: Any) -> None:
    """Replaces the function by which `clip_grad_norm_` finds its norm, however that was imported."""
    clipping = torch.nn.utils.clip_grad
    clipping._get_total_norm = torch.nn.utils.get_total_norm = wrapped(clipping._get_total_norm)


def release_sent_gradients(schedule: Any) -> None:
    """An interleaved schedule holds every gradient that it has sent until its end. This one lets go of each once it has
    an activation that the receiver sent after using it, so the wait never blocks.

    PyTorch's own `max_outstanding_sends` searches the whole schedule for every send.
    """
    orders, rank = schedule.pipeline_order_with_comms, schedule.rank
    waits = {
        (own.stage_index, own.microbatch_index): own
        for own in orders[rank]
        if own.computation_type.name == "WAIT_SEND_B"
    }
    used: list[Any] = []
    proven: dict[tuple[str, int, int], list[Any]] = {}
    for action in orders[(rank - 1) % len(orders)]:
        ours = (action.stage_index + 1, action.microbatch_index)
        if action.computation_type.name == "FULL_BACKWARD" and ours in waits:
            used.append(waits[ours])
        elif action.computation_type.name == "SEND_F":
            proven[("FORWARD", *ours)], used = used, []
    moved = {wait for own in proven.values() for wait in own}
    orders[rank] = [
        own
        for action in orders[rank]
        if action not in moved
        for own in (
            action,
            *proven.get((action.computation_type.name, action.stage_index, action.microbatch_index), ()),
        )
    ]


def drop_forward_hooks(module: torch.nn.Module) -> None:
    """They are a part of its captured graph."""
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()


def without_storage(kind: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that handles every operator itself."""
    return torch.Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype, device=device)


def written_argument(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    arguments = operator._schema.arguments
    given = {argument.name: value for argument, value in zip(arguments, args, strict=False)} | kwargs
    return next(map(given.get, written_arguments(operator)), None)


def mapped(kind: type, function: Any, value: Any) -> Any:
    """`value` with `function` applied to each instance of `kind` in its containers."""
    return torch.utils._pytree.tree_map_only(kind, function, value)


def traced(function: Any, *inputs: Any) -> torch.fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake")(*inputs)
