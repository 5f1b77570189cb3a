"""The server's page, in Chromium and in Firefox."""

import base64
import contextlib
import json
import threading

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import uqkernels as uq
from tests.serving.servers import in_process, photo, png, stand_in
from tests.support.pictures import document, encoded
from tests.view.test_browser import MARKUP
from uqkernels.serving.worker import Worker
from uqkernels.view.render import asking_page

SEND = """([type, files, text]) => {
    const data = new DataTransfer();
    const bytes = (base64) => Uint8Array.from(atob(base64), (x) => x.charCodeAt());
    for (const [name, content] of files) data.items.add(new File([bytes(content)], name));
    if (text) data.setData("text/plain", text);
    const event = new Event(type, {bubbles: true, cancelable: true});
    Object.assign(event, {dataTransfer: data, clipboardData: data});
    return document.getElementById("question").dispatchEvent(event);
}"""


def send(page, files, how="drop", text=""):
    """Drops or pastes `files`, a map from names to bytes. Returns whether the browser goes on to handle the event."""
    return page.evaluate(SEND, [how, [[name, base64.b64encode(x).decode()] for name, x in files.items()], text])


def ask(page, key="secret"):
    page.get_by_label("Question").fill("What?")
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Ask").click()


def shown(page):
    return page.locator(".uq-answer").text_content().strip()


@pytest.fixture(scope="module")
def server(loaded):
    with in_process(loaded, api_key="secret", limits={"max_tokens": 8, "max_bytes": 1 << 20}) as running:
        yield running


@pytest.fixture
def answer_to(loaded):
    def answer(*photos):
        inputs = loaded.prompts([photos], ["What?"])
        return uq.generate(loaded.model, inputs, processor=loaded.processor, claims=True, max_new_tokens=8)[0]

    return answer


def test_a_dropped_photo_is_answered(page, server, answer_to):
    expected = answer_to(photo())
    policy = httpx.get(server.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    page.goto(server.url)
    assert "secret" not in page.content()
    send(page, {MARKUP: png(photo())})
    ask(page)
    page.locator(".uq-claim").first.hover()
    assert shown(page) == expected.text
    assert f"{expected.claims[0].doubt:.2f}" in page.locator(".uq-card:visible").inner_text()
    assert page.locator(".uq-layer.uq-on").count() == 1 and page.locator("#chosen").text_content() == MARKUP
    assert page.problems == [] and all(url.startswith((server.url, "data:")) for url in page.fetched)


def test_errors_name_the_file_and_say_what_to_do(page, server):
    page.goto(server.url)
    status = page.get_by_role("status")
    ask(page)
    expect(status).to_have_text("Choose a photo first.")
    send(page, {"notes.png": b"no photo"})
    expect(status).to_contain_text("“notes.png” is not a photo")
    for files, key, message in [
        ({"a.png": png(photo())}, "wrong", "The API key is wrong. Check it"),
        ({"a.png": png(photo()), "torn.png": png(photo())[:99]}, "secret", "“torn.png” cannot be read"),
        ({"long.tif": document("TIFF", ["red"] * 9)}, "secret", "“long.tif” has too many pages"),
        ({"big.pdf": document("PDF") + bytes(1 << 20)}, "secret", "“big.pdf” has 1 MB, and there is room for 0.75"),
    ]:
        send(page, files)
        ask(page, key)
        expect(status).to_contain_text(message)


def test_the_answer_is_about_what_was_chosen_last(page, server, answer_to, tmp_path):
    first, both = answer_to(photo()), answer_to(photo(1), photo(2))
    assert first.text != both.text
    photo().save(tmp_path / "first.png")
    page.goto(server.url)
    page.locator("#file").set_input_files(tmp_path / "first.png")
    expect(page.locator("#chosen")).to_have_text("first.png")
    send(page, {"b.png": png(photo(1)), "c.png": png(photo(2))})
    ask(page)
    assert shown(page) == both.text and page.locator(".uq-photos svg").count() == 2
    assert page.locator("#file").input_value() == ""  # a browser reports no change if the same file is still there
    page.locator("#file").set_input_files(tmp_path / "first.png")
    expect(page.locator("#chosen")).to_have_text("first.png")
    ask(page)
    assert shown(page) == first.text

    assert send(page, {"image.png": png(photo(1))}, "paste", "Text from a spreadsheet")
    send(page, {"notes.txt": b"no photo"})
    expect(page.get_by_role("status")).to_contain_text("notes.txt")
    assert (shown(page), page.locator("#chosen").text_content()) == (first.text, "first.png")
    assert not send(page, {"image.png": png(photo(1))}, "paste")
    expect(page.locator("#chosen")).to_have_text("image.png")


def test_a_photo_past_the_servers_limit_on_bytes_is_scaled_down(page, server, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (900, 1200, 3), dtype=np.uint8))
    (tmp_path / "phone.jpg").write_bytes(data := encoded(noise, "JPEG", quality=98))
    assert len(data) > 1 << 20
    page.goto(server.url)
    page.locator("#file").set_input_files(tmp_path / "phone.jpg")
    ask(page)
    expect(page.locator(".uq-photos svg")).to_have_count(1)


def test_waiting_in_the_queue_is_shown_and_can_be_stopped(page, server, monkeypatch):
    monkeypatch.setattr(Worker, "submit", lambda *_: None)  # so that no request gets its turn
    page.goto(server.url)
    send(page, {"a.png": png(photo())})
    with server.client("secret").chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": "a"}], stream=True
    ):
        ask(page)
        expect(page.get_by_role("status")).to_contain_text("Waiting in the queue: the server has 1 other request")
        page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    expect(page.locator("#stop")).to_be_hidden()


@pytest.mark.parametrize("ending", ["stopped", "lost"])
def test_an_answer_that_was_cut_off_is_marked_as_unchecked(page, ending):
    over = threading.Event()

    def respond(path, body):
        if path == "/":
            return 200, {"content-type": "text/html"}, asking_page(True, 1 << 20, 8).html.encode()
        if path == "/v1/models":
            return 200, {}, b'{"data": [{"id": "a"}]}'
        return 200, {"content-type": "text/event-stream"}, words()

    def words():
        yield f"data: {json.dumps({'choices': [{'delta': {'content': 'A cat'}}]})}\n\n".encode()
        over.wait(60)

    with stand_in(respond) as host, contextlib.ExitStack() as stack:
        stack.callback(over.set)
        page.goto(f"http://{host}/")
        send(page, {"a.png": png(photo())})
        ask(page)
        expect(page.locator("#draft")).to_have_text("A cat")
        page.get_by_role("button", name="Stop").click() if ending == "stopped" else over.set()
        expect(page.get_by_text("This answer was cut off, and has not been checked.")).to_be_visible()
        expect(page.get_by_role("status")).to_contain_text("Stopped" if ending == "stopped" else "still running")
