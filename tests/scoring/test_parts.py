import json

import pytest
import tokenizers
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import uqkernels as uq

CONFIG = uq.VAUQConfig(range(1), 0.5, 2.0)


def byte_tokenizer():
    """A token a byte, so that other alphabets' characters are split."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", extra_special_tokens=["</think>"])


BYTES = byte_tokenizer()


def parts(text, tokenizer=BYTES, truncated=False):
    """Token i has entropy i, masked entropy 3i and log-probability -1."""
    ids = tokenizer(text, add_special_tokens=False).input_ids
    count = len(ids)
    values = ([*range(count)], [-1.0] * count, [*range(0, 3 * count, 3)], [0.0] * count)
    return uq.Parts(uq.Answer(ids, 0, 0, 0, 0, *values, [], [], None, CONFIG, truncated), tokenizer)


def test_span_scores():
    part = parts("A cat.<end>").span(2, 5)
    assert (part.text, part.tokens, part.entropy, part.masked_entropy) == ("cat", [2, 3, 4], 3, 9)
    assert (part.image_information, part.vauq, part.logprob) == (6, -9, -3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("a \u00e9\u732b\U0001f600", min_size=1, max_size=20))
def test_each_character_gets_exactly_its_bytes(text):
    whole = parts(text + "<end>")
    assert whole.text == text
    for index in range(len(text)):
        assert whole.span(index, index + 1).tokens == [
            *range(len(text[:index].encode()), len(text[: index + 1].encode()))
        ]


def test_tokenizer_that_drops_the_first_space():
    core = tokenizers.Tokenizer(
        tokenizers.models.Unigram([("\u2581a", -1), ("\u2581cat", -1), ("s", -1), ("?", -9)], 3, False)
    )
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    words = parts("a cats " * 5 + "a", hf.PreTrainedTokenizerFast(tokenizer_object=core)).words()
    assert [(word.text, word.tokens) for word in words[-3:]] == [("a", [12]), ("cats", [13, 14]), ("a", [15])]


def test_words_keep_numbers_and_contractions_whole():
    assert [word.text for word in parts("It's 3.50, well-known!").words()] == ["It's", "3.50", "well-known"]


@pytest.mark.parametrize(
    "frame", ["{}", "```json\n{}\n```", "Here [as asked]: {} Done.", '<think>{{"no": 1}}</think>{}']
)
@pytest.mark.parametrize("indent", [None, 2])
def test_fields(frame, indent):
    value = {"total": -12.5, "items": [{"name": 'a "b", c'}, None, []], "a.b": "", "ok": True}
    fields = parts(frame.format(json.dumps(value, indent=indent))).fields()
    assert {path: part.text for path, part in fields.items()} == {
        "total": "-12.5",
        "items[0].name": r"a \"b\", c",
        "items[1]": "null",
        "items[2]": "[]",
        "a.b": '""',
        "ok": "true",
    }
    assert len(fields["total"].tokens) == 5


@pytest.mark.parametrize(
    ("text", "truncated", "cause"),
    [
        ('{"a": {"b": "x', True, "cut off"),
        ('{"a": {"b": 1}, "c": "x', False, "not valid JSON"),
        ('<think>Perhaps {"a": 1}', True, "during its reasoning"),
        ("{'a': [1]}", False, "not valid JSON"),
        ("A cat.", False, "not valid JSON"),
        ("[" * 100 + "]" * 100, False, "nested"),
    ],
)
def test_no_fields(text, truncated, cause):
    with pytest.raises(uq.InputError, match=cause):
        parts(text, truncated=truncated).fields()


def test_fields_before_a_cut_off_are_kept():
    assert list(parts('{"a": {"b": 1}, "c": "x', truncated=True).fields()) == ["a.b"]
    assert list(parts('{"a": 1, "b": 25', truncated=True).fields()) == ["a"]
    assert list(parts('{"a": 1, "b": 25\n', truncated=True).fields()) == ["a", "b"]


def test_json_in_reasoning_that_the_prompt_opened():
    cut_off = parts('Perhaps {"a": 1} or', truncated=True)
    with pytest.raises(uq.InputError, match="during its reasoning"):
        cut_off.fields(thinking=True)
    object.__setattr__(cut_off._answer, "thinking", True)
    for method in (cut_off.fields, cut_off.final):
        with pytest.raises(uq.InputError, match="during its reasoning"):
            method()
    assert list(parts('Perhaps {"a": 1}</think>{"b": 2}').fields(thinking=True)) == ["b"]


@pytest.mark.parametrize("text", ["<think>Hm.</think>\n\nA cat.<end>", "Hm.</think>A cat.", " A cat.<end>"])
def test_final_answer(text):
    final = parts(text).final()
    assert (final.text, len(final.tokens)) == ("A cat.", 6)


def test_cut_off_while_reasoning():
    with pytest.raises(uq.InputError, match="cut off"):
        parts("<think>Hm", truncated=True).final()
    with pytest.raises(uq.InputError, match="cut off"):
        parts("Hm", truncated=True).final(thinking=True)


@pytest.mark.parametrize("span", [(2, 2), (-1, 2), (0, 99)])
def test_bad_span(span):
    with pytest.raises(uq.InputError, match="not a span"):
        parts("A cat.").span(*span)
