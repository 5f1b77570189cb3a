"""Checks of the GPU kernels: `python -m bench.gpu` with a GPU, `tests.support.compiled` without."""
