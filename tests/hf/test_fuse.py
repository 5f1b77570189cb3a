"""`uq.fuse` must change nothing but the time. The definition tests in `tests/vauq/` also run with it."""

import collections
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined
from uqkernels.baselines.three_passes import three_passes
from uqkernels.hf.alterations import Alterations
from uqkernels.hf.fuse import api, memory
from uqkernels.hf.fuse.weights import Weights
from uqkernels.hf.models import fingerprints
from uqkernels.hf.models.anatomy import CACHE, examine
from uqkernels.ops import _extension, cpu_layers

pytestmark = [
    pytest.mark.smoke,
    pytest.mark.skipif(not _extension.instruction_set(), reason="the C++ kernels are not built"),
]
IDS = torch.tensor([[5, 6, 7, 8, 9], [9, 8, 7, 6, 5]])


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def products(monkeypatch):
    """The kernel's calls, each as the dtype of its weight."""

    def weight_dtype(args):
        """Rows and results are float32, so any other dtype is a weight's."""
        return next((x.dtype for x in args if getattr(x, "dtype", torch.float32) != torch.float32), torch.float32)

    calls, kernel = [], _extension.kernels.linear
    monkeypatch.setattr(_extension.kernels, "linear", lambda *args: calls.append(weight_dtype(args)) or kernel(*args))
    return calls


def checkpoint(family="llama", attention="uqkernels", stored=torch.bfloat16):
    """A float32 model whose weights were stored in `stored`. Its norms and biases are not ones and zeros."""
    model, generator = tiny.build(family, attention), torch.Generator().manual_seed(1)
    for vector in (x for x in model.parameters() if x.dim() == 1):
        vector.add_(0.2 * torch.randn(vector.shape, generator=generator))
    for weight in model.parameters():
        weight.copy_(weight.to(stored))
    return model


def whole_layers(model):
    kinds = (type(block).__name__ for block, forward in api.fused_blocks(model) if forward.plan() is not None)
    return sum(kind != "Linear" for kind in kinds)


def assert_same_logits(model, stock, **inputs):
    inputs = inputs or {"input_ids": IDS}
    torch.testing.assert_close(model(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("llava", 6),
        ("llava_next", 6),
        ("llava_onevision", 6),
        ("smolvlm", 6),
        ("internvl", 4),
        ("qwen2_5_vl", 4),
        ("qwen3_vl", 4),
        ("gemma3", 2),
    ],
)
@pytest.mark.parametrize("attention", ["uqkernels", "sdpa"])
def test_standard_layers_are_fused_and_give_the_stock_logits(family, layers, attention, products):
    model, inputs = uq.fuse(checkpoint(family, attention)), tiny.batch(family, (1, 2))
    assert whole_layers(model) == layers
    options = {
        "max_new_tokens": 4,
        "output_logits": True,
        "output_hidden_states": True,
        "return_dict_in_generate": True,
    }
    ours, theirs = (one.generate(**inputs, **options) for one in (model, checkpoint(family, "sdpa")))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.hidden_states[1:], theirs.hidden_states[1:], atol=1e-4, rtol=1e-4)
    assert set(products[-16:]) == {torch.bfloat16}
    assert whole_layers(model) == layers


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("narrow", [True, False])
def test_weights_are_narrowed_only_where_that_is_exact(stored, narrow, products):
    model = uq.fuse(checkpoint("llava", stored=stored), narrow=narrow)
    answers = uq.generate(model, tiny.batch(), CONFIG, max_new_tokens=4)
    model.generate(**tiny.batch(), max_new_tokens=2)
    assert set(products[-17:]) == {stored if narrow else torch.float32}
    assert_defined(answers, "llava", stock=checkpoint("llava", "eager", stored))
    assert not Alterations(examine(model)).found


def test_one_inexact_value_keeps_its_weight_in_float32(products):
    model = checkpoint()
    model.model.layers[2].mlp.down_proj.weight[-1, -1] = 1 + 2**-20
    uq.fuse(model)
    model.generate(IDS, max_new_tokens=2)
    assert collections.Counter(products[-17:]) == {torch.bfloat16: 16, torch.float32: 1}


def test_no_copies_are_made_that_would_not_fit(monkeypatch, products):
    monkeypatch.setattr(api, "_MOST_MEMORY", 1e-9)
    uq.fuse(checkpoint()).generate(IDS, max_new_tokens=2)
    assert set(products) == {torch.float32}


def test_unfuse_leaves_no_trace():
    model = checkpoint("llava")
    before, random_state = [set(vars(module)) for module in model.modules()], torch.get_rng_state()
    assert uq.fuse(uq.fuse(model)) is model and torch.get_rng_state().equal(random_state)
    assert uq.unfuse(model) is model and [set(vars(module)) for module in model.modules()] == before
    assert not (model._forward_pre_hooks or model._forward_hooks)
    assert model(IDS).logits.equal(checkpoint("llava")(IDS).logits)
    with pytest.raises(uq.InputError, match="str"):
        uq.fuse("a name")


def test_saved_weights_and_fingerprints_are_those_of_the_stock_model(tmp_path):
    model, stock = uq.fuse(checkpoint("llava")), checkpoint("llava")
    for one, folder in ((model, "fused"), (stock, "stock")):
        one.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "fused" / file.name).read_bytes() == file.read_bytes()
    for fingerprint in (fingerprints.describe_model, fingerprints.sign_fingerprint):
        assert fingerprint(model) == fingerprint(stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_fused_and_has_weights_of_its_own(duplicate):
    model = uq.fuse(checkpoint())
    twin = duplicate(model)
    for weight in model.parameters():
        weight.zero_()
    assert_same_logits(twin, checkpoint())
    assert whole_layers(twin) == 4


def test_a_dropped_model_is_freed_at_once():
    model = uq.fuse(checkpoint())
    model(IDS)
    gc.collect()
    gc.disable()
    try:
        weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def _wrap(layer):
    inner = layer.mlp.forward
    layer.mlp.forward = lambda x: inner(x) * 2


def _subclass(module):
    class Doubled(type(module)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs) * 2

    module.__class__ = Doubled


CHANGES = {
    "another class": _subclass,
    "a part of another class": lambda layer: _subclass(layer.mlp),
    "hook": lambda layer: layer.mlp.up_proj.register_forward_hook(lambda _, args, out: out * 2),
    "pre-hook": lambda layer: layer.input_layernorm.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "hook on attention": lambda layer: layer.self_attn.register_forward_hook(lambda _, a, out: (out[0] * 2, None)),
    "hook on the layer": lambda layer: layer.register_forward_hook(lambda _, args, out: out + 1),
    "wrapper": _wrap,
    "another activation": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "another attribute": lambda layer: setattr(layer.self_attn, "scaling", 1.0),
    "one weight written": lambda layer: layer.mlp.down_proj.weight[3, 5].fill_(50),
    "written through data": lambda layer: layer.mlp.down_proj.weight.data.mul_(1.3),
    "new data": lambda layer: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.gate_proj.weight.clone()),
    "new parameter": lambda layer: setattr(layer.mlp.up_proj, "weight", nn.Parameter(layer.mlp.gate_proj.weight * 2)),
    "new bias": lambda layer: setattr(layer.self_attn.o_proj, "bias", nn.Parameter(torch.ones(64))),
    "parametrised": lambda layer: nn.utils.parametrize.register_parametrization(layer.mlp.up_proj, "weight", nn.ReLU()),
}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_layer_takes_effect(change, when):
    model, stock = checkpoint(), checkpoint()
    unchanged = (uq.fuse(model) if when == "after" else model)(IDS).logits
    for one in (model, stock):
        CHANGES[change](one.model.layers[1])
    assert_same_logits(model if when == "after" else uq.fuse(model), stock)
    assert not torch.allclose(stock(IDS).logits, unchanged, atol=1e-3)
    assert whole_layers(model) >= 3


def test_a_patched_function_and_a_layer_s_own_setting_take_effect(monkeypatch):
    stock = tiny.randomise(hf.AutoModelForCausalLM.from_config(hf.GraniteConfig(**tiny._TEXT)))
    model = uq.fuse(copy.deepcopy(stock))
    for one in (model, stock):
        one.model.layers[1].residual_multiplier = 0.5
    assert_same_logits(model, stock)
    assert whole_layers(model) == 3
    monkeypatch.setattr(hf.models.granite.modeling_granite, "rotate_half", lambda x: x)
    assert_same_logits(model, stock)


def test_a_hook_may_keep_arrays_on_its_module():
    model, stock = uq.fuse(checkpoint()), checkpoint()
    model.model.layers[0].mlp.register_forward_hook(lambda module, _, out: setattr(module, "seen", out.numpy()))
    for _ in range(3):
        assert_same_logits(model, stock)


def test_a_layer_is_fused_again_once_its_hook_has_gone():
    model = uq.fuse(checkpoint())
    with CHANGES["hook"](model.model.layers[0]):
        assert whole_layers(model) == 3
    assert whole_layers(model) == 4


def test_a_patched_class_and_a_global_hook_take_effect(monkeypatch):
    model, stock = uq.fuse(checkpoint()), checkpoint()
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: out * 2 if type(m) is nn.Linear else None):
        assert_same_logits(model, stock)
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x)
    assert_same_logits(model, stock)


def _generated(model):
    return torch.stack(model.generate(IDS, max_new_tokens=2, output_logits=True, return_dict_in_generate=True).logits)


CALLS = {
    "generate": _generated,
    "the loop": lambda model: torch.tensor(uq.generate(model, {"input_ids": IDS}, max_new_tokens=3)[0].token_entropy),
    "a prompt of one token": lambda model: model(IDS[:1, :1]).logits,
    "two blocks by themselves": lambda model: model.lm_head(model.model.layers[1].mlp(torch.ones(1, 1, 64))),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("name", "part"),
    [("lm_head", (slice(7, 90), 5)), ("model.layers.1.mlp.down_proj", (slice(9, 30), slice(41, 43)))],
    ids=["the head", "a block of a layer"],
)
def test_any_write_through_data_takes_effect(name, part, call):
    model, stock = uq.fuse(checkpoint()), checkpoint()
    for _ in range(2):
        unchanged = CALLS[call](model)
        for one in (model, stock):
            one.get_submodule(name).weight.data[part] *= -2
        torch.testing.assert_close(CALLS[call](model), CALLS[call](stock), atol=1e-4, rtol=0)
        assert not torch.allclose(CALLS[call](stock), unchanged, atol=1e-3)


@pytest.mark.parametrize("way", ["generate", "a step of one's own"])
def test_a_write_between_two_calls_on_one_cache_takes_effect(way):
    def logits(model):
        cache, options = hf.DynamicCache(config=model.config), {"output_logits": True, "return_dict_in_generate": True}
        so_far = model.generate(IDS, max_new_tokens=3, **{CACHE: cache})
        model.model.layers[1].mlp.down_proj.weight.data[9:30, 41:43] *= -9
        if way == "generate":
            return model.generate(so_far, max_new_tokens=3, **options, **{CACHE: cache}).logits
        return model(so_far[:, -1:], **{CACHE: cache}).logits

    torch.testing.assert_close(logits(uq.fuse(checkpoint())), logits(checkpoint()), atol=1e-4, rtol=0)


def test_a_call_of_one_s_own_compares_nothing(monkeypatch):
    model = uq.fuse(checkpoint())
    monkeypatch.setattr(Weights, "are_current", None)
    assert_same_logits(model, checkpoint(), inputs_embeds=torch.ones(1, 1, 64))


@pytest.mark.parametrize("shape", [(37, 21), (16, 8)])
def test_every_single_value_is_compared(shape):
    weight = torch.ones(shape)
    copy_of_it = cpu_layers.packed(weight, torch.bfloat16)
    for value in weight.view(-1, 1):
        assert cpu_layers.is_packed(weight, copy_of_it)
        value.add_(2**-20)
        assert not cpu_layers.is_packed(weight, copy_of_it)
        value.fill_(1)


@pytest.mark.parametrize("family", ["llava", "gemma3"])
@pytest.mark.parametrize("call", [uq.generate, lambda model, inputs, **more: model.generate(**inputs, **more)])
def test_the_copies_are_compared_once_for_each_request(family, call, monkeypatch):
    model, compared, compare = uq.fuse(checkpoint(family)), collections.Counter(), Weights.are_current
    call(model, tiny.batch(family), max_new_tokens=4)
    monkeypatch.setattr(Weights, "are_current", lambda self: compared.update([self]) or compare(self))
    for _ in range(3):
        call(model, tiny.batch(family), max_new_tokens=4)
    assert set(compared.values()) == {3}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "1000"}),
        ("0::/a/b\n", {"a/memory.max": "1000", "a/b/memory.max": "max"}),
        ("3:cpu:/\n2:memory:/docker/id\n", {"memory/memory.limit_in_bytes": "1000"}),
    ],
    ids=["version 2", "a parent's limit", "version 1"],
)
def test_a_container_s_own_limit_counts(membership, files, tmp_path, monkeypatch, products):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text.strip()}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    uq.fuse(checkpoint()).generate(IDS, max_new_tokens=2)
    assert set(products) == {torch.float32}


@pytest.mark.parametrize("when", ["before", "after"])
def test_adapters_work_and_can_be_merged(when):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    model = uq.fuse(adapted(checkpoint())) if when == "before" else adapted(uq.fuse(checkpoint()))
    stock = adapted(checkpoint())
    assert_same_logits(model, stock)
    assert whole_layers(model) == 0
    assert_same_logits(model.merge_and_unload(), stock)


@pytest.mark.parametrize(
    "config",
    [
        lambda **text: hf.GraniteConfig(**text, residual_multiplier=0.9),
        lambda **text: hf.GemmaConfig(**text),  # its norms multiply by one plus their weight
        lambda **text: hf.HeliumConfig(**text),  # it rotates neighbouring pairs
        lambda **text: hf.Ministral3Config(**text),  # it scales the queries of late positions
    ],
)
def test_layers_that_only_look_standard_are_found_out(config):
    stock = tiny.randomise(hf.AutoModelForCausalLM.from_config(config(**tiny._TEXT)))
    model = uq.fuse(copy.deepcopy(stock))
    assert whole_layers(model) == 0
    assert_same_logits(model, stock)


def test_a_step_that_the_probe_does_not_feel_is_found_out(monkeypatch):
    llama = hf.models.llama.modeling_llama
    monkeypatch.setattr(llama, "rotate_half", lambda x, half=llama.rotate_half: half(x).clamp(max=1e6))
    assert whole_layers(uq.fuse(checkpoint())) == 0


def test_other_dtypes_and_devices_are_left_alone():
    for model in (checkpoint().bfloat16(), checkpoint().to("meta")):
        assert not list(api.fused_blocks(uq.fuse(model)))
    assert uq.fuse(checkpoint()).bfloat16()(IDS).logits.equal(checkpoint().bfloat16()(IDS).logits)


def test_gradients_autocast_and_attention_weights_come_from_the_stock_code(products):
    model, stock = uq.fuse(checkpoint(attention="sdpa")), checkpoint(attention="sdpa")
    products.clear()
    for one in (model, stock):
        with torch.enable_grad():
            one(IDS, labels=IDS).loss.backward()
    assert all(a.grad.equal(b.grad) for a, b in zip(model.parameters(), stock.parameters(), strict=True))
    with torch.autocast("cpu"):
        assert model(IDS).logits.equal(stock(IDS).logits)
    assert not products
    for one in (model, stock):
        one.set_attn_implementation("eager")
    ours, theirs = (torch.stack(one(IDS, output_attentions=True).attentions) for one in (model, stock))
    assert ours.equal(theirs)


def test_the_authors_three_passes_stay_stock(products):
    model = uq.fuse(checkpoint("llava"))
    model.set_attn_implementation("eager")
    products.clear()
    three_passes(model, tiny.batch(), [5, 6], range(1, 3), 0.6)
    assert not products


def test_a_fused_model_compiles():
    model = uq.fuse(checkpoint())
    assert_same_logits(
        torch.compile(model, backend="eager", fullgraph=True), checkpoint(), input_ids=IDS, use_cache=False
    )


def test_inference_mode_and_threads():
    with torch.inference_mode():
        model = uq.fuse(checkpoint())
    expected = checkpoint().generate(IDS, max_new_tokens=5)
    with ThreadPoolExecutor(3) as pool:
        assert all(out.equal(expected) for out in pool.map(lambda _: model.generate(IDS, max_new_tokens=5), range(6)))


def feed(model, cache, tokens):
    return model(torch.tensor([tokens]), **{CACHE: cache}).logits[0, -1]


def test_the_cache_grows_in_place():
    model, cache, places = uq.fuse(checkpoint()), hf.DynamicCache(config=checkpoint().config), []
    tokens = [3 + step % 80 for step in range(100)]
    for token in tokens:
        logits = feed(model, cache, [token])
        places.append(cache.layers[0].keys.data_ptr())
    assert len(set(places)) == 2 and cache.get_seq_length() == 100
    torch.testing.assert_close(logits, feed(checkpoint(), None, tokens), atol=1e-4, rtol=0)


def test_earlier_tensors_and_copies_of_the_cache_never_change():
    model, stock, cache = uq.fuse(checkpoint()), checkpoint(), hf.DynamicCache(config=checkpoint().config)
    feed(model, cache, [5, 6, 7])
    held, then = cache.layers[0].keys, cache.layers[0].keys.clone()
    shallow, deep = copy.copy(cache), copy.deepcopy(cache)
    shallow.layers = list(map(copy.copy, cache.layers))
    feed(model, shallow, [10])
    feed(model, deep, [11])
    feed(model, cache, [12])
    cache.crop(-2)
    feed(model, cache, [13])
    assert held.equal(then)
    for one, tokens in ((shallow, [5, 6, 7, 10]), (deep, [5, 6, 7, 11]), (cache, [5, 6, 13])):
        torch.testing.assert_close(feed(model, one, [20]), feed(stock, None, [*tokens, 20]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["cache", "layer"])
def test_another_kind_of_cache_gets_the_stock_arguments(kind):
    """The paged cache of `generate_batch` needs them."""

    def received(model):
        cache, calls = hf.DynamicCache(config=model.config), []
        target = cache if kind == "cache" else cache.layers[0]

        class Own(type(target)):
            def update(self, *args, **kwargs):
                calls.append((len(args), sorted(kwargs)))
                return super().update(*args, **kwargs)

        target.__class__ = Own
        feed(model, cache, [5, 6])
        return calls

    assert received(uq.fuse(checkpoint())) == received(checkpoint()) != []


def test_new_data_for_the_cache_takes_effect():
    def logits(model):
        cache = hf.DynamicCache(config=model.config)
        feed(model, cache, [5, 6, 7])
        cache.layers[0].values.data = cache.layers[0].values * 2
        return feed(model, cache, [8])

    torch.testing.assert_close(logits(uq.fuse(checkpoint())), logits(checkpoint()), atol=1e-4, rtol=0)


def test_a_reordered_cache_frees_its_old_slots():
    model, cache = uq.fuse(checkpoint()), hf.DynamicCache(config=checkpoint().config)
    model(IDS, **{CACHE: cache})
    memory = StorageWeakRef(cache.layers[0].keys.untyped_storage())
    cache.reorder_cache(torch.tensor([1, 0]))
    assert memory.expired()
