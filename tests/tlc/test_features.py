import pytest
import torch

from tests.support import captioners, tiny
from uqkernels import UnsupportedError
from uqkernels.hf.models.features import FeatureStore


def logits(model, inputs):
    return model.generate(**inputs, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]


@pytest.mark.smoke
@pytest.mark.parametrize("family", [*tiny.CONFIGS, "florence2"])
def test_stored_features_give_the_same_logits(family, tmp_path):
    model, inputs = captioners.build(family), captioners.batch(family)
    expected = logits(model, inputs)
    for found in (False, True):
        with FeatureStore(tmp_path).attach(model) as store:
            torch.testing.assert_close(logits(model, inputs), expected, atol=1e-4, rtol=1e-4)
        assert (store.hits > 0, store.misses > 0) == (found, not found)
    assert not any("get_image_features" in vars(module) for module in model.modules())


def test_an_image_is_found_in_another_batch_and_never_for_other_weights():
    model, store = tiny.build(), FeatureStore()
    with store.attach(model):
        logits(model, captioners.batch("llava", [0, 1]))
        logits(model, captioners.batch("llava", [2, 1]))
    assert (store.hits, store.misses) == (1, 3)
    model.model.multi_modal_projector.linear_1.weight.data.mul_(1.01)
    with store.attach(model):
        logits(model, captioners.batch("llava", [1]))
    assert (store.hits, store.misses) == (1, 4)


def test_memory_keeps_the_most_recently_used():
    model, store = tiny.build(), FeatureStore(max_bytes=2 * 16 * 64 * 4)
    with store.attach(model):
        for seed in (0, 1, 0, 2, 0, 1):
            logits(model, captioners.batch("llava", [seed]))
    assert (store.hits, store.misses) == (2, 4)


def test_a_damaged_file_is_replaced_and_gradients_pass_by(tmp_path):
    model, inputs = tiny.build(), tiny.batch()
    with FeatureStore(tmp_path, max_bytes=0).attach(model) as store:
        expected = logits(model, inputs)
        next(tmp_path.iterdir()).write_bytes(b"cut")
        for _ in range(2):
            assert torch.equal(logits(model, inputs), expected)
        model(**inputs).logits.sum().backward()
    assert (store.hits, store.misses) == (1, 2)
    assert model.model.multi_modal_projector.linear_1.weight.grad.any()


def test_a_model_with_no_features_to_store():
    with pytest.raises(UnsupportedError), FeatureStore().attach(captioners.build("blip")):
        pass
