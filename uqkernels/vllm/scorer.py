"""`uqkernels run --engine vllm`: the same rows, from a `vllm.LLM` that was started with the run's settings."""

import contextlib
from collections.abc import Sequence
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from uqkernels.baselines import Question
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.evaluation.run.grid import Recorded
from uqkernels.evaluation.run.results import Row
from uqkernels.evaluation.run.scorer import Options, Scorer, Work
from uqkernels.fields.shape import Shape
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.loading import end_tokens
from uqkernels.vllm import methods, offline
from uqkernels.vllm.checkpoint import Checkpoint, VllmAnatomy
from uqkernels.vllm.jobs import Result, unpack


class VllmScorer(Scorer):
    def __init__(self, llm: Any, options: Options) -> None:
        self._llm, self._checkpoint = llm, Checkpoint(llm.llm_engine.vllm_config)
        own = self._checkpoint
        super().__init__(own.loaded, options, methods.select(own.settings), own.calibration)
        self.settings["engine"] = "vllm"

    def _examine(self) -> Anatomy:
        return VllmAnatomy.of(self._checkpoint)

    def _keeping_features(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _sampling(self, question: Question, given: bool) -> SamplingParams:
        """Greedy, with the checkpoint's repetition penalty, as under transformers."""
        if given:
            return SamplingParams(max_tokens=1, temperature=0)
        shape = Shape.of(question.fields) if question.fields else None
        return SamplingParams(
            max_tokens=self.options.max_new_tokens, temperature=0, stop_token_ids=end_tokens(self._checkpoint),
            repetition_penalty=self._llm.get_default_sampling_params().repetition_penalty,
            structured_outputs=StructuredOutputsParams(grammar=shape.grammar) if shape else None,
        )  # fmt: skip

    def _score(self, work: Sequence[Work]) -> list[Row]:
        prompts, params, wishes = [], [], []
        for item, question, ids, row in work:
            prompts.append(offline.prompt_of(self._loaded_for(item), question.conversation()))
            params.append(self._sampling(question, given=ids is not None))
            names = [method.name for method in self.methods if row is None or method.name not in row["methods"]]
            wishes.append({
                "grid": row is None, "claims": row is None and self._wants_claims(item), "methods": names,
                "answer": ids and list(ids), "seed": question.seed % 2**63,
            })  # fmt: skip
        start = self.clock()
        try:
            found = offline.submit(self._llm, lambda x: self._llm.generate(prompts, x, use_tqdm=False), params, wishes)
        except VLLMClientError as error:  # such as a prompt that is too long
            raise InputError(str(error)) from None
        seconds = (self.clock() - start) / len(work)
        return [self._row(own, result, seconds) for own, (_, result) in zip(work, found, strict=True)]

    def _row(self, work: Work, result: Result, seconds: float) -> Row:
        """`seconds` is the item's share of the batch's time, of which what no score has claimed went on answering."""
        item, question, _, row = work
        if "error" in result:
            return self._failed(item, row, UnsupportedError(result["error"]))
        scores = result.get("methods", {})
        if row is None:
            recorded = Recorded(**{**result["grid"], "answer": unpack(result["answer"])})
            scoring = recorded.seconds["vauq"] + sum(cost for _, cost in scores.values())
            row = self._first_row(item, question, recorded, max(seconds - scoring, 0.0))
        row = {name: x for name, x in row.items() if name != "method_error"}
        for name, (score, cost) in scores.items():
            self._add_score(row, name, score, cost)
        return row
