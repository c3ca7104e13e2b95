"""An automatic sharding planner: the fastest way to cut every operator that fits in memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardwise._native import VERSION
from shardwise.errors import (
    BadInputError,
    CaptureError,
    InternalError,
    MismatchError,
    ModelError,
    NothingFitsError,
    ShardwiseError,
)
from shardwise.planning import Plan, Sweep, plan, sweep

if TYPE_CHECKING:
    from shardwise.runtime.parallel import parallelize as parallelize
    from shardwise.runtime.state import full_state_dict as full_state_dict
    from shardwise.runtime.state import whole as whole
    from shardwise.runtime.verify import verify as verify

__version__ = VERSION

__all__ = [
    "BadInputError",
    "CaptureError",
    "InternalError",
    "MismatchError",
    "ModelError",
    "NothingFitsError",
    "Plan",
    "ShardwiseError",
    "Sweep",
    "plan",
    "sweep",
]

# Imported on first use, since planning a file needs no PyTorch.
_RUNTIME = {"parallelize": "parallel", "full_state_dict": "state", "whole": "state", "verify": "verify"}


def __getattr__(name: str) -> Any:
    if name not in _RUNTIME:
        raise AttributeError(f"module 'shardwise' has no attribute '{name}'")
    return getattr(import_module(f"shardwise.runtime.{_RUNTIME[name]}"), name)
