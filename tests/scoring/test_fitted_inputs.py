"""A calibration refuses the prompts of a user's own processor that were made under other settings."""

from dataclasses import replace

import pytest
import transformers as hf

import uqkernels as uq
from tests.hf.test_chat import THINKING, TOKENS
from tests.serving.conftest import qwen  # noqa: F401
from tests.serving.servers import photo
from tests.support import tiny
from uqkernels.hf.models.defaults import DEFAULT_MODEL
from uqkernels.hf.models.fingerprints import describe_model
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.scoring.calibration import SETTINGS
from uqkernels.scoring.fitted_inputs import FittedInputs


def calibration(model, name=None, **settings):
    settings = {
        **dict.fromkeys(SETTINGS),
        "model": str(name or model.name_or_path),
        **describe_model(model),
        **settings,
    }
    return uq.Calibration(uq.VAUQConfig(range(1, 3), 0.5, 1.0), settings, (1.0,), 0.0)


def risk(loaded, fitted, question="What?", side=48, **options):
    inputs = loaded.prompts([[photo(side=side)]], [question])
    return uq.generate(loaded.model, inputs, calibration=fitted, max_new_tokens=1, **options)[0].risk


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return load(tiny.save_llava(tmp_path_factory.mktemp("model")))


@pytest.mark.real_model
def test_smolvlms_tiles():
    processor, model = hf.AutoProcessor.from_pretrained(DEFAULT_MODEL), tiny.build()
    fitted = {own: calibration(model, DEFAULT_MODEL, resolution=own) for own in (None, 1024, 1536, "native")}
    model.config = hf.AutoConfig.from_pretrained(DEFAULT_MODEL)  # only the prompts are looked at
    photos = [photo().resize(size) for size in ((90, 30), (20, 90), (60, 50))]
    for used in fitted:
        ids = LoadedModel(model, processor, used).prompts([photos], ["What?"]).input_ids[0]
        prompt = ids.tolist(), (ids == model.config.image_token_id).tolist()
        FittedInputs(fitted[used], model, processor).check(*prompt)
        for other in fitted.keys() - {used}:
            with pytest.raises(uq.InputError, match="tiles across"):
                FittedInputs(fitted[other], model, None).check(*prompt)
        if used == 1536:
            smaller = hf.AutoProcessor.from_pretrained(DEFAULT_MODEL, size={"longest_edge": 1100})
            with pytest.raises(uq.InputError, match="this processor has 1100"):
                FittedInputs(fitted[used], model, smaller).check(*prompt)


def test_a_photo_that_is_larger_than_qwens_fitted_resolution(qwen, tmp_path):  # noqa: F811
    qwen.processor.save_pretrained(tmp_path)
    fitted = calibration(qwen.model, tmp_path, resolution=140)
    assert risk(replace(qwen, resolution=140), fitted, side=280) and risk(qwen, fitted, side=100)
    with pytest.raises(uq.InputError, match="fitted with the resolution 140"):
        risk(qwen, fitted, side=280)


def test_a_processor_with_other_sizes(llava):
    other = hf.AutoProcessor.from_pretrained(llava.model.name_or_path, size={"shortest_edge": 64})
    assert risk(llava, calibration(llava.model), processor=llava.processor)
    with pytest.raises(uq.InputError, match="size is not the checkpoint's own"):
        risk(replace(llava, processor=other), calibration(llava.model), processor=other)


def test_a_prompt_without_the_system_prompt_or_the_instruction(llava):
    fitted, told = (
        calibration(llava.model, system="Be brief.", instruction="One word."),
        replace(llava, system="Be brief."),
    )
    assert risk(told, fitted, "What?\nOne word.") and risk(told, fitted, "A or B?\nAnswer with the letter.")
    for loaded, question, lacking in ((told, "What?", "instruction"), (llava, "What?\nOne word.", "system")):
        with pytest.raises(uq.InputError, match=f"the {lacking} .* which this prompt lacks"):
            risk(loaded, fitted, question)


def test_a_prompt_without_the_template_arguments(tmp_path):
    loaded, quiet = load(tiny.save_llava(tmp_path, THINKING, **TOKENS)), {"enable_thinking": False}
    fitted = calibration(loaded.model, template_args=quiet)
    assert risk(loaded.with_template_args(quiet), fitted)
    with pytest.raises(uq.InputError, match=r"the template_args .* which this prompt lacks"):
        risk(loaded, fitted)
