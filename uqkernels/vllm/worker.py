"""vLLM's worker, which also takes the scheduler's score steps. vLLM's own steps are left as they are."""

from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from uqkernels.vllm import refusals, versions
from uqkernels.vllm.device.adapters import Adapters
from uqkernels.vllm.device.compiled import CompiledCalls
from uqkernels.vllm.device.decoder import Decoder
from uqkernels.vllm.device.runner import PassRunner
from uqkernels.vllm.scheduler import ScoreStep
from uqkernels.vllm.settings import require_plugins
from uqkernels.vllm.side_pass import PassLimits, PassOutcome

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker


class ScoreOutput(ModelRunnerOutput):
    """The output of a score step."""

    outcome: PassOutcome


class _Arriving(AsyncModelRunnerOutput):
    """For a worker with a process of its own, where vLLM has a thread that waits for outputs and sends them."""

    def __init__(self, output: ScoreOutput) -> None:
        self._output = output

    def get_output(self) -> ScoreOutput:
        self._output.outcome = self._output.outcome.arrived()
        return self._output

    def get_kv_connector_output(self) -> None:
        return None


class Worker(PlatformWorker):
    """For `--worker-cls`. Under tensor parallelism every rank runs every pass, and gets the same values."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        versions.check()
        require_plugins(vllm_config)
        refusals.check_config(vllm_config, current_platform)
        super().__init__(vllm_config, *args, **kwargs)
        self._calls = CompiledCalls(vllm_config)

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return versions.keeping_old_keys(super().get_kv_cache_spec())

    def _scoring_bytes(self) -> int:
        """What to keep out of the cache, unless the user has given that its size."""
        return 0 if self.cache_config.kv_cache_memory_bytes else PassLimits(self.vllm_config).extra_bytes

    def determine_available_memory(self) -> int:
        with self._calls.watching(self.get_model(), graphs=False):
            return super().determine_available_memory() - self._scoring_bytes()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        self._groups = kv_cache_config.kv_cache_groups

    def compile_or_warm_up_model(self) -> Any:
        """Ours comes first, since vLLM's ends by arming the monitor that reports kernels compiled later."""
        model, config = self.get_model(), self.vllm_config
        with torch.inference_mode():
            decoder = Decoder(model, config, self._groups)
            self.passes = PassRunner(decoder, self._calls, Adapters(self.model_runner, model), config)
            self.passes.warm_up()
        # 0.35 grows its cache into whatever memory is free at the end of its warm-up, so scoring's is held until then.
        held = torch.empty(self._scoring_bytes(), dtype=torch.uint8, device=decoder.device)
        with self._calls.watching(model, graphs=True):
            times = super().compile_or_warm_up_model()
        del held
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        if not isinstance(scheduler_output, ScoreStep):
            return super().execute_model(scheduler_output)
        output = versions.no_output(ScoreOutput)
        with torch.inference_mode():
            output.outcome = self.passes.launch(scheduler_output.side_pass)
        # In the engine's own process, the scoring thread does the waiting.
        return output if self.parallel_config.distributed_executor_backend == "uni" else _Arriving(output)
