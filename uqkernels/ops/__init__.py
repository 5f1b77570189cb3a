"""The fused kernels, as functions from tensors to tensors that know nothing of models.

    mass = torch.zeros(batch, keys)
    out = ops.attention(q, k, v, mass=mass)  # also adds up the attention that each key received

Every op takes `backend="reference"`, `"cpu"` or `"triton"`. The default, None, picks the fastest backend that
supports the arguments, and a named backend either runs or raises `UnsupportedError`. Ops accept float32, bfloat16
and float16 with any strides, accumulate in float32, never wait for the device, and have no backward pass.

Each op has a module in `operators/`, and `docs/ops.md` has examples.
"""

from uqkernels.ops.operators.attention import attention
from uqkernels.ops.operators.attention_mass import attention_mass
from uqkernels.ops.operators.beam_rerank import Reranked, beam_rerank
from uqkernels.ops.operators.linear import linear
from uqkernels.ops.operators.linear_token_stats import linear_token_stats
from uqkernels.ops.operators.packed_attention import packed_attention
from uqkernels.ops.operators.token_stats import TokenStats, token_stats
from uqkernels.ops.operators.topk_mask import topk_mask

__all__ = [
    "Reranked",
    "TokenStats",
    "attention",
    "attention_mass",
    "beam_rerank",
    "linear",
    "linear_token_stats",
    "packed_attention",
    "token_stats",
    "topk_mask",
]
