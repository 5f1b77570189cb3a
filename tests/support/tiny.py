"""A tiny random model of each family, and prompts for it.

The weights are large on purpose: at the usual scale attention is nearly uniform, and a wrong mask passes.
"""

import copy
import functools
import string

import tokenizers
import torch
import transformers as hf

import uqkernels  # noqa: F401  (registers the backend)

VOCAB, PAD, END, IMAGE, VIDEO, VISION_START = 97, 0, 2, 95, 94, 93
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": PAD,
    "bos_token_id": 1,
    "eos_token_id": END,
}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_SQUARE = {**_TOWER, "image_size": 32, "patch_size": 8}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
}
_QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": VISION_START}
PINPOINTS = [[32, 64], [64, 32], [64, 64]]


def _text(model_type, **changes):
    return {**_TEXT, "model_type": model_type, **changes}


def _mrope(*section, **more):
    return {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(section), **more}


_QWEN_LINEAR = {
    "rope_parameters": _mrope(2, 1, 1, partial_rotary_factor=0.5),
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


def _llava(config, text, tower="clip_vision_model", **more):
    return config(text_config=text, vision_config={**_SQUARE, "model_type": tower}, image_token_index=IMAGE, **more)


def _idefics(config):
    return config(
        text_config=_text("llama"),
        vision_config={**_SQUARE, "patch_size": 4},
        image_token_id=IMAGE,
        pad_token_id=PAD,
    )


CONFIGS = {
    "llava": lambda: _llava(hf.LlavaConfig, _text("llama")),
    "llava_next": lambda: _llava(
        hf.LlavaNextConfig, _text("mistral", sliding_window=24), image_grid_pinpoints=PINPOINTS
    ),
    "llava_onevision": lambda: _llava(
        hf.LlavaOnevisionConfig,
        _text("qwen2"),
        "siglip_vision_model",
        image_grid_pinpoints=PINPOINTS,
        video_token_index=VIDEO,
    ),
    "qwen2_5_vl": lambda: hf.Qwen2_5_VLConfig(
        text_config={**_TEXT, "rope_parameters": _mrope(2, 3, 3)},
        vision_config={**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]},
        **_QWEN_TOKENS,
    ),
    "qwen3_vl": lambda: hf.Qwen3VLConfig(
        text_config={**_TEXT, "rope_parameters": _mrope(4, 2, 2)},
        vision_config={**_QWEN_TOWER, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        **_QWEN_TOKENS,
    ),
    "qwen3_5": lambda: hf.Qwen3_5Config(
        text_config={**_TEXT, **_QWEN_LINEAR},
        vision_config={**_QWEN_TOWER, "num_position_embeddings": 16},
        **_QWEN_TOKENS,
    ),
    "internvl": lambda: hf.InternVLConfig(
        text_config=_text("qwen3"),
        vision_config={**_TOWER, "image_size": 32, "patch_size": 4},
        image_token_id=IMAGE,
    ),
    "idefics3": lambda: _idefics(hf.Idefics3Config),
    "smolvlm": lambda: _idefics(hf.SmolVLMConfig),
    # The window is shorter than an image, so that it cuts through the bidirectional block.
    "gemma3": lambda: hf.Gemma3Config(
        text_config={
            **_TEXT,
            "sliding_window": 10,
            "query_pre_attn_scalar": 16,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
        vision_config=_SQUARE,
        mm_tokens_per_image=16,
        image_token_index=IMAGE,
    ),
}
FAMILIES = list(CONFIGS)
# Not listed anywhere in the package, and with a decoder that scales its embeddings and caps its attention.
CONFIGS["vipllava"] = lambda: _llava(
    hf.VipLlavaConfig,
    _text("gemma2", sliding_window=12, attn_logit_softcapping=2.0, query_pre_attn_scalar=4),
    vision_feature_layers=[-1],
)
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 1}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_PIXTRAL = {**_SQUARE, "model_type": "pixtral", "patch_size": 4, "head_dim": 16}
_GEMMA = {**_TEXT, "sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED_KEYS = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8}


def _qwen(config, text, **tower):
    return config(text_config={**_TEXT, **text}, vision_config={**_QWEN_TOWER, **tower}, **_QWEN_TOKENS)


def _qwen4(config, **text):
    """Each row attends to the 8 keys that an indexer picks for it."""
    indexer = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2}
    text = {**_QWEN_LINEAR, **indexer, "indexer_budget": 8, "hc_count": 2, "hc_lowrank": 8, **text}
    return _qwen(config, text, num_position_embeddings=16)


def _glm(config, **text):
    return config(
        text_config={**_TEXT, "rope_parameters": _mrope(2, 3, 3, partial_rotary_factor=1.0), **text},
        vision_config={**_QWEN_TOWER, "image_size": 32},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )


def _gemma4(**text):
    return hf.Gemma4Config(
        text_config={**_GEMMA, "global_head_dim": 32, "vocab_size_per_layer_input": VOCAB, **text},
        vision_config={
            **_TOWER, "num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "pooling_kernel_size": 2,
            "position_embedding_size": 8,
        },
        image_token_id=IMAGE,
        video_token_id=VIDEO,
    )  # fmt: skip


def _llama4(**text):
    return hf.Llama4Config(
        text_config={**_TEXT, "intermediate_size_mlp": 96, "num_local_experts": 2, "no_rope_layer_interval": 2, **text},
        vision_config={
            **_SQUARE, "patch_size": 4, "intermediate_size": 128, "projector_input_dim": 32,
            "projector_output_dim": 32, "vision_output_dim": 32,
        },
        image_token_index=IMAGE,
    )  # fmt: skip


# Families with no heat maps, which `tests/api/test_more_families.py` holds to the definition.
MORE_CONFIGS = {
    "paligemma": lambda: _llava(hf.PaliGemmaConfig, _text("gemma"), "siglip_vision_model", projection_dim=64),
    "gemma4": lambda: _gemma4(hidden_size_per_layer_input=0, use_bidirectional_attention="vision"),
    "gemma4_shared": lambda: _gemma4(**_SHARED_KEYS),
    "gemma3n": lambda: hf.Gemma3nConfig(
        text_config={
            **_GEMMA, **_SHARED_KEYS, "vocab_size_per_layer_input": VISION_START, "laurel_rank": 4,
            "altup_num_inputs": 2, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        },
        vision_config={
            "architecture": "test_efficientnet", "hidden_size": 256, "vocab_offset": VISION_START, "vocab_size": 3,
        },
        audio_config={
            "vocab_offset": VOCAB - 1, "vocab_size": 1, "hidden_size": 16, "input_feat_size": 8,
            "conf_num_hidden_layers": 1, "sscp_conv_channel_size": [4, 4],
        },
        image_token_id=IMAGE,
        vision_soft_tokens_per_image=16,
    ),
    "mistral3": lambda: hf.Mistral3Config(
        text_config=_text("mistral"), vision_config=dict(_PIXTRAL), image_token_index=IMAGE
    ),
    "lighton_ocr": lambda: hf.LightOnOcrConfig(
        text_config=_text("qwen3"), vision_config=dict(_PIXTRAL), image_token_id=IMAGE
    ),
    "glm4v": lambda: _glm(hf.Glm4vConfig),
    "glm4v_moe": lambda: _glm(hf.Glm4vMoeConfig, n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=32),
    "glm_ocr": lambda: _glm(hf.GlmOcrConfig),
    "qwen2_vl": lambda: _qwen(hf.Qwen2VLConfig, {"rope_parameters": _mrope(2, 3, 3)}, embed_dim=32, hidden_size=64),
    "qwen3_vl_moe": lambda: _qwen(
        hf.Qwen3VLMoeConfig, {**_EXPERTS, "rope_parameters": _mrope(4, 2, 2)},
        deepstack_visual_indexes=[0, 1], num_position_embeddings=16,
    ),
    "qwen3_5_moe": lambda: _qwen(
        hf.Qwen3_5MoeConfig, {**_QWEN_LINEAR, **_EXPERTS, "shared_expert_intermediate_size": 32},
        num_position_embeddings=16,
    ),
    "qwen4": lambda: _qwen4(hf.Qwen4Config),
    "qwen4_moe": lambda: _qwen4(hf.Qwen4MoeConfig, **_EXPERTS, shared_expert_intermediate_size=32, **_NGRAMS),
    "paddleocr_vl": lambda: hf.PaddleOCRVLConfig(
        text_config={**_TEXT, "rope_parameters": _mrope(2, 3, 3)},
        vision_config={**_SQUARE, "patch_size": 4},
        **_QWEN_TOKENS,
    ),
    "got_ocr2": lambda: hf.GotOcr2Config(
        text_config=_text("qwen2"),
        vision_config={
            **_TOWER, "image_size": 32, "patch_size": 2, "output_channels": 16, "mlp_dim": 32, "window_size": 4,
            "global_attn_indexes": [1],
        },
        image_token_index=IMAGE,
    ),
    "idefics2": lambda: hf.Idefics2Config(
        text_config=_text("mistral"),
        vision_config=dict(_SQUARE),
        perceiver_config={"hidden_size": 64, "resampler_n_latents": 16, "resampler_depth": 1, "resampler_head_dim": 8},
        image_token_id=IMAGE,
    ),
    "deepseek_vl": lambda: hf.DeepseekVLConfig(
        text_config=_text("llama"), vision_config={**_SQUARE, "model_type": "siglip_vision_model"}, image_token_id=IMAGE
    ),
    "aya_vision": lambda: hf.AyaVisionConfig(
        text_config=_text("cohere2", sliding_window=10, logit_scale=0.5),
        vision_config={**_SQUARE, "model_type": "siglip_vision_model", "patch_size": 4},
        image_token_index=IMAGE,
    ),
    "lfm2_vl": lambda: hf.Lfm2VlConfig(
        text_config=_text("lfm2", layer_types=["conv", "full_attention"] * 2),
        vision_config={**_TOWER, "model_type": "siglip2_vision_model", "patch_size": 4, "num_patches": 64},
        projector_hidden_size=32,
        image_token_id=IMAGE,
    ),
    "llama4": _llama4,
    # As Llama 4 is past 8,192 tokens: attention in chunks, and queries that are scaled by their column.
    "llama4_long": lambda: _llama4(attention_chunk_size=20, floor_scale=6, attn_scale=0.5),
}  # fmt: skip
# Those that this version of transformers has.
EVERY_FAMILY = [
    name for name in (*CONFIGS, *MORE_CONFIGS) if not name.startswith("qwen4") or hasattr(hf, "Qwen4Config")
]
TEXT_CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_TEXT),
    "mistral": lambda: hf.MistralConfig(**_TEXT, sliding_window=6),
    "gemma2": lambda: hf.Gemma2Config(
        **_TEXT,
        sliding_window=6,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=3.0,
        query_pre_attn_scalar=4,
    ),
    "gpt_oss": lambda: hf.GptOssConfig(**_TEXT, sliding_window=6, num_local_experts=2, num_experts_per_tok=1),
    "gpt2": lambda: hf.GPT2Config(vocab_size=VOCAB, n_embd=64, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=END),
}


def randomise(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "embed" in name or name.endswith(("sinks", "wte.weight")):
            parameter.data.copy_(noise * 0.3)
        elif parameter.dim() > 1:
            parameter.data.copy_(noise * 1.3 / parameter[0].numel() ** 0.5)
    model.generation_config.update(pad_token_id=PAD, eos_token_id=END, suppress_tokens=[IMAGE, VIDEO, VISION_START])
    return model.eval()


@functools.cache
def _pristine(family):
    torch.manual_seed(0)
    auto = hf.AutoModelForCausalLM if family in TEXT_CONFIGS else hf.AutoModelForImageTextToText
    return randomise(
        auto.from_config({**CONFIGS, **MORE_CONFIGS, **TEXT_CONFIGS}[family](), attn_implementation="eager")
    )


def build(family="llava", attention="uqkernels", dtype=torch.float32):
    """A fresh copy, with the same weights under every `attention`."""
    model = copy.deepcopy(_pristine(family)).to(dtype)
    model.set_attn_implementation(attention)
    return model


def _visuals(family, counts, seeds, video):
    """The pixel inputs for prompts with `counts` images (or clips), and each one's run of tokens."""
    total = sum(counts)

    def pixels(*shape):
        draws = [torch.Generator().manual_seed(seed) for seed in seeds]
        return torch.cat([torch.randn(count, *shape, generator=g) for count, g in zip(counts, draws, strict=True)])

    if family == "paddleocr_vl":
        grid = torch.tensor([[1, 6, 8]] * total)
        return {"pixel_values": pixels(48, 3, 4, 4).flatten(0, 1), "image_grid_thw": grid}, [
            VISION_START,
            *[IMAGE] * 12,
        ]
    if family.startswith("gemma4"):
        places = torch.cartesian_prod(torch.arange(8), torch.arange(8)).flip(1).expand(total, -1, -1)
        return {"pixel_values": pixels(64, 48), "image_position_ids": places}, [IMAGE] * 16
    if family == "gemma3n":  # The last token, like the real end-of-image one, has its embedding in the vision tower.
        return {"pixel_values": pixels(3, 128, 128)}, [*[IMAGE] * 16, VISION_START]
    if family == "lfm2_vl":
        shapes = {"spatial_shapes": torch.full((total, 2), 8), "pixel_attention_mask": torch.ones(total, 64).long()}
        return {"pixel_values": pixels(64, 48), **shapes}, [IMAGE] * 16
    if family in ("mistral3", "lighton_ocr"):
        return {"pixel_values": pixels(3, 32, 32), "image_sizes": torch.full((total, 2), 32)}, [IMAGE] * 16
    if family == "idefics2":  # every prompt has the same number of images
        return {"pixel_values": pixels(3, 32, 32).unflatten(0, (len(counts), -1))}, [IMAGE] * 16
    if family.startswith(("qwen", "glm")):
        frames = 2 if video else 1
        flat, grid = pixels(frames * 48, 96).flatten(0, 1), torch.tensor([[frames, 6, 8]] * total)
        if not video:
            return {"pixel_values": flat, "image_grid_thw": grid}, [VISION_START, *[IMAGE] * 12]
        run = [VISION_START, *[VIDEO] * 24] if family == "qwen2_5_vl" else [7, VISION_START, *[VIDEO] * 12] * 2
        return {"pixel_values_videos": flat, "video_grid_thw": grid}, run
    if family in ("idefics3", "smolvlm"):  # two tiles each, with a separator between them
        tiles = pixels(2, 3, 32, 32).split(list(counts))
        padded = torch.nn.utils.rnn.pad_sequence([own.flatten(0, 1) for own in tiles], batch_first=True)
        return {"pixel_values": padded}, [*[IMAGE] * 16, 9, *[IMAGE] * 16]
    if family == "llava_onevision" and video:
        return {"pixel_values_videos": pixels(3, 3, 32, 32)}, [VIDEO] * 13
    if family in ("llava_next", "llava_onevision"):  # a thumbnail, two tiles, and four row separators
        return {"pixel_values": pixels(3, 3, 32, 32), "image_sizes": torch.tensor([[32, 64]] * total)}, [IMAGE] * 52
    return {"pixel_values": pixels(3, 32, 32)}, [IMAGE] * 16


def batch(family="llava", counts=(1,), seeds=None, side="left", video=False):
    """What a processor would give for prompts with `counts` images. A prompt depends only on its seed."""
    seeds = range(len(counts)) if seeds is None else seeds
    inputs, run = _visuals(family, counts, seeds, video) if any(counts) else ({}, [])
    prompts = []
    for count, seed in zip(counts, seeds, strict=True):
        text = torch.randint(3, 90, (40,), generator=torch.Generator().manual_seed(seed)).tolist()
        ids = text[: 3 + seed % 3]
        for image in range(count):
            ids += [*run, text[10 + image]]
        prompts.append(torch.tensor(ids + text[20 : 24 + 2 * seed % 5]))
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=PAD, padding_side=side)
    inputs.update(input_ids=ids, attention_mask=(ids != PAD).long())
    if family.startswith(("qwen", "glm", "paddle", "gemma4")):
        inputs["mm_token_type_ids"] = (ids == IMAGE).long() + 2 * (ids == VIDEO).long()
    if family == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    if family == "paligemma":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    return inputs


def tokenizer(words=(), control=()):
    """One character a token, within the tiny models' vocabulary. `words` and `control` tokens replace rare letters."""
    special = {"<pad>": PAD, "<s>": 1, "</s>": END, "<vision>": VISION_START, "<video>": VIDEO, "<image>": IMAGE}
    letters = string.ascii_letters + string.digits + ' \n.,:?!"{}[]()-+*=%&#$@;_~^|'
    added = [*words, *control]
    letters = [*letters[: len(letters) - len(added)], *added]
    vocabulary = {**special, **dict(zip(letters, range(3, VISION_START), strict=True)), "\ufffd": VOCAB - 1}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="\ufffd"))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
    core.add_special_tokens(list(control))
    marks = {
        "pad_token": "<pad>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "extra_special_tokens": {"image_token": "<image>"},
    }
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **marks)


def save_llava(folder, template=None, **tokens):
    """A folder that `--model` accepts. `tokens` are for `tokenizer`."""
    template = template or (
        "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %} {% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    options = {"patch_size": 8, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
    hf.LlavaProcessor(images, tokenizer(**tokens), chat_template=template, **options).save_pretrained(folder)
    build().save_pretrained(folder)
    return str(folder)
