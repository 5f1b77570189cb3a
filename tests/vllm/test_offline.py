"""`uqkernels.vllm` with a `vllm.LLM`: what it returns, and what it does and does not do to the engine."""

import weakref
from unittest import mock

import pytest
import torch
from vllm import _custom_ops
from vllm.lora.request import LoRARequest

import uqkernels.vllm as uqv
from tests.support.pretend import PretendGPUs
from tests.vllm import checkpoints, engines
from tests.vllm.engines import QUESTIONS, assert_same, expected, messages, prompt, sampling, worker
from uqkernels import ops
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.chat import Turn
from uqkernels.vllm import offline
from uqkernels.vllm.doctor import stock_values
from uqkernels.vllm.scheduler import ScoreStep
from uqkernels.vllm.side_pass import PassLimits
from uqkernels.vllm.worker import PlatformWorker

CHATS = [messages(parts) for parts in QUESTIONS]


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("llava")


@pytest.fixture(scope="module")
def llm(folder):
    """It has LoRA turned on, so that all the tests here run through those layers."""
    # On a CPU, vLLM gives requests that have no adapter the one in its last slot, so that slot stays empty.
    options = {"enable_lora": True, "lora_dtype": "bfloat16", "max_loras": 2}
    with engines.engine(folder, uqv.engine_options(engines.CONFIG, max_rows=220), **options) as running:
        yield running


@pytest.fixture(autouse=True)
def every_block_is_freed(llm):
    yield
    assert engines.blocks_in_use(llm) == 0 and not engines.scheduler(llm)._scored


@pytest.fixture
def attention_calls():
    with mock.patch.object(ops, "packed_attention", wraps=ops.packed_attention) as spy:
        yield spy.call_args_list


def test_requests_that_end_together_share_two_passes(llm, folder, attention_calls):
    uqv.chat(llm, CHATS[:2], sampling(6, ignore_eos=True))
    assert len(attention_calls) == 2 * 4  # the layers


def test_a_score_does_not_wait_for_requests_that_want_none(llm):
    engine, scheduler = llm.llm_engine, engines.scheduler(llm)
    engine.add_request("other", prompt(llm, QUESTIONS[3]), sampling(200, ignore_eos=True))
    engines.add_request(llm, "scored", QUESTIONS[3], sampling(2, ignore_eos=True))
    for _ in range(3):
        engine.step()
    assert scheduler._thread.jobs and not scheduler._jobs
    assert engines.next_to_end(llm) == ["scored"]
    engine.abort_request(["other"])


def test_no_pass_has_more_rows_than_the_cap(llm, folder, attention_calls):
    answers = uqv.chat(llm, CHATS, sampling(60, ignore_eos=True), claims=True)
    assert max(len(call.args[0]) for call in attention_calls) <= 220
    for answer, parts in zip(answers, QUESTIONS, strict=True):
        assert_same(answer, expected(folder, parts, answer.token_ids))


def test_an_answer_beyond_the_cap_has_an_error_and_the_others_their_scores(llm):
    params = [sampling(200, ignore_eos=True), sampling(3)]
    long, short = uqv.chat(llm, CHATS[:2], params, return_errors=True)
    assert isinstance(long, UnsupportedError) and "raise its max_rows" in str(long) and short.vauq is not None
    with pytest.raises(UnsupportedError, match="answer 0"):
        uqv.chat(llm, CHATS[:2], params)


def test_a_request_that_wants_no_score_runs_nothing_of_ours(llm, attention_calls):
    plain = [output.outputs[0].token_ids for output in llm.chat(CHATS, sampling())]
    assert not attention_calls
    assert [answer.token_ids for answer in uqv.chat(llm, CHATS, sampling())] == list(map(list, plain))


def test_scoring_leaves_the_cache_as_it_was(llm):
    passes, unchanged = worker(llm).passes, []

    def launch(side_pass, original=passes.launch):
        before = [cache.layer.kv_cache.clone() for cache in passes.decoder.caches]
        outcome = original(side_pass)
        after = (cache.layer.kv_cache for cache in passes.decoder.caches)
        unchanged.extend(torch.equal(*(x.view(torch.int32) for x in two)) for two in zip(before, after, strict=True))
        return outcome

    with mock.patch.object(passes, "launch", launch):
        uqv.chat(llm, CHATS, sampling(), claims=True)
    assert unchanged and all(unchanged)


def test_a_score_step_never_waits_for_the_device(llm):
    """The steps of some real jobs run again, with the model and the cache on a pretend GPU."""
    ours, steps = worker(llm), []

    def execute_model(step, original=ours.execute_model):
        output = original(step)
        steps.extend([(step, output.outcome.wait())] if isinstance(step, ScoreStep) else [])
        return output

    with mock.patch.object(ours, "execute_model", execute_model):
        wishes = {"claims": True, "grid": True, "answer": list(map(checkpoints.token, "Two red cats."))}
        offline.submit(llm, lambda own: llm.generate(prompt(llm, QUESTIONS[0]), own), [sampling(1)], [wishes])
    decoder = ours.passes.decoder
    held = [*decoder.model.parameters(), *decoder.model.buffers(), *(own.layer.kv_cache for own in decoder.caches)]

    def multiply(*args, original=_custom_ops.onednn_mm):
        """vLLM's CPU kernel, which knows no other device."""
        with torch._C.DisableTorchFunction():
            product = original(*args)
        product.untyped_storage().pretend_device = decoder.device
        return product

    with (
        mock.patch.object(torch.Tensor, "pin_memory", torch._C.TensorBase.pin_memory),  # vLLM's CPU code stubs it
        mock.patch.object(_custom_ops, "onednn_mm", multiply),
        mock.patch.object(decoder, "device", torch.device("cuda", 0)),
        PretendGPUs() as gpus,
    ):
        for x in held:
            x.untyped_storage().pretend_device = decoder.device
        outcomes = [ours.execute_model(step).outcome for step, _ in steps]
        assert gpus.waits == []
        for outcome, (_, values) in zip(outcomes, steps, strict=True):
            torch.testing.assert_close(outcome.wait(), values)
        assert len(gpus.waits) == len(steps) >= 2


def test_scoring_has_its_memory_and_its_kernels_before_vllm_sizes_the_cache(llm):
    ours, old, made, seen = worker(llm), worker(llm).passes, [], {}

    def empty(*args, original=torch.empty, **kwargs):
        made.append(weakref.ref(x := original(*args, **kwargs)))
        return x

    def warm_up(self):
        """At the end of this, vLLM arms its monitor of compilations, and 0.35 measures the memory that is free."""
        seen.update(
            warmed_up=self.passes is not old and self.passes._shows_states,
            held=[x().nbytes for x in made if x() is not None],
        )

    theirs = {"determine_available_memory": lambda _: 10**10, "compile_or_warm_up_model": warm_up}
    needed = PassLimits(ours.vllm_config).extra_bytes
    with mock.patch.multiple(PlatformWorker, **theirs), mock.patch.object(torch, "empty", empty):
        assert ours.determine_available_memory() == 10**10  # the tests give the cache its size
        with mock.patch.object(ours.cache_config, "kv_cache_memory_bytes", None):
            assert ours.determine_available_memory() == 10**10 - needed
            ours.compile_or_warm_up_model()
    assert seen["warmed_up"] and needed in seen["held"]
    assert needed not in [x().nbytes for x in made if x() is not None]


def test_one_token_an_end_token_and_several_choices(llm, folder):
    (first,) = engines.check_all(llm, folder, sampling(1), QUESTIONS[:1])
    (ended,) = engines.check_all(llm, folder, sampling(logit_bias={checkpoints.END: 100}), QUESTIONS[:1])
    assert (first.truncated, ended.truncated, ended.token_ids) == (True, False, [checkpoints.END])
    choices = uqv.chat(llm, CHATS[0], sampling(8, n=3, temperature=1.0))
    assert len({tuple(answer.token_ids) for answer in choices}) == 3
    for answer in choices:
        assert_same(answer, expected(folder, QUESTIONS[0], answer.token_ids))


def test_given_answers_and_their_claims(llm, folder):
    ids = [checkpoints.token(letter) for letter in "There are two cats and a dog."]
    (found,) = uqv.score(llm, prompt(llm, QUESTIONS[2]), [ids], claims=True)
    wanted = expected(folder, QUESTIONS[2], ids, claims=True)
    assert_same(found, wanted)
    assert [claim.text for claim in found.claims] == [claim.text for claim in wanted.claims] == ["two", "cats", "dog"]
    for ours, theirs in zip(found.claims, wanted.claims, strict=True):
        assert ours.signals == pytest.approx({x: y for x, y in theirs.signals.items() if "lens" not in x}, abs=1e-3)


def test_bad_answers_are_refused(llm):
    own = prompt(llm, QUESTIONS[0])
    for ids in ([[]], [[-1]], [[1.5]], [[3], [4]]):
        with pytest.raises(InputError):
            uqv.score(llm, own, ids)
    with pytest.raises(UnsupportedError, match="outside the vocabulary"):
        uqv.score(llm, own, [[10**6]])


@pytest.mark.parametrize("steps", [0, 1, 3, 4])
def test_an_abort_at_any_step_frees_the_blocks(llm, steps):
    engines.add_request(llm, "leaves", QUESTIONS[0], sampling(3, ignore_eos=True))
    for _ in range(steps):  # after the third it waits for its score, and in the fourth that is begun
        llm.llm_engine.step()
    assert bool(engines.scheduler(llm)._jobs) == (steps == 3)
    llm.llm_engine.abort_request(["leaves"])
    assert len(uqv.chat(llm, CHATS[1], sampling(2))) == 1


def test_wrong_keys_give_no_score(llm):
    decoder = worker(llm).passes.decoder
    with mock.patch.object(decoder, "position_shift", return_value=1), pytest.raises(UnsupportedError, match="keys"):
        uqv.chat(llm, CHATS[0], sampling())


def test_a_request_with_a_lora_adapter_and_one_beside_it(llm, folder, tmp_path, monkeypatch):
    import peft

    # Calls are padded, as for a CUDA graph, and the head takes several pieces of which the last is short.
    decoder = worker(llm).passes.decoder
    monkeypatch.setattr(decoder, "uncompiled_call", lambda rows, exact=decoder.uncompiled_call: exact(rows + 3))
    monkeypatch.setattr("uqkernels.vllm.device.runner.LOGIT_ROWS", 7)
    torch.manual_seed(0)
    loaded = engines.load(folder, dtype="float32")
    config = peft.LoraConfig(r=8, target_modules=r".*language_model.*_proj|lm_head", init_lora_weights=False)
    peft.get_peft_model(loaded.model, config).save_pretrained(tmp_path, save_embedding_layers=False)
    adapter, params = LoRARequest("adapter", 1, str(tmp_path)), [sampling(8), sampling(30, ignore_eos=True)]
    for order in ([adapter, None], [None, adapter]):  # each is scored while the other generates
        for answer, parts, own in zip(
            uqv.chat(llm, CHATS[:2], params, lora_request=order), QUESTIONS, order, strict=False
        ):
            plain = expected(folder, parts, answer.token_ids)
            if own is None:
                assert_same(answer, plain)
                continue
            inputs = loaded.encode([[Turn("user", parts)]])
            stock = stock_values(loaded.model, inputs, answer)
            for name in (*engines.PER_TOKEN, "image_attention"):  # on a CPU, vLLM's adapters are in bfloat16
                assert getattr(answer, name) == pytest.approx(getattr(stock, name), abs=0.03), name
            assert answer.token_logprob != pytest.approx(plain.token_logprob, abs=1)
