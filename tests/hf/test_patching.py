import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CONFIG
from uqkernels.hf import patching
from uqkernels.hf.models.features import FeatureStore

pytestmark = pytest.mark.smoke


def attributes(model):
    return {name: set(vars(module)) | set(module._forward_pre_hooks) for name, module in model.named_modules()}


def adding(amount):
    return lambda original, x: original(x) * 10 + amount


def test_overrides_chain_and_end_in_any_order():
    layer = nn.Identity()
    before = attributes(layer)
    first, second = (patching.override(layer, "forward", adding(amount)) for amount in (1, 2))
    first.__enter__()
    second.__enter__()
    assert layer(0) == 12
    first.__exit__(None, None, None)
    assert layer(0) == 2
    second.__exit__(None, None, None)
    assert (layer(0), attributes(layer)) == (0, before)


@pytest.mark.parametrize("all_threads", [False, True])
def test_other_threads(all_threads):
    layer = nn.Identity()
    with patching.override(layer, "forward", adding(1), all_threads), ThreadPoolExecutor(1) as other:
        assert (layer(0), other.submit(layer, 0).result()) == (1, int(all_threads))


def test_a_wrapper_from_before_or_from_inside_the_block_is_kept():
    layer = nn.Identity()
    wrapper = layer.forward = lambda x: x + 5
    with patching.override(layer, "forward", adding(1)):
        assert layer(0) == 51 and patching.instance_method(layer, "forward") is wrapper
        assert copy.copy(layer).forward is wrapper
    assert layer.forward is wrapper
    with patching.override(layer, "forward", adding(1)):
        inner = layer.forward
        layer.forward = lambda x: -inner(x)
    assert layer(0) == -5


def test_a_missing_method_leaves_the_others_unpatched():
    layer = nn.Identity()
    before = attributes(layer)
    with pytest.raises(AttributeError), patching.override_all((layer, name, adding(1)) for name in ("forward", "no")):
        pass
    assert attributes(layer) == before


def test_overlapping_feature_stores_leave_no_trace():
    model = tiny.build()
    model.generate(**tiny.batch(), max_new_tokens=1)  # transformers adds attributes of its own at first use
    before = attributes(model)
    stores = [FeatureStore(), FeatureStore()]
    first, second = (store.attach(model) for store in stores)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    model.generate(**tiny.batch(), max_new_tokens=1)
    second.__exit__(None, None, None)
    assert attributes(model) == before
    assert [store.misses for store in stores] == [0, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("block", [lambda model: FeatureStore().attach(model), lambda model: uq.observe(model, CONFIG)])
def test_a_copy_made_inside_a_block_is_clean_and_uses_its_own_weights(block, clone):
    model, expected = tiny.build(), tiny.build()
    before = attributes(model)
    with block(model):
        copied = clone(model)
    assert attributes(copied) == attributes(model) == before
    with torch.no_grad():
        for changed in (copied, expected):
            changed.model.multi_modal_projector.linear_2.weight.neg_()
    answers = [uq.generate(one, tiny.batch(), CONFIG, max_new_tokens=3) for one in (copied, expected, model)]
    assert answers[0] == answers[1] != answers[2]
