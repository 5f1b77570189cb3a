"""The saved page, and a notebook's outputs, in Chromium and in Firefox."""

import io
import re
from dataclasses import replace

import pytest
from PIL import Image
from playwright.sync_api import expect

import uqkernels as uq
from tests.view.conftest import looking_at

WHITE = Image.new("RGB", (400, 400), "white")
MARKUP = '</script></div><img src=x onerror="window.ran=1">&amp;{{ 1 }}'
TEXT = f"\N{OWL}\N{OWL} A cat,\n\n  {MARKUP} and \U00020bb7 a dog."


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
    assert [url for url in saved.fetched if not url.startswith(("data:", saved.url))] == []


def test_it_fits_a_phone(saved):
    saved.set_viewport_size({"width": 360, "height": 700})
    saved.locator(".uq-claim").first.click()
    assert saved.evaluate("document.documentElement.scrollWidth - document.body.clientWidth") == 0
    assert lit(saved) == ["top left"]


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


def test_a_screen_reader_hears_the_doubt_and_the_signals_are_explained(saved):
    assert saved.get_by_role("button", name="dog, doubtful").count() == 1
    assert saved.get_by_role("button", name="cat", exact=True).count() == 1
    saved.get_by_text("What the signals mean").press("Enter")
    expect(saved.locator("dd")).to_have_text(re.compile("Asked whether"), use_inner_text=True)


IN_SIGHT = """() => {
    const parts = [".uq-claim.uq-on", ".uq-card.uq-on", ".uq-layer.uq-on rect", ".uq-photos"];
    const [word, card, place, photos] = parts.map((part) => document.querySelector(part).getBoundingClientRect());
    const within = (a, b) =>
        a.top > b.top - 2 && a.bottom < b.bottom + 2 && a.left > b.left - 2 && a.right < b.right + 2;
    const apart = (a, b) => a.bottom <= b.top || b.bottom <= a.top || a.right <= b.left || b.right <= a.left;
    const window = new DOMRect(0, 0, innerWidth, innerHeight);
    return [
        apart(word, card), apart(place, card), within(card, window), card.height > 80,
        within(place, window), within(place, photos),
    ];
}"""


@pytest.mark.parametrize(("width", "height"), [(360, 640), (390, 800), (1100, 600)])
def test_the_card_covers_no_word_that_it_describes_and_the_lit_place_is_in_sight(
    page, loaded, scripted, tmp_path, width, height
):
    sentence, signals = "There is a cat by the window, in the sun. ", dict.fromkeys("abcdefg", 1.0)
    claims = [
        replace(scripted.claims[0], start=at, stop=at + 3, signals=signals, image_attention=looking_at(at % 80, 80))
        for at in range(11, 40 * len(sentence), len(sentence))
    ]
    long = replace(scripted, text=40 * sentence, claims=claims, image_attention=[1.0] * 80)
    uq.show(loaded.model, loaded.processor, [WHITE] * 5, long).save(tmp_path / "a.html")
    page.set_viewport_size({"width": width, "height": height})
    page.goto((tmp_path / "a.html").as_uri())
    words = page.locator(".uq-claim")
    for index in (0, 7, 19):
        words.nth(index).focus()
        for place in (0.97, 0.7, 0.5):  # of the window's height
            words.nth(index).evaluate(f"(word) => scrollBy(0, word.getBoundingClientRect().bottom - {place * height})")
            page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
            assert page.evaluate(IN_SIGHT) == [True] * 6, (index, place)


def test_photos_that_move_up_to_show_a_place_cover_nothing_above_the_view(page, loaded, scripted, tmp_path):
    claims = [replace(scripted.claims[0], image_attention=looking_at(111, 112))]
    answer = replace(scripted, claims=claims, image_attention=[1.0] * 112)
    uq.show(loaded.model, loaded.processor, [WHITE] * 7, answer).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    page.locator(".uq-view").evaluate("""(view) => {
        view.before(Object.assign(document.createElement("textarea"), { rows: 12, cols: 40 }));
    }""")
    page.locator(".uq-claim").hover()
    field, place = (page.locator(name).bounding_box() for name in ("textarea", ".uq-layer.uq-on rect"))
    assert page.locator(".uq-photos").bounding_box()["y"] < field["y"] + field["height"] - 20
    at = "([x, y]) => document.elementFromPoint(x, y).closest('textarea, svg').localName"
    assert page.evaluate(at, [field["x"] + 20, field["y"] + field["height"] - 20]) == "textarea"
    assert page.evaluate(at, [place["x"] + 5, place["y"] + 5]) == "svg"
