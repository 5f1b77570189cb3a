"""How much work a side pass does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_same, stop_after
from uqkernels.hf.models.anatomy import CACHE

pytestmark = pytest.mark.smoke
LENGTHS = [2, 128, 5, 17, 64, 3, 33, 90]


def decoder_passes(model):
    shapes = []
    model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(tuple(kwargs["inputs_embeds"].shape[:2])), with_kwargs=True
    )
    return shapes


class CacheReaders(TorchDispatchMode):
    """Notes each operator that reads a cache's memory and does not merely return a view of it."""

    def __init__(self, cache):
        super().__init__()
        self.memory = {x.untyped_storage().data_ptr() for layer in cache.layers for x in (layer.keys, layer.values)}
        self.readers = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        cached = [x for x in tensors if x.untyped_storage().data_ptr() in self.memory]
        if not func.is_view and any(x.dim() == 4 for x in cached):  # the cache's guard compares one column
            self.readers.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_eight_cached_replays_take_one_pass_with_no_padding_and_no_copy(family):
    model, inputs = tiny.build(family), tiny.batch(family, [1] * 8)
    ids = inputs["input_ids"]
    with uq.observe(model, CACHED) as run:
        output = model.generate(
            **inputs,
            max_new_tokens=128,
            eos_token_id=tiny.VISION_START,
            stopping_criteria=stop_after(LENGTHS, ids.shape[1]),
            return_dict_in_generate=True,
        )
    passes = decoder_passes(model)
    with CacheReaders(output[CACHE]) as cache:
        answers = run.answers(output)

    after_image = [row[::-1].index(tiny.IMAGE) for row in ids.tolist()]
    assert [len(answer.token_ids) for answer in answers] == LENGTHS
    assert passes == [(1, sum(after_image) + sum(LENGTHS) - 8)]
    assert cache.readers == [torch.ops.uqkernels.packed_attention.default] * 4
    for seed in (0, 1, 4):
        (alone,) = uq.score(model, tiny.batch(family, [1], [seed]), [answers[seed].token_ids], CACHED)
        assert_same(answers[seed], alone)


def test_only_the_answers_that_need_one_get_a_closing_step():
    model, inputs = tiny.build(), tiny.batch(counts=[1] * 3)
    with uq.observe(model, CONFIG) as run:
        stop = stop_after([4, 2, 4], inputs["input_ids"].shape[1])
        output = model.generate(**inputs, max_new_tokens=4, min_new_tokens=4, stopping_criteria=stop)
    passes = decoder_passes(model)
    run.answers(output)
    assert len(passes) == 2 and passes[0] == (1, 2)


def test_given_captions_are_segments_of_one_pass():
    model = tiny.build()
    passes = decoder_passes(model)
    uq.token_confidence(model, tiny.batch(counts=(1, 1)), [[[5, 6, 7, 8], [9], [10, 11]], [[12, 13, 14]]])
    assert passes[1:] == [(1, 3 + 0 + 1 + 2)]
