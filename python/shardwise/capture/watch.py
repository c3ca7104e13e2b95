"""Finds what a forward pass does that its exported graph would silently lose."""

import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy
import torch

from shardwise import _torch
from shardwise.capture.snapshot import copied
from shardwise.capture.tree import tensors_in
from shardwise.errors import CaptureError

_HOOKS = (torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook)
_BELOW = (torch.Tensor.__lt__, torch.Tensor.lt, torch.lt)
_DATA: Any = torch.Tensor.data
_DIFFERENTIATES = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)


class Calls(torch.overrides.TorchFunctionMode):
    """Sees each call of PyTorch. It keeps all tensors on one device, since the runtime places them."""

    def __init__(self) -> None:
        super().__init__()
        self.draw: torch.Tensor | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOOKS:
            raise CaptureError("the forward pass registers a gradient hook, which a captured graph would never call")
        if func in _DIFFERENTIATES:
            raise CaptureError(f"the forward pass calls `{func.__name__}`, but gradients cannot be a part of a graph")
        # Layers are dropped by `if torch.rand([]) < rate`, which is a branch on data unless the rate is 0.
        if func in _BELOW and args[0] is self.draw and isinstance(args[1], int | float) and args[1] <= 0:
            return False
        # Export takes `.data` for a constant.
        if func == _DATA.__get__:
            return args[0].detach()
        if func == _DATA.__set__:
            raise CaptureError("the forward pass assigns to `.data`, which a graph cannot do; use `copy_` on a buffer")
        if kwargs and isinstance(kwargs.get("out"), torch.Tensor):
            return kwargs["out"].copy_(func(*args, **{key: it for key, it in kwargs.items() if key != "out"}))
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to:
            args = ["cpu" if isinstance(it, str | torch.device) else it for it in args]
        result = func(*args, **{key: "cpu" if key == "device" else it for key, it in (kwargs or {}).items()})
        if func is torch.rand and result.dim() == 0:
            self.draw = result
        return result


class Reads(torch.overrides.TorchFunctionMode):
    """Follows which tensors depend on some first ones, and refuses to read those that an earlier call left behind."""

    def __init__(self, first: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.dependent = {id(tensor): tensor for tensor in first}
        self.left: dict[int, str] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        read = list(tensors_in(args[:1] if name in ("to", "type_as") else (args, kwargs)))
        if name.startswith("new_") or name.endswith("_like") or not any(id(it) in self.dependent for it in read):
            return result
        made = {id(tensor): tensor for tensor in tensors_in(result)}
        for tensor in read if made else ():
            if id(tensor) in self.left and id(tensor) in self.dependent:
                raise CaptureError(
                    f"the forward pass keeps `{self.left[id(tensor)]}` for the next one, which a graph cannot do; make "
                    "it a buffer of a fixed shape, and give it detached values"
                )
        self.dependent |= made
        return result


def check_backward(outputs: Iterable[torch.Tensor]) -> None:
    """Export keeps the forward of an `autograd.Function`, and differentiates that in place of its backward."""
    pending = [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if function := _torch.custom_function(node):
            raise CaptureError(
                f"{function.__qualname__} is a custom autograd.Function, whose backward an export loses; write it with "
                "plain operators and detach(), or as a torch.library.custom_op with register_autograd"
            )
        leaf = getattr(node, "variable", None)
        if leaf is not None and not isinstance(leaf, _torch.FakeTensor):
            raise CaptureError(
                f"a tensor of shape {list(leaf.shape)} needs a gradient, but is read as no parameter of the module; "
                "register it as one, and reach it through the module"
            )
        fresh = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        seen |= fresh
        pending += fresh


class Effects:
    """What a forward pass changes in Python, which happens once under export and never in the graph."""

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        self.before = [(f"{path}.".lstrip("."), module, copied(vars(module))) for path, module in modules.items()]
        self.draws = _python_draws()

    def settle(self) -> dict[str, Any]:
        """Turns assignments to buffers into writes. Gives the other attributes that hold new numbers or tensors."""
        if _python_draws() != self.draws:
            raise CaptureError("the forward pass draws from `random` or NumPy, which would freeze; draw with torch")
        changed = {}
        for path, module, before in self.before:
            for key, new in module._buffers.items():
                old = before["_buffers"].get(key)
                if new is not old and _can_hold(old, new):
                    module._buffers[key] = old.copy_(new)
                elif new is not old:
                    changed[path + key] = new
            for key, new in vars(module).items():
                old = before.get(key)
                if isinstance(old, bool) and new is not old:
                    raise changing(path + key)
                is_number = isinstance(old, int | float) and isinstance(new, int | float)
                if (is_number and new != old) or (key != "_buffers" and _identities(new) - _identities(old)):
                    changed[path + key] = new
        return changed

    def undo(self) -> None:
        for _, module, before in self.before:
            vars(module).clear()
            vars(module).update(before)


def changing(name: str) -> CaptureError:
    return CaptureError(f"the forward pass changes `{name}`, which a graph cannot do; make it a buffer")


def _identities(value: Any) -> set[int]:
    return set(map(id, tensors_in(value)))


def _can_hold(old: torch.Tensor | None, new: torch.Tensor | None) -> bool:
    if old is None or new is None or new.requires_grad or new.dtype != old.dtype:
        return False
    return all(isinstance(size, int) for size in new.shape) and new.shape == old.shape


def _python_draws() -> tuple[Any, ...]:
    state: Any = numpy.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]
