"""Scored answers from a `vllm.LLM` that was made with `engine_options`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import LoadedModel
from uqkernels.scoring.answer import Answer
from uqkernels.vllm.inbox import Inbox
from uqkernels.vllm.jobs import Result, unpack


def prompt_of(loaded: LoadedModel, turns: Sequence[Turn]) -> dict[str, Any]:
    """What `loaded.encode` gives transformers, as vLLM takes it."""
    text, start = loaded.chat.prompt(turns), loaded.tokenizer.bos_token
    ids = loaded.tokenizer(text, add_special_tokens=not (start and text.startswith(start))).input_ids
    images = [loaded.fit(part) for turn in turns for part in turn.parts if not isinstance(part, str)]
    return {"prompt_token_ids": ids, **({"multi_modal_data": {"image": images}} if images else {})}


def submit(
    llm: Any, call: Callable[[list[Any]], Any], params: Sequence[Any], wishes: Sequence[Mapping[str, Any]]
) -> list[tuple[Any, Result]]:
    """Each choice of each request, with its result. `call` runs the requests, given their sampling parameters."""
    inbox, ordered, arriving = Inbox.of(llm.llm_engine), [], []
    for given, own in zip(params, wishes, strict=True):
        extra, results = inbox.order(**own)
        ordered.append(given.clone())
        ordered[-1].extra_args = {**(given.extra_args or {}), **extra}
        arriving.append(results)
    outputs = call(ordered)
    return [
        (choice, results[choice.index])
        for output, results in zip(outputs, arriving, strict=True)
        for choice in output.outputs
    ]


def _answers(found: Sequence[tuple[Any, Result]], return_errors: bool) -> list[Any]:
    answers: list[Answer | UnsupportedError] = []
    for number, (_, result) in enumerate(found):
        if "error" in result and not return_errors:
            raise UnsupportedError(f"answer {number}: {result['error']}")
        answers.append(UnsupportedError(result["error"]) if "error" in result else unpack(result["answer"]))
    return answers


def _each(llm: Any, params: Any, count: int) -> Sequence[Any]:
    params = llm.get_default_sampling_params() if params is None else params
    if isinstance(params, Sequence) and len(params) != count:
        raise InputError(f"there are {len(params)} sampling parameters for {count} prompts")
    return params if isinstance(params, Sequence) else [params] * count


def _prompts(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Mapping) or (given and isinstance(given[0], int)) else list(given)


def generate(
    llm: Any,
    prompts: Any,
    sampling_params: Any = None,
    *,
    claims: bool = False,
    return_errors: bool = False,
    **options: Any,
) -> list[Answer]:
    """`llm.generate`, with an `Answer` for each prompt in order, or for each of its `n` choices.

    Args:
        claims: also find each answer's claims and their doubts.
        return_errors: put the error in the place of an answer that cannot be scored. Otherwise it is raised.
        options: for `llm.generate`.
    """
    prompts = _prompts(prompts)
    params, wishes = _each(llm, sampling_params, len(prompts)), [{"claims": bool(claims)}] * len(prompts)
    return _answers(submit(llm, lambda own: llm.generate(prompts, own, **options), params, wishes), return_errors)


def chat(
    llm: Any,
    messages: Any,
    sampling_params: Any = None,
    *,
    claims: bool = False,
    return_errors: bool = False,
    **options: Any,
) -> list[Answer]:
    """`generate` for one conversation or a list of them, as `llm.chat` takes."""
    chats = [messages] if messages and isinstance(messages[0], Mapping) else list(messages)
    params, wishes = _each(llm, sampling_params, len(chats)), [{"claims": bool(claims)}] * len(chats)
    return _answers(submit(llm, lambda own: llm.chat(chats, own, **options), params, wishes), return_errors)


def score(
    llm: Any,
    prompts: Any,
    answer_ids: Sequence[Sequence[int]],
    *,
    claims: bool = False,
    return_errors: bool = False,
    **options: Any,
) -> list[Answer]:
    """`generate` for answers that you already have: one list of token ids for each prompt."""
    from vllm import SamplingParams

    prompts = _prompts(prompts)
    try:
        answers = [[operator.index(token) for token in ids] for ids in answer_ids]
    except TypeError:
        raise InputError("answer_ids must hold one list of token ids for each prompt") from None
    if len(answers) != len(prompts) or not all(ids and min(ids) >= 0 for ids in answers):
        raise InputError(f"each of the {len(prompts)} prompts needs an answer of one or more token ids")
    params = [SamplingParams(max_tokens=1, temperature=0)] * len(prompts)
    wishes = [{"claims": bool(claims), "answer": ids} for ids in answers]
    return _answers(submit(llm, lambda own: llm.generate(prompts, own, **options), params, wishes), return_errors)
