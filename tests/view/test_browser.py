"""The saved page, a notebook's outputs and the server's page, in Chromium."""

import io
from dataclasses import replace

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect

import uqkernels as uq
from bench.browser import CHROMIUM, chromium
from tests.serving.servers import photo, png, serve
from tests.view.conftest import looking_at

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on the PATH")
expect.set_options(timeout=60_000)
WHITE = Image.new("RGB", (400, 400), "white")
MARKUP = '</script></div><img src=x onerror="window.ran=1">&amp;{{ 1 }}'
TEXT = f"\N{OWL}\N{OWL} A cat,\n\n  {MARKUP} and \U00020bb7 a dog."


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A tab. Its `problems` are errors and breaches of the policy, and `fetched` the addresses that it asked for."""
    with browser.new_context(viewport={"width": 1100, "height": 800}) as context:
        tab = context.new_page()
        tab.problems, tab.fetched = [], []
        tab.on("pageerror", lambda error: tab.problems.append(str(error)))
        tab.on("console", lambda message: message.type == "error" and tab.problems.append(message.text))
        tab.on("request", lambda request: tab.fetched.append(request.url))
        yield tab


@pytest.fixture(scope="module")
def scripted(answer):
    """The cat is at the top left, the markup at the top right, and the doubtful dog at the bottom right."""
    claims = []
    for text, token, doubt in (("cat", 0, 0.1), (MARKUP, 3, 0.2), ("dog", 15, 0.9)):
        start, signals = TEXT.index(text), {"check": -token - 0.25, MARKUP: 1.0}
        own = uq.Claim(
            text, start, start + len(text), doubt, doubt > 0.5, "object", text, signals, [], looking_at(token)
        )
        claims.append(own)
    return replace(answer, text=TEXT, claims=claims, doubt_weights=MARKUP)


@pytest.fixture
def saved(page, loaded, scripted, tmp_path):
    uq.show(loaded.model, loaded.processor, WHITE, scripted, question=f"</title>{MARKUP}").save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    return page


def lit(view):
    """The corners of the white photo that are bright on the screen."""
    shot = Image.open(io.BytesIO(view.locator(".uq-photos svg").screenshot())).convert("L")
    corners = {"top left": (1, 1), "top right": (7, 1), "bottom left": (1, 7), "bottom right": (7, 7)}
    return [name for name, (x, y) in corners.items() if shot.getpixel((x * shot.width / 8, y * shot.height / 8)) > 200]


def test_the_photo_lights_up_under_the_pointer_and_the_focus(saved):
    card = saved.locator(".uq-card:visible")
    assert len(lit(saved)) == 4 and card.count() == 0
    saved.locator(".uq-claim.uq-doubtful").hover()
    assert lit(saved) == ["bottom right"] and saved.locator(".uq-layer rect:visible").count() == 1
    assert {"dog", "doubtful", "0.90", "check", "\N{MINUS SIGN}15.25"} <= set(card.inner_text().split())
    saved.keyboard.press("Tab")
    assert lit(saved) == ["top left"] and "0.10" in card.inner_text()
    saved.mouse.move(0, 0)
    assert lit(saved) == ["top left"]
    saved.mouse.click(0, 0)
    assert len(lit(saved)) == 4


def test_text_stays_text_and_nothing_is_fetched(saved):
    assert saved.locator(".uq-answer").text_content() == TEXT
    assert saved.locator(".uq-claim").all_text_contents() == ["cat", MARKUP, "dog"]
    assert saved.locator(".uq-question").text_content() == f"</title>{MARKUP}"
    assert (saved.locator("img").count(), saved.evaluate("window.ran"), saved.problems) == (0, None, [])
    assert [url for url in saved.fetched if not url.startswith("data:")] == [saved.url]


def test_it_fits_a_phone(saved):
    saved.set_viewport_size({"width": 360, "height": 700})
    saved.locator(".uq-claim").first.click()
    assert saved.evaluate("document.documentElement.scrollWidth") == 360 and lit(saved) == ["top left"]


def test_outputs_in_one_notebook_do_not_clash(page, loaded, scripted):
    shown = uq.show(loaded.model, loaded.processor, WHITE, scripted)
    page.set_content("<!doctype html>" + "".join(one._repr_html_() for one in (scripted, shown, shown)))
    bare, first, second = page.locator(".uq-view").all()
    second.locator(".uq-claim").last.focus()
    assert (lit(second), len(lit(first)), page.locator(".uq-card:visible").count()) == (["bottom right"], 4, 1)
    bare.locator(".uq-claim").first.hover()
    assert "0.10" in bare.locator(".uq-card:visible").inner_text()
    assert bare.locator(".uq-answer").text_content() == TEXT
    assert (page.locator("img").count(), page.evaluate("window.ran"), page.problems) == (0, None, [])


def test_the_servers_page(page, folder, loaded):
    with serve(folder, "--api-key", "secret", "--max-tokens", 8) as server:
        policy = httpx.get(server.url).headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        page.goto(server.url)
        assert "secret" not in page.content()
        status = page.get_by_role("status")

        def ask(key):
            page.get_by_label("Question").fill("What?")
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Ask").click()

        def drop(data):
            script = """([bytes, name]) => {
                const dataTransfer = new DataTransfer();
                dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
                document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
            }"""
            page.evaluate(script, [list(data), MARKUP])

        ask("secret")
        expect(status).to_contain_text("choose a photo")
        drop(b"no photo")
        ask("wrong")
        expect(status).to_contain_text("API key is missing or wrong")
        ask("secret")
        expect(status).to_contain_text("not an image")
        page.problems.clear()  # the 401 and the 400
        drop(png(photo()))
        ask("secret")
        page.locator(".uq-claim").first.hover()

    inputs = loaded.prompts([[photo()]], ["What?"])
    (answer,) = uq.generate(loaded.model, inputs, processor=loaded.processor, claims=True, max_new_tokens=8)
    assert page.locator(".uq-answer").text_content().strip() == answer.text
    assert f"{answer.claims[0].doubt:.2f}" in page.locator(".uq-card:visible").inner_text()
    assert page.locator(".uq-layer:visible").count() == 1 and page.locator("#chosen").text_content() == MARKUP
    assert page.problems == [] and all(url.startswith((server.url, "data:")) for url in page.fetched)
