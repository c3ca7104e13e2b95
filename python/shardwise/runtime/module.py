"""What users call on a parallel module."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardwise import _torch
from shardwise.errors import BadInputError
from shardwise.runtime.placed import Sharded
from shardwise.runtime.runner import Runner


def install(runner: Runner, elsewhere: Sequence[str]) -> None:
    """Gives the module its `forward` and `step`, and lets it load the state of the unsharded module.

    `elsewhere` names the parameters that only other stages store.
    """
    module: Any = runner.module
    # Left to itself, the compiler would trace the bookkeeping and decide anew what to keep.
    call, step = torch.compiler.disable(runner.call), torch.compiler.disable(runner.step)

    def forward(*args: Any, **kwargs: Any) -> Any:
        return call(args, kwargs, torch.compiler.is_compiling())

    def train_step(batch: Any) -> Tensor:
        """The forward and backward pass on a global batch, or on `plan.local` of it. Gives the global loss."""
        return step(batch, torch.compiler.is_compiling())

    def cut_whole_tensors(_: object, state: dict[str, Any], prefix: str, *__: object) -> None:
        for name in elsewhere:
            state.pop(prefix + name, None)
        for first, slot in runner.slots.items():
            layout = runner.placed[first]
            for key in (prefix + name for name in slot.names if slot.is_parameter):
                given = state.get(key)
                if isinstance(given, Tensor) and not isinstance(given, Sharded) and given.shape == layout.region.whole:
                    state[key] = layout.wrap(layout.region.take(given.detach()))

    forward.__wrapped__ = module.forward  # type: ignore[attr-defined]
    _torch.drop_forward_hooks(module)
    module.forward, module.step = forward, train_step
    module.register_load_state_dict_pre_hook(cut_whole_tensors)
    # A copy would go on running, and training, the original.
    module.__deepcopy__ = partial(_refuse, "be copied: copy it first, and parallelize each")
    if hasattr(module, "prepare_inputs_for_generation"):
        module.generate = partial(_refuse, "generate: load shardwise.full_state_dict(model) into a plain one")


def _refuse(what: str, *_: object, **__: object) -> NoReturn:
    raise BadInputError(f"a parallel module cannot {what}")
