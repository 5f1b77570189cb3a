"""How often the host waits for the device, counted on a pretend one."""

import pytest
import torch

import uqkernels as uq
from tests.hf.gpu.conftest import on_gpu
from tests.support import tiny
from tests.support.checks import CACHED, CONFIG, assert_same, stop_after
from tests.support.pretend import PretendGPUs
from uqkernels.engine.transfers import to_device, to_host
from uqkernels.hf.loop.sampling import draw_tokens, seeded_uniforms
from uqkernels.hf.observe import steps
from uqkernels.hf.passes.engine import TransformersEngine


@pytest.mark.parametrize("config", [CONFIG, CACHED], ids=["exact", "cached"])
@pytest.mark.parametrize(
    ("family", "lengths", "cache"),
    [
        pytest.param("llava", (4, 2), None, marks=pytest.mark.smoke),
        ("llava", (1, 1), "static"),
        ("llava_next", (2, 4), None),
        pytest.param("qwen3_vl", (1, 4), "static", marks=pytest.mark.smoke),
        ("qwen2_5_vl", (3, 3), None),
        ("smolvlm", (3, 3), None),
        ("gemma3", (4, 2), None),
    ],
)
def test_answers_waits_twice_and_never_inside_a_pass(monkeypatch, family, lengths, cache, config):
    inputs, one_pass = tiny.batch(family, (1, 2)), TransformersEngine._one_pass
    options = {"max_new_tokens": 4, "eos_token_id": None, "cache_implementation": cache, "disable_compile": True}
    options["stopping_criteria"] = stop_after(lengths, inputs["input_ids"].shape[1])
    expected = uq.generate(tiny.build(family), inputs, config, **options)

    def with_no_wait(*args):
        before = len(gpus.waits)
        readings = one_pass(*args)
        assert gpus.waits[before:] == []
        return readings

    model = tiny.build(family)
    monkeypatch.setattr(TransformersEngine, "_one_pass", with_no_wait)
    with PretendGPUs() as gpus:
        with uq.observe(model.cuda(), config, processor=tiny.tokenizer()) as run:
            output = model.generate(**on_gpu(inputs), **options)
        gpus.waits.clear()
        answers = run.answers(output)
        assert len(gpus.waits) == 2, gpus.waits
    for answer, on_cpu, length in zip(answers, expected, lengths, strict=True):
        assert (len(answer.token_ids), answer.truncated) == (length, on_cpu.truncated)
        assert_same(answer, on_cpu)


def test_what_is_checked_on_the_device_is_still_refused(gpus):
    model, options = tiny.build().cuda(), {"cache_implementation": "static", "disable_compile": True}
    with torch.inference_mode():
        with uq.observe(model, CONFIG) as run:
            output = model.generate(**on_gpu(tiny.batch()), max_new_tokens=3, return_dict_in_generate=True, **options)
        for column in (0, -1):
            other = output.sequences.clone()
            other[0, column] += 1
            with pytest.raises(uq.InputError, match="not the sequences"):
                run.answers(other)
        (cache,) = (value for value in output.values() if hasattr(value, "layers"))
        for changed in (cache.layers[0].cumulative_length, cache.layers[-1].values):
            changed.add_(5)
            with pytest.raises(uq.InputError, match="cache has changed"):
                run.answers(output)
            changed.sub_(5)
        assert len(run.answers(output)) == 1


@pytest.mark.parametrize("most", [1, 2, 3])
def test_the_steps_may_be_worked_up_at_any_time(monkeypatch, most):
    inputs = tiny.batch(counts=(1, 2, 1))
    options = {"max_new_tokens": 7, "stopping_criteria": stop_after((2, 7, 4), inputs["input_ids"].shape[1])}
    expected = uq.generate(tiny.build(), inputs, CONFIG, **options)
    monkeypatch.setattr(steps, "_MOST_WAITING_STEPS", most)
    for answer, at_once in zip(uq.generate(tiny.build(), inputs, CONFIG, **options), expected, strict=True):
        assert_same(answer, at_once, 1e-5)


def test_drawing_a_token_leaves_the_vocabulary_on_the_device(gpus):
    scores, uniform = torch.randn(1, 97), seeded_uniforms(0, 5)[:, 3]
    expected, scores = draw_tokens(scores, uniform, 0.7, 0.9), scores.cuda()
    gpus.waits.clear()
    drawn = draw_tokens(scores, uniform, 0.7, 0.9)
    assert gpus.waits == []
    assert drawn.is_cuda and drawn.tolist() == expected.tolist()


def test_tensors_of_any_kind_reach_the_host_in_one_wait(gpus):
    grid = torch.arange(12).view(3, 4)
    given = [grid > 4, grid.bfloat16().T, grid[:1, 1], grid.float()[:0], grid.sum() > 0, grid.double(), grid.int()]
    placed = [to_device(x, torch.device("cuda", number % 2)) for number, x in enumerate(given)]
    placed[2] = to_device(grid, torch.device("cuda"))[:1, 1]
    assert gpus.waits == []
    found = to_host(*placed, grid)
    assert len(gpus.waits) == 1
    torch.testing.assert_close(found, [*given, grid])
