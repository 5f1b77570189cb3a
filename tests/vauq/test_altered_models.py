"""A model that its user has hooked or wrapped scores as that same model does under the definition."""

import functools

import pytest
import torch
import transformers as hf
from torch import nn

import uqkernels as uq
from tests import tiny
from tests.vauq.checks import CONFIG, assert_defined, assert_same

pytestmark = pytest.mark.smoke


def doubled(output):
    if isinstance(output, torch.Tensor):
        return output * 2
    name = "logits" if "logits" in output else "last_hidden_state"
    output[name] = output[name] * 2
    return output


def wrapping(forward):
    @functools.wraps(forward)
    def wrapper(*args, **kwargs):
        return doubled(forward(*args, **kwargs))

    return wrapper


PARTS = {
    "model": lambda model: model,
    "inner model": lambda model: model.model,
    "decoder": lambda model: model.get_decoder(),
    "lm_head": lambda model: model.lm_head,
    "a projection": lambda model: model.get_decoder().layers[-1].mlp.down_proj,
}


def assert_both_calls_defined(model):
    (generated,) = uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=4)
    (given,) = uq.score(model, tiny.batch(), [generated.token_ids], CONFIG)
    assert_defined([generated, given], "llava", (1, 1), (0, 0), stock=model)
    return given


@pytest.mark.parametrize("way", ["hook", "global hook", "instance", "class"])
@pytest.mark.parametrize("part", PARTS)
def test_doubled_output(part, way, monkeypatch, request):
    model, plain = tiny.build(), tiny.build()
    module = PARTS[part](model)
    if way == "hook":
        module.register_forward_hook(lambda _, args, output: doubled(output))
    elif way == "global hook":
        hook = nn.modules.module.register_module_forward_hook(lambda m, _, out: doubled(out) if m is module else None)
        request.addfinalizer(hook.remove)
    elif way == "instance":
        module.forward = wrapping(module.forward)
    else:
        monkeypatch.setattr(type(module), "forward", wrapping(type(module).forward))
    answer = assert_both_calls_defined(model)
    monkeypatch.undo()
    assert abs(uq.score(plain, tiny.batch(), [answer.token_ids], CONFIG)[0].entropy - answer.entropy) > 0.01


def test_hook_on_the_decoders_inputs_applies_once():
    model = tiny.build()
    model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "inputs_embeds": kwargs["inputs_embeds"] + 0.3}), with_kwargs=True
    )
    assert_both_calls_defined(model)


def test_hook_that_edits_only_the_row_that_generation_reads():
    def double_last(_, args, output):
        output.logits[:, -1] *= 2

    model, everywhere = tiny.build(), tiny.build()
    model.register_forward_hook(double_last)
    everywhere.register_forward_hook(lambda _, args, output: doubled(output))
    assert_same(*(uq.generate(one, tiny.batch(), CONFIG, max_new_tokens=4)[0] for one in (model, everywhere)))


def test_a_stock_model_stores_no_logits_even_when_compiled(monkeypatch):
    model = tiny.build()
    uq.prepare(model)
    model.forward = torch.compile(model.forward, backend="eager")
    with torch.compiler.set_stance("force_eager"), uq.observe(model, CONFIG) as run:
        output = model.generate(**tiny.batch(), max_new_tokens=3)
    monkeypatch.setattr(uq.ops, "token_stats", None)
    assert_defined(run.answers(output), "llava")


@pytest.mark.parametrize(
    ("family", "layer", "argument"),
    [
        ("inkling2", "Inkling2", "sinks"),
        ("minimax_m3_vl", "MiniMaxM3", "block_indices"),
        ("deepseek_v32", "", "indices"),
    ],
)
def test_attention_arguments_that_we_cannot_honour(family, layer, argument):
    module = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    kinds = [x for name, x in vars(module).items() if name.startswith(layer) and name.endswith("Attention")]
    kind = next(x for x in kinds if "Vision" not in x.__name__ and x.__module__ == module.__name__)
    attention, qkv = hf.AttentionInterface()["uqkernels"], torch.ones(3, 1, 2, 4, 8)
    blank = kind.__new__(kind)
    nn.Module.__init__(blank)
    attention(blank, *qkv, None, **{argument: None}, labels=torch.ones(1), token_type_ids=torch.ones(1))
    with pytest.raises(uq.UnsupportedError, match=f"{kind.__name__}.*'{argument}'"):
        attention(blank, *qkv, None, **{argument: torch.ones(1)})


def test_any_unknown_argument_of_a_layer_that_we_cannot_read():
    with pytest.raises(uq.UnsupportedError, match="'temperature'"):
        hf.AttentionInterface()["uqkernels"](nn.Identity(), *torch.ones(3, 1, 2, 4, 8), None, temperature=2.0)


@torch.no_grad()
def test_mpt_which_does_its_own_attention_gives_eagers_logits():
    config, logits = {"vocab_size": tiny.VOCAB, "d_model": 32, "n_heads": 2, "n_layers": 2}, []
    for attention in ("uqkernels", "eager"):
        model = hf.AutoModelForCausalLM.from_config(hf.MptConfig(**config), attn_implementation=attention)
        logits.append(tiny.randomise(model)(**tiny.batch(counts=(0, 0))).logits)
        with pytest.raises(uq.UQKernelsError, match="Mpt"):
            uq.generate(model, tiny.batch(counts=(0,)), max_new_tokens=2, use_cache=True)
    torch.testing.assert_close(*logits)
