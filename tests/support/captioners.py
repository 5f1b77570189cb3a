"""Tiny random captioners: the decoder-only families of `tests/support/tiny.py`, and those that only TLC takes."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.support import tiny
from tests.support.tiny import END, IMAGE, PAD, VOCAB
from uqkernels.hf.branches.prefill import GIT_RESUMES

START = 1
_IDS = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": START, "eos_token_id": END}
_BERT = {**_IDS, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOWER = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 32, "patch_size": 8,
}  # fmt: skip


def blip_config():
    return hf.BlipConfig(text_config={**_BERT, "sep_token_id": END}, vision_config=_TOWER)


def _florence():
    text = {
        **_IDS, "model_type": "bart", "d_model": 48, "encoder_layers": 1, "decoder_layers": 2,
        "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64,
        "decoder_start_token_id": END,
    }  # fmt: skip
    tower = {
        "depths": [1], "patch_size": [7], "patch_stride": [8], "patch_padding": [3], "patch_prenorm": [False],
        "embed_dim": [16], "num_heads": [2], "num_groups": [2], "window_size": 2, "projection_dim": 48,
    }  # fmt: skip
    return hf.Florence2Config(text_config=text, vision_config=tower, image_token_id=IMAGE)


def _vit(decoder):
    return hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(hf.ViTConfig(**_TOWER), decoder)


CONFIGS = {
    "blip": blip_config,
    "florence2": _florence,
    "vit_gpt2": lambda: _vit(hf.GPT2Config(**_IDS, n_embd=48, n_layer=2, n_head=4)),
    "vit_bert": lambda: _vit(hf.BertConfig(**_BERT)),
    "git": lambda: hf.GitConfig(vision_config=_TOWER, **_BERT),
}
# As the published checkpoint generates.
_FLORENCE = {
    "forced_bos_token_id": START,
    "forced_eos_token_id": END,
    "no_repeat_ngram_size": 3,
    "early_stopping": True,
    "num_beams": 3,
}


@functools.cache
def _pristine(family, attention):
    torch.manual_seed(0)
    model = tiny.randomise(hf.AutoModelForImageTextToText.from_config(CONFIGS[family](), attn_implementation=attention))
    if family == "blip":
        model.text_decoder.generation_config.suppress_tokens = [IMAGE]
    if family == "florence2":
        model.generation_config.update(decoder_start_token_id=END, **_FLORENCE)
    if family.startswith("vit"):
        model.generation_config.decoder_start_token_id = START
    return model


def skip_if_refused(family):
    if family == "git" and not GIT_RESUMES:
        pytest.skip("GIT is refused under this version of transformers")


def build(family, attention="uqkernels"):
    skip_if_refused(family)
    if family not in CONFIGS:
        return tiny.build(family, attention)
    return copy.deepcopy(_pristine(family, "eager" if family == "git" else attention))


def batch(family, seeds=(0, 1), side="left"):
    if family not in CONFIGS:
        return tiny.batch(family, [1] * len(seeds), seeds, side)
    pixels = torch.stack([torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    if family != "florence2":
        return {"pixel_values": pixels}
    prompts = [torch.tensor([*[IMAGE] * 17, START, *range(5, 7 + 2 * seed), END]) for seed in seeds]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=PAD)
    return {"pixel_values": pixels, "input_ids": ids, "attention_mask": (ids != PAD).long()}


@torch.no_grad()
def stock_pass(family, seed, caption):
    """One uncached pass of the eager model: the logits that predict each token, and the state after it."""
    model, inputs, ids = build(family, "eager"), batch(family, [seed]), torch.tensor([caption])
    if family in ("florence2", "vit_gpt2", "vit_bert"):
        start = model.generation_config.decoder_start_token_id
        inputs["decoder_input_ids"] = torch.cat([torch.tensor([[start]]), ids], 1)
    else:
        inputs["input_ids"] = torch.cat([inputs.get("input_ids", torch.tensor([[START]])), ids], 1)
        for name, fill in (("attention_mask", 1), ("token_type_ids", 0), ("mm_token_type_ids", 0)):
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.full_like(ids, fill)], 1)
    seen = []
    head = (model.text_decoder if family == "blip" else model).get_output_embeddings()
    head.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    logits = model(**inputs, use_cache=False).logits
    return logits[0, -len(caption) - 1 : -1].double(), seen[0][0, -len(caption) :]


PIECES = """[PAD] [CLS] [SEP] [UNK] a the on in with and . , dog cat hot bear teddy man horse bus kite gi ##raf ##fe ##s
sit ##ting walk car cow cup bed bowl book cake fork vase boat bird sink oven tie tv pizza chair couch clock apple"""


def tokenizer(**more):
    """WordPiece over the tiny vocabulary, in which about a third of the tokens name a COCO category."""
    pieces = PIECES.split()
    pieces += [f"w{index}" for index in range(len(pieces), VOCAB)]
    core = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    core.post_processor = processors.BertProcessing(("[SEP]", END), ("[CLS]", START))
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, **special, **more)


def save(family, folder):
    """A folder that the command line can load: "blip", "blip_itm", "florence2", "git" or "vit_gpt2"."""
    size = {"height": 32, "width": 32}
    if family == "blip_itm":
        torch.manual_seed(0)
        model = hf.BlipForImageTextRetrieval(blip_config())
        for weight in model.parameters():
            if weight.dim() > 1:
                weight.data.normal_(std=weight[0].numel() ** -0.5)
    else:
        model = _pristine(family, "eager")
    model.save_pretrained(folder)
    if family == "vit_gpt2":
        hf.ViTImageProcessor(size=size).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    elif family == "florence2":
        special = {"bos_token": "[CLS]", "eos_token": "[SEP]", "extra_special_tokens": {"image_token": f"w{IMAGE}"}}
        images = hf.CLIPImageProcessor(size=size, do_center_crop=False, image_seq_length=17)
        hf.Florence2Processor(images, tokenizer(**special)).save_pretrained(folder)
    else:
        processor = hf.GitProcessor if family == "git" else hf.BlipProcessor
        processor(hf.BlipImageProcessor(size=size), tokenizer()).save_pretrained(folder)
    return folder


def photo(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)).resize((40, 40))
