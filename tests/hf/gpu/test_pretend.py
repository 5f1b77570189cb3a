"""The pretend devices must fail and wait where real ones do, or the tests that use them prove nothing."""

import threading

import pytest
import torch

import uqkernels as uq
from tests.support import tiny
from tests.support.checks import CONFIG, assert_defined
from tests.support.pretend import PretendGPUs
from uqkernels import ops

pytestmark = pytest.mark.smoke


def test_a_tensor_knows_its_device(gpus):
    x = torch.arange(4.0).to("cuda:1")
    made = [x * 2, x[1:], x.new_zeros(2), torch.ones_like(x), x.max(0).values, torch.nn.Linear(2, 2).to(1).weight]
    thread = threading.Thread(target=lambda: made.append(x + 1))
    thread.start()
    thread.join()
    with torch.device("cuda:1"):
        made.append(torch.ones(2))
    assert [str(y.device) for y in made] == ["cuda:1"] * 8
    assert (x.cuda().get_device(), x.cpu().is_cpu, x.is_cuda, x.tolist()) == (0, True, True, [0, 1, 2, 3])
    with pytest.raises(RuntimeError, match="invalid device"):
        x.to("cuda:2")


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixing_devices_raises(gpus, other):
    x, y = torch.ones(2, 2, device="cuda"), torch.ones(2, 2, device=other)
    for mix in (torch.add, torch.matmul, lambda a, b: torch.cat([a, b]), lambda a, b: b[a.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mix(x, y)
    with pytest.raises((RuntimeError, uq.InputError), match="cuda:0"):
        ops.topk_mask(x, y.bool(), 0.5)


def test_what_waits_and_what_does_not(gpus):
    x, host = torch.ones(3, device="cuda"), torch.ones(3)
    (x * torch.tensor(2.0))[x.long()].to("cuda:1")
    host.pin_memory().to("cuda", non_blocking=True)
    x[x > 5] = 0
    assert not gpus.waits
    waiting = [x.tolist, x.cpu, x.nonzero, host.cuda, lambda: x[x > 0], lambda: x[[0]], lambda: x.new_tensor([1])]
    waiting += [lambda: bool(x.any()), lambda: host.to("cuda", non_blocking=True), lambda: x.copy_(host)]
    for count, call in enumerate(waiting, 1):
        call()
        assert len(gpus.waits) == count
    assert gpus.waits[1].to_host == 12
    assert all(wait.site.startswith(__file__) for wait in gpus.waits)


def test_a_graph_keeps_its_numbers_and_its_memory(gpus):
    x, factor, graph = torch.ones(2, device="cuda"), 2, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = (x * factor).add_(1)
    assert y.isnan().all()
    factor = x.fill_(5)
    graph.replay()
    assert y.tolist() == [11, 11]
    with pytest.raises(RuntimeError, match="cannot capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.tolist()


@pytest.mark.parametrize("family", ["llava", "qwen3_vl", "gemma3"])
def test_a_model_on_the_second_device(family):
    model = tiny.build(family)
    with PretendGPUs(2):
        inputs = {name: x.to("cuda:1") for name, x in tiny.batch(family, (1, 2)).items()}
        answers = uq.generate(model.to("cuda:1"), inputs, CONFIG, max_new_tokens=3)
    assert_defined(answers, family, (1, 2))


def test_accelerate_spreads_a_model_over_them():
    accelerate = pytest.importorskip("accelerate")
    model, ids = tiny.build("llama", "sdpa"), torch.tensor([[5, 6, 7]])
    expected = model.generate(ids, max_new_tokens=3).tolist()
    places = {f"model.layers.{index}": index // 2 for index in range(4)}
    places.update({"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1})
    with PretendGPUs(2):
        output = accelerate.dispatch_model(model, places).generate(
            ids.cuda(), max_new_tokens=3, return_dict_in_generate=True
        )
        (cache,) = (value for value in output.values() if hasattr(value, "layers"))
        assert [layer.keys.get_device() for layer in cache.layers] == [0, 0, 1, 1]
        assert output.sequences.tolist() == expected
