"""The ways in which vLLM's compiled model can be called, learnt by watching vLLM call it at start-up.

vLLM drops the compiler's guards, so a call must look like its own: the same arguments, with the same strides. A
piecewise CUDA graph also reads the very buffers that it was captured with. Each of vLLM's model runners keeps those
somewhere else, but all of them pass them to the model.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.forward_context import get_forward_context

# A graph that had captured one of these would write to the cache, or attend as the last step did.
_BETWEEN_GRAPHS = {"vllm::unified_attention_with_output", "vllm::unified_kv_cache_update"}


class ModelCall(NamedTuple):
    """The buffers of one call of the model, for R rows. vLLM fills them again before each of its steps.

    Attributes:
        positions: [R], or [3, R] with M-RoPE.
        is_padding: bool [R], the rows that a mixture of experts may skip.
        graph: the `BatchDescriptor` of the CUDA graphs that the call replays.
    """

    input_ids: Tensor | None
    inputs_embeds: Tensor | None
    positions: Tensor
    is_padding: Tensor | None = None
    compiled: bool = False
    graph: Any = None

    @property
    def rows(self) -> int:
        return self.positions.shape[-1]

    def first(self, rows: int) -> "ModelCall":
        ids, embeds, padding = (x if x is None else x[:rows] for x in (*self[:2], self.is_padding))
        return ModelCall(ids, embeds, self.positions[..., :rows], padding, self.compiled)


class CompiledCalls:
    def __init__(self, vllm_config: Any) -> None:
        config, self._ranks = vllm_config.compilation_config, vllm_config.parallel_config.tensor_parallel_size
        # These move a quantisation or the rotary embedding into the attention backend, which a side pass replaces.
        passes = config.pass_config
        fused = passes.fuse_attn_quant or passes.fuse_rope_kvcache or passes.fuse_qk_norm_rope_kvcache
        self._usable = config.mode in (CompilationMode.DYNAMO_TRACE_ONCE, CompilationMode.VLLM_COMPILE) and not fused
        self._graphs_usable = _BETWEEN_GRAPHS.issubset(config.splitting_ops or ())
        self._widest: ModelCall | None = None
        self._graphs: dict[Any, ModelCall] = {}

    @contextlib.contextmanager
    def watching(self, model: nn.Module, graphs: bool) -> Iterator[None]:
        """`graphs` says whether those that are captured in the block will be kept. vLLM drops the ones it profiles."""

        def record(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            context, given = get_forward_context(), {name for name, x in kwargs.items() if x is not None}
            if args or context.skip_compiled or given - {"input_ids", "inputs_embeds"} != {"positions"}:
                return
            ids, embeds = kwargs.get("input_ids"), kwargs.get("inputs_embeds")
            call = ModelCall(ids, embeds, kwargs["positions"], context.is_padding, compiled=True)
            if self._widest is None or call.rows > self._widest.rows:
                self._widest = call
            if graphs and self._graphs_usable and context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE:
                self._graphs[context.batch_descriptor] = call._replace(graph=context.batch_descriptor)

        with model.register_forward_pre_hook(record, with_kwargs=True) if self._usable else contextlib.nullcontext():
            yield

    def pick(self, rows: int, adapted: bool) -> ModelCall | None:
        """The smallest graph that holds `rows`, else the compiled model, else None. `adapted` asks for LoRA."""
        fitting = [key for key in self._graphs if key.num_tokens >= rows and key.num_active_loras >= adapted]
        if fitting:
            return self._graphs[min(fitting, key=lambda key: (key.num_tokens, key.num_active_loras))]
        rows += -rows % self._ranks  # sequence parallelism gives each rank an equal share
        return self._widest.first(rows) if self._widest is not None and rows <= self._widest.rows else None
