"""The per-layer, per-head sums that the single-pass methods and the probe read, against the stock model."""

import pytest
import torch

from tests.support import tiny
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.observe import tracing
from uqkernels.hf.observe.recorder import Recorder
from uqkernels.scoring.batches.needs import EVERYTHING, capture_spec
from uqkernels.scoring.plan import probe_features


def stock_pass(family, seed, count, answer):
    inputs = tiny.batch(family, (count,), (seed,))
    prompt = inputs["input_ids"].shape[1]
    for name, tail in (("input_ids", answer), ("attention_mask", [1] * len(answer))):
        inputs[name] = torch.cat([inputs[name], torch.tensor([tail])], 1)
    for name in {"mm_token_type_ids", "token_type_ids"} & set(inputs):
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(answer)))
    with torch.no_grad():
        output = tiny.build(family, "eager")(**inputs, output_attentions=True, output_hidden_states=True)
    return prompt, torch.cat(output.attentions), torch.cat(output.hidden_states)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("family", "given"), [("llava", False), ("llava", True), ("qwen3_vl", False), ("gemma3", True), ("qwen3_5", False)]
)
def test_sums_match_the_stock_model(family, given):
    model, counts = tiny.build(family), (1, 2, 1)
    anatomy, inputs = examine(model), tiny.batch(family, counts)
    watch = capture_spec(anatomy, [EVERYTHING])
    if given:
        trace = tracing.read_answers(tracing.record_prompts(model, anatomy, inputs, watch), [[5], [6, 7, 8, 9], [9, 3]])
    else:
        free = model.generate(**inputs, max_new_tokens=5, do_sample=False)[:, -5:]
        recorder = Recorder(model, anatomy, watch)
        with recorder.attached():  # one row ends at once, and another early
            ends = [int(free[0, 0]), int(free[2, 2])]
            output = model.generate(**inputs, max_new_tokens=5, do_sample=False, eos_token_id=ends)
        trace = tracing.trace_generation(recorder, output)
    assert len(set(trace.lengths.tolist())) > 1

    for row, length in enumerate(trace.lengths.tolist()):
        prompt, attention, states = stock_pass(family, row, counts[row], trace.tokens[row, :length].tolist())
        image = trace.prompt.is_image[row, -prompt:]
        close = {"rtol": 1e-3, "atol": 1e-4}
        torch.testing.assert_close(trace.prompt_states[row, -prompt:], states[watch.prompt_layer, :prompt], **close)
        for exact in (False, True):
            rows = slice(prompt, prompt + (length if exact else max(length - 1, 1)))
            sums, (heads, state) = trace.sums(exact), probe_features(trace, 3, exact)
            own = attention[:, :, rows, :prompt]
            torch.testing.assert_close(sums.mass[row, ..., -prompt:], own.sum(2), **close)
            torch.testing.assert_close(sums.states[row], states[:, rows].sum(1), **close)
            torch.testing.assert_close(heads[row], own[..., image].sum(-1).mean(-1).flatten(), **close)
            torch.testing.assert_close(state[row], states[3, rows].mean(0), **close)
