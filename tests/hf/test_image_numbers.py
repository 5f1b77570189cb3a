from types import SimpleNamespace

import pytest

from uqkernels.hf.models.image_numbers import image_numbers

FAKE = "<fake_token_around_image>"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        (f"{FAKE}<global-img> # # {FAKE}{FAKE}<global-img> # #", [0, 0, 1, 1]),
        (f"<row_1_col_1> # {FAKE}<row_1_col_2> # \n\n{FAKE}<global-img> # {FAKE}{FAKE}<row_1_col_1> #", [0, 0, 0, 1]),
        ("<|vision_start|> # # # <|vision_end|> and <|vision_start|> #", [0, 0, 0, 1]),
        ("# [IMG_BREAK] # [IMG_END] #", [0, 0, 1]),
    ],
)  # fmt: skip
def test_tiles_belong_to_their_image(prompt, expected):
    pieces = prompt.split(" ")
    tokenizer = SimpleNamespace(decode=lambda ids: "".join(pieces[index] for index in ids))
    columns = [index for index, piece in enumerate(pieces) if piece == "#"]
    assert image_numbers(SimpleNamespace(model_type="other"), tokenizer, range(len(pieces)), columns) == expected
