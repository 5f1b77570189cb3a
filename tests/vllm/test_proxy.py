"""The proxy in front of stock vLLM, through the official client."""

import shutil
from typing import Literal

import openai
import pydantic
import pytest
from PIL import Image

import uqkernels as uq
from tests.serving.servers import data_url, in_process, photo, question, without_claims
from tests.support.pictures import document
from tests.vllm import checkpoints, servers
from uqkernels.files.images import read_pages
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import load

SCORES = ("vauq", "entropy", "image_information")
# Of the special tokens, a random model may write only the one that a test asks for.
NEVER = dict.fromkeys(map(str, range(checkpoints.token("a"))), -100)
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    """A tiny LLaVA whose template reads an argument."""
    loaded, folder = load(checkpoint("llava")), tmp_path_factory.mktemp("upstream")
    shutil.copytree(checkpoint("llava"), folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text("{{ mood or '' }}" + loaded.processor.chat_template)
    return str(folder)


@pytest.fixture(scope="module")
def loaded(folder):
    return load(folder, dtype="float32")


@pytest.fixture(scope="module")
def upstream(folder):
    options = ("--served-model-name", "tiny", "--dtype", "float32", "--enforce-eager", "--max-model-len", "320")
    tools = ("--enable-auto-tool-choice", "--tool-call-parser", "pythonic")
    with servers.serving(servers.STOCK, folder, *options, *tools) as server:
        yield server


@pytest.fixture(scope="module")
def proxy(folder, upstream):
    with in_process(load(folder, dtype="float32"), upstream=upstream.url) as server:
        yield server.client()


def ask(client, stream=False, messages=None, extra=None, **options):
    """The first choice's text, token ids, finish reason and score."""
    options = {"max_tokens": 12, "temperature": 0, "logit_bias": NEVER, "stream": stream, **options}
    extra = {"return_token_ids": True, **(extra or {})}
    reply = client.chat.completions.create(
        model="tiny", messages=messages or question(photo()), extra_body=extra, **options
    )
    choices = [chunk.choices[0] for chunk in reply if chunk.choices] if stream else reply.choices
    said = [choice.delta if stream else choice.message for choice in choices]
    ids = [token for choice in choices for token in getattr(choice, "token_ids", None) or ()]
    found = getattr(said[-1], "uncertainty", None)
    return (
        "".join(x.content or "" for x in said),
        ids,
        choices[-1].finish_reason,
        found if "claims" in str(options) else without_claims(found),
    )


def score(loaded, ids, turns=None):
    """`uq.score`'s, and no warning."""
    (answer,) = uq.score(loaded.model, loaded.encode([turns or [Turn("user", [photo(), "What?"])]]), [ids])
    return pytest.approx({name: getattr(answer, name) for name in SCORES}, abs=1e-4)


@both_ways
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_the_engines_own_tokens_are_passed_on_and_scored(proxy, upstream, loaded, stream, temperature):
    options = {"temperature": temperature, "seed": 0}
    *answer, found = ask(proxy, stream, **options)
    assert (*answer, None) == ask(upstream.client, stream, **options)
    assert found == score(loaded, answer[1])
    assert ask(proxy, stream, extra={"return_token_ids": False}, **options)[1::2] == ([], found)


@both_ways
def test_tokens_that_have_no_text(proxy, loaded, stream):
    text, ids, _, found = ask(proxy, stream, logit_bias={"1": 100}, max_tokens=3)
    assert (text, ids, found) == ("", [1, 1, 1], score(loaded, ids))


@both_ways
def test_a_stop_string_that_never_fires_keeps_the_end_token(proxy, loaded, stream):
    options = {"logit_bias": {**NEVER, str(checkpoints.END): 100}, "extra": {"min_tokens": 5}}
    _, ids, reason, found = ask(proxy, stream, stop=[f"never {n}" for n in range(4)], **options)
    assert (len(ids), ids[-1], reason, found) == (6, checkpoints.END, "stop", score(loaded, ids))


@both_ways
def test_a_stop_string_that_fires(proxy, loaded, stream):
    options = {"temperature": 1.5, "seed": 0}
    whole, all_ids, *_ = ask(proxy, **options)
    text, ids, reason, found = ask(proxy, stream, stop=whole[5:8], **options)
    assert (text, ids, reason, found) == (whole[:5], all_ids[: len(ids)], "stop", score(loaded, ids))


def test_five_stop_strings_are_the_engines_to_judge(proxy, upstream):
    def outcome(client):
        try:
            return ask(client, stop=[f"never {n}" for n in range(5)])[:3]
        except openai.BadRequestError as error:
            return error.body

    assert outcome(proxy) == outcome(upstream.client)


def test_tool_turns_and_reasoning_in_the_history(proxy, upstream):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        *question(photo()),
        {"role": "assistant", "content": "So", "reasoning": "Hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "7"},
    ]
    options = {"messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    *answer, found = ask(proxy, **options)
    assert (*answer, None) == ask(upstream.client, **options)
    assert found.keys() == {*SCORES}


def test_usage_in_every_chunk(proxy):
    counts = {"include_usage": True, "continuous_usage_stats": True}
    chunks = proxy.chat.completions.create(
        model="tiny",
        messages=question(photo()),
        max_tokens=4,
        logit_bias=NEVER,
        stream=True,
        stream_options=counts,
        seed=0,
    )
    *_, ending, last = chunks = list(chunks)
    assert all(chunk.usage for chunk in chunks) and last.usage.completion_tokens == 4
    assert ending.choices[0].delta.uncertainty["vauq"] is not None


def test_continuing_a_message_is_answered_without_a_score(proxy, upstream):
    messages = [*question(photo()), {"role": "assistant", "content": "It is"}]
    options = {"messages": messages, "extra": {"continue_final_message": True, "add_generation_prompt": False}}
    *answer, found = ask(proxy, **options)
    assert (*answer, None) == ask(upstream.client, **options)
    assert found["vauq"] is None and "continue_final_message" in found["error"]


def test_template_arguments(proxy, loaded):
    _, ids, _, found = ask(proxy, extra={"add_generation_prompt": True, "chat_template_kwargs": {"mood": "Be glad. "}})
    assert found == score(loaded.with_template_args({"mood": "Be glad. "}), ids) != score(loaded, ids)


def test_a_pdf(proxy, loaded):
    _, ids, _, found = ask(proxy, messages=question(data_url(pdf := document("PDF", ["red", "blue"]))))
    assert found == score(loaded, ids, [Turn("user", [*read_pages(pdf), "What?"])])


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]


def test_structured_output_has_its_fields(proxy, loaded):
    blanks = {
        str(token): -100 for piece, token in loaded.tokenizer.vocab.items() if piece.isspace()
    }  # or it never ends
    reply = proxy.chat.completions.parse(
        model="tiny", messages=question(photo()), response_format=Pet, temperature=0, logit_bias=blanks
    )
    message = reply.choices[0].message
    assert message.uncertainty["fields"]["kind"]["text"] == message.parsed.kind and "warning" not in message.uncertainty


@both_ways
def test_another_resizing_to_the_same_tokens_is_noticed(folder, upstream, stream):
    ours = load(folder, dtype="float32")
    ours.processor.image_processor.resample = Image.Resampling.NEAREST
    with in_process(ours, upstream=upstream.url) as server:
        warning = ask(server.client(), stream)[-1]["warning"]
    assert "resized the image differently" in warning and "counted" not in warning


def test_the_model_by_its_name(proxy):
    assert proxy.models.retrieve("tiny").owned_by == "vllm"
