import pytest
import torch
import torch.nn.functional as F

from uqkernels.ops import cpu

pytestmark = pytest.mark.skipif(cpu.instruction_set() is None, reason="the C++ kernels are not built")


@pytest.mark.parametrize("rows", [1, 3, 8, 9, 13, 25, 40, 56, 287])
@pytest.mark.parametrize(("width", "outputs"), [(1, 1), (67, 63), (300, 65), (1100, 97), (576, 1536)])
@pytest.mark.parametrize("biased", [False, True])
def test_against_float64(rows, width, outputs, biased):
    torch.manual_seed(0)
    x, weight = torch.randn(1, width, rows).mT, torch.randn(outputs, width + 3)[:, 3:]
    bias = torch.randn(outputs, 2)[:, 0] if biased else None
    exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    # The bound on any order of summation in float32.
    bound = (width + 1) * 2**-24 * (F.linear(x.abs(), weight.abs()) + (bias.abs() if biased else 0))
    assert ((cpu.linear(x, weight, bias) - exact).abs() <= bound).all()


def test_what_it_would_misread_is_left_to_pytorch():
    x, weight = torch.zeros(2, 8), torch.zeros(4, 8)
    assert cpu.suits_linear(x, weight, torch.zeros(4)) == (cpu.instruction_set() in ("avx2", "avx512"))
    for wrong in (
        (x[:, 1:], weight),
        (x, weight[0]),
        (x, weight, torch.zeros(1)),
        (x.half(), weight.half()),
        (x[:0], weight),
    ):
        assert not cpu.suits_linear(*wrong)
