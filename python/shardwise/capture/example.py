"""The example batch: its structure, and the types and sizes of its tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from shardwise.capture import tree
from shardwise.errors import BadInputError, CaptureError

Shapes = dict[str, tuple[int, ...]]
Loss = Callable[..., torch.Tensor]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def split(batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch as positional and keyword arguments."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    if isinstance(batch, tuple | list | torch.Tensor):
        return ((batch,) if isinstance(batch, torch.Tensor) else tuple(batch)), {}
    raise BadInputError(f"the batch is a {type(batch).__name__}; give a tuple or a dict of tensors")


@dataclass(frozen=True)
class Example:
    """Every field is plain JSON, since the plan file keeps it."""

    # The names of the positional parameters of the module's `forward`.
    parameters: list[str]
    # The batch's entries by name, how many of them came by position, and those that only the loss function reads.
    arguments: tree.Tree
    positional: int
    for_loss: list[str]
    # The entries that the loss function takes after the output. None stands for the whole batch.
    loss_arguments: list[str | None] | None
    # The tensors, in order.
    names: list[str]
    dtypes: dict[str, str]
    shapes: dict[str, list[int]]
    # For each dimension of each tensor, its name if it may shrink.
    size_names: dict[str, list[str | None]]

    @staticmethod
    def of(module: torch.nn.Module, batch: Any, loss: Loss | None, dims: Mapping[str, int]) -> Example:
        args, kwargs = split(batch)
        signature = inspect.signature(module.forward).parameters
        kinds = {parameter.kind for parameter in signature.values()}
        parameters = [name for name, parameter in signature.items() if parameter.kind in _POSITIONAL]
        wanted = _wanted(loss) if loss else []
        if args and wanted == ["target"]:
            parameters = parameters[: len(args) - 1]
        entries = _named(parameters, args, kwargs)
        if args:
            is_open = inspect.Parameter.VAR_POSITIONAL in kinds
            surplus = list(entries)[len(args) - (wanted == ["target"]) if is_open else len(parameters) :]
            loss_arguments = [list(entries)[-1] if name == "target" else None for name in wanted]
        else:
            is_open = inspect.Parameter.VAR_KEYWORD in kinds
            surplus = [name for name in entries if name not in signature and (name in wanted or not is_open)]
            loss_arguments = [name if name in entries else None for name in wanted]
        if surplus and not wanted:
            raise CaptureError(
                f"the batch has `{surplus[0]}`, which {type(module).__name__}.forward does not take; if it is for the "
                "loss, give loss=lambda output, batch: ..."
            )
        if loss_arguments.count(None) > 1:
            raise BadInputError(f"the loss function takes {', '.join(wanted)}, but the batch has {', '.join(entries)}")
        tensors: dict[str, torch.Tensor] = {}
        arguments = tree.flatten(entries, "", tensors)
        if not tensors:
            raise BadInputError("the batch holds no tensor")
        shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
        size_names = _size_names(tensors)
        return Example(
            parameters,
            arguments,
            len(args),
            surplus,
            loss_arguments if loss else None,
            list(tensors),
            {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()},
            _resized(shapes, size_names, dims),
            size_names,
        )

    def tensors(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """A call's tensors by name. It may leave out what only the loss function reads."""
        tensors: dict[str, torch.Tensor] = {}
        entries = _named(self.parameters, args, kwargs)
        due = [[name, it] for name, it in self.arguments["entries"] if name in entries or name not in self.for_loss]
        difference = tree.difference({**self.arguments, "entries": due}, tree.flatten(entries, "", tensors), "")
        for name, tensor in tensors.items():
            if not difference and tensor.dtype != getattr(torch, self.dtypes[name]):
                difference = f"`{name}` has type {tensor.dtype}, but in the example it had torch.{self.dtypes[name]}"
            if not difference and tensor.dim() != len(self.shapes[name]):
                difference = f"`{name}` has shape {list(tensor.shape)}, but in the example it had {self.shapes[name]}"
            if not difference and tensor.requires_grad and torch.is_grad_enabled():
                difference = f"`{name}` requires a gradient, but only parameters get one; detach it"
        if difference:
            raise BadInputError(f"this call differs from the one that was planned: {difference}")
        return tensors

    def completed(self, shapes: Mapping[str, tuple[int, ...]]) -> Shapes:
        """Checks the shapes against the upper bounds. Tensors that are left out follow the others."""
        sizes: dict[str | None, int] = {}
        for name, shape in shapes.items():
            # A jagged feature may have no ids.
            is_empty = 0 in shape and (len(shape) > 1 or all(0 in other for other in shapes.values()))
            if is_empty or any(size > most for size, most in zip(shape, self.shapes[name], strict=True)):
                cure = "give no empty tensor" if is_empty else "plan with the largest batch that you will use"
                raise BadInputError(
                    f"`{name}` has shape {list(shape)}, but the plan is for at most {self.shapes[name]}: {cure}"
                )
            sizes = dict(zip(self.size_names[name], shape, strict=True)) | sizes
        others = _resized(self.shapes, self.size_names, {name: size for name, size in sizes.items() if name and size})
        return {name: tuple(shapes.get(name, others[name])) for name in self.names}

    def call(self, module: torch.nn.Module, loss: Loss | None, tensors: Mapping[str, torch.Tensor]) -> tuple[Any, Any]:
        """The module's output, and what the loss function makes of it."""
        entries = tree.build(self.arguments, tensors)
        # Hugging Face's cache serves generation, and does not export.
        taken = [(name, name != "use_cache" and it) for name, it in entries.items() if name not in self.for_loss]
        output = module(*(value for _, value in taken[: self.positional]), **dict(taken[self.positional :]))
        if loss is None:
            return output, None
        batch = tuple(entries.values()) if self.positional else entries
        return output, loss(output, *(batch if name is None else entries[name] for name in self.loss_arguments or []))


def _wanted(loss: Loss) -> list[str]:
    """The parameters of a loss function after the first."""
    parameters = inspect.signature(loss.forward if isinstance(loss, torch.nn.Module) else loss).parameters.values()
    later = [it for it in parameters if it.kind in _POSITIONAL][1:]
    return [it.name for it in later if it.default is it.empty or it.name == "batch"]


def _named(parameters: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    entries = {parameters[at] if at < len(parameters) else f"arg{at}": value for at, value in enumerate(args)}
    if twice := entries.keys() & kwargs.keys():
        raise BadInputError(f"`{min(twice)}` is given both by position and by name")
    return entries | dict(kwargs)


def _size_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[str | None]]:
    """Equal sizes share a name: `batch`, `batch2` and so on in first dimensions, and `seq`, `seq2` in sequences."""
    batches = list(dict.fromkeys(tensor.shape[0] for tensor in tensors.values() if tensor.dim()))
    is_sequence = [it.dim() == 3 or (it.dim() == 2 and not it.is_floating_point()) for it in tensors.values()]
    lengths = list(dict.fromkeys(it.shape[1] for it, holds in zip(tensors.values(), is_sequence, strict=True) if holds))

    def name(tensor: torch.Tensor, dimension: int) -> str | None:
        stem, known = ("seq", lengths) if dimension else ("batch", batches)
        size = tensor.shape[dimension]
        is_feature = tensor.is_floating_point() and (tensor.dim(), dimension) in ((3, 2), (4, 1))
        if size not in known or (is_feature and dimension):
            return None
        return stem + (str(known.index(size) + 1) if known.index(size) else "")

    return {key: [name(tensor, at) for at in range(tensor.dim())] for key, tensor in tensors.items()}


def _resized(
    shapes: dict[str, list[int]], size_names: dict[str, list[str | None]], dims: Mapping[str, int]
) -> dict[str, list[int]]:
    known = list(dict.fromkeys(name for names in size_names.values() for name in names if name))
    for name, size in dims.items():
        if name not in known:
            raise BadInputError(f"the batch has no size `{name}`, only {', '.join(f'`{it}`' for it in known)}")
        if size < 1:
            raise BadInputError(f"the size `{name}` is {size}; give it a positive value")
    return {
        key: [dims.get(name or "", size) for name, size in zip(size_names[key], shape, strict=True)]
        for key, shape in shapes.items()
    }
