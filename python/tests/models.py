"""Tiny models of real architectures. Their sizes make some cuts over 4 devices uneven."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

VOCABULARY = 67


@dataclass
class Case:
    module: torch.nn.Module
    # From the samples, the length and a seed.
    batch: Callable[[int, int, int], dict]
    loss: Callable | None = None


def text(samples, length, seed):
    """Rows are padded to different lengths, and the first has no label at all if there are others."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (samples, length), generator=generator)
    lengths = torch.randint((length + 1) // 2, length + 1, (samples, 1), generator=generator)
    lengths[-1] = length
    mask = torch.arange(length) < lengths
    counted = mask & (torch.rand(samples, length, generator=generator) < torch.linspace(0, 1, samples)[:, None])
    counted[-1] = True
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": torch.where(counted, ids, -100)}


def translation(samples, length, seed):
    return text(samples, length, seed) | {"labels": text(samples, max(1, length - 2), seed + 1)["labels"]}


def images(samples, length, seed):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randn(samples, 3, 16, 16, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(0, 5, (samples,), generator=generator)}


def noised(samples, length, seed):
    generator = torch.Generator().manual_seed(seed)
    sample, noise = torch.randn(2, samples, 3, 8, 8, generator=generator)
    return {"sample": sample, "timestep": torch.randint(0, 100, (samples,), generator=generator), "noise": noise}


def denoising_loss(output, batch):
    return torch.nn.functional.mse_loss(output.sample, batch["noise"])


def built(architecture, **config):
    torch.manual_seed(0)
    return architecture(architecture.config_class(**config)).train()


def llama(**config):
    sizes = {"hidden_size": 32, "intermediate_size": 54, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = sizes | {"vocab_size": VOCABULARY, "num_hidden_layers": 2} | config
    return Case(built(transformers.LlamaForCausalLM, **config), text)


def mixtral(**config):
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = sizes | {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_local_experts": 6} | config
    return Case(built(transformers.MixtralForCausalLM, **config, initializer_range=0.2), text)


def gpt2(dropout=0.0):
    config = {"vocab_size": VOCABULARY, "n_embd": 24, "n_head": 6, "n_layer": 2, "n_positions": 32}
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    return Case(built(transformers.GPT2LMHeadModel, **config, **dropouts, bos_token_id=1, eos_token_id=2), text)


ENCODER = {
    "hidden_size": 24,
    "intermediate_size": 42,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def bert():
    return Case(built(transformers.BertForMaskedLM, **ENCODER, vocab_size=VOCABULARY, max_position_embeddings=32), text)


def t5():
    config = {"vocab_size": VOCABULARY, "d_model": 24, "d_kv": 6, "d_ff": 42, "num_heads": 4, "num_layers": 2}
    module = built(transformers.T5ForConditionalGeneration, **config, dropout_rate=0.0, decoder_start_token_id=0)
    return Case(module, translation)


def vit():
    module = built(transformers.ViTForImageClassification, **ENCODER, image_size=16, patch_size=4, num_labels=5)
    return Case(module, images)


def resnet():
    config = {"embedding_size": 6, "hidden_sizes": [8, 10], "depths": [1, 1], "layer_type": "basic", "num_labels": 5}
    return Case(built(transformers.ResNetForImageClassification, **config), images)


def lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return Case(peft.get_peft_model(llama().module, config).train(), text)


def unet():
    import diffusers

    torch.manual_seed(0)
    module = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(6, 8),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return Case(module.train(), noised, denoising_loss)


MODELS: dict[str, Callable[[], Case]] = {it.__name__: it for it in (llama, gpt2, bert, t5, vit, resnet, lora, unet)}
