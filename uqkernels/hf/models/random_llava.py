"""LLaVA-1.5 with random weights, and prompts for it: its speed and memory with nothing to download."""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText, LlavaConfig

from uqkernels.hf.backend import NAME

IMAGE_TOKEN = 32000
# Decoder: layers, width, FFN, heads. Vision tower: layers, width, heads.
SHAPES = {
    "7b": (32, 4096, 11008, 32, 24, 1024, 16),
    "13b": (40, 5120, 13824, 40, 24, 1024, 16),
    "quarter": (32, 1024, 2752, 8, 24, 256, 4),
    "shallow": (8, 1024, 2752, 8, 6, 256, 4),  # a quarter of the depth too
    "toy": (4, 128, 256, 2, 2, 64, 1),
}


def llava(shape: str = "quarter", dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    """Under the "uqkernels" backend; `set_attn_implementation` switches it. It never ends an answer early."""
    layers, width, ffn, heads, tower_layers, tower_width, tower_heads = SHAPES[shape]
    config = LlavaConfig(
        text_config={
            "model_type": "llama",
            "vocab_size": 32064,
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": ffn,
            "num_attention_heads": heads,
            "max_position_embeddings": 8192,
        },
        vision_config={
            "model_type": "clip_vision_model",
            "image_size": 336,
            "patch_size": 14,
            "num_hidden_layers": tower_layers,
            "hidden_size": tower_width,
            "intermediate_size": 4 * tower_width,
            "num_attention_heads": tower_heads,
        },
        image_token_index=IMAGE_TOKEN,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForImageTextToText.from_config(config, dtype=dtype, attn_implementation=NAME)
    if dtype == torch.float32:  # the real checkpoints are stored in float16, so their weights are exact in it
        for weight in model.parameters():
            weight.data.copy_(weight.data.half())
    model.generation_config.eos_token_id = None
    model.generation_config.pad_token_id = 0
    model.generation_config.suppress_tokens = [IMAGE_TOKEN]
    return model.eval().requires_grad_(False)


def prompt(model: Any, images: int = 1, seed: int = 0) -> dict[str, torch.Tensor]:
    """5 text tokens, 576 for each image, and 24 more."""
    generator = torch.Generator().manual_seed(seed)
    text = torch.randint(3, IMAGE_TOKEN, (29,), generator=generator)
    ids = torch.cat([text[:5], torch.full((576 * images,), IMAGE_TOKEN), text[5:]])[None].to(model.device)
    pixels = torch.randn(images, 3, 336, 336, generator=generator).to(model.device, model.dtype)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}
