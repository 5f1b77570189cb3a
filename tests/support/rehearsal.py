"""`python -m tests.support.rehearsal MODULE ...` runs a module with the CPU standing in for a GPU.

The kernels run in Triton's interpreter, or do nothing if this process is not interpreting.
"""

import runpy
import sys

import triton

from tests.support.stand_ins import cpu_as_gpu
from tests.support.variants import launches_that_do_nothing

if __name__ == "__main__":
    del sys.argv[0]
    with cpu_as_gpu() if triton.knobs.runtime.interpret else launches_that_do_nothing():
        runpy.run_module(sys.argv[0], run_name="__main__")
