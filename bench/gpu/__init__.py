"""Checks of the GPU kernels: `python -m bench.gpu` with a GPU, `bench.gpu.compiled` without."""
