"""A Hugging Face model from its config alone: a module on the meta device, and a batch for it."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from shardwise.errors import BadInputError, ModelError

_LABELLED_BY_TOKEN = ("LM", "LMHeadModel", "ForConditionalGeneration", "ForTokenClassification", "ForPreTraining")
_MOST_LAYERS = 10_000


def load(source: str, dims: Mapping[str, int], inference: bool) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """`source` is a folder, a `config.json` or `hf:NAME`. No weights are read, and none of the model's own code."""
    try:
        _check_depth(transformers.PreTrainedConfig.get_config_dict(source.removeprefix("hf:"))[0])
        config = transformers.AutoConfig.from_pretrained(source.removeprefix("hf:"), trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if "custom code" in cause:
            cause = "it needs code of its own, which is never run here; build the module and call shardwise.plan"
        raise ModelError(f"{source}: {cause}") from error
    if getattr(config, "quantization_config", None):
        raise ModelError(f"{source}: its weights are quantised; plan the model that it was made from")
    with torch.device("meta"):
        module = _architecture(source, config)(config)
    return module, _batch(module, dims, inference)


def _check_depth(config: Mapping[str, Any]) -> None:
    """Some configs list their layers as soon as they are made."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_depth(value)
        elif key.endswith(("layer", "layers")) and isinstance(value, int) and value > _MOST_LAYERS:
            raise ValueError(f"`{key}` is {value}; it may be at most {_MOST_LAYERS}")


def _architecture(source: str, config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    tasks = ["SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"]
    for models in (getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in tasks):
        if type(config) in models:
            found = models[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise ModelError(f"{source}: it names no architecture that transformers has; set `architectures` in its config")


def _batch(module: Any, dims: Mapping[str, int], inference: bool) -> dict[str, torch.Tensor]:
    config, name, main = module.config, type(module).__name__, module.main_input_name
    parameters = inspect.signature(module.forward).parameters
    is_by_token = name.endswith(_LABELLED_BY_TOKEN)
    needed = ["batch", "seq"] if main == "input_ids" or is_by_token else ["batch"]
    if missing := [size for size in needed if size not in dims]:
        raise BadInputError(f"{name} needs sizes; add {' '.join(f'--dim {size}=N' for size in missing)}")
    if unknown := dims.keys() - set(needed):
        raise BadInputError(f"{name} has no size `{min(unknown)}`, only {' and '.join(needed)}")

    def empty(*sizes: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.empty(dims["batch"], *sizes, dtype=dtype, device="meta")

    if main == "input_ids":
        batch = {main: empty(dims["seq"])}
    elif main == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        batch = {main: empty(getattr(config, "num_channels", 3), *sides, dtype=torch.float32)}
    elif main == "input_features" and hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        batch = {main: empty(config.num_mel_bins, 2 * config.max_source_positions, dtype=torch.float32)}
    else:
        raise ModelError(f"{name} reads `{main}`, whose shape no config gives; call shardwise.plan(module, batch)")
    if not inference and "labels" in parameters:
        batch["labels"] = empty(dims["seq"]) if is_by_token else empty()
    elif "decoder_input_ids" in parameters:
        batch["decoder_input_ids"] = empty(dims["seq"])
    return batch
