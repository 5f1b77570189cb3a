"""Passes of a 7B model's size go through Triton's real JIT, for an H100, with the compiler and the launches left out.

The model's own layers are left out too: they are vLLM's, which compiles them and plans their memory.
"""

import itertools
import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.hf.gpu.test_compilations import in_a_new_process
from tests.vllm.test_cache import write
from uqkernels.engine.segments import PassOptions, Segment
from uqkernels.vllm.jobs import Job, Order
from uqkernels.vllm.side_pass import PassLimits, SidePass

HEADS, KV_HEADS, SIZE, PAGE, VOCABULARY = 28, 4, 128, 16, 152064
TEXT = SimpleNamespace(hidden_size=3584, intermediate_size=18944, num_attention_heads=HEADS, vocab_size=VOCABULARY)
CONFIG = SimpleNamespace(
    model_config=SimpleNamespace(hf_text_config=TEXT, dtype=torch.bfloat16), additional_config={},
    scheduler_config=SimpleNamespace(max_num_batched_tokens=8192),
    parallel_config=SimpleNamespace(tensor_parallel_size=1),
)  # fmt: skip
elsewhere = pytest.fixture(in_a_new_process, scope="module", name="elsewhere")


class Decoder:
    """Two layers of attention, one of them with a window. Its tensors hold nothing, and nothing reads them."""

    device = torch.device("cpu")

    def __init__(self):
        from uqkernels.vllm.device.cache import LayerCache

        self.caches = [LayerCache(self._layer(window), 0, PAGE) for window in (None, 1024)]
        self.model = SimpleNamespace(compute_logits=lambda hidden: hidden.new_empty(len(hidden), VOCABULARY))
        self.shows_states, self.position_shift = lambda: True, lambda *_: 0
        self.uncompiled_call = lambda rows: SimpleNamespace(rows=rows + -rows % 8, compiled=False)  # as a graph pads

    @staticmethod
    def _layer(window):
        return SimpleNamespace(
            kv_cache=torch.zeros(4, KV_HEADS, PAGE, 2 * SIZE, dtype=torch.bfloat16), kv_cache_dtype="bfloat16",
            num_heads=HEADS, num_kv_heads=KV_HEADS, head_size=SIZE, dtype=torch.bfloat16, sliding_window=window,
            _k_scale_float=1, _v_scale_float=1, has_sink=False,
            impl=SimpleNamespace(do_kv_cache_update=write, scale=0.1, logits_soft_cap=None),
        )  # fmt: skip

    def forward(self, call, ids, positions, attend, state_layers, keep):
        projected = torch.empty(call.rows, HEADS + 2 * KV_HEADS, SIZE, dtype=torch.bfloat16)
        q, k, v = projected.split([HEADS, KV_HEADS, KV_HEADS], 1)
        for layer in range(2):
            attend(layer, q, k, v, mock.Mock())
        return projected[:, 0], []


def passes(limits, count, prompt, answer, claims):
    """The reading pass and the replay, for `count` answers with that many claims each."""
    job = Job(Order(ticket=""), [0] * prompt, [0] * answer, [], ([1] * ((prompt + answer) // PAGE + 1),), [], None)
    predicting = {"predicting": range(answer), "targets": job.answer, "tokens": job.answer}
    read = {"prefix": prompt, "start": prompt, "mass_rows": [range(answer - 1), range(answer - 1, answer)]}
    replay = {"prefix": prompt, "start": prompt, "hidden": {1, 2}}
    own_row = {"prefix": prompt, "start": prompt, "tokens": [0], "mass_rows": [range(1)]}
    check = {
        "prefix": 5,
        "start": 5,
        "tokens": [0] * 19,
        "predicting": range(18, 19),
        "targets": [0],
        "candidates": [1],
    }
    for kinds in ([read | predicting], [replay | predicting, *[own_row, check] * claims]):
        segments = [Segment(sequence=index, **kind) for index in range(count) for kind in kinds]
        for group in limits.split([job] * count, segments, options := PassOptions((0, 1))):
            yield SidePass.of([job] * count, group, options, len(kinds) == 1)


def peak_bytes(profile):
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def measure():
    """The kernels compiled by the warm-up, those compiled later, and the most memory that a pass held."""
    from tests.support.variants import compilations, launches_that_do_nothing
    from uqkernels.ops import _dispatch
    from uqkernels.vllm.device import ranks
    from uqkernels.vllm.device.runner import PassRunner

    backend, draw, limits = _dispatch.load("triton"), random.Random(0), PassLimits(CONFIG)
    launchers = {name: getattr(backend, name) for name in ("packed_attention", "token_stats")}
    alone = SimpleNamespace(world_size=1, all_reduce=lambda x: x, all_gather=lambda x, dim: x)
    sizes = [
        (draw.choice([1, 2, 3, 7, 20, 64]), draw.randint(70, 4000), round(2 ** draw.uniform(0, 9))) for _ in range(40)
    ]
    with (
        launches_that_do_nothing(),
        mock.patch.multiple(backend, **launchers),
        mock.patch.object(ranks, "get_tp_group", lambda: alone),
        compilations() as compiled,
    ):
        runner = PassRunner(Decoder(), mock.Mock(pick=lambda *_: None), mock.MagicMock(), CONFIG)
        runner.warm_up()
        ahead = len(compiled)
        for side_pass in (own for size in sizes for own in passes(limits, *size, draw.choice([0, 1, 12]))):
            assert runner.launch(side_pass).error is None
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            for side_pass in passes(limits, 64, 32000, 120, 12):
                assert runner.launch(side_pass).error is None
    return compiled[:ahead], compiled[ahead:], peak_bytes(profile)


@pytest.fixture(scope="module")
def measured(elsewhere):
    return elsewhere(measure)


def test_no_kernel_is_compiled_after_the_warm_up(measured):
    ahead, later, _ = measured
    assert {"_packed_attention", "_packed_mass", "_merge", "_token_stats"} <= set(ahead) and later == []


def test_the_largest_passes_fit_in_the_memory_that_is_set_aside(measured):
    assert 100e6 < measured[2] < PassLimits(CONFIG).extra_bytes < 500e6
