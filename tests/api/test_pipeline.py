"""`uq.observe` around transformers' "image-text-to-text" pipeline."""

import pytest
import transformers as hf

import uqkernels as uq
from tests.cli.test_ask import PHOTO
from tests.support import tiny
from tests.support.checks import CONFIG, assert_same
from uqkernels.hf.definition import definition

pytestmark = [pytest.mark.smoke, pytest.mark.filterwarnings("ignore")]
QUESTIONS = ["What?", "And what is that?", "Who?"]


@pytest.fixture(scope="module")
def pipe(tmp_path_factory):
    folder, options = tiny.save_llava(tmp_path_factory.mktemp("model")), {"attn_implementation": "uqkernels"}
    pipe = hf.pipeline("image-text-to-text", folder, model_kwargs=options, device="cpu")
    pipe.processor.tokenizer.padding_side = "left"
    return pipe


def chat(question):
    return [{"role": "user", "content": [{"type": "image", "path": PHOTO}, {"type": "text", "text": question}]}]


def assert_defined(pipe, answer, question):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = pipe.processor.apply_chat_template(chat(question), **options)
    assert_same(answer, definition(pipe.model, inputs, answer.token_ids, CONFIG.layers, CONFIG.mask_ratio))


@pytest.mark.parametrize("options", [{}, {"return_full_text": False}, {"return_tensors": True}])
def test_one_chat(pipe, options):
    with uq.observe(pipe.model, CONFIG) as run:
        output = pipe(text=chat("What?"), max_new_tokens=4, **options)
    (answer,) = run.answers(output)
    assert_defined(pipe, answer, "What?")


@pytest.mark.parametrize("batch_size", [1, 2])
def test_several_chats_and_the_pipeline_in_place_of_its_model(pipe, batch_size):
    with uq.observe(pipe, CONFIG) as run:
        output = pipe(text=list(map(chat, QUESTIONS)), max_new_tokens=4, return_full_text=False, batch_size=batch_size)
    with pytest.raises(uq.InputError, match="all that the pipeline returned"):
        run.answers(output[:2])
    for answer, (record,), question in zip(run.answers(output), output, QUESTIONS, strict=True):
        assert answer.text == record["generated_text"].strip()
        assert_defined(pipe, answer, question)
    assert "generate" not in vars(pipe.model)


def test_a_pipeline_of_ones_own_that_scores_inside(pipe):
    class Scoring(type(pipe)):
        def _forward(self, inputs, **_):
            del inputs["text"]
            return uq.generate(self.model, inputs, CONFIG, max_new_tokens=3)

        def postprocess(self, answers, **_):
            return answers

    (answer,) = Scoring(model=pipe.model, processor=pipe.processor, device="cpu")(text=chat("What?"))
    assert_defined(pipe, answer, "What?")
