"""How tokens are chosen and spelled, through the official client and against stock `generate`."""

import collections
import copy
import math

import pytest
import tokenizers
import torch
import transformers as hf

from tests.serving.servers import in_process, photo
from tests.support import tiny
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.hf.models.loading import load
from uqkernels.scoring.calibration import SETTINGS, Calibration
from uqkernels.scoring.config import resolve
from uqkernels.serving import decoding


def ids_of(server, extra=None, **options):
    reply = server.chat(extra_body={"uncertainty": {"tokens": True}, **(extra or {})}, **options)
    return reply.choices[0].message.uncertainty["token_ids"]


def stock(loaded, count, **options):
    model, inputs = tiny.build(attention="eager"), loaded.prompts([[photo()]], ["What?"])
    model.generation_config = copy.deepcopy(loaded.model.generation_config)
    output = model.generate(**inputs, max_new_tokens=count, return_dict_in_generate=True, output_scores=True, **options)
    return output.sequences[0, inputs.input_ids.shape[1] :].tolist(), output.scores


def checkpoint(folder, **settings):
    loaded = load(folder)
    loaded.model.generation_config.update(**settings)
    return loaded


@pytest.mark.parametrize(
    ("saved", "asked"),
    [
        ({}, {"temperature": 0.7, "top_k": 5}),
        ({}, {"temperature": 1.5, "min_p": 0.2}),
        ({}, {"temperature": 1.0, "top_k": 20, "top_p": 0.6, "min_p": 0.1, "repetition_penalty": 1.4}),
        ({"do_sample": True}, {}),
        ({"top_k": 5, "top_p": 0.9}, {"temperature": 1.0}),
        ({"do_sample": True, "temperature": 0.5, "typical_p": 0.5, "repetition_penalty": 1.2}, {}),
        ({"do_sample": True, "top_k": 1, "top_p": 0.5}, {"top_k": 0}),
    ],
)
def test_a_token_is_drawn_from_what_stock_generate_draws_from(folder, monkeypatch, saved, asked):
    drawn_from, draw = [], decoding.draw_tokens
    monkeypatch.setattr(decoding, "draw_tokens", lambda scores, *rest: drawn_from.append(scores) or draw(scores, *rest))
    with in_process(loaded := checkpoint(folder, **saved)) as server:
        ids_of(server, asked, max_tokens=1)
    _, (scores,) = stock(loaded, 1, do_sample=True, **(asked if saved else {"top_k": 0, **asked}))
    assert 1 < scores.isfinite().sum() < 60
    torch.testing.assert_close(drawn_from[0].softmax(-1), scores.softmax(-1), atol=1e-4, rtol=0)


def test_a_checkpoint_with_a_top_k_of_one(folder):
    with in_process(loaded := checkpoint(folder, do_sample=True, top_k=1, repetition_penalty=1.5)) as server:
        expected, _ = stock(loaded, 12)
        assert [ids_of(server, seed=seed, max_tokens=12) for seed in range(3)] == [expected] * 3
    assert expected != stock(loaded, 12, repetition_penalty=1.0)[0]


@pytest.mark.parametrize(("frequency", "presence"), [(0.4, 0), (0, 0.4), (2, -2)])
def test_openais_penalties(served, loaded, frequency, presence):
    start = loaded.prompts([[photo()]], ["What?"]).input_ids.shape[1]

    def as_openai_documents_them(input_ids, scores):
        for token, count in collections.Counter(input_ids[0, start:].tolist()).items():
            scores[0, token] -= count * frequency + presence
        return scores

    expected, _ = stock(loaded, 30, logits_processor=[as_openai_documents_them])
    assert ids_of(served, frequency_penalty=frequency, presence_penalty=presence, max_tokens=30) == expected
    assert expected != stock(loaded, 30)[0]


def test_special_tokens_stay_on_request(served):
    for skip, text in ((True, ""), (False, "<s><s>")):
        reply = served.chat(
            logit_bias={"1": 100}, max_tokens=2, logprobs=True, extra_body={"skip_special_tokens": skip}
        )
        (choice,) = reply.choices
        assert choice.message.content == b"".join(bytes(x.bytes) for x in choice.logprobs.content).decode() == text


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_limit_above_the_servers_is_capped(loaded, name):
    with in_process(loaded, limits={"max_tokens": 4}) as server:
        reply = server.chat(**{"max_tokens": None, name: 16384})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "length")


def test_a_calibrated_server_is_greedy_unless_asked_and_then_warns(folder):
    loaded = checkpoint(folder, do_sample=True, temperature=2.0, repetition_penalty=1.05)
    settings = {**dict.fromkeys(SETTINGS), "model": folder, **describe_model(loaded.model)}
    calibration = Calibration(resolve(examine(loaded.model), None)[0], settings, (1.0,), 0.0)
    with in_process(loaded, calibration=calibration) as server:
        assert ids_of(server, seed=1) == stock(loaded, 6, do_sample=False)[0] != ids_of(server, seed=1, temperature=2)
        assert "warning" not in server.chat().choices[0].message.uncertainty
        assert not hasattr(server.chat(extra_body={"repetition_penalty": 1.05}), "warnings")
        assert "repetition_penalty" in server.chat(extra_body={"repetition_penalty": 1.0}).warnings[0]
        for options, cause in (({"temperature": 0.5}, "was sampled"), ({"presence_penalty": 1}, "presence_penalty")):
            reply = server.chat(**options)
            assert cause in reply.warnings[0] == reply.choices[0].message.uncertainty["warning"]


def byte_tokenizer(kind):
    """A tokenizer that spells Chinese byte by byte, as GPT-2's or as SentencePiece's does."""
    pieces = tokenizers.pre_tokenizers.ByteLevel.alphabet() if kind == "byte level" else ["\u2581"]
    pieces += [] if kind == "byte level" else [f"<0x{byte:02X}>" for byte in range(256)]
    special = {"<pad>": tiny.PAD, "<s>": 1, "</s>": tiny.END, "<image>": tiny.IMAGE}
    fillers = {f"<{index}>": index for index in range(3, tiny.VOCAB) if index != tiny.IMAGE}
    vocabulary = {**special, **fillers, **{x: tiny.VOCAB + index for index, x in enumerate(sorted(pieces))}}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=kind != "byte level"))
    if kind == "byte level":
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
    else:
        steps = tokenizers.decoders
        core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = steps.Sequence(
            [steps.Replace("\u2581", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
        )
    marks = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens={"image_token": "<image>"}, **marks)


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_bytes_and_token_texts_spell_the_answer(folder, prefer, kind):
    loaded, text = load(folder), "总计8元 ok"
    loaded.processor.tokenizer = byte_tokenizer(kind)
    loaded.model.resize_token_embeddings(len(loaded.tokenizer), mean_resizing=False)
    ids = prefer(loaded.tokenizer, text)
    options = {"logprobs": True, "top_logprobs": 20, "max_tokens": 99, "extra_body": {"uncertainty": {"tokens": True}}}
    with in_process(loaded) as server:
        (whole,) = server.chat(**options).choices
        pieces = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **options)]
    entries, found = whole.logprobs.content, whole.message.uncertainty
    assert whole.message.content == b"".join(bytes(x.bytes) for x in entries).decode() == text
    assert [x.bytes for piece in pieces if piece for x in piece.content] == [x.bytes for x in entries]
    assert all(x.bytes is not None and math.isfinite(x.logprob) for entry in entries for x in entry.top_logprobs)
    assert ("".join(found["token_text"]), len(found["token_text"]), found["token_ids"]) == (text, len(ids), ids)
