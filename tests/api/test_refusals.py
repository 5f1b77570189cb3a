from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_defined
from uqkernels.hf.models.anatomy import CACHE

pytestmark = pytest.mark.smoke


@pytest.fixture
def model():
    return tiny.build()


def observed(model, **options):
    with uq.observe(model, CONFIG) as run:
        return run, model.generate(**tiny.batch(), max_new_tokens=3, **options)


def test_attention_weights(model):
    with pytest.raises(uq.UnsupportedError, match="no attention weights"):
        uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=3, output_attentions=True)


def test_cross_attention():
    text = {"num_hidden_layers": 2, "cross_attention_layers": [1]}
    with torch.device("meta"):
        model = hf.MllamaForConditionalGeneration(
            hf.MllamaConfig(text_config=text, vision_config={"num_hidden_layers": 1})
        )
    with pytest.raises(uq.UnsupportedError, match=r"Mllama.*cross-attention"):
        uq.generate(model, tiny.batch())


def test_unknown_decoder_input(model):
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "gates": torch.ones(1)}), with_kwargs=True
    )
    with pytest.raises(uq.UnsupportedError, match="unknown decoder input 'gates'"):
        observed(model)


def test_image_without_tokens_of_its_own(monkeypatch):
    monkeypatch.setattr(hf.LlamaForCausalLM, "_validate_model_kwargs", lambda *_: None)  # so it takes pixel_values
    with pytest.raises(uq.UnsupportedError, match="no tokens of its own"):
        uq.generate(tiny.build("llama"), tiny.batch(), max_new_tokens=2)


def test_cached_replay_of_a_hybrid():
    with pytest.raises(uq.UnsupportedError, match="linear-attention"):
        uq.generate(tiny.build("qwen3_5"), tiny.batch("qwen3_5"), CACHED)


def test_dynamic_rope_only_once_it_is_in_effect():
    config = tiny.CONFIGS["llava"]()
    config.text_config.max_position_embeddings = 30
    config.text_config.rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = tiny.randomise(hf.AutoModelForImageTextToText.from_config(config, attn_implementation="uqkernels"))
    assert_defined(uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=4), "llava", stock=model)
    with pytest.raises(uq.UnsupportedError, match="dynamic RoPE"):
        uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=12, min_new_tokens=12)


def test_not_a_number(model):
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(uq.UnsupportedError, match="NaN"):
        uq.score(model, tiny.batch(), [[5]], CONFIG)


def test_another_backend():
    with pytest.raises(uq.InputError, match='attn_implementation="uqkernels"'):
        observed(tiny.build(attention="sdpa"))


def test_observe_refuses_right_padding(model):
    with pytest.raises(uq.InputError, match="padded on the right"), uq.observe(model, CONFIG):
        model.generate(**tiny.batch(counts=(1, 2), side="right"), max_new_tokens=2)


def test_one_call_a_block_and_one_scoring(model):
    with uq.observe(model, CONFIG) as run:
        output = model.generate(**tiny.batch(), max_new_tokens=3)
        with pytest.raises(uq.InputError, match="one generate"):
            model.generate(**tiny.batch(), max_new_tokens=3)
        with pytest.raises(uq.InputError, match="nested"):
            observed(model)
        model(**tiny.batch(counts=(2,)))  # a plain forward pass is not recorded
    with pytest.raises(uq.InputError, match="not the sequences"):
        run.answers(torch.cat([output[:, :-1], output[:, -1:] + 1], dim=1))
    with pytest.raises(uq.InputError, match="not the sequences"):
        run.answers(output[:, :-1])
    assert_defined(run.answers(output), "llava")
    with pytest.raises(uq.InputError, match="works once"):
        run.answers(output)


def test_generation_in_another_thread(model):
    with uq.observe(model, CONFIG) as run, ThreadPoolExecutor(1) as pool:
        output = pool.submit(model.generate, **tiny.batch(), max_new_tokens=2).result()
    with pytest.raises(uq.InputError, match="thread"):
        run.answers(output)


@pytest.mark.parametrize("change", ["crop", "extend", "overwrite", "reset"])
def test_changed_cache(model, change):
    run, output = observed(model, return_dict_in_generate=True)
    cache = output[CACHE]
    with torch.no_grad():
        {
            "crop": lambda: cache.crop(-1),
            "extend": lambda: model(input_ids=output.sequences[:, -1:], **{CACHE: cache}),
            "overwrite": lambda: cache.layers[0].keys.zero_(),
            "reset": cache.reset,
        }[change]()
    with pytest.raises(uq.InputError, match="cache has changed"):
        run.answers(output)


@torch.inference_mode()
def test_static_cache_reused_for_a_prompt_of_the_same_length(model):
    cache = hf.StaticCache(model.config, max_cache_len=40)
    run, output = observed(model, **{CACHE: cache})
    cache.reset()
    model.generate(**{**tiny.batch(), "pixel_values": torch.ones(1, 3, 32, 32)}, max_new_tokens=3, **{CACHE: cache})
    with pytest.raises(uq.InputError, match="cache has changed"):
        run.answers(output)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_leaves_nothing_behind(model, error):
    def fail(ids, scores):
        raise error

    before = set(vars(model))
    with pytest.raises(error):
        observed(model, logits_processor=[fail])
    assert set(vars(model)) == before
    assert not model.get_decoder()._forward_pre_hooks
    assert_defined(uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=2), "llava")


@pytest.mark.parametrize(
    ("answer_ids", "cause"),
    [
        ([[]], "empty"),
        ([[5], [6]], "2 answers for 1"),
        ([[97]], "outside"),
        ([[-1]], "outside"),
        ([5], "one list"),
        (["a"], "one list"),
    ],
)
def test_bad_answers(model, answer_ids, cause):
    with pytest.raises(uq.InputError, match=cause):
        uq.score(model, tiny.batch(), answer_ids, CONFIG)


@pytest.mark.parametrize(
    "settings",
    [
        {"layers": (10, 25)},
        {"layers": range(3, 3)},
        {"layers": range(-1, 2)},
        {"mask_ratio": 60},
        {"alpha": float("nan")},
        {"replay": "fast"},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(uq.InputError, match=next(iter(settings))):
        uq.VAUQConfig(**settings)


def test_layers_that_the_model_lacks(model):
    with pytest.raises(uq.InputError, match="beyond this model's 4 layers"):
        uq.generate(model, tiny.batch(), uq.VAUQConfig(layers=range(2, 5)))
    with pytest.raises(uq.InputError, match="none of this model's attention layers"):
        uq.generate(tiny.build("qwen3_5"), tiny.batch("qwen3_5"), uq.VAUQConfig(layers=range(1)))
