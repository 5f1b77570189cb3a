"""Constrained answers are valid by an independent validator, and are scored from the raw logits."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
import tokenizers
import torch
import transformers as hf
from llguidance import LLMatcher

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED
from uqkernels.cli.ask import _find_claim
from uqkernels.scoring.fields.constraint import JsonConstraint, vocabulary_of
from uqkernels.scoring.fields.shape import Shape
from uqkernels.text.json_leaves import find_leaves

pytestmark = pytest.mark.smoke
SHORT = {"type": "string", "maxLength": 3}
SCHEMA = {
    "type": "object",
    "properties": {
        "shop": SHORT,
        "paid": {"type": "boolean"},
        "items": {"type": "array", "minItems": 1, "maxItems": 2, "items": {"enum": ["tea", "jam"]}},
    },
    "required": ["shop", "paid", "items"],
}


def generate(tokenizer=None, counts=(1, 1), **options):
    inputs = tiny.batch(counts=counts)
    return uq.generate(tiny.build(), inputs, CACHED, processor=tokenizer or tiny.tokenizer(), **options)


def byte_level_tokenizer():
    """It has tokens that hold both a quote and a piece of a value."""
    merges = [("Ġ", '"'), ('"', ","), (".", '",'), ('Ġ"', "$"), ('"', "}"), ('"', ":")]
    pieces = ["<pad>", "<s>", "</s>", *'Ġ"{}[]:,.$0123456789abcdefghijklmnopqrstuvwxyz', *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 3, "num_return_sequences": 2},
        {"num_beams": 3},
        {"no_repeat_ngram_size": 1, "min_new_tokens": 200},
        {"tokenizer": byte_level_tokenizer()},
    ],
    ids=["greedy", "sampled", "beams", "other processors", "byte-level tokenizer"],
)
def test_every_answer_follows_the_schema_and_ends(options):
    for answer in generate(schema=SCHEMA, **options):
        value = json.loads(answer.text)
        jsonschema.validate(value, {**SCHEMA, "additionalProperties": False})
        assert answer.token_ids[-1] == tiny.END and answer.truncated is False
        assert list(answer.fields) == ["shop", "paid", *(f"items[{i}]" for i in range(len(value["items"])))]


def test_scores_come_from_the_raw_logits():
    (answer,) = generate(counts=(1,), schema=SCHEMA)
    inputs = tiny.batch()
    ids = torch.cat([inputs["input_ids"], torch.tensor([answer.token_ids])], dim=1)
    with torch.no_grad():
        logits = tiny.build(attention="eager")(input_ids=ids, pixel_values=inputs["pixel_values"]).logits[0]
    logprobs = logits[-len(answer.token_ids) - 1 : -1].log_softmax(-1)
    expected = logprobs.gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0]
    torch.testing.assert_close(torch.tensor(answer.token_logprob), expected, atol=1e-4, rtol=0)


def test_fields_before_a_cut_off_are_kept():
    def closes_strings(ids, scores):
        return scores + 50 * (torch.arange(tiny.VOCAB) == tiny.tokenizer().convert_tokens_to_ids('"'))

    options = {"fields": ["a", "total"], "logits_processor": [closes_strings], "counts": (1,)}
    assert json.loads(generate(**options)[0].text) == {"a": "", "total": ""}
    (cut,) = generate(**options, max_new_tokens=14)
    assert cut.truncated and list(cut.fields) == ["a"] and cut.doubt == 1 > cut.fields["a"].doubt


def test_a_string_that_loops_is_closed_and_the_answer_says_so():
    def says_zeros(ids, scores):
        return scores + 50 * (torch.arange(tiny.VOCAB) == tiny.tokenizer().convert_tokens_to_ids("0"))

    schema = {"properties": {"a": {"type": "string"}, "b": SHORT}, "required": ["a", "b"]}
    (answer,) = generate(schema=schema, logits_processor=[says_zeros], counts=(1,))
    assert json.loads(answer.text) == {"a": "0" * 128, "b": "000"} and answer.token_ids[-1] == tiny.END
    assert (answer.truncated, answer.doubt, answer.fields["a"].doubt, answer.fields["a"].doubtful) == (True, 1, 1, True)


def byte_tokenizer():
    """It can spell anything, and has tokens that begin, end and straddle escapes."""
    merges = [("Ġ", '"'), ("\\", "u"), ("\\", "/"), ("f", "c"), ("fc", "r"), ("/", "b"), ("0", "0"), ('"', "\\")]
    pieces = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


MODEL, BYTES = SimpleNamespace(generation_config=SimpleNamespace(eos_token_id=2)), byte_tokenizer()


def written(shape, meant):
    """What comes out when the model prefers the tokens of `meant`. It stops at the first that it is denied."""
    constraint, ids = JsonConstraint(MODEL, BYTES, shape), [1]
    for token in [*BYTES(meant).input_ids, 2]:
        scores = constraint(torch.tensor([ids]), (torch.arange(len(BYTES)) == token)[None].float())
        ids.append(int(scores.argmax()))
        if ids[-1] != token:
            break
    return BYTES.decode(ids[1:])


def of_one(value):
    return Shape.of(schema={"properties": {"a": value}, "required": ["a"]})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array"}, [1] * 100 + [5]),
        ({"type": "array"}, [[0] * 20] * 20),
        ({"type": "array"}, ["tea"] * 40),
        ({"type": "string"}, "TEA 1 x 2.50\n" * 12 + "TOTAL 30.00"),
        ({"type": "string"}, "-" * 80 + "0" * 64),
        ({"type": "number", "nullable": True}, None),
        ({"enum": ["x"], "nullable": True}, None),
        ({"type": "array", "items": {"type": "string", "nullable": True}, "nullable": True}, ["x", None]),
    ],
)
def test_a_valid_answer_is_not_changed(schema, value):
    meant = json.dumps({"a": value})
    assert written(of_one(schema), meant) == meant + "</s>"


@pytest.mark.parametrize(
    "value", [r"Z\u00fcrich", r"a\/b", r"\uD83D\ude00 ü\"\\u\n\u0022\u005c\u0007\u007f", r"\u4e2d"]
)
def test_every_escape_can_be_written(value):
    meant = f'{{"a": "{value}"}}'
    for shape in (Shape.of(["a"]), of_one({"type": "string", "maxLength": 12}), Shape.of_any({"type": "object"})):
        assert written(shape, meant) == meant + "</s>"
    (engine := LLMatcher(vocabulary_of(BYTES, [2]).tokenizer, Shape.of(["a"]).grammar)).consume_tokens(
        BYTES(meant).input_ids
    )
    assert engine.is_accepting()  # the grammar alone, as vLLM gets it


@pytest.mark.parametrize("value", [r'"\ud83d"', r'"\ude00"', r'"\u12"', r'"\x"', r"\u0031", r'"abc\u00fc"', "null"])
def test_a_broken_or_misplaced_escape_cannot(value):
    assert not written(of_one({"type": ["string", "number"], "maxLength": 3}), f'{{"a": {value}}}').endswith("</s>")


@pytest.mark.parametrize("value", [r"Z\u00FCrich", r"\u6771\u4eac", r"km\/h", r"\ud83d\udc4d", "東京"])
def test_a_key_or_a_choice_may_be_written_with_escapes(value):
    meant = rf'{{"Gr\u00f6\u00dfe": "{value}"}}'
    choices = Shape.of(schema={"properties": {"Größe": {"enum": ["Zürich", "東京", "km/h", "👍"]}}})
    for shape in (Shape.of(["Größe"]), choices):
        assert written(shape, meant) == meant + "</s>"
    assert not written(choices, r'{"Größe": "\u6771\u4ead"}').endswith("</s>")


def test_nullable_holds_wherever_a_reference_points():
    parts = {
        "a": {"type": "object", "nullable": True, "properties": {"n": {"type": "number"}}},
        "b": {"$ref": "#/properties/a/properties/n"},
        "c": {"$ref": "#/components/schemas/Total"},
    }
    schema = {"properties": parts, "components": {"schemas": {"Total": {"type": "number", "nullable": True}}}}
    meant = '{"a": null, "b": 1, "c": null}'
    assert written(Shape.of(schema=schema), meant) == meant + "</s>"


def test_a_model_that_loves_escapes_still_writes_valid_json():
    generator, shape = torch.Generator().manual_seed(0), of_one({"type": "string", "maxLength": 6})
    liked = torch.tensor([[5.0 * any(x in BYTES.decode([id]) for x in "\\ud8") for id in range(len(BYTES))]])
    for _ in range(40):
        constraint, ids = JsonConstraint(MODEL, BYTES, shape), [1]
        while ids[-1] != 2:
            scores = constraint(torch.tensor([ids]), liked)
            ids.append(int(torch.multinomial(scores.softmax(1), 1, generator=generator)))
        assert len(json.loads(BYTES.decode(ids[1:-1]))["a"].encode().decode()) <= 6


def test_a_field_is_found_by_its_own_name():
    names = ["Order No.", "Weight [kg]"]

    def closes_strings(ids, scores):
        return scores + 50 * (torch.arange(tiny.VOCAB) == tiny.tokenizer().convert_tokens_to_ids('"'))

    (answer,) = generate(fields=names, logits_processor=[closes_strings], counts=(1,))
    assert (
        list(answer.fields) == names and answer.doubt < 1 and _find_claim(answer.claims, "order no.").name == names[0]
    )
    assert Shape.of(["Order No", "Order No."]).missing(["Order No."]) == ["Order No"]
    assert [leaf.path for leaf in find_leaves('{"a.b": 1, "a": {"b": 2, "c.": 3}}')] == ['["a.b"]', "a.b", "a.c."]


def test_the_callers_end_token_ends_the_answer():
    assert generate(counts=(1,), schema=SCHEMA, eos_token_id=1)[0].token_ids[-1] == 1


def test_each_prompt_has_its_own_shape_or_none():
    model, tokenizer, inputs = tiny.build(), tiny.tokenizer(), tiny.batch(counts=(1, 1, 1))
    shapes = [Shape.of(schema={"properties": {name: SHORT}, "required": [name]}) for name in "ab"]
    constraint = JsonConstraint(model, tokenizer, [shapes[0], None, shapes[1]])
    held, free = (
        tokenizer.batch_decode(
            model.generate(**inputs, max_new_tokens=16, logits_processor=own)[:, inputs["input_ids"].shape[1] :],
            skip_special_tokens=True,
        )
        for own in ([constraint], [])
    )
    assert [list(json.loads(held[0])), held[1], list(json.loads(held[2]))] == [["a"], free[1], ["b"]]
    with pytest.raises(uq.InputError, match="one generate"):
        model.generate(**inputs, max_new_tokens=2, logits_processor=[constraint])


def test_the_json_starts_after_the_reasoning():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    constraint, ids, allowed = JsonConstraint(tiny.build(), tokenizer, Shape.of(["a"])), [], []
    for token in ("<think>", "x", "</think>"):
        ids.append(tokenizer.convert_tokens_to_ids(token))
        scores = constraint(torch.tensor([ids]), torch.zeros(1, len(tokenizer)))[0]
        allowed.append(set(tokenizer.convert_ids_to_tokens(scores.isfinite().nonzero()[:, 0].tolist())))
    assert allowed[0] == allowed[1] == set(tokenizer.get_vocab()) - {"</s>"}
    assert allowed[2] == {"Ġ", "{"}


def test_a_model_that_wants_a_number_must_open_the_string_with_the_space():
    tokenizer = byte_level_tokenizer()
    constraint, ids = JsonConstraint(tiny.build(), tokenizer, Shape.of(["a"])), [1]
    wanted = torch.tensor([[-len(tokenizer.decode([token])) for token in range(len(tokenizer))]], dtype=torch.float)
    while not tokenizer.decode(ids).endswith((': "', ": ")):  # the model prefers short tokens, such as a lone space
        ids.append(int(constraint(torch.tensor([ids]), wanted).argmax()))
    assert tokenizer.decode(ids[-1:]) == ' "'


@pytest.mark.parametrize("name", ["company,date", "What is the total?"])
def test_a_list_or_a_question_is_no_fields_name(name):
    with pytest.raises(uq.InputError, match="one field's name"):
        Shape.of(["total", name])


def test_a_name_that_the_tokenizer_cannot_spell_is_refused():
    with pytest.raises(uq.InputError, match="cannot write"):
        generate(fields=["größe"])


def test_fields_need_the_processor():
    with pytest.raises(uq.InputError, match="need processor="):
        uq.generate(tiny.build(), tiny.batch(), fields=["total"])
