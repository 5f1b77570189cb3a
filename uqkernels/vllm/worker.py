"""vLLM's worker, which also takes the scheduler's score steps. The model runner and its CUDA graphs are left alone."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.outputs import ModelRunnerOutput

from uqkernels.vllm import refusals, versions
from uqkernels.vllm.decoder import Decoder
from uqkernels.vllm.jobs import Result
from uqkernels.vllm.scheduler import ScoreStep
from uqkernels.vllm.scoring import JobScorer
from uqkernels.vllm.settings import require_plugins

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


class Scores(ModelRunnerOutput):
    """The output of a score step."""

    results: dict[str, Result]


class Worker(PlatformWorker):
    """For `--worker-cls`. Under tensor parallelism every rank scores every job, and gets the same result."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        versions.check()
        require_plugins(vllm_config)
        refusals.check_config(vllm_config, current_platform)
        super().__init__(vllm_config, *args, **kwargs)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return versions.keeping_old_keys(super().get_kv_cache_spec())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        self._groups = kv_cache_config.kv_cache_groups

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        with torch.inference_mode():
            self.scorer = JobScorer(Decoder(self.get_model(), self.vllm_config, self._groups), self.vllm_config)
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if not isinstance(scheduler_output, ScoreStep):
            return super().execute_model(scheduler_output)
        output, jobs = versions.no_output(Scores), scheduler_output.jobs
        with torch.inference_mode():
            output.results = dict(zip(jobs, self.scorer.score(list(jobs.values())), strict=True))
        return output
