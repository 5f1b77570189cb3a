"""`/v1/check`, and which replies have claims."""

import httpx
import pytest

import uqkernels as uq
from tests.serving.servers import data_url, in_process, photo, png, question
from uqkernels.hf.models.loading import load
from uqkernels.scoring import second_look

TEXT = "  A red cat naps, and there is no dog.\n"


def post(server, route, **body):
    return httpx.post(f"{server.url}/v1/{route}", json=body, timeout=120)


@pytest.mark.parametrize("again", [False, True])
def test_a_text_gets_the_verdicts_that_python_gives(served, folder, monkeypatch, again):
    monkeypatch.setitem(second_look._BORDERLINE, "object", (0, 1))
    found = post(served, "check", image=data_url(png(photo())), text=TEXT, second_look=again).json()["uncertainty"]
    answer = uq.load(folder, device="cpu").check(photo(), TEXT, second_look=again)
    assert [TEXT[own["start"] : own["stop"]] for own in found["claims"] + found["unchecked"]] == [
        "red",
        "cat",
        "dog",
        "naps",
    ]
    assert [own["doubt"] for own in found["claims"]] == pytest.approx([x.doubt for x in answer.claims], abs=1e-4)
    assert ("second_look" in found["claims"][1]["signals"], found["cleaned"].strip()) == (again, answer.cleaned)


def test_refusals(served):
    for body, param in (({"text": "A cat."}, "image"), ({"image": data_url(png(photo())), "text": " "}, "text")):
        assert post(served, "check", **body).json()["error"]["param"] == param


def test_a_chat_reply_gets_a_second_look(served, loaded, monkeypatch, prefer):
    monkeypatch.setitem(second_look._BORDERLINE, "object", (0, 1))
    prefer(loaded.tokenizer, " A cat is with a dog.")
    body = {"messages": question(photo()), "max_tokens": 30, "temperature": 0, "uncertainty": {"second_look": True}}
    claims = post(served, "chat/completions", **body).json()["choices"][0]["message"]["uncertainty"]["claims"]
    assert [own["name"] for own in claims if "second_look" in own["signals"]] == ["cat", "dog"]


def test_replies_about_an_image_have_claims_unless_they_are_turned_off(served, folder):
    def has_claims(server, messages, **wanted):
        reply = post(server, "chat/completions", messages=messages, max_tokens=3, uncertainty=wanted).json()
        return "claims" in reply["choices"][0]["message"]["uncertainty"]

    about, plain = question(photo()), [{"role": "user", "content": "Hello."}]
    assert has_claims(served, about) and not has_claims(served, about, claims=False) and not has_claims(served, plain)
    with in_process(load(folder, device="cpu"), claims=False) as sparing:
        assert not has_claims(sparing, about) and has_claims(sparing, about, claims=True)
