"""Names a module's outputs, and finds its loss among them."""

from typing import Any

import torch

from shardwise.capture import tree
from shardwise.errors import CaptureError


def named_outputs(output: Any, loss: Any, has_loss: bool) -> tuple[dict[str, torch.Tensor], tree.Tree, dict[str, str]]:
    """The tensors by the graph's names, the structure of `output`, and the names that differ from those in it."""
    outputs: dict[str, torch.Tensor] = {}
    result = tree.flatten(output, "", outputs, "output")
    if has_loss and not (isinstance(loss, torch.Tensor) and _is_scalar(loss)):
        got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise CaptureError(f"the loss function must return a float scalar, but it returned {got}")
    names = {"loss": "output.loss"} if has_loss else _loss_name(outputs)
    renamed = {names.get(name, name): tensor for name, tensor in outputs.items()}
    return ({"loss": loss} if has_loss else {}) | renamed, result, names


def _is_scalar(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 and tensor.is_floating_point()


def _loss_name(outputs: dict[str, torch.Tensor]) -> dict[str, str]:
    """The loss is the scalar of that name, or else one that comes first in a tuple, or else the only scalar."""
    scalars = [name for name, tensor in outputs.items() if _is_scalar(tensor)]
    if "loss" in outputs:
        return {} if "loss" in scalars else {"loss": "output.loss"}
    if len(scalars) > 1 and scalars[0] != "output.0":
        raise CaptureError(f"the module returns the scalars {', '.join(scalars)}; say which is the loss with loss=")
    return dict.fromkeys(scalars[:1], "loss")
