"""`uqkernels.vllm` with a `vllm.LLM`: what it returns, and what it does and does not do to the engine."""

from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest

import uqkernels.vllm as uqv
from tests.vllm import checkpoints, engines
from tests.vllm.engines import QUESTIONS, assert_same, expected, messages, sampling
from uqkernels import ops
from uqkernels.errors import InputError, UnsupportedError
from uqkernels.hf.models.chat import Turn
from uqkernels.vllm.checkpoint import Checkpoint
from uqkernels.vllm.inbox import Inbox
from uqkernels.vllm.offline import prompt_of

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


def worker(llm):
    return llm.collective_rpc(lambda own: own)[0]


def prompt(llm, parts):
    return prompt_of(Checkpoint(llm.llm_engine.vllm_config).loaded, [Turn("user", parts)])


def test_requests_that_end_together_share_two_passes(llm, folder, attention_calls):
    uqv.chat(llm, CHATS[:2], sampling(6, ignore_eos=True))
    assert len(attention_calls) == 2 * 4  # the layers


def test_requests_that_end_one_by_one_share_score_steps(llm):
    scorer, params = worker(llm).scorer, [sampling(count, ignore_eos=True) for count in range(1, 65)]
    with (
        mock.patch.object(scorer, "_score", wraps=scorer._score) as spy,
        mock.patch.object(engines.scheduler(llm), "_max_rows", 2048),
    ):
        answers = uqv.chat(llm, [CHATS[3]] * 64, params)
    assert [len(answer.token_entropy) for answer in answers] == list(range(1, 65))
    assert spy.call_count <= 16


def test_a_score_does_not_wait_for_requests_that_want_none(llm):
    engine, (order, _) = llm.llm_engine, Inbox.of(llm.llm_engine).order()
    engine.add_request("other", prompt(llm, QUESTIONS[3]), sampling(12, ignore_eos=True))
    engine.add_request("scored", prompt(llm, QUESTIONS[3]), sampling(2, ignore_eos=True, extra_args=order))
    ended = [[output.request_id for output in engine.step() if output.finished] for _ in range(13)]
    assert (ended[2], ended[12]) == (["scored"], ["other"])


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
    scorer, unchanged = worker(llm).scorer, []

    def score(jobs, original=scorer.score):
        before = [cache.layer.kv_cache.clone() for cache in scorer._decoder.caches]
        results = original(jobs)
        after = (cache.layer.kv_cache for cache in scorer._decoder.caches)
        unchanged.extend(torch.equal(*(x.view(torch.int32) for x in two)) for two in zip(before, after, strict=True))
        return results

    with mock.patch.object(scorer, "score", score):
        uqv.chat(llm, CHATS, sampling(), claims=True)
    assert unchanged and all(unchanged)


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


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_an_abort_at_any_step_frees_the_blocks(llm, steps):
    engine, (order, _) = llm.llm_engine, Inbox.of(llm.llm_engine).order()
    engine.add_request("leaves", prompt(llm, QUESTIONS[0]), sampling(3, ignore_eos=True, extra_args=order))
    for _ in range(steps):  # after the third, it waits for its score
        engine.step()
    assert bool(engines.scheduler(llm)._jobs) == (steps == 3)
    engine.abort_request(["leaves"])
    assert len(uqv.chat(llm, CHATS[1], sampling(2))) == 1


def test_wrong_keys_give_no_score(llm):
    decoder = worker(llm).scorer._decoder
    with mock.patch.object(decoder, "position_shift", return_value=1), pytest.raises(UnsupportedError, match="keys"):
        uqv.chat(llm, CHATS[0], sampling())


def test_a_lora_request_is_refused_and_one_beside_it_is_scored(llm, folder, tmp_path):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=r".*language_model.*[qv]_proj", init_lora_weights=False)
    peft.get_peft_model(engines.load(folder).model, config).save_pretrained(tmp_path)
    adapter, params = LoRARequest("adapter", 1, str(tmp_path)), [sampling(30, ignore_eos=True), sampling(8)]
    adapted, plain = uqv.chat(llm, CHATS[:2], params, lora_request=[adapter, None], return_errors=True)
    assert "LoRA adapter cannot be scored" in str(adapted)
    assert_same(plain, expected(folder, QUESTIONS[1], plain.token_ids))
