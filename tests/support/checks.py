import pytest

import uqkernels as uq
from tests.support import tiny
from uqkernels.hf.definition import definition

CONFIG = uq.VAUQConfig(layers=range(1, 3), mask_ratio=0.6, alpha=0.6)
CACHED = uq.VAUQConfig(layers=range(1, 3), mask_ratio=0.6, alpha=0.6, replay="cached")
PER_TOKEN = ("token_entropy", "token_logprob", "token_masked_entropy", "token_masked_logprob")


def assert_same(answer, expected, tolerance=1e-4):
    assert answer.core == expected.core
    for field in (*PER_TOKEN, "image_attention"):
        assert getattr(answer, field) == pytest.approx(getattr(expected, field), abs=tolerance), field


def assert_defined(answers, family, counts=(1,), seeds=None, stock=None, **prompt_options):
    """Each answer is what the stock eager model gives for its prompt alone."""
    stock = stock or tiny.build(family, "eager")
    for answer, count, seed in zip(answers, counts, seeds or range(len(counts)), strict=True):
        inputs = tiny.batch(family, [count], [seed], **prompt_options)
        config = answer.config
        assert_same(answer, definition(stock, inputs, answer.token_ids, config.layers, config.mask_ratio))


def stop_after(lengths, prompt_length):
    """A stopping criterion that ends each row after its own number of tokens."""
    return [lambda ids, scores, **_: ids.shape[1] - prompt_length >= ids.new_tensor(lengths)]
