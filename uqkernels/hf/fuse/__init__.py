"""`uq.fuse`: running a model's standard blocks on the fused CPU kernels. `docs/fuse.md` describes it."""
