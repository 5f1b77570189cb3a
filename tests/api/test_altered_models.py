"""A model that its user has hooked or wrapped scores as that same model does under the definition."""

import functools

import pytest
import torch
import transformers as hf
from torch import nn

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined, assert_same

pytestmark = [pytest.mark.smoke, pytest.mark.usefixtures("fused_or_not")]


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


def test_hook_that_reads_input_ids_and_wrapper_that_reads_states():
    def contrasted(input_ids, **kwargs):
        output = forward(input_ids, **{**kwargs, "output_hidden_states": True})
        output.logits = output.logits - model.lm_head(output.hidden_states[2][:, -output.logits.shape[1] :])
        return output

    model = tiny.build()
    forward = model.forward
    model.forward = functools.wraps(forward)(contrasted)
    model.register_forward_hook(
        lambda _, args, kwargs, output: None if kwargs.get("input_ids") is None else doubled(output), with_kwargs=True
    )
    answer = assert_both_calls_defined(model)
    (caption,) = uq.token_confidence(model, tiny.batch(), [answer.token_ids])
    assert caption.score == pytest.approx(sum(answer.token_logprob), abs=1e-4)


def steer_last_row(_, args, output):
    output[:, -1] += torch.linspace(-1, 1, output.shape[-1])


@pytest.mark.parametrize(
    "hook",
    [steer_last_row, lambda _, args, output: output * 2 if output.shape[1] == 1 else None],
    ids=["last row", "decode steps"],
)
@pytest.mark.parametrize("part", ["layers.1", "norm"])
@torch.inference_mode()
def test_hook_that_depends_on_shapes_is_refused(part, hook):
    model = tiny.build()
    model.get_decoder().get_submodule(part).register_forward_hook(hook)
    with pytest.raises(uq.UnsupportedError, match="every token alike"):
        uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=4)


def test_hook_removed_before_scoring_is_refused():
    model = tiny.build()
    with model.lm_head.register_forward_hook(lambda _, args, output: output * 2), uq.observe(model, CONFIG) as run:
        output = model.generate(**tiny.batch(), max_new_tokens=4)
    with pytest.raises(uq.UnsupportedError, match="removed"):
        run.answers(output)


def test_hook_that_only_looks_costs_no_rows():
    model, rows, replayed = tiny.build(), [], []
    for _ in range(2):  # the second time, the hook is there during generation too
        with uq.observe(model, CONFIG) as run:
            output = model.generate(**tiny.batch(), max_new_tokens=4)
        model.get_decoder().norm.register_forward_hook(lambda _, args, states: rows.append(states.shape[1]))
        run.answers(output)
        replayed.append(rows[-1])
    assert replayed[0] == replayed[1]


def test_hook_that_changes_the_mask_is_refused():
    def hide(_, args, kwargs):
        return args, {**kwargs, "attention_mask": torch.arange(kwargs["inputs_embeds"].shape[1])[None] != 4}

    model = tiny.build()
    model.get_decoder().register_forward_pre_hook(hide, with_kwargs=True)
    with pytest.raises(uq.UnsupportedError, match="attention mask"):
        uq.score(model, tiny.batch(), [[5, 6]], CONFIG)


def test_hook_put_in_front_of_a_prepared_models_own():
    model = tiny.build()
    uq.prepare(model)
    model.get_decoder().register_forward_pre_hook(
        lambda _, args, kwargs: (args, {**kwargs, "inputs_embeds": kwargs["inputs_embeds"] + 0.3}),
        with_kwargs=True,
        prepend=True,
    )
    assert_both_calls_defined(model)


def test_backend_changed_before_scoring():
    model = tiny.build()
    with uq.observe(model, CONFIG) as run:
        output = model.generate(**tiny.batch(), max_new_tokens=2)
    model.set_attn_implementation("sdpa")
    with pytest.raises(uq.InputError, match="backend was changed"):
        run.answers(output)


def test_a_stock_model_stores_no_logits_even_when_compiled(monkeypatch):
    model = tiny.build()
    uq.prepare(model)
    model.forward = torch.compile(model.forward, backend="eager")
    with torch.compiler.set_stance("force_eager"), uq.observe(model, CONFIG) as run:
        output = model.generate(**tiny.batch(), max_new_tokens=3)
    monkeypatch.setattr("uqkernels.hf.passes.head.from_logits", None)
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
