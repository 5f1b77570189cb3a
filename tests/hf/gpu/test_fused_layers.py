"""The fused layers of a GPU, on Triton's interpreter."""

import collections
import sys

import pytest
import torch

import uqkernels as uq
from tests.hf.gpu.conftest import on_gpu
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined
from uqkernels.engine import layers
from uqkernels.hf.definition import definition
from uqkernels.hf.loop.runner import Runner
from uqkernels.ops import _dispatch

pytestmark = pytest.mark.filterwarnings("error:the decoder of")


def shallow(family, attention="uqkernels", dtype=torch.float32):
    """Two layers, with norms and biases that are not ones and zeros."""
    model, generator = tiny.build(family, attention), torch.Generator().manual_seed(1)
    text = model.config.text_config
    del model.get_decoder().layers[2:]
    text.num_hidden_layers = 2
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:2]
    for vector in (x for x in model.get_decoder().parameters() if x.dim() == 1):
        vector.data.add_(0.2 * torch.randn(vector.shape, generator=generator))
    return model.to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        pytest.param("llava", torch.bfloat16, marks=pytest.mark.smoke),
        ("qwen2_5_vl", torch.float16),
        ("qwen3_vl", torch.bfloat16),
    ],
)
def test_a_layer_takes_six_launches_and_is_as_close_as_the_stock_one(gpu_route, monkeypatch, family, dtype):
    _dispatch.load("triton")
    launched, in_steps, step = [], [], Runner.step
    for module in (x for name, x in sys.modules.items() if name.startswith("uqkernels.ops.triton.")):
        if (launch := getattr(module, "launch", None)) and not module.__name__.endswith("_launch"):
            spy = lambda kernel, *a, launch=launch, **k: launched.append(kernel.fn.__name__) or launch(kernel, *a, **k)  # noqa: E731
            monkeypatch.setattr(module, "launch", spy)

    def counted(*args):
        launched.clear()
        stepped = step(*args)
        in_steps.append(collections.Counter(launched))
        return stepped

    monkeypatch.setattr(Runner, "step", counted)
    config, model = uq.VAUQConfig(range(2), 0.6), shallow(family, dtype=dtype)
    places = [x.data_ptr() for x in model.parameters()]
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in tiny.batch(family).items()}
    (answer,) = uq.generate(uq.fuse(model), inputs, config, max_new_tokens=6, min_new_tokens=6)
    assert in_steps[-1] == {"_project_row": 2, "_attention": 2, "_merge": 2, "_linear_row": 6}
    assert [x.data_ptr() for x in model.parameters()] == places

    settings = (answer.token_ids, config.layers, config.mask_ratio, answer.core)
    half = definition(shallow(family, "eager", dtype), inputs, *settings)
    full = definition(shallow(family, "eager"), tiny.batch(family), *settings)
    for field in ("token_logprob", "token_masked_logprob", "image_attention"):
        ours, stock, exact = (torch.tensor(getattr(x, field)) for x in (answer, half, full))
        assert (ours - exact).norm() <= 2 * (stock - exact).norm(), field


def _unscaled(project):
    return lambda x, norm, *rest: project(x, torch.ones_like(norm) * 1.2, *rest)


def _one_row_not_stored(project):
    return lambda x, *rest: project(x, *rest[:-1], rest[-1] if len(x) > 1 else torch.full_like(rest[-1], -1))


def _raising(project):
    return lambda *args: 1 / 0


@pytest.mark.parametrize("fault", [_unscaled, _one_row_not_stored, _raising])
def test_a_faulty_layer_warns_once_and_the_plain_path_runs(gpus, monkeypatch, fault):
    monkeypatch.setattr(layers, "project_heads", fault(layers.project_heads))
    model = uq.fuse(tiny.build().cuda())
    with pytest.warns(UserWarning, match="own layers.*(layer 0 differs|ZeroDivisionError)") as caught:
        answers = [uq.generate(model, on_gpu(tiny.batch()), CONFIG, max_new_tokens=3)[0] for _ in range(2)]
    assert len(caught) == 1
    assert_defined(answers, "llava", (1, 1), (0, 0))
