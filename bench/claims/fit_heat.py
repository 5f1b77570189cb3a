"""Fits which of SmolVLM-256M's heads tell where an object is, on the development photos, for `claims/fitted/`.

    python -m bench.claims.fit_heat DATA WORK

It reads the descriptions that `measure.py DATA WORK swapped --count 200` left in WORK. Measure the test photos
afterwards, since their rows hold the heat maps as they were made.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.claims.data import PROMPT, SMALL, command_line, split, stored
from bench.claims.truth import GRID, Truth, cells
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.files.images import drawn_shapes, read_image
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.fingerprints import sign_fingerprint
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.hf.observe import tracing
from uqkernels.hf.passes.engine import TransformersEngine
from uqkernels.scoring.claiming import grounding_of, with_claims
from uqkernels.scoring.claims import fitted, grounding
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.scoring.claims.probes import Probes
from uqkernels.scoring.claims.subject import Subject
from uqkernels.text.alignment import align
from uqkernels.view import heat

FILE = Path(fitted.__file__).with_name("smolvlm-256m.json")
HEAT_PENALTY = 4e-4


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
    prompt, every_head = recorder.prompt, grounding_of(anatomy, grounding.HeatWeights([], 0.0))
    chosen = [mention for mention, _ in masks.values()]
    probes = Probes(Subject(prompt.layouts[0], row["token_ids"], aligned, chosen, False), None, every_head)
    (reading,) = TransformersEngine(anatomy, prompt).run(probes.segments, every_head.options)
    columns = prompt.is_image[0].nonzero()[:, 0]
    similar = grounding.cosines(reading.states[:, 0], recorder.prompt_states[0, columns])
    features = grounding.heat_features(reading.mass[..., columns], similar)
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


if __name__ == "__main__":
    args = command_line(__doc__).parse_args()
    development = set(split(args.data)[0])
    own = [row for row in stored(args.work, SMALL) if row["image"] in development]
    content = fit_heat(args.data, args.work, own)
    FILE.write_text("{\n" + ",\n".join(f" {json.dumps(key)}: {json.dumps(x)}" for key, x in content.items()) + "\n}\n")
