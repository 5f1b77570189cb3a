"""`uqkernels run --engine vllm`: answering and scoring a data set's questions with a `vllm.LLM`."""

import time
from collections.abc import Sequence
from typing import Any

from vllm.exceptions import VLLMClientError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.models.loading import LoadedModel, end_tokens
from uqkernels.scoring.batches.grid import Recorded
from uqkernels.scoring.batches.question import Question
from uqkernels.scoring.batches.scorer import Scored, ScoreRequest
from uqkernels.scoring.fields.shape import Shape
from uqkernels.vllm import offline
from uqkernels.vllm.checkpoint import Checkpoint, VllmAnatomy
from uqkernels.vllm.jobs import Result, unpack


class VllmAnswers:
    """An `OtherEngine`, for an `llm` that was started with the run's settings."""

    name = "vllm"

    def __init__(self, llm: Any) -> None:
        self._llm, self.checkpoint = llm, Checkpoint(llm.llm_engine.vllm_config)
        self.anatomy: Anatomy = VllmAnatomy.of(self.checkpoint)

    def _greedy(self, question: Question, max_new_tokens: int) -> SamplingParams:
        """With the checkpoint's repetition penalty, as under transformers."""
        shape = Shape.of(question.fields) if question.fields else None
        return SamplingParams(
            max_tokens=max_new_tokens, temperature=0, stop_token_ids=end_tokens(self.checkpoint),
            repetition_penalty=self._llm.get_default_sampling_params().repetition_penalty,
            structured_outputs=StructuredOutputsParams(grammar=shape.grammar) if shape else None,
        )  # fmt: skip

    def __call__(
        self,
        loaded: LoadedModel,
        questions: Sequence[Question],
        token_ids: Sequence[Sequence[int] | None],
        requests: Sequence[ScoreRequest],
        max_new_tokens: int,
    ) -> list[Scored | Exception]:
        prompts, params, wishes = [], [], []
        for question, ids, request in zip(questions, token_ids, requests, strict=True):
            prompts.append(offline.prompt_of(loaded, question.conversation()))
            params.append(
                SamplingParams(max_tokens=1, temperature=0) if ids else self._greedy(question, max_new_tokens)
            )
            wishes.append({
                "grid": request.grid, "claims": request.claims, "methods": list(request.methods),
                "answer": ids and list(ids), "seed": question.seed % 2**63, "timed": True,
            })  # fmt: skip
        start = time.perf_counter()
        try:
            found = offline.submit(self._llm, lambda x: self._llm.generate(prompts, x, use_tqdm=False), params, wishes)
        except VLLMClientError as error:  # such as a prompt that is too long
            raise InputError(str(error)) from None
        seconds = (time.perf_counter() - start) / len(questions)
        return [_scored(result, seconds) for _, result in found]


def _scored(result: Result, seconds: float) -> Scored | Exception:
    """`seconds` is this answer's share of the batch's time. Whatever the scores did not use counts as answering."""
    if "error" in result:
        return UnsupportedError(result["error"])
    methods = result.get("methods", {})
    if "grid" not in result:
        return Scored(None, None, methods)
    recorded = Recorded(**result["grid"])
    scoring = recorded.seconds["vauq"] + sum(cost for _, cost in methods.values())
    return Scored(unpack(result["answer"]), recorded, methods, max(seconds - scoring, 0.0))
