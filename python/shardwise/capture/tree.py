"""Nested arguments and results as JSON, in which a name stands for each tensor."""

import dataclasses
import importlib
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

import torch

from shardwise.errors import CaptureError

Tree = Any

# Classes that were defined inside a function cannot be found by name.
_seen: dict[str, type] = {}


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def flatten(value: Any, name: str, tensors: dict[str, torch.Tensor], unnamed: str = "input") -> Tree:
    """Adds the tensors in `value` to `tensors`, under `name` and their path in it."""
    if isinstance(value, torch.Tensor):
        name = name if name[:1].isidentifier() else f"{unnamed}.{name}".rstrip(".")
        tensors[name] = value
        return {"tensor": name}
    if value is None or isinstance(value, bool | int | str):
        return {"value": value}
    if isinstance(value, float):
        return {"float": repr(value)}
    if isinstance(value, Mapping):
        entries = list(value.items())
    elif isinstance(value, tuple | list):
        entries = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value):
        entries = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        raise CaptureError(
            f"`{name or unnamed}` is a {type(value).__name__}, but only tensors, numbers, text and None can be "
            "captured, alone or in tuples, lists, dicts and dataclasses"
        )
    kind = f"{type(value).__module__}:{type(value).__qualname__}"
    _seen[kind] = type(value)
    children = [[key, flatten(item, f"{name}.{key}".lstrip("."), tensors, unnamed)] for key, item in entries]
    return {"class": kind, "entries": children}


def build(tree: Tree, tensors: Mapping[str, torch.Tensor]) -> Any:
    """The inverse of `flatten`. Tensors that are missing become None."""
    if "tensor" in tree:
        return tensors.get(tree["tensor"])
    if "class" not in tree:
        return float(tree["float"]) if "float" in tree else tree["value"]
    kind, entries = _class(tree["class"]), {key: build(child, tensors) for key, child in tree["entries"]}
    if issubclass(kind, Mapping):
        return kind(**entries) if hasattr(kind, "__dataclass_fields__") else _filled(kind, entries)
    if issubclass(kind, tuple | list):
        return kind(**entries) if hasattr(kind, "_fields") else kind(entries.values())
    value: Any = object.__new__(kind)
    for field, item in entries.items():
        object.__setattr__(value, field, item)
    return value


def difference(example: Tree, given: Tree, name: str) -> str | None:
    """The first place at which two trees differ, whatever kinds of container they use."""
    if "class" in example and "class" in given:
        old, new = dict(example["entries"]), dict(given["entries"])
        absent = {"value": None}
        found = (difference(old.get(key, absent), new.get(key, absent), f"{name}.{key}") for key in old | new)
        return next(filter(None, found), None)
    if example == given:
        return None
    return f"`{name.lstrip('.')}` is {_described(given)}, but in the example it was {_described(example)}"


def _described(tree: Tree) -> str:
    if "class" in tree:
        return f"a {tree['class'].rpartition(':')[2]}"
    value = "a tensor" if "tensor" in tree else tree.get("float") or repr(tree["value"])
    return "absent" if tree == {"value": None} else value


def _filled(kind: Any, entries: dict[Any, Any]) -> Any:
    mapping = kind()
    mapping.update(entries)
    return mapping


def _class(kind: str) -> Any:
    module, _, path = kind.partition(":")
    return _seen.get(kind) or reduce(getattr, path.split("."), importlib.import_module(module))


def is_portable(tree: Tree) -> bool:
    """Whether another process can find its classes."""
    return "class" not in tree or ("<" not in tree["class"] and all(is_portable(it) for _, it in tree["entries"]))
