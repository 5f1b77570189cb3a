"""A worker whose last rank fails half way through a side pass: always for a prompt with `FAULT`, once for `GLITCH`."""

from tests.vllm import checkpoints
from uqkernels.hf import patching
from uqkernels.vllm import worker

FAULT, GLITCH = "~~", "^^"


def _holds(side_pass, mark):
    return any(job.prompt.count(checkpoints.token(mark[0])) > 1 for job in side_pass.jobs)


def _fail(*args, **kwargs):
    raise RuntimeError("a planted fault")


class Worker(worker.Worker):
    glitched = False

    def execute_model(self, scheduler_output):
        side_pass = getattr(scheduler_output, "side_pass", None)
        if side_pass is None or self.rank != self.parallel_config.world_size - 1:
            return super().execute_model(scheduler_output)
        if _holds(side_pass, GLITCH) and not self.glitched:
            self.glitched = True
        elif not _holds(side_pass, FAULT):
            return super().execute_model(scheduler_output)
        with patching.override(self.passes.decoder.caches[2], "attend", _fail):
            return super().execute_model(scheduler_output)
