from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from uqkernels.hf.fuse.linear import few_row_products
from uqkernels.ops import _extension, cpu_layers


@pytest.fixture
def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(20, 70), nn.ReLU(), nn.Linear(70, 5, bias=False))


@torch.no_grad()
def test_unread_rows_are_left_out_for_this_thread_alone(layers):
    x = torch.randn(1, 30, 20)
    stock = layers(x)
    with few_row_products(layers) as products, ThreadPoolExecutor(1) as other:
        torch.testing.assert_close(layers(x), stock)
        products.compute_only(torch.arange(26, 30), 30)
        assert not layers(x)[:, :26].any()
        torch.testing.assert_close(layers(x)[:, 26:], stock[:, 26:])
        torch.testing.assert_close(layers(x[:, :9]), stock[:, :9])
        assert other.submit(torch.no_grad()(layers), x).result().equal(stock)


@pytest.mark.skipif(_extension.instruction_set() not in ("avx2", "avx512"), reason="BLAS keeps these products here")
def test_the_kernel_runs_unless_gradients_are_wanted(layers, monkeypatch):
    calls, kernel = [], cpu_layers.BoundLinear.__call__
    monkeypatch.setattr(cpu_layers.BoundLinear, "__call__", lambda *args: calls.append(args) or kernel(*args))
    with few_row_products(layers):
        assert layers(torch.ones(3, 20)).requires_grad and not calls
        with torch.no_grad():
            layers(torch.ones(3, 20))
    assert len(calls) == 2


def test_the_last_to_leave_restores_the_layers_and_a_wrapper_is_kept(layers):
    wrapper = layers[2].forward = lambda x: x
    with pytest.raises(KeyboardInterrupt), few_row_products(layers):
        with few_row_products(layers):
            assert layers(torch.ones(20)).shape == (70,)
        assert "forward" in vars(layers[0])
        raise KeyboardInterrupt
    assert "forward" not in vars(layers[0]) and layers[2].forward is wrapper
