import os

import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tests.scoring.test_parts import BYTES
from uqkernels.text.alignment import TextStream, align, opens_reasoning, sentences, words


def wrap(model, decoder):
    core = Tokenizer(model)
    core.decoder = decoder
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")


def numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


CAT = "猫".encode()
FIRST, SECOND, THIRD = BYTES.tokenize("猫")
TOKENIZERS = {
    # Like Qwen's: a token may end one character and begin the next.
    "byte_level": wrap(
        models.BPE(numbered(["a", "Ġ", FIRST, SECOND, THIRD, "Ġ" + FIRST, SECOND + THIRD, THIRD + FIRST]), []),
        decoders.ByteLevel(),
    ),
    # Like Llama's: the first space is dropped, and one invalid byte spoils the whole run of bytes that it is in.
    "byte_fallback": wrap(
        models.BPE(numbered(["a", "▁", *(f"<0x{byte:X}>" for byte in CAT), "▁b", "<0x0A>", "<0xFF>"]), []),
        decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        ),
    ),
    "word_piece": wrap(
        models.WordPiece(numbered(["a", "cat", "##s", ".", "'", "s", "n't", "[UNK]"]), unk_token="[UNK]"),
        decoders.WordPiece(),
    ),
}
IDS = st.lists(st.sampled_from([[token] for token in range(9)] + [[2, 3, 4]] * 4), max_size=16).map(
    lambda runs: [token for run in runs for token in run]
)


def decode(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(derandomize=True, max_examples=150, deadline=None)
@given(IDS)
def test_offsets_match_decoding_every_prefix(name, ids):
    tokenizer = TOKENIZERS[name]
    text, expected, start = decode(tokenizer, ids), [], 0
    for count, token in enumerate(ids, 1):
        prefix = decode(tokenizer, ids[:count])
        stop = max(start, len(os.path.commonprefix([prefix, text])))  # noqa: RUF071
        shares = not text.startswith(prefix) and token != tokenizer.eos_token_id
        expected.append((start, min(stop + shares, len(text))))
        start = stop
    aligned = align(tokenizer, ids)
    assert (aligned.text, aligned.offsets) == (text, expected)
    for at in range(len(text)):
        assert aligned.tokens(at, at + 1) == [index for index, (a, b) in enumerate(expected) if a <= at < b] != []


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(derandomize=True, max_examples=100, deadline=None)
@given(IDS)
def test_a_stream_gives_each_character_as_soon_as_it_is_whole(name, ids):
    tokenizer = TOKENIZERS[name]
    stream, sent = TextStream(tokenizer), ""
    spoiled = name == "byte_fallback" and "\ufffd" in decode(tokenizer, ids)  # what was sent cannot be taken back
    for count, token in enumerate(ids, 1):
        sent += stream.add(token)
        assert spoiled or sent.startswith(decode(tokenizer, ids[:count]).rstrip("\ufffd"))
    sent += stream.finish()
    if spoiled:
        assert [c for c in sent if c in "ab"] == [c for c in decode(tokenizer, ids) if c in "ab"]
    else:
        assert sent == decode(tokenizer, ids)


def test_kept_special_tokens():
    ids = BYTES("a</think>b<end>").input_ids
    assert align(BYTES, ids).text == "ab"
    kept = align(BYTES, ids, keep=["</think>"])
    assert (kept.text, kept.offsets) == ("a</think>b", [(0, 1), (1, 9), (9, 10), (10, 10)])


@pytest.mark.parametrize(
    ("prompt", "opens"), [("Why? A:<think>\n", True), ("<think>\n\n</think>\n\n", False), ("<think>? A:", False)]
)
def test_a_prompt_that_opens_the_reasoning(prompt, opens):
    assert opens_reasoning(BYTES, BYTES(prompt).input_ids) == opens


def test_the_work_is_linear():
    class Counting:
        tokens = 0

        def decode(self, ids, **options):
            self.tokens += len(ids)
            return BYTES.decode(ids, **options)

    ids, counting = BYTES("a 猫😀" * 200).input_ids, Counting()
    align(counting, ids)
    stream = TextStream(counting)
    assert "".join(map(stream.add, ids)) == "a 猫😀" * 200
    assert counting.tokens < 20 * len(ids)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It's 3.50, well-known - 1,000!", ["It's", "3.50", "well-known", "1,000"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("桌子,猫-狗和苹果。", ["桌子", "猫", "狗", "和", "苹果"]),
        ("😀😀 a\U0001d400b \ufeff\ud800 Name:Ann", ["a\U0001d400b", "Name", "Ann"]),
        ("", []),
    ],
)
def test_words(text, expected):
    assert [text[start:stop] for start, stop in words(text)] == expected


def test_sentences():
    text = " Mr. Li paid 3.50 😀. Why?\n\n1. A cat\n2. A dog. 猫。狗。 "
    expected = ["Mr. Li paid 3.50 😀.", "Why?", "1. A cat", "2. A dog.", "猫。", "狗。"]
    assert [text[start:stop] for start, stop in sentences(text)] == expected
    assert sentences(" \n") == []
