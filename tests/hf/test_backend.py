"""The backend as plain attention."""

import pytest
import torch
import transformers as hf
from transformers import masking_utils as masks

from tests.support import tiny
from uqkernels.hf import backend
from uqkernels.hf.mask import Mask, make_mask
from uqkernels.hf.models.anatomy import CACHE

pytestmark = pytest.mark.smoke
BLOCKS = masks.blockwise_overlay(torch.tensor([[-1, 0, 0, 0, 0, 0, -1, 1, 1]] * 2))
CAUSAL, WINDOW = masks.causal_mask_function, masks.sliding_window_overlay(3)
PATTERNS = {
    "causal": CAUSAL,
    "bidirectional": masks.bidirectional_mask_function,
    "window": masks.and_masks(WINDOW, CAUSAL),
    "blocks": masks.or_masks(CAUSAL, BLOCKS),
    "window over blocks": masks.and_masks(masks.or_masks(CAUSAL, BLOCKS), WINDOW),
    "blocks over window": masks.or_masks(masks.and_masks(WINDOW, CAUSAL), BLOCKS),
}


@pytest.mark.parametrize(
    ("rows", "keys", "q_offset", "kv_offset"), [(9, 9, 0, 0), (3, 9, 2, 0), (4, 7, 5, 2), (1, 9, 5, 0)]
)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_mask_describes_the_stock_mask(pattern, rows, keys, q_offset, kv_offset):
    padding = torch.arange(q_offset + rows) >= torch.tensor([[0], [2]])
    arguments = (2, rows, keys, q_offset, kv_offset, PATTERNS[pattern], padding)
    mask = make_mask(*arguments)
    assert isinstance(mask, Mask)
    assert (torch.zeros(()) + mask).equal(masks.eager_mask(*arguments))


def test_unknown_pattern_gets_the_stock_mask():
    chunked = masks.chunked_causal_mask_function(4, torch.zeros(1, dtype=torch.long))
    assert make_mask(1, 9, 9, mask_function=chunked).equal(masks.eager_mask(1, 9, 9, mask_function=chunked))


@pytest.mark.parametrize("family", ["llava", "gemma3", "gemma2", "gpt_oss"])
def test_gradients_equal_eager(family, monkeypatch):
    monkeypatch.setattr(backend, "_PIECE", 300)  # several pieces of rows
    inputs = tiny.batch(family, (0, 0) if family in tiny.TEXT_CONFIGS else (1, 2), side="right")
    gradients = []
    for attention in ("uqkernels", "eager"):
        model = tiny.build(family, attention)
        model(**inputs).logits[inputs["attention_mask"].bool()].square().mean().backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("static", [False, True])
@torch.no_grad()
def test_several_rows_after_a_cached_prefix(static):
    model, ids = tiny.build("mistral"), torch.arange(3, 15)[None]
    cache = hf.StaticCache(model.config, max_cache_len=20) if static else hf.DynamicCache(config=model.config)
    pieces = [model(input_ids=piece, **{CACHE: cache}).logits for piece in ids.split([2, 3, 4, 3], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, 1), tiny.build("mistral", "eager")(ids).logits, atol=1e-4, rtol=0)


@torch.no_grad()
def test_callers_own_mask_and_packed_sequences():
    ids, ours, stock = torch.arange(3, 11)[None], tiny.build("llama"), tiny.build("llama", "sdpa")
    own = {"attention_mask": torch.eye(8).bool().logical_or(torch.arange(8) < 2)[None, None]}
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]]), "use_cache": False}
    for options in (own, packed):
        torch.testing.assert_close(ours(ids, **options).logits, stock(ids, **options).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        hf.T5Config(vocab_size=97, d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=4, decoder_start_token_id=1),
        hf.BartConfig(
            vocab_size=97, d_model=32, encoder_layers=1, decoder_layers=2, encoder_ffn_dim=32, decoder_ffn_dim=32
        ),
    ],
    ids=["position bias", "cross-attention"],
)
def test_encoder_decoders(config):
    logits = []
    for attention in ("uqkernels", "eager"):
        torch.manual_seed(0)
        model = tiny.randomise(hf.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=attention))
        inputs = tiny.batch(counts=(0, 0), side="right")
        logits.append(
            model.generate(**inputs, max_new_tokens=4, output_logits=True, return_dict_in_generate=True).logits
        )
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_autocast():
    ids = torch.arange(3, 15)[None]
    with torch.autocast("cpu"):
        ours, stock = (tiny.build("llama", attention)(ids).logits.float() for attention in ("uqkernels", "sdpa"))
    exact = tiny.build("llama", "eager")(ids).logits
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()
