"""A digest of what a module's forward pass depends on: its attributes, its code, and whatever that code names.

The user's own code is followed wherever it leads. Installed code counts by its version and its files, and is looked
through only for things that were patched into it. Anything whose state cannot be read gives no digest at all.
"""

import dis
import hashlib
import os
import sys
from collections.abc import Mapping
from functools import cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...), torch.dtype, torch.device)
_BASIC = sys.stdlib_module_names | {"torch", "numpy", "typing_extensions", "shardwise"}
# Beyond this many objects, an export is quicker.
_MOST = 1_000_000
_SMALL = 1024
# These differ from process to process: transformers keeps a `hash` of a config, and diffusers a set's order.
_UNSTABLE_KEYS = ("_original_object_hash", "_use_default_values")

Parts = tuple[str, list[Any]]


class _Unreadable(Exception):
    pass


def digest(*values: Any) -> str | None:
    hashed, pending = hashlib.sha256(), [(value, False) for value in values]
    # It keeps the objects alive, so that no other takes their identity.
    seen: dict[int, tuple[int, Any]] = {}
    while pending:
        value, is_installed = pending.pop()
        if type(value) in _ATOMS:
            label = repr(value)
        elif id(value) in seen:
            label = f"@{seen[id(value)][0]}"
        else:
            # Whether equal tuples are one object differs from process to process.
            if type(value) not in (tuple, frozenset):
                seen[id(value)] = (len(seen), value)
            if type(value) is FunctionType or issubclass(type(value), type):
                is_installed = _is_installed(_home(value))
            try:
                label, parts = _parts(value, is_installed)
            except _Unreadable:
                return None
            label = f"{label}/{len(parts)}"
            pending += [(part, is_installed) for part in parts]
        hashed.update(label.encode(errors="replace") + b"\0")
        if len(seen) > _MOST:
            return None
    return hashed.hexdigest()


def _parts(value: Any, is_installed: bool) -> Parts:
    """What kind of thing it is, and what it is made of."""
    kind = type(value)
    if kind in (list, tuple):
        return kind.__name__, list(value)
    if kind in (set, frozenset):
        return "set", sorted(value, key=lambda item: repr(item) if type(item) in _ATOMS else str(type(item)))
    if issubclass(kind, dict) and _is_basic(kind.__module__):
        return "dict", [part for entry in value.items() if entry[0] not in _UNSTABLE_KEYS for part in entry]
    if issubclass(kind, torch.nn.Module):
        return _module(value)
    if issubclass(kind, ModuleType):
        return f"module {value.__name__} {_release(value.__name__)}", []
    if issubclass(kind, type):
        return _class(value, is_installed)
    if kind is FunctionType:
        return _function(value, is_installed)
    if kind is CodeType:
        return value.co_code.hex(), [value.co_consts, value.co_names, value.co_varnames]
    if kind is MethodType:
        return "method", [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod, property):
        return kind.__name__, [value.fget if kind is property else value.__func__]
    if issubclass(kind, torch.Tensor):
        has_values = kind in (torch.Tensor, torch.nn.Parameter) and not value.is_meta and value.numel() <= _SMALL
        return f"{value.dtype} {tuple(value.shape)} {value.requires_grad}", [value.tolist() if has_values else None]
    return _object(value, is_installed)


def _module(module: torch.nn.Module) -> Parts:
    parts: list[Any] = [type(module)]
    for key, value in vars(module).items():
        if key.startswith("_forward_") and isinstance(value, dict):
            # Hooks are numbered in the order in which the process made them.
            value = list(value.values())
        if not (key.startswith("_") and "hooks" in key and not value):
            parts += [key, value]
    return "nn.Module", parts


def _class(kind: type, is_installed: bool) -> Parts:
    name, home = f"class {kind.__module__}.{kind.__qualname__} {_release(kind.__module__)}", _home(kind)
    if _is_basic(home):
        methods = [(key, it) for key, it in vars(kind).items() if type(it) is FunctionType]
        return name, [it for key, it in methods if key in ("forward", "__call__") or not _is_installed(_home(it))]
    members = vars(kind).items()
    if is_installed:
        is_layer = issubclass(kind, torch.nn.Module) and "forward" in vars(kind) and home in sys.modules
        neighbours = vars(sys.modules[home]).items() if is_layer else {}.items()
        # Private values are what it has looked up and kept.
        settings = [it for key, it in [*members, *neighbours] if type(it) in _ATOMS and not key.startswith("_")]
        code = [function for _, it in [*members, *neighbours] for function in _code_in(it)]
        return name, [*kind.__bases__, *settings, *code]
    bookkeeping = ("__dict__", "__weakref__", "__doc__", "_abc_impl", "__slotnames__", "__annotations__")
    return name, [*kind.__bases__, *(entry for entry in members if entry[0] not in bookkeeping)]


def _function(function: FunctionType, is_installed: bool) -> Parts:
    cells = [_content(cell) for cell in function.__closure__ or ()]
    if is_installed:
        name = f"{_home(function)}.{function.__code__.co_name} {function.__code__.co_firstlineno}"
        return f"{name} {_release(_home(function))}", [it for it in cells if _is_carried(it)]
    codes = _nested(function.__code__)
    names = list(dict.fromkeys(name for code in codes for name in code.co_names))
    reached = [function.__globals__[name] for name in names if name in function.__globals__] + cells
    for code in codes:
        imported = [it.argval for it in dis.get_instructions(code) if it.opname == "IMPORT_NAME"]
        if not all(map(_is_basic, imported)):
            raise _Unreadable
        if {"environ", "getenv"} & set(code.co_names):
            reached.append(dict(os.environ))
    visited = set()
    # The list grows as Python modules yield their members.
    for value in reached:
        if issubclass(type(value), ModuleType) and id(value) not in visited:
            visited.add(id(value))
            members = [vars(value)[name] for name in names if name in vars(value)]
            is_basic = _is_basic(value.__name__)
            reached += [it for it in members if not is_basic or issubclass(type(it), FunctionType | ModuleType)]
    return "function", [function.__code__, function.__defaults__, function.__kwdefaults__, *reached]


def _object(value: Any, is_installed: bool) -> Parts:
    kind = type(value)
    if kind is BuiltinFunctionType or kind.__module__.startswith(("torch._ops", "typing", "logging")):
        return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", "")), [kind]
    if "__wrapped__" in getattr(value, "__dict__", ()):
        return "wrapper", [kind, vars(value)["__wrapped__"]]
    try:
        # How `pickle` takes an object apart.
        recipe = value.__reduce_ex__(4)
    except Exception:
        if is_installed or _is_basic(kind.__module__):
            return "opaque", [kind]
        raise _Unreadable from None
    if isinstance(recipe, str):
        return recipe, [kind]
    parts = [list(part) if hasattr(part, "__next__") else part for part in recipe[1:]]
    # The fourth is a mapping's entries.
    return "object", [kind, *parts[:3], *(dict(entries or ()) for entries in parts[3:4]), *parts[4:]]


def _code_in(value: Any) -> list[Any]:
    """The value if it is a function or the user's own, or else the functions that it holds as a registry."""
    kind = type(value)
    if kind in (FunctionType, partial) or not _is_installed(_home(value if issubclass(kind, type) else kind)):
        return [value]
    is_registry = issubclass(kind, Mapping) and hasattr(value, "__dict__")
    tables = [*vars(value).values(), *vars(kind).values()] if is_registry else [value]
    return [it for table in tables if type(table) is dict for it in table.values() if type(it) is FunctionType]


def _is_carried(value: Any) -> bool:
    """Whether something in the closure of an installed function may be the user's choice."""
    return type(value) in (*_ATOMS, FunctionType, MethodType, partial, tuple) or issubclass(
        type(value), torch.nn.Module
    )


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(inner for it in code.co_consts if isinstance(it, CodeType) for inner in _nested(it))]


def _home(value: Any) -> str:
    """The Python module that defines a function or a class. A wrapper's `__module__` is that of what it wraps."""
    return str(value.__globals__.get("__name__") if type(value) is FunctionType else value.__module__)


def _is_basic(module: str) -> bool:
    return module.partition(".")[0] in _BASIC


def _attribute(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _is_installed(module: str) -> bool:
    return _is_basic(module) or "-packages" in (_attribute(module.partition(".")[0], "__file__") or "")


@cache
def _release(module: str) -> str:
    """People do edit installed files, so their times count too."""
    path = _attribute(module, "__file__") if _is_installed(module) and not _is_basic(module) else None
    edited = os.stat(path).st_mtime_ns if path and os.path.exists(path) else None
    return f"{getattr(sys.modules.get(module.partition('.')[0]), '__version__', None)} {edited}"
