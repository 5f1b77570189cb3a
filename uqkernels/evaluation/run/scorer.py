"""Answers and scores a batch of a data set's items, and makes each item's row of the results file."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from uqkernels.baselines import Batch, Method, Question
from uqkernels.baselines.method import checked_scores, load_methods, settings_of
from uqkernels.errors import InputError, UQKernelsError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.judge import Judge
from uqkernels.evaluation.datasets.truth import Truth
from uqkernels.evaluation.run import changes, claim_rows, results
from uqkernels.evaluation.run.grid import Recorded, probe_layer, score_grid, settings_grid
from uqkernels.evaluation.run.labelling import Labeller
from uqkernels.evaluation.run.pictures import pictures
from uqkernels.evaluation.run.results import Row
from uqkernels.hf.models.anatomy import Anatomy, examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.fingerprints import describe_model, digest
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.images import pixel_hashes
from uqkernels.text import final_text
from uqkernels.vauq.answer import Answer
from uqkernels.vauq.calibration import Calibration
from uqkernels.vauq.scoring import ScoringPlan

Work = tuple[Item, Question, Sequence[int] | None, Row | None]  # the answer's ids, and an earlier row, if any


@dataclass(frozen=True)
class Options:
    """A run's settings. Each combination of `layers`, `mask_ratios` and `replays` is scored; the first is `vauq`."""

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
    claims: bool = False
    truth: Truth | None = None
    date_order: str | None = None


class Scorer:
    """Scores batches with one model. A row depends on its item and the settings, and not on the rest of its batch."""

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
        self.labeller = Labeller(options.match, options.date_order, options.judge, options.truth)
        self.features = features or FeatureStore(max_bytes=32 << 20)
        anatomy = self._examine()
        for method in methods:
            anatomy.require_no_encoder(f"the method {method.name}")
        self.grid = settings_grid(anatomy, options.layers, options.mask_ratios, options.replays, options.alpha)
        first = self.grid[0] if calibration is None else None
        self.plan = ScoringPlan.make(anatomy, first, calibration, loaded.processor, claims=True)
        if calibration is not None:
            self.grid = [self.plan.config]
        self.claims = options.claims or options.truth is not None or bool(calibration and calibration.unit == "claim")
        self.config = self.grid[0]
        self.state_layer = probe_layer(anatomy.depth)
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
        # Only where they are in force, so that results from before these options resume.
        more: Row = {"claims": self.claims, "truth": options.truth and options.truth.fingerprint}
        more |= {"template_args": loaded.template_args, "quantize": loaded.quantize}
        more |= {"engine_options": anatomy.engine_options}
        self.settings |= {name: x for name, x in (more | {"date_order": options.date_order}).items() if x}
        self.method_settings = {method.name: settings_of(method) for method in methods}
        load_methods(methods, loaded.model.device)

    def _examine(self) -> Anatomy:
        return examine(self.loaded.model)

    def _keeping_features(self) -> contextlib.AbstractContextManager[Any]:
        model = self.loaded.model
        return self.features.attach(model) if self.features.supports(model) else contextlib.nullcontext()

    def __call__(self, items: Sequence[Item], earlier: Sequence[Row | None] | None = None) -> list[Row]:
        """One row for each item. An item with a row in `earlier` keeps its answer, and is brought up to date."""
        rows: dict[int, Row] = {}
        groups: dict[Any, dict[int, Work]] = {}
        for index, (item, row) in enumerate(zip(items, earlier or [None] * len(items), strict=True)):
            row = None if row is None or "error" in row else row
            if row is not None and changes.needs_labels(item, row):
                row = self.labeller.relabelled(item, row)
            if row is not None and self.method_settings.keys() <= row["methods"].keys():
                rows[index] = row
                continue
            try:
                work = self._prepare(item, row)
            except InputError as error:
                rows[index] = self._failed(item, row, error)
            else:
                kind = (work[2] is None, self._loaded_for(item).skip_reasoning, row and tuple(row["methods"]))
                groups.setdefault(kind, {})[index] = work
        with self._keeping_features():
            for group in groups.values():
                rows.update(zip(group, self._isolating(list(group.values())), strict=True))
                for index, (item, _, _, row) in group.items():
                    if row is None and "error" not in rows[index]:
                        self._judge(item, rows[index])
        return [rows[index] for index in range(len(items))]

    def _prepare(self, item: Item, row: Row | None) -> Work:
        if item.error is not None:
            raise InputError(item.error)
        if self.options.truth is not None:
            self.options.truth.present(item)  # an image that it does not cover fails before it is answered
        question = item.load(self.options.instruction, self.options.seed)
        if row is not None and pixel_hashes(question.images) != row["images"]:
            raise InputError("its image has changed since it was answered")
        if row is not None:  # as it was asked, even by a release that kept no-break spaces
            question = question._replace(text=row["question"])
        if row is not None or item.answer is None:
            return item, question, row and row["token_ids"], row  # type: ignore[return-value]
        return item, question, self._loaded_for(item).answer_ids(question.text, item.answer), None

    def _loaded_for(self, item: Item) -> LoadedModel:
        return self.loaded if item.answer is None else self.loaded.for_answer(item.answer)

    def _stamp(self, item: Item) -> Row:
        return {"item": item.fingerprint(), "settings": self.settings, "version": results.VERSION}

    def _failed(self, item: Item, row: Row | None, error: Exception) -> Row:
        reason = " ".join(str(error).split())
        reason = reason if isinstance(error, UQKernelsError) else f"{type(error).__name__}: {reason}"
        if row is not None:  # it keeps what it had, and the next run tries the new methods again
            return {**row, "method_error": reason}
        return {"id": item.id, "error": reason, **self._stamp(item)}

    def _isolating(self, work: Sequence[Work]) -> list[Row]:
        """Scores the items together. If that fails, because of one bad item or a lack of memory, scores each alone."""
        try:
            return self._score(work)
        except (UQKernelsError, ValueError, RuntimeError, IndexError) as error:
            if len(work) == 1:
                return [self._failed(work[0][0], work[0][3], error)]
        return [row for one in work for row in self._isolating([one])]

    def _score(self, work: Sequence[Work]) -> list[Row]:
        items, questions, token_ids, earlier = zip(*work, strict=True)
        loaded = self._loaded_for(items[0])
        batch = Batch(loaded, questions, self.config, token_ids, self.options.max_new_tokens, self.clock)
        if earlier[0] is None:
            rows = self._first_rows(items, batch)
        else:
            rows = [{name: x for name, x in row.items() if name != "method_error"} for row in earlier]
        for method in self.methods:
            if method.name in rows[0]["methods"]:
                continue
            scores, seconds = batch.timed(functools.partial(checked_scores, method))
            for row, score in zip(rows, scores, strict=True):
                self._add_score(row, method.name, score, seconds)
        return rows

    def _add_score(self, row: Row, name: str, score: float | None, seconds: float) -> None:
        row["scores"] = {**row["scores"], name: score}
        row["seconds"] = {**row["seconds"], name: round(seconds, 6)}
        row["methods"] = {**row["methods"], name: self.method_settings[name]}

    def _wants_claims(self, item: Item) -> bool:
        return self.claims or bool(item.fields)

    def _first_rows(self, items: Sequence[Item], batch: Batch) -> list[Row]:
        start = self.clock()
        if batch.token_ids[0] is None:
            batch.generate()
        batch.trace  # noqa: B018 (given answers are read here, so that it counts as answering)
        seconds = (self.clock() - start) / len(items)
        score = functools.partial(self.plan.score, claims=list(map(self._wants_claims, items)))
        found = score_grid(batch, self.grid, score, [bool(question.boxes) for question in batch.questions])
        return [self._first_row(*own, seconds) for own in zip(items, batch.questions, found, strict=True)]

    def _first_row(self, item: Item, question: Question, recorded: Recorded, seconds: float) -> Row:
        """The row of an item that has none yet: the answer, which took `seconds`, its label, and VAUQ's scores."""
        answer, text = recorded.answer, item.answer
        if self.claims and answer.text is not None:  # the text that the claims' offsets refer to
            text = answer.text
        elif text is None:
            text = self.loaded.tokenizer.decode(answer.token_ids, skip_special_tokens=True).strip()
        row: Row = {
            "id": item.id,
            "answer": text,
            "token_ids": answer.token_ids,
            "correct": None,
            "scores": recorded.scores,
        }
        # `text` lacks the marks around reasoning where they are special tokens. `answer.text` has them.
        whole = (answer.text or text) if item.answer is None else item.answer
        if (final := final_text(whole, item.answer is None and answer.thinking)) != text.strip():
            row["final_answer"] = final
        if dropped := len(item.boxes) - len(question.boxes):
            row["dropped_boxes"] = dropped
        if self.calibration and answer.risk is not None:
            row["risk"] = answer.risk
            if self.calibration.threshold is not None:
                row["abstain"] = self.calibration.abstains(answer)
        row |= self._claims_and_fields(item, answer)
        if "fields" in row:  # a field that is missing has a doubt too
            row["scores"]["doubt"] = max(entry["doubt"] for entry in row["fields"].values())
        row |= {
            "question": question.text,
            "answers": list(item.answers),
            "columns": item.columns,
            "truncated": answer.truncated,
            "images": pixel_hashes(question.images),
            "files": item.files_hash(),
            "seconds": {name: round(x, 6) for name, x in ({"answer": seconds} | recorded.seconds).items()},
            "masked_entropy": recorded.masked_entropy,
            "methods": {},
            **self._stamp(item),
            "features": recorded.features,
        }
        self.labeller.label(item, row, judged=False)
        may_be_wrong = row["correct"] is False or bool(row["correct"] and self.options.judge is not None)
        return row | pictures(self._loaded_for(item), item, question, recorded, with_heatmap=may_be_wrong)

    def _claims_and_fields(self, item: Item, answer: Answer) -> Row:
        if answer.claims is None:
            return {}
        row: Row = {"doubt_weights": answer.doubt_weights}
        if item.fields:
            row["fields"] = claim_rows.field_entries(item, answer)
        if self.claims:
            row["claims"] = claim_rows.claim_entries(answer, self.options.truth)
        return row

    def _judge(self, item: Item, row: Row) -> None:
        """Labels the row by the judge. If the judge is down, the run stops and no item is marked as failed."""
        if self.options.judge:
            self.labeller.label(item, row)
        if row["correct"] is not False:
            row.pop("attention_map", None)
