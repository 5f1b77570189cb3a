"""Scoring inside vLLM, with its weights and its KV cache. `docs/vllm.md` is the manual.

    import vllm
    import uqkernels.vllm as uqv

    llm = vllm.LLM("Qwen/Qwen2.5-VL-7B-Instruct", **uqv.engine_options())
    (answer,) = uqv.chat(llm, messages, vllm.SamplingParams(max_tokens=64), claims=True)

Nothing is gathered while a request generates. When it ends, `scheduler.py` keeps its blocks, and gives its job to
`scoring_thread.py`. That scores it as under transformers, but each side pass becomes a step of the engine, which
`worker.py` launches with `device/`. The score leaves with the request's last output, and `inbox.py` hands it to
`offline.py` or to the HTTP server's `endpoint.py`.
"""

import lazy_loader

# The names are listed in `__init__.pyi`, which type checkers read too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
