"""The places in a module at which its parameters and buffers are replaced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwise.errors import BadInputError

_REPLACED = "_shardwise_replaced"


class Slot:
    """A parameter or a buffer, and every attribute that refers to it. It goes by the first of their names."""

    def __init__(self, tensor: Tensor) -> None:
        self.names: list[str] = []
        self.homes: list[tuple[nn.Module, str]] = []
        self.is_parameter = isinstance(tensor, nn.Parameter)

    def get(self) -> Any:
        return getattr(*self.homes[0])

    def set(self, tensor: Tensor | None) -> None:
        for module, attribute in self.homes:
            setattr(module, attribute, tensor)


def slots(root: nn.Module) -> dict[str, Slot]:
    found: dict[int, Slot] = {}
    for path, module in root.named_modules(remove_duplicate=False):
        tables = (
            table(recurse=False, remove_duplicate=False) for table in (module.named_parameters, module.named_buffers)
        )
        for attribute, tensor in (entry for table in tables for entry in table):
            slot = found.setdefault(id(tensor), Slot(tensor))
            slot.names.append(f"{path}.{attribute}".lstrip("."))
            slot.homes.append((module, attribute))
    return {slot.names[0]: slot for slot in found.values()}


def mark_replaced(parameter: nn.Parameter) -> None:
    setattr(parameter, _REPLACED, True)


def _refuse_replaced(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if any(hasattr(parameter, _REPLACED) for group in optimizer.param_groups for parameter in group["params"][:1]):
        raise BadInputError("this optimizer has the parameters from before shardwise.parallelize; make it afterwards")


register_optimizer_step_pre_hook(_refuse_replaced)
