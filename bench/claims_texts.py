"""Has a model write the descriptions whose claims `bench/claims_measure.py` then tests.

    python -m bench.claims_texts DATA WORK

WORK also keeps each photo's vision features, so the vision tower sees a photo once.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from bench.claims_data import SMALL, Row, chosen_photos, command_line, fill
from uqkernels.files.images import read_image
from uqkernels.hf.fuse.linear import few_row_products
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel, end_tokens, load

PROMPT, TOKENS, BATCH = "Describe this image in detail.", 256, 16


def write(loaded: LoadedModel, data: Path, photos: Sequence[str], questions: Sequence[str], tokens: int) -> list[Row]:
    inputs = loaded.prompts([[read_image(data / "images" / name)] for name in photos], questions)
    with torch.inference_mode(), few_row_products(loaded.model):
        output = loaded.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, cache_implementation="static")
    rows, ends = [], end_tokens(loaded.model)
    for name, question, ids in zip(photos, questions, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
        ids = ids[: next((index + 1 for index, token in enumerate(ids) if token in ends), None)]
        text = loaded.tokenizer.decode(ids, skip_special_tokens=True).strip()
        rows.append({"id": name, "image": name, "question": question, "token_ids": ids, "text": text})
    return rows


if __name__ == "__main__":
    args, loaded = command_line(__doc__).parse_args(), load(f"HuggingFaceTB/{SMALL}", device="cpu")
    with FeatureStore(args.work / "features").attach(loaded.model):
        out, photos = args.work / f"{SMALL}-texts.jsonl", chosen_photos(args)
        fill(out, photos, lambda names: write(loaded, args.data, names, [PROMPT] * len(names), TOKENS), BATCH)
