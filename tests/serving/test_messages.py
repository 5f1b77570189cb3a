"""Messages and attachments as clients send them, through the official client."""

import base64

import openai
import pillow_heif
import pytest
from PIL import Image

import uqkernels as uq
from tests.files.test_images import animation, video
from tests.hf.test_chat import THINKING, TOKENS
from tests.serving.servers import data_url, in_process, photo, question
from tests.support import tiny
from tests.support.pictures import document, encoded
from uqkernels.files.images import read_pages
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import load
from uqkernels.serving.attachments import read_attachments
from uqkernels.serving.settings import Limits


def assert_saw(reply, loaded, turns):
    """The reply is the library's own for these turns."""
    inputs = loaded.encode([turns])
    (answer,) = uq.generate(loaded.model, inputs, max_new_tokens=6)
    assert reply.usage.prompt_tokens == inputs.input_ids.shape[1]
    assert reply.choices[0].message.uncertainty["vauq"] == pytest.approx(answer.vauq, abs=1e-4)


def attached(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def file_part(data, prefix="data:application/pdf;base64,"):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": prefix + base64.b64encode(data).decode()}}


@pytest.mark.parametrize("detail", ["low", "high"])
def test_an_images_detail(served, loaded, detail):
    messages = question(photo())
    messages[0]["content"][0]["image_url"]["detail"] = detail
    assert_saw(served.chat(messages), loaded, [Turn("user", [photo(), "What?"])])


def test_a_refusal_and_a_tool_turn_as_history(served, loaded):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    messages = [
        {"role": "user", "content": "A?", "name": "ann"},
        {"role": "assistant", "content": None, "refusal": "No.", "uncertainty": {"abstained": True}, "audio": None},
        {"role": "user", "content": "B?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "7"},
        *question(photo()),
    ]
    texts = ["A?", "No.", "B?", '{"name": "f", "arguments": {"a": 1}}']
    turns = [Turn(role, [text]) for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    assert_saw(served.chat(messages), loaded, [*turns, Turn("user", ["7\n", photo(), "What?"])])


@pytest.mark.parametrize("kind", ["PDF", "TIFF"])
@pytest.mark.parametrize("way", ["file", "bare file", "image_url"])
def test_every_page_of_a_document_is_an_image(served, loaded, kind, way):
    data = document(kind, ["red", "blue"])
    parts = {"file": file_part(data), "bare file": file_part(data, "")}
    reply = served.chat(attached(parts[way]) if way in parts else question(data_url(data)))
    pages = read_pages(data)
    assert [max(range(3), key=page.getpixel((9, 9)).__getitem__) for page in pages] == [0, 2]
    assert_saw(reply, loaded, [Turn("user", [*pages, "What?"])])


@pytest.mark.parametrize(
    ("kind", "data"), [("video_url", video()), ("image_url", animation("GIF"))], ids=["mp4", "gif"]
)
def test_a_video_or_an_animation_is_shown_as_frames(served, loaded, kind, data):
    reply = served.chat(attached({"type": kind, kind: {"url": data_url(data)}}))
    assert reply.warnings == ["the model saw 8 evenly spaced frames of image 1"]
    assert_saw(reply, loaded, [Turn("user", [*read_pages(data), "What?"])])


def test_photos_and_pages_past_the_limit_on_pixels_are_scaled_down(served):
    first, *others = [Image.new("1", (595, 842))] * 7  # A4
    phone, pdf = (
        encoded(Image.new("L", (8000, 6000)), "JPEG"),
        encoded(first, "PDF", save_all=True, append_images=others),
    )
    for data in (phone, pdf):
        (warning,) = served.chat(question(data_url(data))).warnings
        assert "scaled down" in warning
    (small,), (large,) = read_attachments([encoded(photo(), "PNG"), phone], Limits()).pages
    assert small == photo() and 24_900_000 < large.width * large.height <= 25_000_000 - 48**2


def test_a_heic_photo(served, loaded):
    pillow_heif.register_heif_opener()
    data = encoded(photo(side=64), "HEIF", quality=-1, chroma=444, matrix_coefficients=0)  # lossless
    assert_saw(served.chat(question(data_url(data))), loaded, [Turn("user", [photo(side=64), "What?"])])


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (file_part(document("TIFF", ["red"] * 9)), "more than the 8 pages"),
        (file_part(b"%PDF-1.7 and no more"), "cannot read image 1"),
        (file_part(b"a,b\n1,2"), "not an image in .*PDF"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "file_data"),
    ],
    ids=["long", "broken", "text", "uploaded"],
)
def test_a_file_that_cannot_be_read(served, part, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        served.chat(attached(part))


def test_names_and_template_arguments_reach_the_template(tmp_path):
    template = "{{ reasoning_effort or '' }}{{ messages[0].name or '' }}" + THINKING
    with in_process(loaded := load(tiny.save_llava(tmp_path, template, **TOKENS))) as server:
        turns, quiet = [Turn("user", [photo(), "What?"])], {"enable_thinking": False}
        for options, arguments in (
            ({"reasoning_effort": "high"}, {"reasoning_effort": "high"}),
            ({"reasoning_effort": "none"}, {"reasoning_effort": "none", **quiet}),
            ({"extra_body": {"chat_template_kwargs": {**quiet, "unread": 1}}}, quiet),
        ):
            assert_saw(server.chat(**options), loaded.with_template_args(arguments), turns)
        named = server.chat([{**question(photo())[0], "name": "ann"}])
        assert named.usage.prompt_tokens == server.chat().usage.prompt_tokens + len("ann")
        with pytest.raises(openai.BadRequestError, match="control token"):
            server.chat([{**question(photo())[0], "name": "<end>"}])


def test_reasoning_effort_means_nothing_to_a_model_that_does_not_reason(served):
    assert served.chat(reasoning_effort="high").choices[0].message == served.chat().choices[0].message


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_photo_is_scaled_to_fit_and_the_reply_says_so(qwen, stream):
    large = photo(side=600)
    with in_process(qwen, limits={"max_prompt_tokens": 400}) as server:
        reply = server.chat(question(large), stream=stream, stream_options={"include_usage": True} if stream else None)
        first, *_, last, counts = reply if stream else [reply] * 3
    found = (last.choices[0].delta if stream else last.choices[0].message).uncertainty
    assert first.warnings == [found["warning"]] and counts.usage.prompt_tokens <= 400
    side = int(found["warning"].split("at most ")[1].split()[0])
    inputs = qwen.prompts([[large.resize((side, side))]], ["What?"])
    assert found["vauq"] == pytest.approx(uq.generate(qwen.model, inputs, max_new_tokens=6)[0].vauq, abs=1e-4)


def test_one_model_by_its_name(loaded):
    with in_process(loaded, name="org/tiny") as server:
        models = server.client().models
        assert models.retrieve("org/tiny") == models.list().data[0]
        with pytest.raises(openai.NotFoundError, match="only the model org/tiny"):
            models.retrieve("tiny")
