import functools

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import uqkernels as uq
from tests.support import captioners
from uqkernels.hf.models.captioner import Captioner
from uqkernels.tlc import Estimator, training
from uqkernels.tlc.items import Example, TrainingItems, is_correct, sample_steps
from uqkernels.tlc.training import Recipe, train

SMALL = {"width": 16, "layers": 1, "hidden": 16}


@pytest.fixture(scope="module")
def captioner(tmp_path_factory):
    return Captioner.load(str(captioners.save("blip", tmp_path_factory.mktemp("blip"))), device="cpu")


@pytest.fixture(scope="module")
def examples(captioner):
    """One reference is the model's own greedy caption, so that both labels occur."""
    made = []
    for seed in range(4):
        own = captioner.model.generate(**captioner.inputs([captioners.photo(seed)]), max_new_tokens=4)[0]
        references = [captioner.tokenizer.decode(own, skip_special_tokens=True), "a dog on a bed", "the cat"]
        made.append(Example(f"{seed}.png", functools.partial(captioners.photo, seed), references))
    return made


def interrupt(stage, after):
    def progress(items, description):
        for count, item in enumerate(items):
            if description == stage and count == after:
                raise KeyboardInterrupt
            yield item

    return progress


def test_labels_accept_any_reference_with_the_same_prefix():
    references = [[1, 2, 3, 9], [1, 2, 4, 9], [1, 5, 6, 9], [1, 2, 9]]
    assert [is_correct(references, 0, 2, token) for token in (3, 4, 9, 6, 7)] == [True, True, True, False, False]


def test_the_sample_is_seeded_and_leaves_out_end_tokens():
    references = [[[5, 6, 2], [7, 2]], [[8, 9, 10, 2]]]
    assert sample_steps(references, None, 0) == [[(0, 0), (0, 1), (1, 0)], [(0, 0), (0, 1), (0, 2)]]
    assert sum(map(len, sample_steps(references, 4, 0))) == 4
    assert sample_steps(references, 3, 0) == sample_steps(references, 3, 0) != sample_steps(references, 3, 1)


@pytest.mark.smoke
def test_items_hold_the_states_of_prefix_prediction_and_postfix(captioner, examples, tmp_path):
    items, model = TrainingItems.build(captioner, examples[:1], tmp_path), captioner.model
    references = [captioner.caption_ids(text) for text in examples[0].references]
    pixels, seen = captioner.inputs([examples[0].image()]).pixel_values, []
    head = model.text_decoder.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: seen.append(args[0])), torch.no_grad():
        for item in items.by_image[0]:
            ids = references[item.reference][:-1]
            prefix = torch.tensor([[captioners.START, *ids[: item.step]]])
            ids[item.step] = int(model(pixels, prefix).logits[0, -1].argmax())
            output = model(pixels, torch.tensor([[captioners.START, *ids]]))
            image, states = items.features(0, item)
            torch.testing.assert_close(states, seen[-1][0, 1:], atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(image, output.image_embeds[0])
            assert item.label == any(other[: item.step + 1] == ids[: item.step + 1] for other in references)
    assert {item.label for item in items.by_image[0]} == {0, 1}


def test_training_learns_the_labels_and_use_sees_the_same_features(captioner, examples, tmp_path):
    items = TrainingItems.build(captioner, examples, tmp_path)
    estimator, losses = train(items, Recipe(epochs=400, batch_size=16, learning_rate=0.01, **SMALL))
    assert sum(losses[-10:]) < 0.3 * sum(losses[:10])
    estimator.save(tmp_path / "estimator")
    # Where the model predicts the reference's token, the item's sequence is the reference itself.
    item = next(item for item in items.by_image[0] if item.reference == 0 and item.label)
    expected = estimator.confidence(*(x[None] for x in items.features(0, item)))[0]
    config = uq.TLCConfig(confidence=Estimator.load(tmp_path / "estimator"))
    ids = captioner.caption_ids(examples[0].references[0])
    (got,) = uq.token_confidence(captioner.model, captioner.inputs([examples[0].image()]), [ids], config)
    assert got.token_confidence == pytest.approx(expected.tolist(), abs=1e-4)
    assert got.token_confidence[item.step] > 0.5


def test_an_interrupted_run_ends_as_a_whole_one_does(captioner, examples, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    recipe, opened = Recipe(epochs=6, batch_size=3, **SMALL), []
    whole, whole_losses = train(TrainingItems.build(captioner, examples, tmp_path / "whole", 30), recipe)
    counted = [one._replace(image=lambda one=one: opened.append(one.name) or one.image()) for one in examples]
    with pytest.raises(KeyboardInterrupt):
        TrainingItems.build(captioner, counted, tmp_path / "cut", 30, progress=interrupt("Extracting features", 2))
    items = TrainingItems.build(captioner, counted, tmp_path / "cut", 30)
    assert opened == [one.name for one in examples]
    with pytest.raises(KeyboardInterrupt):
        train(items, recipe, progress=interrupt("Training", 5))
    resumed, losses = train(items, recipe, progress=interrupt("Training", 3))  # only three steps are left
    assert losses == whole_losses
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    with pytest.raises(uq.InputError, match="differ in their sample"):
        TrainingItems.build(captioner, examples, tmp_path / "cut", 20)


def test_the_papers_schedule():
    rates = [Recipe().rate(step, 101) for step in (0, 5, 6, 53, 100)]
    assert rates == pytest.approx([1e-3 / 6, 1e-3, 1e-3, (1e-3 + 2e-7) / 2, 2e-7])


def test_the_estimator_looks_both_ways_and_ignores_padding():
    torch.manual_seed(0)
    estimator, image, tokens = Estimator(6, 8, layers=2).eval(), torch.randn(1, 5, 6), torch.randn(1, 4, 8)
    plain = estimator.confidence(image, tokens)
    padded = [torch.cat([x, torch.full_like(x[:, :2], torch.nan)], 1) for x in (image, tokens)]
    masked = estimator.confidence(*padded, *(~x[..., 0].isnan() for x in padded))
    torch.testing.assert_close(masked[:, :4], plain)
    assert abs(estimator.confidence(image, tokens[:, :3])[0, 0] - plain[0, 0]) > 1e-5
    with pytest.raises(uq.InputError, match="takes"):
        estimator(tokens, tokens)


def test_files_that_are_not_this_releases_estimator(tmp_path):
    path = tmp_path / "estimator"
    Estimator(4, 4, layers=1).save(path)
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    for changed, message in ((metadata | {"format_version": "2"}, "version 2"), ({"a": "b"}, "not an estimator")):
        save_file({"x": torch.zeros(1)}, path, changed)
        with pytest.raises(uq.InputError, match=message):
            Estimator.load(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(uq.InputError, match="not a whole"):
        Estimator.load(path)
