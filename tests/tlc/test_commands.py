"""The commands, as a user runs them, on tiny models saved to folders."""

import json
import os
import re
import shlex

import pytest
import torch
import transformers as hf

from tests.support import captioners, tiny
from tests.tlc.test_evaluation import SVO
from uqkernels.cli import main
from uqkernels.hf.branches import given_captions
from uqkernels.hf.models.captioner import Captioner, MatchingHead

SEARCH = "--beams 4 --max-new-tokens 5"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tlc")
    for family in ("blip", "blip_itm", "florence2", "git", "vit_gpt2"):
        captioners.save(family, folder / family)
    tiny.save_llava(folder / "llava")
    (folder / "images").mkdir()
    for seed in range(3):
        captioners.photo(seed).save(folder / "images" / f"{seed}.png")
    texts = ["a dog on a bed", "the cat with a kite"]
    coco = {
        "images": [{"id": 10 + seed, "file_name": f"{seed}.png"} for seed in range(3)],
        "annotations": [{"image_id": 10 + seed, "caption": text} for seed in range(3) for text in texts],
    }
    (folder / "captions.json").write_text(json.dumps(coco))
    (folder / "words.txt").write_text("\n".join(word for word in captioners.tokenizer().get_vocab() if word.isalnum()))
    pairs = [
        {"image": "images/0.png", "kind": kind, "caption": texts[a], "negative_caption": texts[b]}
        for kind, a, b in (("there", 0, 1), ("[back]", 1, 0), ("tie", 0, 0))
    ]
    (folder / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(command, status=0):
        capsys.readouterr()
        assert main(shlex.split(command)) == status, capsys.readouterr().err
        out, err = capsys.readouterr()
        if status:
            assert not out and err.splitlines()[-1].startswith("uqkernels:")
            return err
        return json.loads(out) if "--json" in command else out

    return run


@pytest.mark.smoke
@pytest.mark.parametrize("model", ["blip", "florence2", "git", "vit_gpt2", "llava"])
def test_caption_gives_the_stock_top_beam_when_nothing_is_rejected(run, model):
    captioners.skip_if_refused(model)
    record = run(f"caption images/0.png --model {model} --device cpu {SEARCH} --threshold 0 --json")
    captioner = Captioner.load(model, device="cpu")
    stock = captioner.model.generate(
        **captioner.inputs([captioners.photo(0)]), num_beams=4, max_new_tokens=5, length_penalty=0.0
    )
    assert record["token_ids"] == stock[0, -len(record["token_ids"]) :].tolist()
    assert (record["index"], record["accepted"], record["rejected"]) == (0, True, [])


def test_caption_names_the_word_behind_each_rejection(run):
    command = f"caption images/0.png --model blip {SEARCH} --concepts words.txt --threshold 2"
    record, shown = run(f"{command} --json"), run(command)
    assert [beam["index"] for beam in record["rejected"]] == [0, 1, 2, 3]
    span = record["rejected"][3]["spans"][0]
    assert shown.startswith(record["caption"]) and "no beam passes" in shown
    assert f"4     {span['text']} {span['confidence']:.3g}" in shown
    assert run(f"{command} --abstain --json")["caption"] is None
    assert run(f"{command} --abstain").startswith("No caption")


def test_sentences_are_greedy_until_an_object_is_rejected(run, folder):
    command = "caption images/0.png --model llava --sentences --max-new-tokens 24"
    captioner = Captioner.load("llava", "Describe this image in detail.", device="cpu")
    stock = captioner.model.generate(**captioner.inputs([captioners.photo(0)]), max_new_tokens=24)
    record = run(f"{command} --threshold 0 --json")
    assert record["token_ids"] == stock[0, -len(record["token_ids"]) :].tolist() and record["accepted"]

    word = re.search(r"[^\W_]+", record["sentences"][0]["caption"])[0]
    (folder / "first.txt").write_text(word)
    strict = f"{command} --confidence softmax --concepts first.txt --no-noun-filter --threshold 2"
    redrafted = run(f"{strict} --json")["sentences"][0]
    assert redrafted["index"] > 0 and redrafted["rejected"][0]["spans"][0]["text"] == word
    assert re.search(rf"^1 +{word} ", run(strict), re.MULTILINE)
    assert "It stops early" in run(f"{strict} --drafts 1")
    assert run(f"{strict} --drafts 1 --abstain").startswith("No description")

    run(f"{command} --out long.jsonl")
    assert run(f"{command} --out long.jsonl --json")["added"] == 0
    assert "another --drafts" in run(f"{command} --out long.jsonl --drafts 2", status=2)


def test_doubt_in_caption_and_in_the_threshold_fit(run, folder, monkeypatch):
    def beams(prompts, *args, **kwargs):
        texts = ["an owl sits by an old cat and a dog", "it is all so very big"]
        return given_captions.force(prompts, [[tiny.tokenizer()(text).input_ids for text in texts]])

    monkeypatch.setattr("uqkernels.hf.branches.beams.search", beams)
    record = run("caption images/0.png --model llava --confidence doubt --threshold 1.1 --json")
    assert [span["concept"] for span in record["rejected"][0]["spans"]] == ["owl", "cat", "dog"]
    assert record["caption"] == "it is all so very big"
    (folder / "cat.json").write_text(json.dumps({"0.png": ["cat"]}))
    fit = run("tlc threshold images/0.png --truth cat.json --model llava --confidence doubt --json")
    assert (fit["mentions"], fit["correct"]) == (2, 1)  # the owl is not among COCO's objects


def test_chair_keeps_the_published_rule_by_default(run, folder):
    (folder / "orange.jsonl").write_text(json.dumps({"image_id": 1, "caption": "an orange cat in a remote area"}))
    (folder / "orange.json").write_text(json.dumps({"1": ["cat"]}))
    command = "chair orange.jsonl --truth orange.json --json"
    assert run(command)["chair_i"] == pytest.approx(200 / 3)
    assert run(f"{command} --nouns-only")["chair_i"] == 0


def test_train_fit_caption_and_measure(run, folder):
    trained = run("tlc train captions.json --model blip --out l.safetensors --items 20 --epochs 4 --width 8 --json")
    assert (trained["items"], trained["steps"]) == (20, 1)
    learned = f"{SEARCH} --estimator l.safetensors --concepts words.txt"
    assert "other weights" in run(f"caption images/0.png --model git {learned} --threshold 0", status=2)

    run(f"caption images/0.png --model blip {learned} --threshold 0 --out out.jsonl")
    assert run(f"caption images --model blip {learned} --threshold 0 --out out.jsonl --json")["added"] == 2
    assert "another --threshold" in run(f"caption images --model blip {learned} --threshold 1 --out out.jsonl", 2)
    records = [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]
    # Everything is there but the most confident word, so no threshold is precise enough.
    spans = [(span["confidence"], one["image"], span["concept"]) for one in records for span in one["spans"]]
    _, *absent = max(spans)
    there = [[image, concept] != absent for _, image, concept in spans]
    truth = {one["image"]: [c for _, i, c in spans if i == one["image"] and [i, c] != absent] for one in records}
    (folder / "truth.json").write_text(json.dumps(truth))

    fit = run(f"tlc threshold images --truth truth.json --model blip {learned} --json")
    assert (fit["reached"], fit["mentions"], fit["correct"]) == (False, len(there), sum(there))
    assert "No threshold reaches" in run(f"tlc threshold images --truth truth.json --model blip {learned}")
    measured = run("chair out.jsonl --truth truth.json --synonyms words.txt --training captions.json --json")
    assert measured["chair_s"] == pytest.approx(100 / 3)
    assert measured["chair_i"] == pytest.approx(100 * there.count(False) / len(there))
    assert measured["novel"] == 100


@pytest.mark.parametrize("model", ["blip", "florence2", "llava --blank", "llava --check", "blip_itm --itm"])
def test_match_counts_one_of_two_orders_and_no_tie(run, model):
    kinds = run(f"match pairs.jsonl --model {model} --json")["kinds"]
    assert kinds["there"]["accuracy"] + kinds["[back]"]["accuracy"] == 100
    assert kinds["tie"]["accuracy"] == 0


def test_match_svo_probes_by_the_verb(run, folder):
    pytest.importorskip("lemminflect")
    (folder / "svo.csv").write_text(SVO.replace("|", ","))
    verb = []
    for seed in range(2):
        sentence = captioners.tokenizer()("a cat sitting", return_tensors="pt").input_ids
        pixels = hf.AutoImageProcessor.from_pretrained("blip")(captioners.photo(seed), return_tensors="pt")
        p = captioners.build("blip", "eager")(pixels.pixel_values, sentence).logits[0].softmax(-1)
        verb.append(min(p[2, sentence[0, 3]], p[3, sentence[0, 4]]))
    assert run("match svo.csv --model blip --json")["accuracy"] == 100 * (verb[0] > verb[1])
    assert "Skipped, image missing: 1" in run("match svo.csv --model blip")


def test_the_matching_head_is_the_stock_models(run):
    head, captions = MatchingHead.load("blip_itm", device="cpu"), ["a dog", "the cat on a bed"]
    for caption, score in zip(captions, head.score(captioners.photo(0), captions), strict=True):
        with torch.no_grad():
            stock = head.model(**head.processor(images=captioners.photo(0), text=caption, return_tensors="pt"))
        assert score == pytest.approx(float(stock.itm_score.softmax(-1)[0, 1]), abs=1e-5)
    command = f"caption images/0.png --model blip {SEARCH} --json"
    beams = [beam["caption"] for beam in run(f"{command} --concepts words.txt --threshold 2")["rejected"]]
    scores = head.score(captioners.photo(0), beams)
    assert run(f"{command} --itm blip_itm")["caption"] == beams[scores.index(max(scores))]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("caption nowhere.png", "no image at"),
        ("caption words.txt", "not an image"),
        ("caption images", "need --out"),
        ("caption images/0.png --confidence logit", "no default threshold"),
        ("caption images/0.png --out captions.json", "name another file"),
        ("caption images/0.png --model git --prompt hello", "takes no prompt"),
        ("caption images/0.png --sentences --beams 3", "use --drafts"),
        ("caption images/0.png --drafts 3", "needs --sentences"),
        ("caption images/0.png --sentences --itm blip_itm", "--itm does not apply"),
        ("caption images/0.png --confidence doubt --concepts words.txt", "--concepts does not apply"),
        ("caption images/0.png --sentences --model florence2", "cross-attention"),
        ("match pairs.jsonl --check --confidence logit", "--confidence does not apply"),
        ("match pairs.jsonl --check --model florence2", "cross-attention"),
        ("match pairs.jsonl --model blip --itm", "no image-text matching head"),
        ("match pairs.jsonl --images elsewhere", "line 1: there is no image"),
        ("tlc train captions.json --out words.txt", "not a whole safetensors"),
        ("tlc train captions.json --out x --width 30", "multiple"),
        ("tlc threshold images --truth captions.json --precision 99", "fraction"),
        ("chair pairs.jsonl --truth nothing.json", "no file at"),
    ],
)
def test_mistakes_get_one_line_and_lose_nothing(run, command, message):
    before = {name: os.path.getsize(name) for name in os.listdir()}
    assert message in run(command, status=2)
    assert before == {name: os.path.getsize(name) for name in os.listdir()}
