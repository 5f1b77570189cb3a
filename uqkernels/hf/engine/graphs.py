"""The decoder's part of a side pass, compiled and captured in CUDA graphs, for a model that `uq.prepare` has seen.

An eager pass takes the host as long as an eager decode step, which is several times a captured one. So when `generate`
runs a compiled step, the side pass does too. The decoder is compiled once for each kind of pass, with its sizes left
open. A graph has fixed sizes, so the pass is padded up to the next bucket with segments that ask for nothing, and each
bucket is captured when it is first met. A graph also holds the addresses of the weights and of the cache. They are
part of the key under which it is kept, so a graph is never replayed on other memory than it was captured on.
"""

import collections
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import StaticLayer

from uqkernels import ops
from uqkernels.hf.backend import TAP, Call, has_kernels
from uqkernels.hf.engine import head
from uqkernels.hf.engine.inputs import decoder_inputs
from uqkernels.hf.mask import Mask
from uqkernels.hf.models.anatomy import Anatomy
from uqkernels.hf.observe.prompt import DEEPSTACK, RecordedPrompt
from uqkernels.ops import _dispatch
from uqkernels.passes.packing import PackedSegments, padded
from uqkernels.passes.segments import PassOptions, Reading, Segment

_MOST_ROWS = 2048  # A longer pass keeps a GPU busy for longer than its launches take.
_MOST_GRAPHS = 32  # for each model; the least recently used is dropped
_LAYOUT = ("row_starts", "sequence", "prefix_len", "key_mask", "row_mask")  # as `ops.packed_attention` names them


class _Kind(NamedTuple):
    """What a compiled pass is specialised for."""

    windows: tuple[int | None, ...]  # by layer
    mass_layers: tuple[int, ...]
    mass_by_head: bool
    state_layers: tuple[int, ...]
    predicts: bool


class _Tap:
    """`PassTap` for `torch.compile`: it sees only tensors, whose values may change from one replay to the next."""

    def __init__(self, kind: _Kind, inputs: dict[str, Tensor], cache: list[tuple[Tensor, Tensor]]) -> None:
        self.kind, self.inputs, self.cache = kind, inputs, cache
        self.masses: dict[int, Tensor] = {}

    def attend(self, call: Call) -> Tensor:
        assert call.layer is not None
        kind, inputs, (keys, values) = self.kind, self.inputs, self.cache[call.layer]
        given: dict[str, Any] = {name: inputs[name] for name in _LAYOUT}
        if call.layer in kind.mass_layers:
            shape = (inputs["mass_rows"].shape[0], call.q.shape[1], keys.shape[2])
            self.masses[call.layer] = keys.new_zeros(shape, dtype=torch.float32)
            given = {**given, "mass": self.masses[call.layer], "mass_rows": inputs["mass_rows"]}
        q, k, v = (x[0].transpose(0, 1) for x in (call.q, call.k, call.v))
        return ops.packed_attention(
            q, k, v, keys, values, **given, positions=inputs["columns"],
            scale=call.scale, window=kind.windows[call.layer], softcap=call.softcap, sinks=call.sinks,
        ).transpose(0, 1)[None]  # fmt: skip


def _decode(
    decoder: nn.Module, kind: _Kind, settings: dict[str, Any], inputs: dict[str, Tensor], cache: list[Any]
) -> dict[str, Tensor]:
    """What is compiled. Layers whose results nobody reads, as after a closing step's last watched one, are dropped."""
    tap, embeds = _Tap(kind, inputs, cache), inputs["inputs_embeds"]
    more: dict[str, Any] = {TAP: tap, "output_hidden_states": any(layer != -1 for layer in kind.state_layers)}
    if DEEPSTACK[0] in inputs:
        more.update({DEEPSTACK[0]: inputs[DEEPSTACK[0]], DEEPSTACK[1]: list(inputs[DEEPSTACK[1]].unbind())})
    mask = Mask((1, 1, embeds.shape[1], embeds.shape[1]), embeds.dtype, embeds.device)
    output = decoder(
        inputs_embeds=embeds, position_ids=inputs["position_ids"], attention_mask=mask, use_cache=False,
        **settings, **more,
    )  # fmt: skip
    found = {"hidden": output.last_hidden_state[0]} if kind.predicts else {}
    if kind.state_layers:
        states = [output.last_hidden_state if i == -1 else output.hidden_states[i] for i in kind.state_layers]
        found["states"] = torch.stack([x[0] for x in states], 1)
    if kind.mass_layers:
        mass = torch.stack([tap.masses[layer] for layer in kind.mass_layers], 1)
        found["mass"] = mass if kind.mass_by_head else mass.sum((1, 2))
    return found


def _with_open_sizes(inputs: dict[str, Tensor], cache: list[Any]) -> tuple[dict[str, Tensor], list[Any]]:
    """Aliases on which the numbers of rows, segments, lines and slots are marked, so that none causes a recompile."""

    def marked(x: Tensor, *axes: int) -> Tensor:
        x = x.detach()
        for axis in axes:
            torch._dynamo.maybe_mark_dynamic(x, axis % x.dim())
        return x

    axes = {"inputs_embeds": (1,), "position_ids": (-1,), "key_mask": (0, 1), DEEPSTACK[0]: (), DEEPSTACK[1]: (2,)}
    opened = {name: marked(x, *axes.get(name, (0,))) for name, x in inputs.items()}
    return opened, [(marked(k, 2), marked(v, 2)) for k, v in cache]


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


class Graphs:
    """One model's graphs. They share their memory, so one runs at a time, under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.failed: set[_Kind] = set()
        self._graphs: collections.OrderedDict[Any, _Graph] = collections.OrderedDict()
        self._buffers: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
        self._pools: dict[torch.device, tuple[Any, Any]] = {}
        self._last_stream: Any = None

    def run(self, key: Any, inputs: dict[str, Tensor], work: Callable[..., dict[str, Tensor]]) -> dict[str, Tensor]:
        """`work(inputs)`, from the graph for `key` and these shapes. The next call overwrites the result."""
        key, stream = (key, *((name, x.shape, x.dtype) for name, x in inputs.items())), torch.cuda.current_stream()
        if self._last_stream not in (None, stream):
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        graph = self._graphs.get(key)
        fixed = self._buffers_like(inputs) if graph is None else graph.inputs
        for name, x in inputs.items():
            fixed[name].copy_(x)
        if graph is None:
            graph = self._graphs[key] = self._capture(fixed, work)
            if len(self._graphs) > _MOST_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        graph.replay()
        return graph.outputs

    def _buffers_like(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        with torch.inference_mode(False):  # or they could not be written to outside it
            return {
                name: self._buffers.setdefault(
                    (name, x.shape, x.dtype, x.device), torch.empty(x.shape, dtype=x.dtype, device=x.device)
                )
                for name, x in tensors.items()
            }

    def _capture(self, inputs: dict[str, Tensor], work: Callable[..., dict[str, Tensor]]) -> _Graph:
        # Not `torch.cuda.graph`, which empties the allocator's cache. The next request's cache would then move.
        device, graph = next(iter(inputs.values())).device, torch.cuda.CUDAGraph()
        outputs = self._buffers_like(work(inputs))  # This compiles.
        if device not in self._pools:
            self._pools[device] = (torch.cuda.Stream(), torch.cuda.graph_pool_handle())
        side, pool = self._pools[device]
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            work(inputs)  # cuBLAS allocates a workspace for each stream, which must not happen in a capture.
            side.synchronize()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for name, x in work(inputs).items():
                    outputs[name].copy_(x)
            except BaseException:
                del self._pools[device]  # A pool that has lost its only graph cannot be used again.
                raise
            finally:
                graph.capture_end()
        return _Graph(graph.replay, inputs, outputs)


@dataclass(frozen=True)
class CompiledPasses:
    """Runs the side passes of one observation from `graphs`. `weights` has the decoder's parameters and buffers."""

    graphs: Graphs
    backend: Any  # for `torch.compile`
    weights: Sequence[Tensor]

    def run(
        self,
        anatomy: Anatomy,
        prompt: RecordedPrompt,
        segments: Sequence[Segment],
        options: PassOptions,
        token_ids: Tensor | None,
    ) -> list[Reading] | None:
        """As `TransformersEngine.run`, or None for a pass that must run eagerly."""
        device, output_layer = prompt.embeds.device, head.plain_head(anatomy)
        if (
            output_layer is None
            or options.likeliest
            or sum(map(len, segments)) > _MOST_ROWS
            or not _suits(anatomy, prompt)
        ):
            return None
        kind = _Kind(
            tuple(prompt.masks[layer].window for layer in anatomy.attention_layers),
            options.mass_layers if any(own.mass_rows for own in segments) else (),
            options.mass_by_head,
            options.state_layers if any(own.state_rows for own in segments) else (),
            any(own.predicting for own in segments),
        )
        if kind in self.graphs.failed or not (kind.mass_layers or kind.state_layers or kind.predicts):
            return None
        slots = prompt.cache.layers[0].max_cache_len
        cache = [prompt.cached(layer, slots)[:2] for layer in anatomy.attention_layers]
        packed = PackedSegments(padded(segments), device, slots, token_ids)
        given = decoder_inputs(anatomy, prompt, packed)
        inputs = {name: given[name] for name in ("inputs_embeds", "position_ids", *DEEPSTACK) if name in given}
        if DEEPSTACK[1] in inputs:
            inputs[DEEPSTACK[1]] = torch.stack(given[DEEPSTACK[1]])
        inputs.update({name: getattr(packed, name) for name in _LAYOUT}, columns=packed.row_column.int())
        if kind.mass_layers:
            inputs["mass_rows"] = packed.mass_rows

        def work(fixed: dict[str, Tensor]) -> dict[str, Tensor]:
            compiled = torch.compile(_decode, backend=self.backend, fullgraph=True)
            return compiled(anatomy.decoder, kind, prompt.settings, *_with_open_sizes(fixed, cache))

        memory = tuple(x.data_ptr() for x in (*self.weights, *(x for pair in cache for x in pair)))
        key = (kind, repr(prompt.settings), self.backend, cache[0][0].shape, memory)
        with self.graphs.lock, torch.cuda.device(device if device.type == "cuda" else -1):
            try:
                found = self.graphs.run(key, inputs, work)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.graphs.failed.add(kind)
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                warnings.warn(
                    f"a side pass of {anatomy.name} runs eagerly, as it was not captured: {reason}", stacklevel=1
                )
                return None
            hidden = found["hidden"][packed.predicting] if kind.predicts else None
            states = found["states"][packed.state_rows] if kind.state_layers else prompt.embeds[:0]
            mass = found["mass"].clone() if kind.mass_layers else None
        if mass is None:
            mass = torch.zeros((len(packed.mass_rows), slots), dtype=torch.float32, device=device)
        predictions = head.Predictions.none(device)
        if hidden is not None:
            predictions = head._from_states(hidden.to(output_layer.weight.dtype), output_layer, packed)
        return packed.unpack(Reading(*predictions, mass, states))[: len(segments)]


def _suits(anatomy: Anatomy, prompt: RecordedPrompt) -> bool:
    """Whether every layer attends causally, with our kernels, to a cache that stays in one place."""
    device = prompt.embeds.device
    return (
        _dispatch.is_gpu(device)
        and has_kernels(device)
        and not anatomy.recurrent
        and all(type(layer) is StaticLayer and layer.keys.device == device for layer in prompt.cache.layers)
        and all(mask.blocks is None for mask in prompt.masks.values())
    )
