"""Gives a meta model its first values, with only the tensors that one operator touches ever whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import _torch
from shardwise.capture.tree import tensors_in
from shardwise.errors import BadInputError
from shardwise.runtime.placed import Placed
from shardwise.runtime.slots import Slot
from shardwise.runtime.stages import Stages


class Workbench:
    """All ranks draw each whole tensor from the same stream and keep their shards, as if one process had made them."""

    def __init__(
        self,
        placed: Mapping[str, Placed],
        wanted: Collection[str],
        given: Callable[[str], Tensor],
        stages: Stages,
        device: torch.device,
    ) -> None:
        """`given` has the shards of the tensors that are not wanted, which an initialiser may read."""
        self.placed, self.wanted, self.given, self.stages, self.device = placed, wanted, given, stages, device
        self.shards: dict[str, Tensor] = {}
        self.wholes: dict[str, Tensor] = {}
        self.written: set[str] = set()

    def keep_only(self, names: Collection[str]) -> None:
        for name in [name for name in self.wholes if name not in names]:
            whole = self.wholes.pop(name)
            if name in self.written:
                self.shards[name] = self.placed[name].region.take(whole)

    def _joined(self, name: str, shard: Tensor) -> Tensor:
        placed, storing = self.placed[name], self.stages.storing(name)
        whole = placed.wrap(shard).full_tensor() if self.stages.stores(name) else shard.new_empty(placed.region.whole)
        return whole if len(storing) == self.stages.count else self.stages.spread(whole, storing[0])

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        if name in self.shards:
            self.wholes[name] = self._joined(name, self.shards.pop(name))
        elif name not in self.wholes and name not in self.wanted:
            self.wholes[name] = self._joined(name, self.given(name).to(self.device, dtype))
        elif name not in self.wholes:
            self.wholes[name] = torch.zeros(self.placed[name].region.whole, dtype=dtype, device=self.device)
        return self.wholes[name]


class StandIn(Tensor):
    """A tensor of the model, or a view of one, that has values only while an operator works on it."""

    bench: Workbench
    owner: str
    fetch: Callable[[], Tensor]

    @staticmethod
    def of(like: Tensor, bench: Workbench, owner: str, fetch: Callable[[], Tensor]) -> StandIn:
        stand_in = _torch.without_storage(StandIn, like, bench.device)
        stand_in.bench, stand_in.owner, stand_in.fetch = bench, owner, fetch
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        stand_ins = [own for own in tensors_in((args, kwargs)) if isinstance(own, StandIn)]
        first, target = stand_ins[0], _torch.written_argument(function, args, kwargs or {})

        def run(convert: Callable[[StandIn], Tensor] = lambda own: own.fetch()) -> Any:
            positional, named = _torch.mapped(StandIn, convert, (args, kwargs or {}))
            return function(*positional, **named)

        if function.is_view:
            views = run(lambda own: torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device="meta"))
            if isinstance(views, Tensor):
                return StandIn.of(views, first.bench, first.owner, run)
            fetches = [lambda at=at: run()[at] for at in range(len(views))]
            return [StandIn.of(view, first.bench, first.owner, own) for view, own in zip(views, fetches, strict=True)]
        if isinstance(target, StandIn) and target.owner not in first.bench.wanted:
            return target
        first.bench.keep_only({own.owner for own in stand_ins})
        result = run()
        if isinstance(target, StandIn):
            first.bench.written.add(target.owner)
            return target
        return result


def _resets(module: nn.Module, homes: Collection[nn.Module], model: Any = None) -> Iterator[Callable[[], object]]:
    """What building `module` would run for the modules in `homes`. `model` is the Hugging Face model around it."""
    if homes.isdisjoint(module.modules()):  # type: ignore[attr-defined]
        return
    model = module if hasattr(type(module), "_init_weights") and hasattr(module, "config") else model
    for child in module.children():
        yield from _resets(child, homes, model)
    own = (name for name in ("reset_parameters", "_reset_parameters") if hasattr(type(module), name))
    yield from (getattr(module, name) for name in own)
    if model is not None:
        yield lambda: model._init_weights(module)
    if hasattr(type(module), "reset_lora_parameters"):
        lora: Any = module
        for adapter in (*lora.lora_A, *lora.lora_embedding_A):
            yield lambda adapter=adapter: lora.reset_lora_parameters(adapter, True)  # type: ignore[misc]


def initialise(
    root: nn.Module, slots: Mapping[str, Slot], bench: Workbench, init: Callable[[nn.Module], object] | None, seed: int
) -> dict[str, Tensor]:
    """This rank's shards of the tensors that are wanted. The module is left as it was."""
    originals, device = {name: slot.get() for name, slot in slots.items()}, bench.device
    try:
        for name, like in originals.items():
            stand_in = StandIn.of(like, bench, name, lambda name=name, like=like: bench.whole(name, like.dtype))  # type: ignore[misc]
            slots[name].set(nn.Parameter(stand_in, requires_grad=False) if slots[name].is_parameter else stand_in)
        others = [] if device.type == "cpu" else [device]
        with torch.no_grad(), torch.random.fork_rng(others), device:
            torch.manual_seed(seed)
            for reset in _resets(root, {module for name in bench.wanted for module, _ in slots[name].homes}):
                reset()
            if init is not None:
                init(root)
        bench.keep_only(())
        assigned = {name: own for name in bench.wanted if not isinstance(own := slots[name].get(), StandIn)}
    finally:
        for name, original in originals.items():
            slots[name].set(original)
    shards = bench.shards | {
        name: bench.placed[name].region.take(own.detach().to(device)) for name, own in assigned.items()
    }
    if missing := [name for name in bench.wanted if name not in shards or shards[name].is_meta]:
        raise BadInputError(
            f"`{missing[0]}`{f' and {len(missing) - 1} more' if missing[1:] else ''}: on the meta device, and no "
            "reset_parameters() gives a value. Give parallelize weights=, or init=, a function that fills the model"
        )
    return shards
