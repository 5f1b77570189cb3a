"""The ops as torch operators: their schemas, their fake kernels, and tracing."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.ops.attention_cases import inputs, int32, random_mask
from tests.ops.harness import assert_same_bits, rand, randn
from tests.ops.packed_cases import packed_inputs
from uqkernels import ops
from uqkernels.ops import _dispatch


def operator_arguments(op):
    q, k, v = inputs(1, 1, rows=2, keys=20)
    options = (0.1, True, random_mask(1, 20), int32([18]), torch.zeros(1, 20), *[None] * 6)
    packed, index = packed_inputs([(2, 0, 18), (1, 1, 5)], 1, keys=20)
    return {
        "attention": (q, k, v, *options),
        "attention_mass": (q, k, rand(1, 2, 2), *options),
        "packed_attention": (*packed, 0.1, *index.values(), 2, *[None] * 7, torch.zeros(2, 20), None),
        "topk_mask": (randn(2, 20), random_mask(2, 20), 0.5),
        "token_stats": (randn(2, 20), torch.tensor([1, 2])),
        "linear_token_stats": (randn(2, 16), randn(20, 16), torch.tensor([1, 2]), randn(20), 5.0),
        "linear": (
            randn(2, 16),
            randn(20, 16),
            randn(20),
            "silu",
            randn(20, 16),
            None,
            None,
            "rms",
            rand(16),
            None,
            0.1,
        ),
        "beam_rerank": (rand(2, 3, 4), (3 * rand(2, 3, 4)).int() - 1, 0.5, "mean", None),
    }[op]


@pytest.mark.parametrize(
    "op",
    [
        "attention",
        "attention_mass",
        "packed_attention",
        "topk_mask",
        "token_stats",
        "linear",
        "linear_token_stats",
        "beam_rerank",
    ],
)
def test_opcheck(backend, op):
    arguments = map(backend.place, operator_arguments(op))
    torch.library.opcheck(getattr(torch.ops.uqkernels, op).default, (backend.name, *arguments))


@pytest.mark.smoke
def test_every_op_compiles_into_one_graph(backend):
    def pipeline(q, k, v, weight, mass):
        on = {"backend": backend.name}
        out, lse = ops.attention(q, k, v, mass=mass, return_lse=True, **on)
        ops.attention_mass(q, k, lse, mass, **on)
        core = ops.topk_mask(mass, mass > 0, 0.5, **on)
        masked = ops.attention(q, k, v, key_mask=~core, **on)
        own = [x[0, :, :2].transpose(0, 1) for x in (q, k, v)]
        starts = 2 * torch.arange(2, dtype=torch.int32, device=q.device)
        index = {"row_starts": starts, "sequence": starts[:1], "prefix_len": starts[1:] + 9}
        packed = ops.packed_attention(*own, k, v, **index, max_rows=2, key_mask=~core, mass=mass, **on)
        entropy = ops.token_stats(out, **on).entropy
        masked_entropy = ops.linear_token_stats(masked, weight, **on).entropy
        beams = ops.beam_rerank(masked_entropy, torch.zeros_like(entropy, dtype=torch.int32), 0.1, **on)
        return core, packed, entropy, masked_entropy, *beams

    def run(function):
        mass = backend.place(torch.zeros(1, 20))
        return *function(*map(backend.place, (*inputs(1, 1, rows=2, keys=20), randn(30, 64))), mass), mass

    assert_same_bits(run(torch.compile(pipeline, fullgraph=True, backend="aot_eager")), run(pipeline))


def test_results_carry_no_gradient(backend):
    q, k, v = (x.requires_grad_() for x in inputs(1, 1))
    assert not backend("attention", q, k, v).requires_grad
    assert not backend("linear_token_stats", q, k[0, 0]).entropy.requires_grad


def test_inference_mode(backend):
    q, k, v = inputs(1, 1)
    expected = backend("attention", q, k, v)
    with torch.inference_mode():
        assert torch.equal(backend("attention", q.clone(), k.clone(), v.clone()), expected)


def test_an_eager_call_is_an_operator_to_whoever_watches(backend):
    logits = backend.place(randn(2, 20))
    graph = make_fx(lambda x: ops.token_stats(x, backend=backend.name).entropy)(logits).graph
    assert torch.ops.uqkernels.token_stats.default in [node.target for node in graph.nodes]
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(logits)
    assert ops.token_stats(fake, backend=backend.name).entropy.shape == (2,)


def test_every_public_op_has_a_kernel(backend):
    """The manual says so, and the other tests would skip an op that had none."""
    assert [op for op in ops.__all__ if op.islower() and not _dispatch.has_kernel(op, backend.name)] == []
