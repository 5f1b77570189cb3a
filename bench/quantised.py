"""How far a quantised model's scores are from its own definition: `python -m bench.quantised`.

Each example photo is described greedily. The error is against the same quantised model in stock eager passes, with the
same core. `stock` is how far transformers' own `generate()` is from its single pass, which no replay can improve on.
"""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import uqkernels as uq
from uqkernels.hf.definition import definition, eager_decoder
from uqkernels.hf.models.features import FeatureStore

ROOT = Path(__file__).parents[1]
QUESTION, TOKENS = "Describe this image in detail.", 16


def errors(vlm: uq.ConfiguredModel, photo: Path) -> dict[str, float]:
    model, inputs = vlm.model, vlm.inputs(photo, QUESTION)
    (answer,) = uq.generate(model, inputs, do_sample=False, max_new_tokens=TOKENS)
    config, ids = answer.config, answer.token_ids
    expected = definition(model, inputs, ids, config.layers, config.mask_ratio, answer.core)
    entropy, masked = fmean(expected.token_entropy), fmean(expected.token_masked_entropy)
    same_tokens = {"prefix_allowed_tokens_fn": lambda _, fed: [ids[len(fed) - inputs["input_ids"].shape[1]]]}
    with eager_decoder(model):
        output = model.generate(
            **inputs, **same_tokens, max_new_tokens=len(ids), output_logits=True, return_dict_in_generate=True
        )
    stock = torch.special.entr(torch.cat(output.logits).double().softmax(-1)).sum(-1).mean().item()
    return {
        "vauq": abs(answer.vauq - (entropy - config.alpha * (masked - entropy))),
        "masked_entropy": abs(answer.masked_entropy - masked),
        "entropy": abs(answer.entropy - entropy),
        "stock": abs(stock - entropy),
    }


def main() -> None:
    results: dict[str, Any] = {}
    for bits in ("4bit", "8bit"):
        vlm = uq.load(device="cpu", quantize=bits)
        with FeatureStore().attach(vlm.model):  # the vision tower runs once for each photo
            results[bits] = {photo.name: errors(vlm, photo) for photo in sorted(ROOT.glob("examples/photos/*.png"))}
        print(bits, results[bits], flush=True)
    (ROOT / "bench" / "results" / "quantised.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
