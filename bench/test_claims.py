"""What claims add to a 96-token description by the real SmolVLM-256M, beside generating it under stock `sdpa`."""

from pathlib import Path

import uqkernels as uq
from bench import timing
from uqkernels.api.generating import start_scoring
from uqkernels.files.images import read_image
from uqkernels.hf.models.loading import DEFAULT_MODEL

PHOTOS = sorted((Path(__file__).parents[1] / "examples" / "photos").glob("*.png"))
TOKENS = 96
CACHED = uq.VAUQConfig(replay="cached")
OPTIONS = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}


def test_claims(benchmark, fused, unfused):
    loaded, model, rows = fused, fused.model, []
    model.set_attn_implementation("uqkernels")

    def request(photo, stock_first):
        inputs, row, passes = loaded.prompts([[read_image(photo)]], ["Describe this image in detail."]), {}, []

        def stock():
            unfused.model.set_attn_implementation("sdpa")
            start = timing.now()
            tokens = unfused.model.generate(**inputs, **OPTIONS)[0, -TOKENS:].tolist()
            row["sdpa"] = timing.now() - start
            return tokens

        def generated():
            """Answers on the decode loop, and returns the function that scores."""
            return start_scoring(model, inputs, CACHED, None, loaded.processor, True, OPTIONS)

        def ours():
            start = timing.now()
            finish = generated()
            middle = timing.now()
            (answer,) = finish()
            row.update(generating=middle - start, scoring=timing.now() - middle, claims=len(answer.claims))
            assert any("check" in claim.signals for claim in answer.claims)
            return answer.token_ids

        first, second = (stock, ours) if stock_first else (ours, stock)
        assert first() == second()
        finish = generated()  # not timed, since a hook sends the pass through the model's own Python
        with model.get_decoder().register_forward_hook(lambda _, args, out: passes.append(out[0].shape[1])):
            finish()
        (row["rows"],) = passes
        return row

    request(PHOTOS[0], True)  # loads the tagger, and warms up

    def every_photo():
        rows.extend(request(photo, stock_first=index % 2 == 0) for index, photo in enumerate(PHOTOS))

    benchmark.pedantic(every_photo, rounds=1)
    timing.save("claims_time", {"model": DEFAULT_MODEL, "tokens": TOKENS, "requests": rows})
