"""Chat templates of the shapes that real checkpoints have. The templates are written here, for the tiny tokenizer."""

import json
from dataclasses import replace

import pytest
import transformers as hf
from PIL import Image

import uqkernels as uq
from tests.cli.test_ask import PHOTO
from tests.support import tiny
from uqkernels.cli import main
from uqkernels.files.images import read_image
from uqkernels.hf.definition import definition
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.chat import Turn
from uqkernels.hf.models.loading import LoadedModel, end_tokens, load
from uqkernels.hf.models.scaling import encode_within
from uqkernels.hf.models.template import question_template

pytestmark = pytest.mark.smoke
TOKENS = {"words": ["<think>", "</think>", "\n\n"], "control": ["<start>", "<end>", "<done>"]}
TEXT = "{% for part in turn.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"


def template(turn, opening):
    return "{% for turn in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + opening + "{% endif %}"


CHATML = template("{{ '<start>' + turn.role + '\n' }}" + TEXT + "{{ '<end>\n' }}", "{{ '<start>assistant\n' }}")
# LLaVA-OneVision's has a space after the role in past turns only.
SPACED = template("{{ '<start>' + turn.role + ' \n' }}" + TEXT + "<end>", "{{ '<start>assistant\n' }}")
# Qwen3.5's opens the reasoning, and writes an empty block in front of a past answer.
THINKING = template(
    "{{ '<start>' + turn.role + '\n' + ('<think>\n\n</think>\n\n' if turn.role == 'assistant' else '') }}"
    + (TEXT + "{{ '<end>\n' }}"),
    "{{ '<start>assistant\n<think>\n' }}{% if enable_thinking is false %}{{ '\n</think>\n\n' }}{% endif %}",
)
# Others drop the reasoning from past turns.
FORGETFUL = CHATML.replace("'<start>assistant\n'", "'<start>assistant\n<think>\n'")
QUESTION = [Turn("user", ["Why?"])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("thinking"), THINKING, **TOKENS)


@pytest.fixture
def chatting(folder):
    def make(text, ends=("</s>",), **options):
        processor, model = hf.AutoProcessor.from_pretrained(folder, chat_template=text), tiny.build()
        processor.chat_template = text
        model.generation_config.eos_token_id = processor.tokenizer.convert_tokens_to_ids(list(ends))
        return LoadedModel(model, processor, **options)

    return make


def reply(loaded, answer, ended=True):
    return loaded.tokenizer.convert_ids_to_tokens(loaded.reply_ids(QUESTION, answer, ended))


@pytest.mark.parametrize(
    ("text", "ends", "expected"),
    [
        (CHATML, ["<end>"], [*"Yes", "<end>"]),
        (CHATML, ["</s>"], [*"Yes", "<end>"]),  # the config's end token is not the turn's
        (CHATML, [], [*"Yes", "<end>"]),
        (CHATML + "{% if not add_generation_prompt %}</s>{% endif %}", ["</s>"], [*"Yes", "<end>"]),
        (CHATML.replace("<end>", "<done><end>"), ["<end>"], [*"Yes", "<done>", "<end>"]),
        (SPACED, ["</s>", "<end>"], [*"Yes", "<end>"]),
        (template("<start>{{ turn.role }}: " + TEXT, "<start>assistant:"), ["</s>", "<start>"], [*" Yes", "<start>"]),
        (template("{{ turn.role }}: " + TEXT + " ", "assistant:"), ["</s>"], [*" Yes", "</s>"]),
        (template("{{ turn.role }}: " + TEXT + " ", "assistant: "), ["</s>"], [*"Yes", "</s>"]),
    ],
)
def test_given_answer_follows_the_prompt_and_ends_with_the_turn(chatting, text, ends, expected):
    loaded = chatting(text, ends)
    assert reply(loaded, "Yes") == reply(loaded.for_answer("Yes"), " Yes\n") == expected
    assert loaded.for_answer("Yes").chat.prompt(QUESTION) == loaded.chat.prompt(QUESTION)
    assert reply(loaded, "Yes", ended=False) == [token for token in expected if len(token) == 1]


@pytest.mark.parametrize("text", [THINKING, FORGETFUL])
def test_given_answer_of_a_thinking_model(chatting, text):
    loaded = chatting(text)
    direct = loaded.for_answer("Yes")
    assert direct.chat.prompt(QUESTION).endswith("assistant\n<think>\n\n</think>\n\n")
    assert reply(direct, "Yes") == [*"Yes", "<end>"]
    # Where the prompt was made before the answer was known, the answer closes the reasoning itself.
    assert reply(loaded, "Yes") == ["\n", "</think>", "\n\n", *"Yes", "<end>"]
    for answer in ("Hm\n</think>\n\nYes", "<think>\nHm\n</think>\n\nYes"):
        assert loaded.for_answer(answer).chat.prompt(QUESTION).endswith("assistant\n<think>\n")
        assert reply(loaded.for_answer(answer), answer) == [*"Hm\n", "</think>", "\n\n", *"Yes", "<end>"]
    assert reply(loaded.for_answer("Hm", ended=False), "Hm", ended=False) == [*"Hm"]


def test_generation_stops_at_the_end_of_the_turn(folder):
    loaded = load(folder)
    assert loaded.tokenizer.convert_ids_to_tokens(end_tokens(loaded.model)) == ["<end>", "</s>"]


def test_template_arguments(chatting):
    loaded = chatting(THINKING + "{{ tone }}")
    assert loaded.template_variables == {"enable_thinking", "tone"}
    quiet = loaded.with_template_args({"enable_thinking": False, "tokenize": True, "messages": [], "unread": 1})
    assert quiet.template_args == {"enable_thinking": False}
    assert quiet.chat.prompt(QUESTION) == loaded.chat.prompt(QUESTION) + "\n</think>\n\n"
    for value in ("<end>", [{"a": "<end>"}], {"<end>": 1}):
        with pytest.raises(uq.InputError, match="template argument tone holds <end>"):
            loaded.with_template_args({"tone": value}).encode([QUESTION])
    with pytest.raises(uq.InputError, match="the question holds <end>"):
        loaded.encode([[Turn("user", ["Why?"], {"name": "<end>"})]])


@pytest.mark.parametrize("change", [{}, {"skip_reasoning": True}, {"template_args": {"enable_thinking": False}}])
def test_the_question_is_found_whether_the_model_thinks_or_not(chatting, change):
    loaded = chatting(THINKING, **change)
    ids = loaded.prompts([[read_image(PHOTO)]], ["Why?"])["input_ids"][0].tolist()
    after_image = ids[len(ids) - ids[::-1].index(tiny.IMAGE) :]
    assert question_template(examine(loaded.model), loaded.processor).question_in(after_image) == "Why?"


def test_ask_scores_a_given_answer_as_the_stock_model_does_without_thinking(folder, capsys):
    assert main(["ask", PHOTO, "Why?", "--answer", "Yes", "--model", folder, "--layers", "1:3", "--json"]) == 0
    printed, processor = json.loads(capsys.readouterr().out), hf.AutoProcessor.from_pretrained(folder)
    content = [{"type": "image", "path": PHOTO}, {"type": "text", "text": "Why?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], enable_thinking=False, **options)
    ids = processor.tokenizer.convert_tokens_to_ids([*"Yes", "<end>"])
    expected = definition(tiny.build(attention="eager"), inputs, ids, range(1, 3), 0.6)
    assert (printed["answer"], printed["token_ids"]) == ("Yes", ids)
    assert printed["token_masked_entropy"] == pytest.approx(expected.token_masked_entropy, abs=1e-4)


@pytest.mark.parametrize("value", ["false", "False"])
def test_template_argument_on_the_command_line(folder, capsys, value):
    def ask(*more):
        status = main(["ask", PHOTO, "Why?", "--model", folder, "--max-new-tokens", "2", "--json", *more])
        return status, *capsys.readouterr()

    assert json.loads(ask()[1])["thinking"]
    assert not json.loads(ask("--template-arg", f"enable_thinking={value}")[1]).get("thinking")
    status, _, error = ask("--template-arg", f"enable_thinkin={value}")
    assert status != 0 and "no argument enable_thinkin: it reads enable_thinking" in " ".join(error.split())


def test_run_keeps_its_template_arguments_and_mixes_answers_with_and_without_reasoning(folder, tmp_path):
    def run(out, *more):
        assert main(["run", str(data), "--out", str(tmp_path / out), "--model", folder, *more]) == 0
        return [json.loads(line) for line in (tmp_path / out).read_text().splitlines()]

    data, answers = tmp_path / "data.jsonl", ["Yes", "Hm</think>No"]
    data.write_text("\n".join(json.dumps({"image": PHOTO, "question": "Why?", "answer": x}) for x in answers))
    default, quiet = run("a.jsonl"), run("b.jsonl", "--template-arg", "enable_thinking=false")
    assert "template_args" not in default[0]["settings"]
    assert quiet[0]["settings"]["template_args"] == {"enable_thinking": False}
    assert default[0]["scores"] == pytest.approx(quiet[0]["scores"], abs=1e-4)
    assert default[1]["scores"] != pytest.approx(quiet[1]["scores"], abs=1e-4)


@pytest.fixture(scope="module")
def qwen():
    """Qwen2.5-VL's own processor, which gives a token to each square of 28 pixels."""
    tokenizer = tiny.tokenizer(**TOKENS)
    images = hf.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 12845056})
    processor = hf.Qwen2_5_VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor(), chat_template=CHATML)
    return LoadedModel(tiny.build("qwen2_5_vl"), processor)


def test_a_phone_photo_is_scaled_to_fit(qwen):
    turns = [Turn("user", [Image.new("RGB", (4032, 3024)), "Why?"])]
    fitted = encode_within(qwen, turns, 1000)
    assert fitted.unscaled_tokens > 15552 and 850 < fitted.tokens <= 1000
    assert fitted.inputs["input_ids"].equal(
        replace(qwen, resolution=fitted.loaded.resolution).encode([turns]).input_ids
    )
    assert f"{fitted.loaded.resolution} pixels" in fitted.note and f"to {fitted.tokens}" in fitted.note


def test_nothing_is_scaled_where_that_is_needless_or_useless(qwen, chatting):
    photo = Image.new("RGB", (560, 420))
    for loaded, text, limit in ((qwen, "Why?", 400), (qwen, "Why?" * 100, 400), (chatting(CHATML), "Why?", 30)):
        fitted = encode_within(loaded, [Turn("user", [photo, text])], limit)
        assert fitted.note is None and fitted.loaded is loaded and fitted.tokens == fitted.unscaled_tokens
