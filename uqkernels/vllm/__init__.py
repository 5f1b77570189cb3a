"""Scoring inside vLLM, with its weights and its KV cache. `docs/vllm.md` is the manual.

    import vllm
    import uqkernels.vllm as uqv

    llm = vllm.LLM("Qwen/Qwen2.5-VL-7B-Instruct", **uqv.engine_options())
    (answer,) = uqv.chat(llm, messages, vllm.SamplingParams(max_tokens=64), claims=True)

Nothing is gathered while a request generates. When it ends, `scheduler.py` keeps its blocks for one more step,
in which `worker.py` runs two side passes over them. The score leaves with the request's last output, and `inbox.py`
hands it to `offline.py` or to the HTTP server's `endpoint.py`.
"""

from typing import TYPE_CHECKING

from uqkernels import _lazy

if TYPE_CHECKING:
    from uqkernels.vllm.offline import chat, generate, score
    from uqkernels.vllm.settings import engine_options

__all__ = ["chat", "engine_options", "generate", "score"]
__getattr__, __dir__ = _lazy.attach(
    __name__, {"offline": ("chat", "generate", "score"), "settings": ("engine_options",)}
)
