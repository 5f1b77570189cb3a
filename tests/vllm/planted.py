"""A worker whose scoring fails for a prompt that holds `FAULT`, half way through a side pass."""

from tests.vllm import checkpoints
from uqkernels.hf import patching
from uqkernels.vllm import worker

FAULT = "~~"


class Worker(worker.Worker):
    def execute_model(self, scheduler_output):
        mark = checkpoints.token(FAULT[0])
        faulty = [job for job in getattr(scheduler_output, "jobs", {}).values() if job.prompt.count(mark) > 1]
        if not faulty:
            return super().execute_model(scheduler_output)
        doomed = {job.blocks[0][(len(job.prompt) - 1) // 32] for job in faulty}

        def attend(original, *args, block_table, **kwargs):
            if doomed & set(block_table.flatten().tolist()):
                raise RuntimeError("a planted fault")
            return original(*args, block_table=block_table, **kwargs)

        with patching.override(self.scorer._decoder.caches[2], "attend", attend):
            return super().execute_model(scheduler_output)
