"""The interpreter's added checks catch what a GPU would punish."""

import os

import pytest
import torch

if os.environ.get("TRITON_INTERPRET") != "1":
    pytest.skip("the kernels run on a GPU here", allow_module_level=True)
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@pytest.fixture(scope="module")
def copy():
    from tests.support import interpreter

    interpreter.install()

    @triton.jit
    def kernel(source, target, read_step, write_step, valid):
        lane = tl.arange(0, 4)
        x = tl.load(source + tl.program_id(0) * read_step + lane, lane < valid)
        tl.store(target + tl.program_id(0) * write_step + lane, x)

    return kernel


def test_masked_lanes_hold_garbage(copy):
    x = torch.arange(8.0)
    copy[(2,)](x, x, 4, 4, 3)
    assert x.nan_to_num(-1).tolist() == [0, 1, 2, -1, 4, 5, 6, -1]


@pytest.mark.parametrize(
    ("grid", "read_step", "write_step", "fault"),
    [((2,), 5, 4, "outside"), ((2,), 4, 3, "written twice"), ((2,), 3, 4, "another wrote"), ((1, 2), 4, 4, "axis")],
)
def test_faults(copy, grid, read_step, write_step, fault):
    x = torch.arange(9.0)[:8]
    with pytest.raises(Exception, match=fault):
        copy[grid](x, x, read_step, write_step, 4)
