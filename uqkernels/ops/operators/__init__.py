"""One module for each op, with all of its Python. `topk_mask.py` is the shortest to copy from.

A module named NAME has:

- `NAME`, the public function, whose docstring is the op's manual.
- `operator`, which checks the arguments and runs a backend. It is registered as `torch.ops.uqkernels.NAME`.
- `reference`, the definition in plain PyTorch. It runs on any device, and builds every intermediate matrix.
- `cpu`, if it has a C++ kernel, which allocates the results and calls `csrc/NAME.h`.
- `pieces`, if the reference would take too much memory on a GPU where Triton does not run.
- `examples`, the small calls on which `uqkernels doctor` compares each backend with the reference.

The Triton kernel is found by its name, in `triton/NAME.py`.
"""
