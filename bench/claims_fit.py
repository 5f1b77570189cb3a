"""Fits SmolVLM-256M's own weights on the development photos, and writes them into the package.

    python -m bench.claims_fit DATA WORK heat      # which heads tell where an object is; runs the model
    python -m bench.claims_fit DATA WORK doubt     # the rule for objects, from the stored signals

Both read the descriptions that `bench/claims_measure.py` left in WORK. Heat maps are stored as they were made, so
measure the test photos again after fitting `heat`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from bench.claims_measure import PROMPT, ROWS, SMALL, split
from bench.claims_truth import GRID, Truth, cells
from uqkernels.claims import fitted, gaze, heat
from uqkernels.claims.mentions import find_mentions
from uqkernels.claims.probes import Probes, Subject
from uqkernels.hf.engine.engine import TransformersEngine
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.fingerprints import sign_fingerprint
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.capture_spec import CaptureSpec
from uqkernels.images import drawn_shapes, read_image
from uqkernels.text import align
from uqkernels.vauq.claiming import gaze_of, with_claims

FILE = Path(fitted.__file__).with_name("smolvlm-256m.json")
OBJECT_SIGNALS = ("check", "image_information", "lens", "logprob", "attention")
REAL_FLAGGED, HEAT_PENALTY = 0.06, 4e-4


def _heat_examples(loaded: LoadedModel, data: Path, truth: Truth, row: dict[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """For each real object of one description: its features [heads + 1, n], and the tokens that are on it [n]."""
    aligned, anatomy = align(loaded.tokenizer, row["token_ids"]).strip(), examine(loaded.model)
    mentions, masks = find_mentions(aligned.text), {}
    claims = [{"start": one.start, "stop": one.stop, "mention": one} for one in mentions if one.kind == "object"]
    for named in truth.named({"image": row["image"], "text": aligned.text, "claims": claims}):
        if named.claim is not None and (mask := truth.mask(named)) is not None and cells(mask)[1].any():
            masks[named.claim["mention"].name] = (named.claim["mention"], torch.from_numpy(cells(mask)[1]))
    if not masks:
        return []
    inputs = loaded.prompts([[read_image(data / "images" / row["image"])]], [PROMPT])
    recorder = tracing.record_prompts(loaded.model, anatomy, inputs, with_claims(CaptureSpec(()), anatomy))
    prompt, every_head = recorder.prompt, gaze_of(anatomy, gaze.HeatWeights([], 0.0))
    chosen = [mention for mention, _ in masks.values()]
    probes = Probes(Subject(prompt.layouts[0], [], row["token_ids"], aligned, chosen, False), None, every_head)
    (reading,) = TransformersEngine(anatomy, prompt).run(probes.segments, every_head.options)
    columns = prompt.is_image[0].nonzero()[:, 0]
    similar = gaze.cosines(reading.states[:, 0], recorder.prompt_states[0, columns])
    features = gaze.heat_features(reading.mass[..., columns], similar)
    return list(zip(features, (on_object for _, on_object in masks.values()), strict=True))


def fit_heat(data: Path, work: Path, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Maximises the share of a softmax over the smoothed map that falls on the object."""
    loaded, truth = load(f"HuggingFaceTB/{SMALL}", device="cpu"), Truth(data)
    with FeatureStore(work / "features").attach(loaded.model), torch.no_grad():
        examples = [example for row in rows for example in _heat_examples(loaded, data, truth, row)]
    features, on_object = map(torch.stack, zip(*examples, strict=True))
    boxes = token_boxes(loaded, [drawn_shapes()])[0].numpy()
    smoothing = np.stack([heat.heat_map(boxes, one, (GRID, GRID)).ravel() for one in np.eye(len(boxes))])
    smoothed = ((features - features.mean(-1, keepdim=True)) @ torch.from_numpy(smoothing).float()).mT
    weights = torch.zeros(features.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        hit = (smoothed @ weights).log_softmax(1).masked_fill(~on_object, -1e9).logsumexp(1)
        (total := HEAT_PENALTY * weights.square().sum() - hit.mean()).backward()
        return total

    optimiser.step(loss)
    *heads, lens = (round(weight, 3) for weight in weights.tolist())
    by_layer = np.reshape(heads, (len(examine(loaded.model).attention_layers), -1)).tolist()
    return {"name": SMALL, "fingerprint": sign_fingerprint(loaded.model), "lens": lens, "heads": by_layer}


def fit_doubt(data: Path, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A logistic regression, whose threshold flags `REAL_FLAGGED` of the real objects."""
    truth = Truth(data)
    named = [one for row in rows for one in truth.named(row) if one.claim and "check" in one.claim["signals"]]
    signals = np.array([[one.claim["signals"][name] for name in OBJECT_SIGNALS] for one in named])
    invented, mean, spread = np.array([one.invented for one in named]), signals.mean(0), signals.std(0)
    model = LogisticRegression(C=0.3).fit((signals - mean) / spread, invented)
    weights = model.coef_[0] / spread
    threshold = np.quantile(model.predict_proba((signals - mean) / spread)[~invented, 1], 1 - REAL_FLAGGED)
    rule = {
        "weights": dict(zip(OBJECT_SIGNALS, weights.round(3).tolist(), strict=True)),
        "bias": round(float(model.intercept_[0] - weights @ mean), 3),
        "threshold": round(float(threshold), 3),
    }
    return {"object": rule}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("part", choices=("heat", "doubt"))
    args = parser.parse_args()
    development = set(split(args.data)[0])
    own = [row for row in ROWS.read(args.work / f"{SMALL}.jsonl") if row["image"] in development]
    new = fit_heat(args.data, args.work, own) if args.part == "heat" else fit_doubt(args.data, own)
    content = (json.loads(FILE.read_bytes()) if FILE.exists() else {}) | new
    FILE.write_text("{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(x)}" for key, x in content.items()) + "\n}\n")
