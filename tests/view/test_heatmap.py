import pickle
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

import uqkernels as uq
from tests.serving.servers import photo
from tests.view.conftest import looking_at
from uqkernels.files.images import read_pages

pytestmark = pytest.mark.smoke
WHITE = Image.new("RGB", (512, 512), "white")
DARK = 255 / 3


def draw(loaded, images, what):
    return np.asarray(uq.heatmap(loaded.model, loaded.processor, images, what)).astype(int)


def box_in(picture):
    ys, xs = np.nonzero(picture[..., 0] - picture[..., 2] > 100)  # nothing else has a colour
    return xs.min(), ys.min(), xs.max(), ys.max()


def test_a_claim_lights_up_its_token_and_gets_a_box(loaded, answer):
    picture = draw(loaded, WHITE, replace(answer.claims[0], image_attention=looking_at(6)))  # row 1, column 2
    assert picture[192, 320, 2] > 250 and picture[450, 60, 2] < DARK
    reach = 0.75 * 128 * np.sqrt(-2 * np.log(0.7))  # where a Gaussian of 0.75 tokens falls to 70%
    assert box_in(picture) == pytest.approx((320 - reach, 192 - reach, 320 + reach, 192 + reach), abs=4)


def test_only_the_photo_with_the_peak_is_lit(loaded, answer):
    picture = draw(loaded, [WHITE, WHITE], replace(answer.claims[0], image_attention=looking_at(16 + 5, 32)))
    assert picture[:512].max() < DARK and box_in(picture)[1] > 520 and picture[520 + 192, 192, 2] > 250


def test_a_part_has_the_map_of_the_claims_that_it_overlaps(loaded, answer):
    parts = uq.Parts(answer, loaded.processor)
    words, (cat, two, *_) = parts.words(), answer.claims
    assert (draw(loaded, WHITE, words[1]) == draw(loaded, WHITE, cat)).all()
    both = parts.span(words[1].start, words[3].stop).image_attention
    assert both == pytest.approx(np.mean([cat.image_attention, two.image_attention], axis=0))
    plain = uq.Parts(replace(answer, claims=None), loaded.processor).words()[1]
    for part in (words[2], plain):
        with pytest.raises(uq.InputError, match="overlaps no claim"):
            draw(loaded, WHITE, part)


@pytest.mark.parametrize("through_the_template", [False, True])
@pytest.mark.parametrize("as_path", [False, True])
def test_a_phone_photo_is_drawn_as_the_processor_saw_it(loaded, answer, tmp_path, as_path, through_the_template):
    exif, path = Image.Exif(), tmp_path / "phone.jpg"
    exif[0x0112] = 6
    photo(side=64).resize((96, 64)).save(path, exif=exif, quality=100, subsampling=0)
    given, stored = str(path) if as_path else Image.open(path), Image.fromarray(np.asarray(Image.open(path)))
    if through_the_template:
        turns = [{"role": "user", "content": [{"type": "image", "image": given}]}]
        inputs = loaded.processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
    else:
        inputs = loaded.processor(text="<image>", images=[given], return_tensors="pt")

    def was_seen(image):
        pixels = loaded.processor.image_processor(image, return_tensors="pt").pixel_values
        return torch.allclose(pixels, inputs["pixel_values"], atol=0.1)

    (seen,) = filter(was_seen, (stored, stored.rotate(-90, expand=True)))
    for what in (answer, answer.claims[0]):
        if as_path:
            picture = draw(loaded, path, what)
        else:
            with pytest.warns(UserWarning, match="EXIF rotation"):
                picture = draw(loaded, given, what)
        assert np.array_equal(picture, draw(loaded, seen, what))


@pytest.mark.parametrize(("name", "count"), [("a.pdf", 2), ("a.tif", 2), ("a.heic", 1), ("a.avif", 1), ("a.gif", 2)])
def test_a_file_that_ask_has_read_is_drawn(folder, tmp_path, name, count):
    pillow_heif.register_heif_opener()
    photo().save(path := tmp_path / name, save_all=True, append_images=[photo(1)][: count - 1])
    vlm = uq.load(folder)
    answer = vlm.ask(path, "What?", answer="A cat sees a dog.")
    assert np.array_equal(draw(vlm, path, answer), draw(vlm, read_pages(path), answer))
    view = uq.show(vlm.model, vlm.processor, path.read_bytes(), answer)
    assert len(view.photos) == count and view.no_maps is None


def test_refusals(loaded, answer):
    claim = answer.claims[0]
    for images, what, cause in [
        ("gone.png", claim, "no image at gone.png"),
        (np.zeros((8, 8, 3)), claim, "not ndarray"),
        (WHITE, [answer], "not list"),
        (WHITE, replace(claim, image_attention=[]), "no image"),
        ([], replace(answer, image_attention=[]), "no image"),
        ([WHITE, WHITE], claim, "16 image tokens where these images should give 32"),
    ]:
        with pytest.raises(uq.UQKernelsError, match=cause):
            draw(loaded, images, what)
    with pytest.raises(uq.InputError, match="claims=True"):
        uq.show(loaded.model, loaded.processor, WHITE, replace(answer, claims=None))
    assert "should give 32" in uq.show(loaded.model, loaded.processor, [WHITE, WHITE], answer).html()


def test_showing_an_answer_leaves_it_as_it_was(loaded, answer):
    before = pickle.dumps(answer)
    assert "owls" in answer._repr_html_() and replace(answer, claims=None)._repr_html_() is None
    uq.show(loaded.model, loaded.processor, WHITE, answer).html()
    assert pickle.dumps(answer) == before and pickle.loads(before) == answer
