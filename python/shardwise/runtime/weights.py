"""Reads just this rank's shards from safetensors files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from shardwise.errors import BadInputError
from shardwise.runtime.placed import Placed
from shardwise.runtime.region import Region
from shardwise.runtime.slots import Slot


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # A folder may also hold an adapter, or the same weights in another precision.
    for stem in ("model", "diffusion_pytorch_model"):
        if (index := path / f"{stem}.safetensors.index.json").is_file():
            return [path / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        if (single := path / f"{stem}.safetensors").is_file():
            return [single]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise BadInputError(f"{path} has no .safetensors file; pickled checkpoints are not read")


def _unwrapped(name: str) -> str:
    """A name as it was before PEFT wrapped the model."""
    return re.sub(
        r"\.(base_layer|original_module|modules_to_save\.[^.]+)\.", ".", name.removeprefix("base_model.model.")
    )


def _renaming(root: nn.Module) -> Callable[[str], str]:
    """Hugging Face saves some models under other names than their modules have."""
    model: Any = next((own for own in root.modules() if hasattr(type(own), "base_model_prefix")), None)
    if model is None:
        return lambda key: key
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    renamings = [own for own in get_model_conversion_mapping(model) if isinstance(own, WeightRenaming)]
    names = {_unwrapped(name): True for name in model.state_dict()}
    return lambda key: rename_source_key(key, renamings, [], model.base_model_prefix, names)[0]


def _read(stored: Any, region: Region) -> Tensor:
    if not region.whole:
        return stored[()]
    spans = [region.span(at) for at in range(len(region.whole))]
    block = stored[tuple(slice(span.start, span.stop) for span in spans)]
    for at, span in enumerate(spans):
        if len(span) != region.shape[at]:
            block = block.index_select(at, region.positions(at, block.device) - span.start)
    return block.clone(memory_format=torch.contiguous_format)


def load(
    path: str | os.PathLike[str], root: nn.Module, slots: Mapping[str, Slot], placed: Mapping[str, Placed], strict: bool
) -> dict[str, Callable[[], Tensor]]:
    """Checks the files against the model, and gives a reader for each tensor that they have."""
    files: dict[str, tuple[Any, str]] = {}
    for file in _files(Path(path)):
        try:
            opened = safe_open(file, "pt")
        except (OSError, SafetensorError) as error:
            raise BadInputError(f"cannot read the weights in {file}: {error}") from error
        files |= {key: (opened, key) for key in opened.keys()}  # noqa: SIM118
    rename, persistent = _renaming(root), root.state_dict().keys()
    files = {rename(key): place for key, place in files.items()} | files
    readers, missing = {}, []
    for name, slot in slots.items():
        if persistent.isdisjoint(slot.names):
            continue
        key = next((key for own in slot.names for key in (own, _unwrapped(own)) if key in files), None)
        if key is None:
            missing += [name] * (".lora_" not in name)
            continue
        stored, region = files[key][0].get_slice(files[key][1]), placed[name].region
        if tuple(stored.get_shape()) != region.whole:
            raise BadInputError(f"{path} has `{key}` as {stored.get_shape()}, but the model as {list(region.whole)}")
        if slot.get().is_floating_point() and stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise BadInputError(f"{path} has `{key}` quantised, as {stored.get_dtype()}; give weights in floats")
        readers[name] = lambda stored=stored, region=region: _read(stored, region)
    if missing and (strict or not readers):
        raise BadInputError(
            f"{path} lacks {len(missing)} of the model's tensors, first `{missing[0]}`; "
            "if they are new, give strict=False"
        )
    return readers  # type: ignore[return-value]
