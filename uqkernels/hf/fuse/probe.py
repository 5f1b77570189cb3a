"""Checking a fused layer against the layer's own `forward`, on a few rows of noise.

Equal numbers are not enough, since a step such as a clamp may not show on one input. So the layer must also use no
operator that a standard layer does not. Its attention function is replaced by a spy, which records what it is
given. All this happens to shallow copies, so other threads can go on using the model.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, DynamicCache

from uqkernels.hf.fuse.blocks import IMPLEMENTATION, Arguments, FusedLayer
from uqkernels.hf.models.anatomy import CACHE

_SPY = "uqkernels_probe"
_STRANGER = "uqkernels_stranger"  # a keyword that no layer names
_STANDARD_OPERATORS = {
    "linear", "layer_norm", "rms_norm", "pow", "mean", "rsqrt", "add", "mul", "neg", "cat", "dropout",
    "relu", "silu", "gelu", "sigmoid", "tanh",
    "get", "getitem", "size", "dim", "numel", "to", "float", "type_as", "tensor",
    "view", "reshape", "transpose", "unsqueeze", "contiguous",
}  # fmt: skip
# These may be given without being named, and ask for something that the fused layer does not do.
_NEVER_HONOURED = {"output_attentions", "past_key_values", "past_key_value", "cache"}
_BATCH, _LENGTH = 2, 3


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Drawn without touching the global random state."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")


def close(ours: Any, theirs: Any) -> bool:
    """Whether two results differ by no more than float32 sums taken in another order do."""
    if not isinstance(ours, Tensor) or not isinstance(theirs, Tensor) or ours.shape != theirs.shape:
        return False
    return bool(((ours - theirs).abs().amax(-1) <= 1e-4 * theirs.abs().amax(-1)).all())


class _Operators(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(getattr(func, "__name__", "").strip("_"))
        return func(*args, **(kwargs or {}))


@dataclass
class _Run:
    """What one call of a layer showed."""

    calls: list[tuple[list[Tensor], Any, dict[str, Any]]] = field(default_factory=list)  # q, k, v; mask; keywords
    cached: list[Tensor] = field(default_factory=list)
    output: Any = None


def _spy(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Returns noise, so that the layer's two halves are compared apart and no softmax magnifies a rounding."""
    module.probe_run.calls.append(([q, k, v], attention_mask, kwargs))
    return module.probe_result, None


AttentionInterface.register(_SPY, _spy)


def _spied_on(attention: Any, run: _Run) -> Any:
    twin = copy.copy(attention)
    config = copy.copy(attention.config)
    vars(config)[IMPLEMENTATION] = _SPY
    result = noise(_BATCH, _LENGTH, len(attention.q_proj.weight) // attention.head_dim, attention.head_dim, seed=1)
    result = result.to(attention.q_proj.weight)
    vars(twin).update(config=config, probe_run=run, probe_result=result, _forward_hooks=OrderedDict())
    return twin


@dataclass(frozen=True)
class Seen:
    """How a layer's own `forward` treated the inputs `x` and `given`."""

    x: Tensor
    given: dict[str, Any]
    run: _Run
    arguments: Arguments

    def agrees_with(self, fused: FusedLayer) -> bool:
        def layer_around(attention: Any) -> FusedLayer:
            return replace(fused, attention=attention, settings=vars(attention.config))

        ours = _call(fused.attention, layer_around, self.x, self.given)
        if len(ours.calls) != 1:
            return False
        (tensors, _, options), (their_tensors, _, their_options) = ours.calls[0], self.run.calls[0]
        pairs = zip([*tensors, *ours.cached], [*their_tensors, *self.run.cached], strict=True)
        return (
            options.keys() == their_options.keys()
            and all(close(*pair) for pair in pairs)
            and close(ours.output, self.run.output)
        )


def _call(attention: Any, layer_around: Callable[[Any], Callable[..., Any]], x: Tensor, given: dict[str, Any]) -> _Run:
    run, cache = _Run(), {CACHE: DynamicCache()} if "position_embeddings" in given else {}
    run.output = layer_around(_spied_on(attention, run))(x.clone(), **given, **cache)
    if cache:
        held = cache[CACHE].layers[attention.layer_idx]
        run.cached = [held.keys, held.values]
    return run


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    """Those of its `forward` after `self` and the hidden states."""
    return list(inspect.signature(type(module).forward).parameters.values())[2:]


def _arguments(block: Any, given: dict[str, Any], received: dict[str, Any], rotary: bool) -> Arguments:
    own, inner = _parameters(block), _parameters(block.self_attn)
    named = {one.name for one in (*own, *inner) if one.kind is not one.VAR_KEYWORD}
    honoured = {*given, CACHE} if rotary else set(given)
    return Arguments(
        positional=tuple(one.name for one in own if one.kind is one.POSITIONAL_OR_KEYWORD),
        unknown=frozenset((named | _NEVER_HONOURED) - honoured),
        passed_on=frozenset(given.keys() & received.keys() - {_STRANGER}),
        named=frozenset(named | honoured - {_STRANGER}),
        passes_others=_STRANGER in received,
        constants={name: value for name, value in received.items() if name not in given},
    )


def watch(block: Any, width: int, head_size: int, rotary: bool) -> Seen | None:
    """Run the layer's own `forward`. The result is None if it does anything that a standard layer does not."""
    # Rows of very different sizes, so that a norm's epsilon matters in some.
    like = block.self_attn.q_proj.weight
    x = (noise(_BATCH, _LENGTH, width) * torch.tensor([1.0, 1e-3, 30.0], device="cpu")[:, None]).to(like)
    given: dict[str, Any] = {"attention_mask": object(), _STRANGER: object()}
    if rotary:
        positions = torch.tensor([[0, 1, 2], [70_000, 9, 1_000_000]], device=like.device)
        rotation = tuple(noise(2, _BATCH, _LENGTH, head_size, seed=2).to(like))
        given |= {"position_embeddings": rotation, "position_ids": positions, "use_cache": True}
    operators = _Operators()

    def layer_around(attention: Any) -> Callable[..., Any]:
        twin = copy.copy(block)
        vars(twin)["_modules"] = {**block._modules, "self_attn": attention}

        def forward(*args: Any, **kwargs: Any) -> Any:
            with operators:
                return type(twin).forward(twin, *args, **kwargs)

        return forward

    try:
        run = _call(block.self_attn, layer_around, x, given)
    except Exception:  # a layer that needs other inputs than these is not a standard one
        return None
    if len(run.calls) != 1 or not operators.names <= _STANDARD_OPERATORS:
        return None
    _, mask, received = run.calls[0]
    arguments = _arguments(block, given, received, rotary)
    unchanged = mask is given["attention_mask"] and all(received[name] is given[name] for name in arguments.passed_on)
    constant = all(isinstance(value, bool | int | float | str | None) for value in arguments.constants.values())
    return Seen(x, given, run, arguments) if unchanged and constant else None
