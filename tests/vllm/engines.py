"""Offline engines in this process, requests for them, and the scores that transformers gives the same answers."""

import base64
import contextlib
import functools
import gc
import io

import numpy as np
import pytest
import vllm
from PIL import Image
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform

import uqkernels as uq
import uqkernels.vllm as uqv
from tests.vllm import checkpoints
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import load
from uqkernels.vllm.checkpoint import Checkpoint
from uqkernels.vllm.inbox import Inbox
from uqkernels.vllm.offline import prompt_of

CONFIG = uq.VAUQConfig(layers=range(1, 4), mask_ratio=0.5, alpha=1.2, replay="cached")
PER_TOKEN = ("token_entropy", "token_logprob", "token_masked_entropy", "token_masked_logprob")
SMALL = {
    "dtype": "float32", "enforce_eager": True, "max_model_len": 320, "block_size": 32, "num_gpu_blocks_override": 256,
    "limit_mm_per_prompt": {"image": 2, "video": 0},
}  # fmt: skip


def engine(folder, scoring=None, **options):
    """`scoring` is what `engine_options` returns, or `{}` for stock vLLM."""
    scoring = uqv.engine_options(CONFIG) if scoring is None else scoring
    return running(lambda: vllm.LLM(folder, **{**SMALL, **scoring, **options}))


@contextlib.contextmanager
def running(start):
    llm = None
    try:
        yield (llm := start())
    finally:
        # Once is enough, and a second search of all modules for kernels trips over what numba has loaded since.
        type(current_platform).register_triton_kernel_overrides = classmethod(lambda _: None)
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        del llm
        cleanup_dist_env_and_memory()
        gc.collect()


def scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def worker(llm):
    return llm.collective_rpc(lambda own: own)[0]


def prompt(llm, parts):
    return prompt_of(Checkpoint(llm.llm_engine.vllm_config).loaded, [Turn("user", parts)])


def score(llm, parts, text, **options):
    return uqv.score(llm, prompt(llm, parts), [list(map(checkpoints.token, text))], **options)


def add_request(llm, name, parts, params):
    """One that wants a score, for a test that steps the engine itself. Returns where its result will arrive."""
    params.extra_args, results = Inbox.of(llm.llm_engine).order()
    llm.llm_engine.add_request(name, prompt(llm, parts), params)
    return results


def next_to_end(llm):
    while not (ended := [output.request_id for output in llm.llm_engine.step() if output.finished]):
        pass
    return ended


def blocks_in_use(llm):
    pool = scheduler(llm).kv_cache_manager.block_pool
    return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()  # vLLM keeps one block for padding


def photo(seed):
    size = (40 + 8 * (seed % 3), 32 + 8 * (seed % 2), 3)
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8))


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def messages(parts):
    """One user's message, from images and pieces of text."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image_url", "image_url": {"url": data_url(x)}}
        for x in parts
    ]
    return [{"role": "user", "content": content}]


QUESTIONS = [
    [photo(0), "What is this, and what else can you see behind it?"],
    [photo(0), "What is this, and what else can you see near it?"],  # its first blocks are those of the last
    ["Compare ", photo(1), " with ", photo(2), " and say why."],
    ["There is no image here."],
    [photo(3), "abcabcabcabcabcabcabcabc"],
]


def sampling(tokens=24, **options):
    return vllm.SamplingParams(**{"max_tokens": tokens, "temperature": 0, **options})


@functools.cache
def loaded(name):
    return load(name, dtype="float32")


def expected(name, parts, token_ids, config=CONFIG, **options):
    """`uq.score` under transformers."""
    own = loaded(name)
    inputs = own.encode([[Turn("user", parts)]])
    if "token_type_ids" in inputs:  # vLLM's CPU attention does not let Gemma 3's image tokens see later ones
        inputs["token_type_ids"].zero_()
    return uq.score(own.model, inputs, [token_ids], config, processor=own.processor, **options)[0]


def assert_same(found, wanted, tolerance=1e-4):
    assert found.token_ids == wanted.token_ids
    assert found.core == wanted.core
    for name in ("vauq", "entropy", "image_information", *PER_TOKEN):
        assert getattr(found, name) == pytest.approx(getattr(wanted, name), abs=tolerance), name
    assert found.image_attention == pytest.approx(wanted.image_attention, rel=tolerance, abs=tolerance)


def check_all(llm, folder, params=None, questions=QUESTIONS):
    """Asks all the questions at once, and holds each answer's score to transformers'."""
    answers = uqv.chat(llm, [messages(parts) for parts in questions], params or sampling(), use_tqdm=False)
    for answer, parts in zip(answers, questions, strict=True):
        assert_same(answer, expected(folder, parts, answer.token_ids))
    return answers
