"""A real server process, through the official client."""

import math
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
from PIL import Image

import uqkernels as uq
from tests.serving.servers import data_url, photo, png, question, serve, stand_in, wait_until, without_claims
from tests.support import tiny
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.scoring.calibration import SETTINGS, Calibration

SCORES = ("vauq", "entropy", "image_information")
KEY = {"Authorization": "Bearer secret"}
DETAIL = {"uncertainty": {"tokens": True}}


@pytest.fixture(scope="module")
def image_host():
    pages = {
        "/photo": (200, {}, png(photo())),
        "/moved": (302, {"Location": "/photo"}, b""),
        "/huge": (200, {}, bytes(10**6)),
    }
    with stand_in(lambda path, _: pages[path]) as host:
        yield host


@pytest.fixture(scope="module")
def expected(loaded):
    return lambda seed, count=6: uq.generate(
        loaded.model, loaded.prompts([[photo(seed)]], ["What?"]), max_new_tokens=count
    )[0]


@pytest.fixture(scope="module")
def server(folder, loaded, image_host, expected, tmp_path_factory):
    """Its calibration's threshold lies between the risks of photos 0 and 1."""
    first, second = expected(0), expected(1)
    settings = {**dict.fromkeys(SETTINGS), "model": folder, **describe_model(loaded.model)}
    slope = 1.0 if first.vauq < second.vauq else -1.0
    path = tmp_path_factory.mktemp("calibration") / "fit.json"
    Calibration(first.config, settings, (slope,), -slope * (first.vauq + second.vauq) / 2, threshold=0.5).save(path)
    limits = ("--max-bytes", 200_000, "--max-images", 2, "--max-pixels", 10**6, "--max-prompt-tokens", 300)
    more = ("--image-host", image_host, "--calibration", path, "--methods", "perplexity", "eigenscore")
    with serve(folder, "--api-key", "secret", *more, *limits) as running:
        yield running


@pytest.fixture
def chat(server, folder):
    create = server.client("secret").chat.completions.create
    return lambda messages=None, **options: create(
        **{"model": folder, "messages": messages or question(photo()), "max_tokens": 6, **options}
    )


def assert_scores(found, answer):
    assert [found[name] for name in SCORES] == pytest.approx([getattr(answer, name) for name in SCORES], abs=1e-4)


def test_answer_and_score(chat, expected, loaded):
    reply, answer = chat(), expected(0)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (loaded.tokenizer.decode(answer.token_ids), "length")
    claimed = {"doubt", "claims", "doubt_weights", "unchecked", "cleaned"}
    assert set(choice.message.uncertainty) == {*SCORES, "risk", *claimed}
    assert_scores(choice.message.uncertainty, answer)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len("user: What? assistant:") + 16, 6)
    assert not hasattr(chat(extra_body={"uncertainty": False}).choices[0].message, "uncertainty")


def test_the_guides_examples(server, tmp_path, monkeypatch, capsys):
    guide = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    example = "".join(re.findall(r"```python\n(.*?)```", guide, re.S))
    monkeypatch.chdir(tmp_path)
    Path("examples/photos").mkdir(parents=True)
    photo().save("examples/photos/chelsea.png")
    exec(example.replace("http://127.0.0.1:8000", server.url).replace('"none"', '"secret"'), {})
    printed = capsys.readouterr().out
    assert re.search(r"'vauq': .*\nspecies=.*\n.*'doubt': .*\n-?\d+\.\d+ ", printed)


def test_models_and_the_key(server, folder):
    assert [model.id for model in server.client("secret").models.list()] == [folder]
    with pytest.raises(openai.AuthenticationError):
        server.client("wrong").models.list()


def test_stream(chat, expected):
    *chunks, counts = chat(stream=True, stream_options={"include_usage": True})
    *tokens, last = (chunk.choices[0] for chunk in chunks)
    assert "".join(token.delta.content for token in tokens) == chat().choices[0].message.content
    assert [(token.finish_reason, hasattr(token.delta, "uncertainty")) for token in tokens] == [(None, False)] * 6
    assert (last.finish_reason, last.delta.content, counts.usage.completion_tokens) == ("length", None, 6)
    assert_scores(last.delta.uncertainty, expected(0))
    assert all(chunk.choices for chunk in chat(stream=True))


def test_several_turns_and_images(chat, loaded):
    first = chat().choices[0].message
    messages = [*question(photo()), first, *question(photo(1), text="And?")]
    found = chat(messages, extra_body=DETAIL).choices[0].message.uncertainty
    turns = [Turn("user", [photo(), "What?"]), Turn("assistant", [first.content]), Turn("user", [photo(1), "And?"])]
    assert_scores(found, uq.score(loaded.model, loaded.encode([turns]), [found["token_ids"]])[0])


def test_n_seed_and_logprobs(chat, loaded):
    options = {"n": 3, "temperature": 1.0, "top_p": 0.9, "logprobs": True, "top_logprobs": 2, "extra_body": DETAIL}
    reply, again, other = ([c.message.content for c in r.choices] for r in (chat(seed=s, **options) for s in (1, 1, 2)))
    assert reply == again != other
    assert len(set(reply)) == 3
    for choice in chat(seed=1, **options).choices:
        found = choice.message.uncertainty
        (answer,) = uq.score(loaded.model, loaded.prompts([[photo()]], ["What?"]), [found["token_ids"]])
        assert_scores(found, answer)
        entries = choice.logprobs.content
        assert [e.logprob for e in entries] == pytest.approx(answer.token_logprob[: len(entries)], abs=1e-4)
        assert all(e.top_logprobs[0].logprob >= max(e.logprob, e.top_logprobs[1].logprob) for e in entries)


@pytest.mark.parametrize("stream", [False, True])
def test_stop(chat, stream):
    options = {"temperature": 1.0, "seed": 3, "max_tokens": 8}
    text = chat(**options).choices[0].message.content
    reply = chat(stop=["\x00", text[3:6]], stream=stream, **options)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join((c.delta if stream else c.message).content or "" for c in choices) == text[:3]
    assert choices[-1].finish_reason == "stop"


def test_concurrent_requests_score_as_they_do_alone(chat, server):
    def ask(seed):
        messages = question(*[photo(seed)] * (seed % 3), text="What?" * (1 + seed % 4))
        return chat(messages, max_tokens=3 + 5 * seed, temperature=seed % 2, seed=seed).choices[0].message

    def shared_rows():
        return server.metric("uqkernels_batch_size_sum") - server.metric("uqkernels_batch_size_count")

    alone, before = list(map(ask, range(10))), shared_rows()
    with ThreadPoolExecutor(10) as pool:
        together = list(pool.map(ask, reversed(range(10))))[::-1]
    assert shared_rows() > before
    for one, other in zip(alone, together, strict=True):
        assert one.content == other.content
        assert without_claims(one.uncertainty) == pytest.approx(without_claims(other.uncertainty), abs=1e-4)
        assert one.uncertainty.get("doubt", -1) == pytest.approx(other.uncertainty.get("doubt", -1), abs=1e-4)
    assert server.metric("uqkernels_feature_cache_hits") > 0


@pytest.mark.parametrize("stream", [False, True])
def test_abstaining(chat, stream):
    def ask(seed):
        reply = chat(
            question(photo(seed)),
            stream=stream,
            logprobs=True,
            extra_body={"uncertainty": dict.fromkeys(("abstain", "tokens", "claims", "fields", "view"), True)},
        )
        (choice,) = [chunk.choices[0] for chunk in reply] if stream else reply.choices
        return choice.delta if stream else choice.message, choice.logprobs

    (shown, _), (held, logprobs) = ask(0), ask(1)
    assert (len(shown.content), shown.uncertainty["abstained"]) == (6, False)
    assert {"claims", "doubt", "view"} <= shown.uncertainty.keys()
    assert (held.content, logprobs.content, set(held.uncertainty)) == (None, [], {*SCORES, "risk", "abstained"})
    assert held.refusal and shown.uncertainty["risk"] < 0.5 < held.uncertainty["risk"]


def test_score_route(server, loaded):
    body = {"messages": question(photo()), "answer": '{"a": 12}', "uncertainty": {"fields": True}}
    found = httpx.post(f"{server.url}/v1/score", json=body, headers=KEY, timeout=60).json()["uncertainty"]
    ids = [*loaded.tokenizer(' {"a": 12}').input_ids, tiny.END]
    (answer,) = uq.score(loaded.model, loaded.prompts([[photo()]], ["What?"]), [ids])
    assert_scores(found, answer)
    assert found["fields"]["a"]["entropy"] == pytest.approx(sum(answer.token_entropy[7:9]) / 2, abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_claims(chat, loaded, stream):
    reply = chat(stream=stream, extra_body={"uncertainty": {"claims": True}})
    messages = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    content, found = "".join(message.content or "" for message in messages), messages[-1].uncertainty
    inputs = loaded.prompts([[photo()]], ["What?"])
    (answer,) = uq.generate(loaded.model, inputs, processor=loaded.processor, claims=True, max_new_tokens=6)
    assert [content[own["start"] : own["stop"]] for own in found["claims"]] == [own.text for own in answer.claims] != []
    assert found["doubt"] == pytest.approx(answer.doubt, abs=1e-4)


def test_claims_of_a_given_answer_index_it_as_it_was_sent(server):
    answer = "\n  A cat sees \N{OWL} and 2 owls by a sign. "  # the tokenizer has no owl
    body = {"messages": question(photo()), "answer": answer, "uncertainty": {"claims": True}}
    found = httpx.post(f"{server.url}/v1/score", json=body, headers=KEY, timeout=60).json()["uncertainty"]
    assert [answer[own["start"] : own["stop"]] for own in found["claims"]] == ["cat", "2", "owls", "sign"]


def test_methods(chat, server, expected):
    found = chat(extra_body={"uncertainty": {"methods": ["perplexity"]}}).choices[0].message.uncertainty
    assert found["methods"] == {"perplexity": pytest.approx(math.exp(-sum(expected(0).token_logprob) / 6), rel=1e-3)}
    turns = [*question(photo()), {"role": "assistant", "content": "A"}, *question(photo(1), text="And?")]
    body = {"messages": turns, "answer": "B", "uncertainty": {"methods": True}}
    found = httpx.post(f"{server.url}/v1/score", json=body, headers=KEY, timeout=60).json()["uncertainty"]
    assert list(found["methods"]) == ["perplexity", "eigenscore"] and None not in found["methods"].values()


def test_image_from_a_listed_host(chat, image_host, expected):
    assert_scores(chat(question(f"http://{image_host}/photo")).choices[0].message.uncertainty, expected(0))
    for path, cause in (("moved", "answered 302"), ("huge", "over the limit")):
        with pytest.raises(openai.APIStatusError, match=cause):
            chat(question(f"http://{image_host}/{path}"))


def test_no_other_host_and_no_local_file(chat, tmp_path):
    visits = []
    photo().save(path := tmp_path / "photo.png")
    with stand_in(lambda path, _: visits.append(path)) as host:
        for url in (f"http://{host}/photo", str(path), path.as_uri()):
            with pytest.raises(openai.BadRequestError, match="host that this server lists"):
                chat(question(url))
    assert not visits


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        ({"modalities": ["audio"]}, 400, "modalities: this parameter is not supported"),
        ({"logit_bias": {"97": 1}}, 400, "outside the vocabulary"),
        ({"tool_choice": "required"}, 400, "needs tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, 400, "not among the tools"),
        ({"response_format": {"type": "json_schema"}}, 400, "needs its json_schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, 400, "schema cannot"),
        ({"temperature": 3}, 400, "temperature"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"extra_body": {"uncertainty": {"methods": ["svar"]}}}, 400, "offers: perplexity, eigenscore"),
        ({"extra_body": {"uncertainty": {"methods": ["os:getcwd"]}}}, 400, "offers: perplexity, eigenscore"),
        ({"n": 9}, 400, "limit is 8"),
        ({"model": "another"}, 404, "only the model"),
        ({"messages": [{"role": "robot", "content": "1"}]}, 400, "role"),
        ({"messages": [*question(), {"role": "assistant", "content": "A"}]}, 400, "last message"),
        ({"messages": [{"role": "system", "content": "Hi"}, *question()]}, 400, "calibration was fitted with system"),
        ({"messages": question(text="<image>")}, 400, "control token"),
        ({"messages": question(text="a" * 400)}, 400, "limit is 300"),
        ({"messages": question(text="a" * 100_000)}, 400, "limit is 300"),
        ({"messages": question(text="a" * 300_000)}, 413, "bytes"),
        ({"messages": question(*[photo()] * 3)}, 400, "3 images"),
        ({"messages": question(*[Image.new("1", (2100, 2100))] * 2)}, 400, "image 2 has more than"),
        ({"messages": question(Image.new("1", (1, 900_000)))}, 400, "200 times"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in ("</", "s>")]}]}, 400, "</s>"),
        ({"messages": question(data_url(b"text"))}, 400, "not an image"),
        ({"messages": question(data_url(png(photo())[:200]))}, 400, "truncated"),
        ({"messages": question("data:image/png;base64,a")}, 400, "base64"),
    ],
)
def test_refusals(chat, options, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        chat(**options)
    assert (refusal.value.status_code, set(refusal.value.body)) == (status, {"message", "type", "param", "code"})


def test_neutral_values_are_accepted(chat):
    assert chat(frequency_penalty=0, tools=None, user="me", stop=None, response_format={"type": "text"}).choices


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"user": ' + b"[" * 50_000 + b"]" * 50_000 + b"}"], ids=len
)
def test_broken_json(server, body):
    reply = httpx.post(f"{server.url}/v1/chat/completions", content=body, headers=KEY)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """A model that never ends an answer."""
    folder = tiny.save_llava(tmp_path_factory.mktemp("endless"))
    settings = tiny.build().generation_config
    settings.suppress_tokens += [tiny.END]
    settings.save_pretrained(folder)
    return folder


def test_overload_leaving_and_draining(endless):
    with serve(endless, "--max-requests", 2, "--max-batch", 1, "--max-tokens", 2000) as server:

        def stream(count):
            chunks = server.client().chat.completions.create(
                model=endless, messages=question(photo()), max_tokens=count, stream=True
            )
            return chunks

        next(running := stream(2000))
        queued = stream(2000)
        with pytest.raises(openai.RateLimitError) as refusal:
            stream(1)
        assert refusal.value.response.headers["retry-after"] == "1"
        assert server.metric("uqkernels_queue_depth") == 1
        queued.close()
        running.close()
        wait_until(lambda: server.metric("uqkernels_requests_total", status="499") == 2)
        assert len(list(stream(1))) == 2
        assert server.metric("uqkernels_generated_tokens_total") < 1000

        next(last := stream(100))
        server.process.send_signal(signal.SIGTERM)
        assert list(last)[-1].choices[0].delta.uncertainty["vauq"] is not None
        assert server.process.wait(60) == 0


def test_answers_that_outlast_the_drain_end_with_an_error(endless):
    with serve(endless, "--drain", 1, "--max-tokens", 2000) as server, ThreadPoolExecutor(1) as pool:
        create, options = server.client().chat.completions.create, {"model": endless, "messages": question(photo())}
        next(stream := create(**options, n=8, stream=True))
        whole = pool.submit(create, **options)
        wait_until(lambda: server.metric("uqkernels_queue_depth") == 1)
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shut down") as cut_off:
            list(stream)
        assert cut_off.value.body == whole.exception().body and whole.exception().status_code == 503
        assert (cut_off.value.body["type"], cut_off.value.body["code"]) == ("server_error", "shutting_down")
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()
