"""The route to other people's kernels. Without a GPU, stand-ins with the real signatures take their place."""

import importlib.machinery
import sys
import types

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.ops import oracle
from tests.ops.attention_cases import check_attention, inputs, int32, random_mask
from tests.ops.harness import Backend, scattered
from uqkernels import InputError, ops
from uqkernels.ops import _dispatch, flash
from uqkernels.ops._options import AttentionOptions

aten = torch.ops.aten
SHAPES = [(70, 70, True), (70, 100, True), (70, 50, False)]
every_shape = pytest.mark.parametrize(("rows", "keys", "causal"), SHAPES, ids=["prefill", "prefix", "encoder"])


def exact(q, k, v, scale, causal):
    out, lse, _ = oracle.attention(q, k, v, torch.float64, scale=scale, causal=causal)
    return out.to(q.dtype), lse.float()


def like_the_meta_kernel(operator, results, *args, **kwargs):
    """`results` in the shapes and strides that PyTorch says the CUDA kernel returns."""
    described = operator(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
    filled = [
        torch.empty_like(meta, device="cpu").copy_(x.reshape(meta.shape))
        for x, meta in zip(results, described, strict=False)
    ]
    nothing = torch.empty(0)
    return *filled, nothing, nothing, *described[4:6], nothing, nothing, nothing


@pytest.fixture
def called(monkeypatch):
    """Treats the CPU as a GPU, with CPU kernels behind PyTorch's real operators. Lists the kernels called."""
    calls = []

    def pytorch_flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
        calls.append("pytorch flash")
        return like_the_meta_kernel(aten._scaled_dot_product_flash_attention, exact(q, k, v, scale, is_causal), q, k, v)

    def cudnn(q, k, v, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
        calls.append("cudnn")
        assert compute_log_sumexp and bias is None
        assert not is_causal or q.shape[2] == k.shape[2], "cuDNN would align the diagonal top left"
        results = exact(q, k, v, scale, is_causal)
        return like_the_meta_kernel(aten._scaled_dot_product_cudnn_attention, results, q, k, v, None, True)

    def can_use_flash(params):
        square = params.query.shape[2] == params.key.shape[2]
        return torch.backends.cuda.flash_sdp_enabled() and params.enable_gqa and (square or not params.is_causal)

    def can_use_cudnn(params):
        return torch.backends.cuda.cudnn_sdp_enabled() and params.enable_gqa

    monkeypatch.setitem(_dispatch._PREFERENCE, "cpu", ("flash", "reference"))
    monkeypatch.setattr(flash, "_capable", lambda device: True)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", can_use_flash)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", can_use_cudnn)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    flash._installed.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", pytorch_flash, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention", cudnn, "CPU")
        yield calls
    flash._installed.cache_clear()


def install(monkeypatch, path, **names):
    for name in (path.partition(".")[0], path):
        if sys.modules.get(name) is None:
            module = types.ModuleType(name)
            vars(module).update(__spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
            monkeypatch.setitem(sys.modules, name, module)
    vars(sys.modules[path]).update(names)


def install_flash_attn(monkeypatch, **names):
    install(monkeypatch, "flash_attn.flash_attn_interface")
    install(monkeypatch, "flash_attn", **names)


def check(rows, keys, causal, device="cpu"):
    q, k, v = inputs(1, 2, 2, rows, keys, 64, torch.bfloat16)
    check_attention(Backend(None, device), q, k, v, causal=causal, scale=0.2)


@every_shape
def test_flash_attn_serves_when_installed(called, monkeypatch, rows, keys, causal):
    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
        alibi_slopes=None, deterministic=False, return_attn_probs=False,
    ):  # fmt: skip
        called.append("flash-attn")
        out, lse = exact(*(x.transpose(1, 2) for x in (q, k, v)), softmax_scale, causal)
        out = out.transpose(1, 2).contiguous()
        return (out, lse, None) if return_attn_probs else out

    install_flash_attn(monkeypatch, flash_attn_func=flash_attn_func)
    check(rows, keys, causal)
    assert called == ["flash-attn"]


@every_shape
@pytest.mark.filterwarnings("error:flash-attn")
@pytest.mark.parametrize("version", ["3", "3 as first built", "4"])
def test_versions_3_and_4_serve_prefills_by_themselves(called, monkeypatch, rows, keys, causal, version):
    def results(q, k, v, scale, causal, with_lse):
        called.append(version)
        out, lse = exact(*(x.transpose(1, 2) for x in (q, k, v)), scale, causal)
        return out.transpose(1, 2).contiguous(), lse if with_lse else None

    def third(q, k, v, softmax_scale=None, causal=False, qv=None, return_attn_probs=False):
        return results(q, k, v, softmax_scale, causal, True)[slice(2) if return_attn_probs else 0]

    def early_third(q, k, v, softmax_scale=None, causal=False, qv=None):
        return results(q, k, v, softmax_scale, causal, True)

    def fourth(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, return_lse=False):
        return results(q, k, v, softmax_scale, causal, return_lse)

    function = {"3": third, "3 as first built": early_third, "4": fourth}[version]
    install(monkeypatch, "flash_attn.cute" if version == "4" else "flash_attn_interface", flash_attn_func=function)
    check(rows, keys, causal)
    assert called == [version]
    q, k, v = inputs(1, 2, 2, 1, keys, 64, torch.bfloat16)
    flash.decoding_kernel(q, k, v, AttentionOptions(0.2))(q, k, v)
    assert called[-1] != version, "these versions take only prefills"


@pytest.mark.smoke
@every_shape
def test_otherwise_pytorchs_even_where_cudnn_would_do(called, rows, keys, causal):
    """cuDNN would build a plan for each new length of prompt."""
    check(rows, keys, causal)
    assert called == ["pytorch flash"]


@pytest.mark.smoke
@every_shape
def test_cudnn_where_it_is_the_only_one(called, rows, keys, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        check(rows, keys, causal)
    assert called == (["cudnn"] if rows == keys or not causal else [])


def test_a_flash_attn_that_does_not_load_is_passed_over(called, monkeypatch):
    install_flash_attn(monkeypatch)
    with pytest.warns(UserWarning, match="flash-attn does not load"):
        check(70, 70, True)
    assert called == ["pytorch flash"]


def test_kernels_that_the_user_turned_off_are_left_alone(called):
    with sdpa_kernel(SDPBackend.MATH):
        check(70, 70, True)
    assert called == []


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({}, {"window": 70}, None),
        ({"rows": 63}, {}, "64 rows"),
        ({"keys": 69}, {}, "see no key"),
        ({"size": 12}, {}, "multiple of 8"),
        ({"size": 264}, {}, "up to 256"),
        ({"dtype": torch.float32}, {}, "16-bit"),
        ({}, {"key_mask": random_mask(1, 70)}, "hide"),
        ({}, {"kv_len": int32([70])}, "hide"),
        ({}, {"block_table": int32([[0]])}, "hide"),
        ({}, {"window": 69}, "window"),
        ({}, {"window": 70, "positions": int32([range(0, 140, 2)])}, "window"),
        ({}, {"softcap": 30.0}, "plain scores"),
        ({}, {"sinks": torch.zeros(2)}, "plain scores"),
        ({}, {"scale": -0.1}, "positive scale"),
    ],
)
def test_what_it_declines(called, shape, options, reason):
    tensors = inputs(**{"batch": 1, "kv_heads": 1, "rows": 70, "keys": 70, "dtype": torch.float16, **shape})
    given = flash.unsupported("attention", *tensors, AttentionOptions(**{"scale": 0.1, **options}))
    assert given is None if reason is None else reason in given


def test_it_declines_vectors_that_are_not_dense_or_aligned(called):
    q, k, v = inputs(1, 1, rows=70, keys=70, dtype=torch.float16)
    shifted = torch.zeros(k.numel() + 1, dtype=k.dtype)[1:].view_as(k)
    padded = torch.zeros(1, 1, 70, 65, dtype=k.dtype)[..., :64]
    for odd in (scattered(k), shifted, padded):
        assert "boundary" in flash.unsupported("attention", q, odd, v, AttentionOptions(0.1))


def test_it_cannot_be_named_and_takes_no_cpu_tensors():
    tensors = inputs(1, 1, rows=70, keys=70, dtype=torch.float16)
    assert "NVIDIA" in flash.unsupported("attention", *tensors, AttentionOptions(0.1))
    assert flash.unsupported("token_stats", tensors[0], None)
    assert (flash.provider() is not None) == torch.cuda.is_available()
    with pytest.raises(InputError):
        ops.attention(*tensors, backend="flash")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_shape
@pytest.mark.parametrize("kernel", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION], ids=["flash", "cudnn"])
def test_on_a_gpu(monkeypatch, kernel, rows, keys, causal):
    served, attention = [], flash.attention
    monkeypatch.setattr(flash, "attention", lambda *args: served.append(True) or attention(*args))
    with sdpa_kernel(kernel):
        check(rows, keys, causal, "cuda")
    assert served or (kernel == SDPBackend.CUDNN_ATTENTION and causal and rows != keys)
