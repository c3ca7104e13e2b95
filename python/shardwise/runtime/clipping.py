"""Makes PyTorch's norm of many tensors, by which it clips gradients, that of all the stages.

A rank has only its stage's parameters. Each stage would clip by its own norm, and tied copies would drift apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwise import _torch
from shardwise.runtime.stages import AXIS

# The parameters that an earlier stage stores too, and counts.
_copies: WeakValueDictionary[int, nn.Parameter] = WeakValueDictionary()


def count_all_stages(copies: Iterable[nn.Parameter], device: torch.device) -> None:
    _copies.update({id(own): own for own in copies})
    _install(device)


@cache
def _install(device: torch.device) -> None:
    _torch.wrap_total_norm(lambda usual: partial(_total_norm, usual, device))


def _is_of_stage(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and (tensor.device_mesh.mesh_dim_names or [""])[0].startswith(AXIS)


@torch.no_grad()
def _total_norm(
    usual: Callable[..., Tensor],
    device: torch.device,
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    *rest: Any,
    **named: Any,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    # A stage that has no gradient must take part all the same.
    if not dist.is_initialized() or (tensors and not any(map(_is_of_stage, tensors))):
        return usual(tensors, norm_type, error_if_nonfinite, *rest, **named)
    counted_before = {id(own) for copy in _copies.values() for own in (copy, copy.grad)}
    own = [tensor for tensor in tensors if id(tensor) not in counted_before]
    norm: Any = usual(own, norm_type, False, *rest, **named)
    speaks = bool(own) and not any(norm.device_mesh.get_coordinate())
    # One rank speaks for each stage. The others give what leaves a norm as it is.
    value = norm.full_tensor() if own else norm.to(device)
    neutral = math.inf if float(norm_type) < 0 else 0.0
    share = value.double().view(1) if speaks else value.new_full([1], neutral, dtype=torch.float64)
    shares = share.new_empty(dist.get_world_size())
    dist.all_gather_into_tensor(shares, share)
    return usual([shares], norm_type, error_if_nonfinite).to(value.dtype)
