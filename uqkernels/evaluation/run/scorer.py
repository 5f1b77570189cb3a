"""Items in, result rows out."""

import base64
import contextlib
import dataclasses
import functools
import io
import json
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqkernels import ops
from uqkernels.baselines.batch import Batch, Method, Question
from uqkernels.errors import InputError, UnsupportedError, UQKernelsError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.judge import Judge
from uqkernels.evaluation.datasets.labels import is_correct
from uqkernels.evaluation.run import results
from uqkernels.evaluation.run.results import Row
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.fingerprints import describe_model, digest
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.hf.models.token_boxes import token_boxes
from uqkernels.vauq import heatmap
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.calibration import Calibration
from uqkernels.vauq.config import VAUQConfig, resolve
from uqkernels.vauq.scoring import ScoringPlan, layer_mass, probe_features, score_trace
from uqkernels.vauq.scoring import risks as calibrated_risks

_HEATMAP_SIDE = 320
_Work = tuple[Item, Question, Sequence[int] | None, Row | None]  # the answer's ids, and an earlier row, if any


@dataclass(frozen=True)
class Options:
    """Of `layers`, `mask_ratios` and `replays`, every combination is recorded and the first gives `vauq`."""

    layers: Sequence[range] = ()
    mask_ratios: Sequence[float] = ()
    replays: Sequence[Any] = ()
    alpha: float | None = None
    instruction: str | None = None
    max_new_tokens: int = 128
    match: str | None = None
    judge: Judge | None = None
    seed: int = 0
    revision: str | None = None


def method_settings(method: Method) -> dict[str, Any]:
    fields: Sequence[Any] = dataclasses.fields(method) if dataclasses.is_dataclass(method) else ()
    values = {f.name: getattr(method, f.name) for f in fields if f.compare}
    return json.loads(json.dumps(values, default=str))


def box_attention(mass: Tensor, tokens: Tensor, boxes: Tensor) -> dict[str, list[float]] | None:
    """By layer, the mean attention that an image token gets inside the evidence and outside it.

    `mass` is [layers, n], `tokens` [n, 4] and `boxes` [m, 4]. A token counts as inside by the largest share of
    it that a box covers, so that evidence smaller than a token still counts.
    """
    real = ~tokens.isnan().any(1)
    mass, tokens = mass[:, real], tokens[real, None]
    sides = torch.minimum(tokens[..., 2:], boxes[:, 2:]) - torch.maximum(tokens[..., :2], boxes[:, :2])
    covered = (sides.clamp(min=0).prod(-1) / (tokens[..., 2:] - tokens[..., :2]).prod(-1)).amax(1).nan_to_num()
    weights = {"inside": covered, "outside": 1 - covered}
    if min(weight.sum() for weight in weights.values()) < 1e-4:
        return None
    return {side: [float(f"{x:.4g}") for x in mass @ w / w.sum()] for side, w in weights.items()}


class Scorer:
    """Scores batches with one model. A row depends on its item and the settings alone."""

    def __init__(
        self,
        loaded: LoadedModel,
        options: Options | None = None,
        methods: Sequence[Method] = (),
        calibration: Calibration | None = None,
        features: FeatureStore | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.loaded, self.methods, self.calibration, self.clock = loaded, methods, calibration, clock
        self.options = options = options or Options()
        self.features = features or FeatureStore(max_bytes=32 << 20)
        anatomy = examine(loaded.model)
        grid = (
            resolve(anatomy, VAUQConfig(layers, ratio, options.alpha, replay))[0]
            for replay in options.replays or ["exact"]
            for layers in options.layers or [None]  # type: ignore[list-item]
            for ratio in options.mask_ratios or [None]  # type: ignore[list-item]
        )
        if calibration is None:
            self.grid = list(dict.fromkeys(grid))
        else:
            self.grid = [ScoringPlan.make(anatomy, None, calibration).config]
        self.config = self.grid[0]
        self.state_layer = round(0.6 * anatomy.depth)
        self.settings = {
            "model": loaded.model.name_or_path,
            "revision": options.revision,
            **describe_model(loaded.model),
            "resolution": loaded.resolution,
            "system": loaded.system,
            "instruction": options.instruction,
            "max_new_tokens": options.max_new_tokens,
            "alpha": self.config.alpha,
            "grid": [[c.replay, *c.to_json()["layers"], c.mask_ratio] for c in self.grid],
            "state_layer": self.state_layer,
            "labels": options.judge.model if options.judge else options.match,
            "seed": options.seed,
            "calibration": calibration and digest(calibration.to_json())[:16],
        }
        self.method_settings = {method.name: method_settings(method) for method in methods}
        for method in methods:
            if hasattr(method, "load"):
                method.load(str(loaded.model.device))

    def __call__(self, items: Sequence[Item], earlier: Sequence[Row | None] | None = None) -> list[Row]:
        """One row for each item. An item with a row in `earlier` keeps its answer and gains the missing methods."""
        rows: dict[int, Row] = {}
        groups: dict[Any, dict[int, _Work]] = {}
        for index, (item, row) in enumerate(zip(items, earlier or [None] * len(items), strict=True)):
            row = None if row is None or "error" in row else row
            if row is not None and self.method_settings.keys() <= row["methods"].keys():
                rows[index] = row
                continue
            try:
                work = self._prepare(item, row)
            except InputError as error:
                rows[index] = self._failed(item, row, error)
            else:
                groups.setdefault((work[2] is None, row and tuple(row["methods"])), {})[index] = work
        model = self.loaded.model
        with self.features.attach(model) if self.features.supports(model) else contextlib.nullcontext():
            for group in groups.values():
                rows.update(zip(group, self._isolating(list(group.values())), strict=True))
                for index, (item, _, _, row) in group.items():
                    if row is None and "error" not in rows[index]:
                        self._judge(item, rows[index])
        return [rows[index] for index in range(len(items))]

    def _prepare(self, item: Item, row: Row | None) -> _Work:
        if item.error is not None:
            raise InputError(item.error)
        question = item.load(self.options.instruction, self.options.seed)
        if row is not None or item.answer is None:
            return item, question, row and row["token_ids"], row  # type: ignore[return-value]
        return item, question, self.loaded.answer_ids(question.text, item.answer), None

    def _stamp(self, item: Item) -> Row:
        return {"item": item.fingerprint(), "settings": self.settings, "version": results.VERSION}

    def _failed(self, item: Item, row: Row | None, error: Exception) -> Row:
        reason = " ".join(str(error).split())
        reason = reason if isinstance(error, UQKernelsError) else f"{type(error).__name__}: {reason}"
        if row is not None:  # it keeps what it had, and the next run tries the new methods again
            return {**row, "method_error": reason}
        return {"id": item.id, "error": reason, **self._stamp(item)}

    def _isolating(self, work: Sequence[_Work]) -> list[Row]:
        """A batch that fails, by a bad item or for want of memory, is scored item by item."""
        try:
            return self._score(work)
        except (UQKernelsError, ValueError, RuntimeError, IndexError) as error:
            if len(work) == 1:
                return [self._failed(work[0][0], work[0][3], error)]
        return [row for one in work for row in self._isolating([one])]

    def _score(self, work: Sequence[_Work]) -> list[Row]:
        items, questions, token_ids, earlier = zip(*work, strict=True)
        batch = Batch(self.loaded, questions, self.config, token_ids, self.options.max_new_tokens, self.clock)
        if earlier[0] is None:
            rows = self._first_rows(items, batch)
        else:
            rows = [{name: x for name, x in row.items() if name != "method_error"} for row in earlier]
        for method in self.methods:
            if method.name in rows[0]["methods"]:
                continue
            scores, seconds = batch.timed(method)
            if len(scores) != len(rows):
                raise InputError(f"the method {method.name} gave {len(scores)} scores for {len(rows)} answers")
            for row, score in zip(rows, scores, strict=True):
                value = float(score) if score is not None and math.isfinite(score) else None
                row["scores"] = {**row["scores"], method.name: value}
                row["seconds"] = {**row["seconds"], method.name: round(seconds, 6)}
                row["methods"] = {**row["methods"], method.name: self.method_settings[method.name]}
        return rows

    def _first_rows(self, items: Sequence[Item], batch: Batch) -> list[Row]:
        start = self.clock()
        if batch.token_ids[0] is None:
            batch.generate()
        trace = batch.trace
        seconds = {"answer": (self.clock() - start) / len(items), "entropy": 0.0}
        answers, seconds["vauq"] = batch.timed(self._answers)
        seconds["image_information"] = seconds["vauq"]
        scores = [{"vauq": a.vauq, "entropy": a.entropy, "image_information": -a.image_information} for a in answers]

        masked = [[answer.masked_entropy for answer in answers]]
        for config in self.grid[1:]:
            values, cost = batch.timed(functools.partial(self._masked_entropy, config=config))
            masked.append(values)
            if replace(config, replay=self.config.replay) == self.config:
                seconds[f"vauq_{config.replay}"] = seconds[f"image_information_{config.replay}"] = cost
                assert config.alpha is not None
                for own, value in zip(scores, values, strict=True):
                    own[f"vauq_{config.replay}"] = own["entropy"] - config.alpha * (value - own["entropy"])
                    own[f"image_information_{config.replay}"] = own["entropy"] - value
        features = {
            replay: [x.cpu().numpy() for x in probe_features(trace, self.state_layer, replay == "exact")]
            for replay in dict.fromkeys(config.replay for config in self.grid)
        }
        risks = self.calibration and calibrated_risks(self.calibration, trace, answers)

        rows = []
        for index, (item, question, text) in enumerate(zip(items, batch.questions, batch.answers, strict=True)):
            text = text if item.answer is None else item.answer
            row: Row = {
                "id": item.id,
                "answer": text,
                "token_ids": answers[index].token_ids,
                "correct": is_correct(item, text, self.options.match),
                "scores": scores[index],
            }
            if self.calibration and risks:
                row["risk"] = risks[index]
                if self.calibration.threshold is not None:
                    row["abstain"] = risks[index] > self.calibration.threshold
            row |= {
                "question": question.text,
                "answers": list(item.answers),
                "columns": item.columns,
                "truncated": answers[index].truncated,
                "images": [digest(image.size, image.tobytes())[:16] for image in question.images],
                "seconds": {name: round(x, 6) for name, x in seconds.items()},
                "masked_entropy": [values[index] for values in masked],
                "methods": {},
                **self._stamp(item),
                "features": {name: [results.pack(x[index]) for x in two] for name, two in features.items()},
            }
            with contextlib.suppress(UnsupportedError):  # a model whose tokens we cannot place in the image
                row |= self._pictures(batch, index, answers[index], row["correct"])
            rows.append(row)
        return rows

    def _answers(self, batch: Batch) -> list[Answer]:
        assert self.config.layers is not None
        exact = self.config.replay == "exact"
        batch.sums(exact)
        return score_trace(batch.trace, self.config)

    def _masked_entropy(self, batch: Batch, config: VAUQConfig) -> list[float]:
        assert config.layers is not None and config.mask_ratio is not None
        trace, exact = batch.trace, config.replay == "exact"
        batch.sums(exact)
        core = ops.topk_mask(layer_mass(trace, config.layers, exact), trace.prompt.is_image, config.mask_ratio)
        values = batch.masked_entropy(core, exact)
        if not values.isfinite().all():
            raise UnsupportedError("the model gave NaN or infinity; float16 may have overflowed")
        return values.tolist()

    def _pictures(self, batch: Batch, index: int, answer: Answer, correct: bool | None) -> Row:
        """What the report draws. It is kept in the row, since `eval` has neither the model nor the images."""
        question, prompt, row = batch.questions[index], batch.trace.prompt, {}
        may_be_wrong = correct is False or (correct and self.options.judge is not None)
        if not question.images or not (question.boxes or may_be_wrong):
            return {}
        tokens = token_boxes(self.loaded, question.images)
        if question.boxes:
            mass = batch.sums().mass[index].mean(1)[:, prompt.is_image[index]].cpu() / len(answer.token_ids)
            found = box_attention(mass[:, : len(tokens[0])], tokens[0].float(), torch.tensor(question.boxes))
            row["box_attention"] = found and {"layers": list(batch.trace.spec.layers), **found}
        if may_be_wrong:
            core = set(answer.core)
            positions = prompt.is_image[index, prompt.present[index]].nonzero()[:, 0].tolist()
            in_core = [position in core for position in positions]
            picture = heatmap.draw(question.images, tokens, answer.image_attention, in_core).convert("RGB")
            picture.thumbnail((_HEATMAP_SIDE * 2, _HEATMAP_SIDE))
            picture.save(file := io.BytesIO(), "JPEG", quality=70)
            row["heatmap"] = base64.b64encode(file.getvalue()).decode()  # type: ignore[assignment]
        return row

    def _judge(self, item: Item, row: Row) -> None:
        """Outside `_isolating`: a judge that is down stops the run, and no item is blamed for it."""
        if self.options.judge and item.answers and item.correct is None and not item.choices:
            row["correct"] = self.options.judge(item.question, item.answers, row["answer"])
        if row["correct"] is not False:
            row.pop("heatmap", None)
