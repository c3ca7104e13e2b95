"""Models of transformers and diffusers at their libraries' default sizes, exported from the meta device."""

from typing import Any

import diffusers
import torch
import transformers

BATCH = 4


def _export(module: torch.nn.Module, **batch: Any) -> torch.export.ExportedProgram:
    sizes = {name: {0: torch.export.Dim.AUTO} if torch.is_tensor(value) else None for name, value in batch.items()}
    return torch.export.export(module.train(), (), batch, dynamic_shapes=sizes)


def _ids(*sizes: int) -> torch.Tensor:
    return torch.zeros(BATCH, *sizes, dtype=torch.int64)


def unet() -> torch.export.ExportedProgram:
    """Stable Diffusion 1.5's."""
    module = diffusers.UNet2DConditionModel(cross_attention_dim=768)
    sample, text = torch.empty(BATCH, 4, 64, 64), torch.empty(BATCH, 77, 768)
    return _export(module, sample=sample, timestep=_ids(), encoder_hidden_states=text, return_dict=False)


def convnext() -> torch.export.ExportedProgram:
    module = transformers.ConvNextForImageClassification(transformers.ConvNextConfig(num_labels=1000))
    return _export(module, pixel_values=torch.empty(BATCH, 3, 224, 224), labels=_ids(), return_dict=False)


def swin() -> torch.export.ExportedProgram:
    module = transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))
    return _export(module, pixel_values=torch.empty(BATCH, 3, 224, 224), labels=_ids(), return_dict=False)


def whisper() -> torch.export.ExportedProgram:
    module = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(use_cache=False))
    return _export(module, input_features=torch.empty(BATCH, 80, 3000), labels=_ids(448), return_dict=False)
