"""Shared-prefix search against transformers' own, and its statistics against an uncached eager pass."""

import pytest
import torch

from tests.support import captioners, tiny
from uqkernels import InputError, UnsupportedError
from uqkernels.hf.branches import beams, given_captions
from uqkernels.hf.branches.shared_prompts import SharedPrompts

FAMILIES = [*tiny.CONFIGS, *captioners.CONFIGS]
SMOKE = ("llava", "qwen2_5_vl", "blip", "florence2", "vit_gpt2")
EVERY = [pytest.param(family, marks=[pytest.mark.smoke] if family in SMOKE else []) for family in FAMILIES]
# A random model seldom picks one end token, so several make beams of many lengths.
ENDS = [tiny.END, *range(10, 90, 9)]


def close(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), atol=2e-4, rtol=1e-4)


def check_against_transformers(family, model, found, count, steps, seeds=(0, 1), **options):
    options = {"length_penalty": 0.0, "num_beams": count, "num_return_sequences": count, **options}
    stock = model.generate(
        **captioners.batch(family, seeds),
        max_new_tokens=steps,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    width = stock.beam_indices.shape[1]
    assert found.lengths.flatten().tolist() == (stock.beam_indices >= 0).sum(1).tolist()
    for ours, theirs, length in zip(
        found.tokens.flatten(0, 1), stock.sequences[:, -width:], found.lengths.flatten(), strict=True
    ):
        assert ours[:length].tolist() == theirs[:length].tolist()
    close(found.scores.flatten(), stock.sequences_scores)


def check_statistics(family, seed, found, where, ends=()):
    caption = found.tokens[where][: found.lengths[where]].tolist()
    logits, states = captioners.stock_pass(family, seed, caption)
    logp, count = logits.log_softmax(-1), len(caption)
    close(found.logprob[where][:count], logp[range(count), caption])
    close(found.entropy[where][:count], -(logp.exp() * logp).sum(-1))
    close(found.logsumexp[where][:count], logits.logsumexp(-1))
    fed = count - (caption[-1] in ends)
    close(found.states[where][:fed], states[:fed])
    return logits


@pytest.mark.parametrize("family", EVERY)
def test_search_gives_transformers_beams_and_a_teacher_forced_pass_statistics(family):
    options = {} if family == "blip" else {"eos_token_id": ENDS}  # BLIP's generate() sets its own
    prompts = SharedPrompts(
        captioners.build(family), captioners.batch(family, side="right"), 6, features=True, **options
    )
    found = beams.search(prompts, 5, states=True)
    check_against_transformers(family, captioners.build(family, "eager"), found, 5, 6, **options)
    for where in [(0, 0), (0, 4), (1, 2), (1, 4)]:
        check_statistics(family, where[0], found, where, prompts.ends)


@pytest.mark.parametrize("family", EVERY)
def test_given_captions_get_an_uncached_pass_statistics(family, monkeypatch):
    monkeypatch.setattr(given_captions, "_TOKENS_PER_PASS", 24)  # two passes, of different widths
    captions = [[[5, 6, 7, 8, 9, tiny.END], [11], [12, 13]], [[20, 21, 22]]]
    prompts = SharedPrompts(captioners.build(family), captioners.batch(family))
    found = given_captions.force(prompts, captions, states=True)
    assert found.lengths.tolist() == [[6, 1, 2], [3, 0, 0]]
    for where in [(0, 0), (0, 1), (0, 2), (1, 0)]:
        logits = check_statistics(family, where[0], found, where)
        assert found.likeliest[where][: len(logits)].tolist() == logits.argmax(-1).tolist()
    close(given_captions.read_states(prompts, captions)[0, 0], found.states[0, 0])
    close(given_captions.force(prompts, captions).logprob[0, 0], found.logprob[0, 0])


@pytest.mark.parametrize(
    ("penalty", "options"),
    [
        (0.0, {"eos_token_id": tiny.END}),
        (1.0, {}),
        (2.0, {"early_stopping": "never"}),
        (1.0, {"early_stopping": True}),
        (-0.5, {"repetition_penalty": 1.5, "min_new_tokens": 3}),
    ],
)
def test_search_follows_generation_options(penalty, options):
    options = {"eos_token_id": ENDS, **options}
    prompts = SharedPrompts(tiny.build(), captioners.batch("llava"), 10, **options)
    found = beams.search(prompts, 6, penalty, states=True)
    check_against_transformers("llava", tiny.build(attention="eager"), found, 6, 10, length_penalty=penalty, **options)
    check_statistics("llava", 1, found, (1, 3), prompts.ends)  # from the raw logits, whatever the penalties


@pytest.mark.parametrize("steps", [1, 5])
def test_one_beam_is_greedy(steps):
    inputs = tiny.batch()
    found = beams.search(SharedPrompts(tiny.build(), inputs, steps), 1, states=True)
    greedy = tiny.build(attention="eager").generate(**inputs, max_new_tokens=steps)
    assert found.tokens[0, 0].tolist() == greedy[0, -steps:].tolist()
    check_statistics("llava", 0, found, (0, 0))


@pytest.mark.parametrize(
    ("family", "attention", "shared"),
    [
        *((family, "uqkernels", True) for family in ("llava", "smolvlm", "qwen3_vl", "florence2", "vit_bert")),
        *((family, "uqkernels", False) for family in ("blip", "git", "vit_gpt2", "qwen3_5", "gemma3")),
        ("llava", "sdpa", False),
        ("florence2", "sdpa", False),
    ],
)
def test_which_models_share_their_keys(family, attention, shared):
    prompts = SharedPrompts(captioners.build(family, attention), captioners.batch(family), 3)
    assert prompts.own_branches(4, 3).shared == shared
    if attention == "sdpa":
        check_against_transformers(family, captioners.build(family, "eager"), beams.search(prompts, 4), 4, 3)


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(("steps", "shared"), [(4, True), (5, False)])
def test_softcap_sinks_and_a_window_that_is_just_reached_or_passed(family, steps, shared):
    inputs = {"input_ids": torch.tensor([[5, 6]])}  # the window is 6
    prompts = SharedPrompts(tiny.build(family), inputs)
    assert prompts.own_branches(2, steps).shared == shared
    caption = list(range(7, 8 + steps))
    logits = tiny.build(family, "eager")(torch.tensor([[5, 6, *caption]])).logits[0, 1:-1]
    close(
        given_captions.force(prompts, [[caption, caption[::-1]]]).logprob[0, 0],
        logits.log_softmax(-1)[range(steps + 1), caption],
    )


def test_the_prompt_is_read_once_and_stored_once():
    model, inputs, towers, tokens = tiny.build(), tiny.batch(), [], []
    model.model.vision_tower.register_forward_hook(lambda *args: towers.append(len(args[-1][0])))
    model.get_decoder().layers[0].mlp.register_forward_hook(lambda _, args, out: tokens.append(out.shape[:2].numel()))
    found = beams.search(SharedPrompts(model, inputs, 4, min_new_tokens=4), 25)
    length = inputs["input_ids"].shape[1]
    assert (towers, tokens) == ([1], [length, 25, 25, 25])
    bytes_per_token = 4 * 2 * 2 * 16 * 4  # layers, keys and values, heads, size, float32
    assert found.cache_bytes == pytest.approx((length + 75) * bytes_per_token, rel=0.01)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_shared_attention_runs_on_each_kernel(backend, monkeypatch):
    from uqkernels import ops

    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    inputs = {name: x.to(device) for name, x in captioners.batch("llava").items()}
    model = tiny.build().to(device)
    del model.get_decoder().layers[1:]
    model.config.text_config.num_hidden_layers = 1
    prompts, attention, found = SharedPrompts(model, inputs, 3), ops.attention, {}
    for name in ("reference", backend):
        monkeypatch.setattr(ops, "attention", lambda *a, name=name, **k: attention(*a, **k, backend=name))
        found[name] = beams.search(prompts, 3)
    assert torch.equal(found[backend].tokens, found["reference"].tokens)
    close(found[backend].scores, found["reference"].scores)


def test_bfloat16_stays_near_float32():
    captions = [[[5, 6, 7, 8], [9, 10, 11, 12]]]
    inputs = tiny.batch()
    half = inputs | {"pixel_values": inputs["pixel_values"].bfloat16()}
    found = given_captions.force(SharedPrompts(tiny.build(dtype=torch.bfloat16), half), captions)
    torch.testing.assert_close(
        found.logprob, given_captions.force(SharedPrompts(tiny.build(), inputs), captions).logprob, atol=0.15, rtol=0
    )


def test_fewer_captions_than_beams_leaves_the_rest_empty():
    prompts = SharedPrompts(tiny.build(), tiny.batch(), 1, suppress_tokens=list(range(3, tiny.VOCAB)))
    assert beams.search(prompts, 5).lengths.tolist() == [[1, 1, 1, 0, 0]]


def test_blip_keeps_the_callers_prompt_and_refuses_padding():
    ids = torch.tensor([[3, 4, tiny.END], [3, tiny.END, tiny.PAD]])
    inputs = captioners.batch("blip") | {"input_ids": ids}
    assert SharedPrompts(captioners.build("blip"), inputs).ids[0].tolist() == [captioners.START, 4]
    assert ids[0, 0] == 3
    with pytest.raises(UnsupportedError, match="different lengths"):
        SharedPrompts(captioners.build("blip"), inputs | {"attention_mask": (ids != tiny.PAD).long()})


def test_refusals():
    model, inputs = tiny.build(), tiny.batch()
    with pytest.raises(UnsupportedError, match="sample"):
        SharedPrompts(model, inputs, do_sample=True)
    with pytest.raises(UnsupportedError, match="stop_strings"):
        SharedPrompts(model, inputs, stop_strings=["."])
    with pytest.raises(InputError, match="num_beams"):
        SharedPrompts(model, inputs, num_beams=3)
    with pytest.raises(InputError, match="vocabulary"):
        given_captions.force(SharedPrompts(model, inputs), [[[tiny.VOCAB]]])
    model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(InputError, match="NaN"):
        beams.search(SharedPrompts(model, inputs, 3), 2)
