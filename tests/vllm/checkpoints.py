"""Tiny random checkpoints with real processors, which both vLLM and transformers load.

They are wider than those of `tests/support/tiny.py`, since vLLM's CPU attention takes no heads of fewer than 32 values.
"""

import re
import string

import safetensors.torch
import tokenizers
import torch
import transformers as hf

from tests.support import tiny

_MARKS = [
    "<pad>", "<s>", "</s>", "<image>", "<video>", "<img>", "</img>", "<IMG_CONTEXT>", "<|image_pad|>", "<|video_pad|>",
    "<|vision_start|>", "<|vision_end|>", "<start_of_image>", "<end_of_image>", "<image_soft_token>",
]  # fmt: skip
_LETTERS = [
    *string.ascii_letters,
    *string.digits,
    *" \n.,:?!\"{}[]()-+*=%&#$@;_~^|<>/'",
    "\n\n",
    "\n\n\n",
    "\n\n\n\n",
    "\ufffd",
]
_ID = {token: index for index, token in enumerate(_MARKS + _LETTERS)}
END = _ID["</s>"]
_TEXT = {
    "vocab_size": len(_ID), "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 512,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": END, "tie_word_embeddings": False,
}  # fmt: skip
_TOWER = {
    "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32,
    "patch_size": 8,
}  # fmt: skip
_QWEN_TOWER = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_QWEN_IDS = {
    "image_token_id": _ID["<|image_pad|>"], "video_token_id": _ID["<|video_pad|>"],
    "vision_start_token_id": _ID["<|vision_start|>"], "vision_end_token_id": _ID["<|vision_end|>"],
}  # fmt: skip


def _tokenizer(**named):
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE(_ID, [("\n", "\n"), ("\n\n", "\n\n"), ("\n\n", "\n")], unk_token="\ufffd")
    )
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(_MARKS)
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=named, **ends)


def _template(image):
    return (
        "{% for turn in messages %}{{ turn['role'] }}: {% if turn['content'] is string %}{{ turn['content'] }}"
        "{% else %}{% for part in turn['content'] %}{{ part['text'] if part['type'] == 'text' else '" + image + "' }}"
        "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


def _llava(**text):
    config = hf.LlavaConfig(
        text_config={**_TEXT, "model_type": "llama", "architectures": ["LlamaForCausalLM"], **text},
        vision_config={**_TOWER, "model_type": "clip_vision_model"},
        image_token_index=_ID["<image>"],
        image_seq_length=16,
    )
    return config, hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32}),
        _tokenizer(image_token="<image>"), patch_size=8, num_additional_image_tokens=1,
        vision_feature_select_strategy="default", chat_template=_template("<image>"),
    )  # fmt: skip


def _qwen(config, processor, videos, rope, **tower):
    rope = {"rope_type": "default", "rope_theta": 100.0, **rope}
    config = config(
        text_config={**_TEXT, "rope_parameters": rope},
        vision_config={**_QWEN_TOWER, "patch_size": 4, **tower},
        **_QWEN_IDS,
    )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1600}}
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    return config, processor(hf.Qwen2VLImageProcessor(**sizes), _tokenizer(), videos(**sizes), chat_template=template)


def _internvl():
    config = hf.InternVLConfig(
        text_config={**_TEXT, "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]},
        vision_config={**_TOWER, "patch_size": 4},
        image_token_id=_ID["<IMG_CONTEXT>"],
        image_seq_length=16,
    )
    marks = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    size = {"size": {"height": 32, "width": 32}}
    return config, hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(**size, max_patches=2, crop_to_patches=True),
        _tokenizer(**marks, video_token="<video>"), hf.InternVLVideoProcessor(**size),
        image_seq_length=16, chat_template=_template("<IMG_CONTEXT>"),
    )  # fmt: skip


def _gemma3():
    windows = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = hf.Gemma3Config(
        text_config={**_TEXT, **windows, "query_pre_attn_scalar": 16, "tie_word_embeddings": True},
        vision_config={**_TOWER, "vision_use_head": False}, mm_tokens_per_image=16,
        image_token_index=_ID["<image_soft_token>"], boi_token_index=_ID["<start_of_image>"],
        eoi_token_index=_ID["<end_of_image>"],
    )  # fmt: skip
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    images = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32})
    return config, hf.Gemma3Processor(images, _tokenizer(**marks), _template("<start_of_image>"), image_seq_length=16)


_MAKERS = {
    "llava": _llava,
    "qwen2_5_vl": lambda: _qwen(
        hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor, {"mrope_section": [4, 6, 6]},
        window_size=16, fullatt_block_indexes=[1],
    ),
    "qwen3_vl": lambda: _qwen(
        hf.Qwen3VLConfig, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor,
        {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
        deepstack_visual_indexes=[0, 1], num_position_embeddings=16,
    ),
    "internvl": _internvl,
    "gemma3": _gemma3,
}  # fmt: skip
FAMILIES = list(_MAKERS)
_MAKERS["llava_window"] = lambda: _llava(model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=40)


def token(text):
    return _ID[text]


def save(family, folder):
    config, processor = _MAKERS[family]()
    torch.manual_seed(0)
    model = tiny.randomise(hf.AutoModelForImageTextToText.from_config(config))
    never = [_ID[mark] for mark in _MARKS if mark != "</s>"]  # a real model does not write these
    model.get_output_embeddings().weight.data[never] *= 0.05
    if family == "gemma3":  # its head is its embedding, so with long rows it would be certain to repeat the last token
        model.get_output_embeddings().weight.data *= 0.2
    model.generation_config = hf.GenerationConfig(pad_token_id=0, eos_token_id=END)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if family.startswith(("llava", "gemma")):  # vLLM knows only the names that published checkpoints have
        weights = safetensors.torch.load_file(file := folder / "model.safetensors")
        named = {re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", x): y for x, y in weights.items()}
        safetensors.torch.save_file(named, file, {"format": "pt"})
    return str(folder)


def save_eagle3(folder):
    """A random EAGLE-3 draft head for the LLaVA, so nearly all of its drafts are rejected."""
    size, wide, vocabulary = _TEXT["hidden_size"], _TEXT["intermediate_size"], _TEXT["vocab_size"]
    hf.LlamaConfig(
        **{**_TEXT, "num_hidden_layers": 1}, architectures=["LlamaForCausalLMEagle3"], draft_vocab_size=vocabulary,
        eagle_aux_hidden_state_layer_ids=[1, 2, 3],
    ).save_pretrained(folder)  # fmt: skip
    layer = {
        **dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (size,)),
        "self_attn.q_proj": (size, 2 * size), "self_attn.k_proj": (size // 2, 2 * size),
        "self_attn.v_proj": (size // 2, 2 * size), "self_attn.o_proj": (size, size),
        "mlp.gate_proj": (wide, size), "mlp.up_proj": (wide, size), "mlp.down_proj": (size, wide),
    }  # fmt: skip
    shapes = {"fc": (size, 3 * size), "norm": (size,), "lm_head": (vocabulary, size)}
    shapes |= {f"midlayer.{name}": shape for name, shape in layer.items()}
    draw = torch.Generator().manual_seed(0)
    weights = {f"{name}.weight": 0.1 * torch.randn(shape, generator=draw) for name, shape in shapes.items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return str(folder)
