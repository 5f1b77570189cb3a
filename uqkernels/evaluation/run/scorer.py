"""Answers and scores a batch of a data set's items, and makes each item's row of the results file."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uqkernels.baselines import Batch, Method, Question
from uqkernels.errors import InputError, UQKernelsError
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.judge import Judge
from uqkernels.evaluation.datasets.truth import Truth
from uqkernels.evaluation.run import changes, claim_rows, results
from uqkernels.evaluation.run.labelling import Labeller
from uqkernels.evaluation.run.pictures import pictures
from uqkernels.files.images import pixel_hashes
from uqkernels.files.lines import Row
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.scoring.answer import Answer
from uqkernels.scoring.batches.grid import probe_layer, settings_grid
from uqkernels.scoring.batches.isolating import isolating
from uqkernels.scoring.batches.method import load_methods, settings_of
from uqkernels.scoring.batches.scorer import BatchScorer, OtherEngine, Scored, ScoreRequest
from uqkernels.scoring.calibration import Calibration
from uqkernels.scoring.second_look import look_again, require_second_look
from uqkernels.text.alignment import final_text

Work = tuple[Item, Question, Sequence[int] | None, Row | None]  # the answer's ids, and an earlier row, if any
_OF_AN_ITEM = (UQKernelsError, ValueError, RuntimeError, IndexError)  # one bad item, or a lack of memory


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
    second_look: bool = False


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
        engine: OtherEngine | None = None,
    ) -> None:
        self.loaded, self.methods, self.calibration, self.clock = loaded, methods, calibration, clock
        self._engine = engine
        self.options = options = options or Options()
        self.labeller = Labeller(options.match, options.date_order, options.judge, options.truth)
        self.features = features or FeatureStore(max_bytes=32 << 20)
        anatomy = engine.anatomy if engine else examine(loaded.model)
        grid = settings_grid(anatomy, options.layers, options.mask_ratios, options.replays, options.alpha)
        self._scorer = BatchScorer(anatomy, loaded, [None] if calibration else grid, calibration, methods)
        self.grid = self._scorer.grid
        self.claims = options.claims or options.truth is not None or bool(calibration and calibration.unit == "claim")
        if options.second_look:
            require_second_look(loaded, calibration)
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
            "calibration": calibration and calibration.fingerprint(),
        }
        # Only where they are in force, so that results from before these options resume.
        more: Row = {"claims": self.claims, "truth": options.truth and options.truth.fingerprint}
        more |= {"template_args": loaded.template_args, "quantize": loaded.quantize, "second_look": options.second_look}
        more |= {"engine_options": anatomy.engine_options, "engine": engine and engine.name}
        self.settings |= {name: x for name, x in (more | {"date_order": options.date_order}).items() if x}
        self.method_settings = {method.name: settings_of(method) for method in methods}
        load_methods(methods, loaded.model.device)

    def _keeping_features(self) -> contextlib.AbstractContextManager[Any]:
        model = self.loaded.model
        keeps = self._engine is None and self.features.supports(model)
        return self.features.attach(model) if keeps else contextlib.nullcontext()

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
                found = isolating(
                    self._score, list(group.values()), lambda x, e: self._failed(x[0], x[3], e), _OF_AN_ITEM
                )
                rows.update(zip(group, found, strict=True))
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

    def _request(self, item: Item, question: Question, row: Row | None) -> ScoreRequest:
        methods = [name for name in self.method_settings if row is None or name not in row["methods"]]
        if row is not None:
            return ScoreRequest(vauq=False, methods=methods)
        claims = self.claims or bool(item.fields)
        return ScoreRequest(claims=claims, grid=True, by_layer=bool(question.boxes), methods=methods)

    def _score(self, work: Sequence[Work]) -> list[Row]:
        items, questions, token_ids, earlier = zip(*work, strict=True)
        loaded, limit = self._loaded_for(items[0]), self.options.max_new_tokens
        requests = list(map(self._request, items, questions, earlier))
        if self._engine is not None:
            found = self._engine(loaded, questions, token_ids, requests, limit)
        else:
            found = self._scorer.score(Batch(loaded, questions, self.config, token_ids, limit, self.clock), requests)
        return list(map(self._row, items, questions, earlier, found))

    def _row(self, item: Item, question: Question, row: Row | None, scored: Scored | Exception) -> Row:
        if isinstance(scored, Exception):
            return self._failed(item, row, scored)
        row = {
            name: x for name, x in (row or self._first_row(item, question, scored)).items() if name != "method_error"
        }
        for name, (score, seconds) in scored.methods.items():
            row["scores"] = {**row["scores"], name: score}
            row["seconds"] = {**row["seconds"], name: round(seconds, 6)}
            row["methods"] = {**row["methods"], name: self.method_settings[name]}
        return row

    def _first_row(self, item: Item, question: Question, scored: Scored) -> Row:
        """The row of an item that has none yet: the answer, its label, and VAUQ's scores."""
        answer, recorded, seconds, text = scored.answer, scored.recorded, scored.seconds, item.answer
        assert answer is not None and recorded is not None
        if self.options.second_look and answer.claims:
            start, answer = self.clock(), look_again(self._loaded_for(item), question.images, answer)
            recorded.scores["doubt"] = answer.doubt or 0.0
            recorded = recorded._replace(seconds={**recorded.seconds, "second_look": self.clock() - start})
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
        return row | pictures(self._loaded_for(item), item, question, answer, recorded, with_heatmap=may_be_wrong)

    def _claims_and_fields(self, item: Item, answer: Answer) -> Row:
        if answer.claims is None:
            return {}
        row: Row = {"doubt_weights": answer.doubt_weights}
        if item.fields:
            row["fields"] = claim_rows.field_entries(item, answer)
        if self.claims:
            row["claims"] = claim_rows.claim_entries(answer, self.options.truth)
            row["paths"] = [str(own) for own in item.images if isinstance(own, Path)]  # for `fit --no-labels`
        return row

    def _judge(self, item: Item, row: Row) -> None:
        """Labels the row by the judge. If the judge is down, the run stops and no item is marked as failed."""
        if self.options.judge:
            self.labeller.label(item, row)
        if row["correct"] is not False:
            row.pop("attention_map", None)
