"""The runs behind docs/claims-results.md. README.md beside this file has the commands.

Each stage keeps its claims and their signals under WORK, and resumes. `figures.py` turns them into figures, so other
weights can be tried without the model.
"""

import json
import random
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

import uqkernels as uq
from bench.claims import labelled
from bench.claims.data import FIELDS, LARGER, PROMPT, SEED, SMALL, Row, command_line, fill, read, split, stored
from bench.claims.planted import Statements
from bench.claims.truth import Truth
from uqkernels.api.generating import start_scoring
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.evaluation.analysis.unlabelled_fitting import MOST_PHOTOS, TOKENS, on_another_photo
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.labels import is_correct
from uqkernels.evaluation.datasets.values import same_value
from uqkernels.files.images import read_image
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe import tracing
from uqkernels.hf.passes.engine import TransformersEngine
from uqkernels.scoring.claims import rivals
from uqkernels.scoring.claims.in_place import InPlace
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.scoring.claims.questions import CAPTION
from uqkernels.scoring.claims.subject import Subject
from uqkernels.scoring.fields.shape import DOCUMENT_RESOLUTION, Shape
from uqkernels.scoring.foreign import Checker
from uqkernels.scoring.second_look import is_borderline, look_again
from uqkernels.text.alignment import align

CACHED, BATCH = uq.VAUQConfig(replay="cached"), 16


def _claims(answer: uq.Answer, attention: bool = False) -> list[Row]:
    return [claim.to_json(attention) for claim in answer.claims or ()]


def _row(name: str, image: str, answer: uq.Answer) -> Row:
    return {"id": name, "image": image, **answer.to_json(), "claims": _claims(answer, attention=True)}


class Stages:
    """`count` is the number of photos or receipts that each stage goes through."""

    def __init__(self, loaded: LoadedModel, data: Path, work: Path, count: int | None) -> None:
        self._loaded, self._data, self._work, self._count = loaded, data, work, count
        self._name, (self._development, self._test) = Path(loaded.model.name_or_path).name, split(data)

    def _photo(self, name: str) -> Image.Image:
        return read_image(self._data / "images" / name)

    def _inputs(self, photos: Sequence[str], questions: Sequence[str]) -> dict:
        return self._loaded.prompts([[self._photo(name)] for name in photos], questions)

    def _generate(self, inputs: dict, tokens: int, **options: Any) -> list[uq.Answer]:
        model, processor = self._loaded.model, self._loaded.processor
        options |= {"claims": True, "max_new_tokens": tokens, "do_sample": False}
        return uq.generate(model, inputs, CACHED, processor=processor, **options)

    def _describe(self, photos: Sequence[str]) -> None:
        def compute(names: Sequence[str]) -> list[Row]:
            return list(map(_row, names, names, self._generate(self._inputs(names, [PROMPT] * len(names)), TOKENS)))

        fill(self._work / f"{self._name}.jsonl", photos, compute, BATCH)

    def descriptions(self) -> None:
        self._describe(
            list(dict.fromkeys([*(labelled.labels() if self._name == SMALL else ()), *self._test[: self._count]]))
        )

    def swapped(self) -> None:
        """What `fit --no-labels` scores. The default anchors come from the development photos."""
        photos = (self._development if self._name == SMALL else self._test)[: self._count or MOST_PHOTOS]
        self._describe(photos)
        rows = {row["id"]: row | {"question": PROMPT} for row in stored(self._work, self._name)}

        def compute(names: Sequence[str]) -> list[Row]:
            row, other = rows[names[0]], photos[photos.index(names[0]) - len(photos) // 2]
            claims = on_another_photo(self._loaded, CACHED, row, self._photo(other))
            return [{"id": names[0], "image": other, "claims": claims}]

        fill(self._work / f"{self._name}-swapped.jsonl", photos, compute)

    def second_look(self) -> None:
        """Only for the mentions of COCO's categories, since no other has a label."""
        rows, truth = {row["id"]: row for row in stored(self._work, SMALL)}, Truth(self._data)

        def compute(names: Sequence[str]) -> list[Row]:
            row = rows[names[0]]
            starts = {one.claim["start"] for one in truth.named(row) if one.claim}
            fields = {name: row[name] for name in uq.Answer.__dataclass_fields__ if name in row}
            answer = uq.Answer(**fields | {"claims": [uq.Claim(**own) for own in row["claims"]]})
            photos = [self._photo(names[0])]
            answer = look_again(self._loaded, photos, answer, lambda x: x.start in starts and is_borderline(x))
            odds = [[x.start, x.signals["second_look"]] for x in answer.claims if "second_look" in x.signals]
            return [{"id": names[0], "image": names[0], "odds": odds}]

        fill(self._work / "second-look.jsonl", [name for name in self._test if name in rows], compute)

    def receipts(self) -> None:
        """Each is read as `ask --fields --second-look` would, but with room for only 160 tokens."""
        rows, loaded = read(self._data / "receipt_fields.jsonl"), replace(self._loaded, resolution=DOCUMENT_RESOLUTION)
        random.Random(SEED).shuffle(rows)
        receipts = {row["id"]: row | {"place": place} for place, row in enumerate(rows[: self._count])}

        def labelled_row(receipt: Row, answer: uq.Answer) -> Row:
            """The receipts are Malaysian, so the day comes first."""
            said = {name: "" if x.text == '""' else json.loads(f'"{x.text}"') for name, x in answer.fields.items()}
            wrong = {name: not same_value(x, receipt["fields"][name], date_order="dmy") for name, x in said.items()}
            return {name: receipt[name] for name in ("id", "image", "place")} | {
                "claims": _claims(answer),
                "wrong": wrong,
            }

        def compute(names: Sequence[str]) -> list[Row]:
            images = [[read_image(self._data / receipts[name]["image"])] for name in names]
            inputs = loaded.prompts(images, [Shape.of(FIELDS).question()] * len(names))
            answers = map(look_again, [loaded] * len(names), images, self._generate(inputs, 160, fields=FIELDS))
            return list(map(labelled_row, map(receipts.get, names), answers))

        fill(self._work / "receipts.jsonl", list(receipts), compute, 2)

    def cost(self) -> None:
        """The core-seconds to write 96 tokens, vision tower included, and then to score them with their claims."""
        loaded, options = self._loaded, {"max_new_tokens": 96, "min_new_tokens": 96, "do_sample": False}
        photos = {path.name: path for path in sorted((Path(__file__).parents[2] / "examples/photos").glob("*.png"))}
        self._generate(self._inputs(self._test[:1], [PROMPT]), 16)  # loads the tagger

        def compute(names: Sequence[str]) -> list[Row]:
            inputs, start = loaded.prompts([[read_image(photos[names[0]])]], [PROMPT]), time.process_time()
            finish = start_scoring(loaded.model, inputs, CACHED, None, loaded.processor, True, options)
            middle, _, end = time.process_time(), finish(), time.process_time()
            return [{"id": names[0], "image": names[0], "generating": middle - start, "scoring": end - middle}]

        fill(self._work / "cost.jsonl", list(photos), compute)

    def _with_pairs(self) -> list[str]:
        paired = {Path(row["image"]).name for row in read(self._data / "pairs.jsonl")}
        return [name for name in self._test if name in paired][: self._count]

    def captions(self) -> None:
        checker, statements = Checker(self._loaded), Statements(self._data)

        def compute(names: Sequence[str]) -> list[Row]:
            rows, photo = statements.of(names[0]), self._photo(names[0])
            texts = list(dict.fromkeys(row["text"] for row in rows))
            _, answers = checker.check([photo], texts)
            claims = dict(zip(texts, map(_claims, answers), strict=True))
            return [{"id": names[0], "image": names[0], "texts": [x | {"claims": claims[x["text"]]} for x in rows]}]

        fill(self._work / "captions.jsonl", self._with_pairs(), compute)

    def control(self) -> None:
        """Each planted word's odds among its rivals with the image hidden. Which image that is does not matter."""
        loaded, anatomy = self._loaded, examine(self._loaded.model)
        inputs = self._inputs(self._test[:1], [CAPTION])
        prompt = tracing.record_prompts(loaded.model, anatomy, inputs, CaptureSpec(())).prompt
        blind = replace(prompt.layouts[0], padding=frozenset(prompt.is_image[0].nonzero()[:, 0].tolist()))
        engine, question = (
            TransformersEngine(anatomy, prompt),
            question_template(anatomy, loaded.processor).ask(CAPTION),
        )
        statements = Statements(self._data)

        def odds(row: Row) -> float | None:
            aligned = align(loaded.tokenizer, ids := loaded.answer_ids(CAPTION, row["text"])).strip()
            own = [x for x in find_mentions(aligned.text, short=False) if x.start == row["at"] and x.kind != "object"]
            place = InPlace(Subject(blind, ids, aligned, own, False, loaded.tokenizer), own, question)
            return next((x["rivals"] for x in place.signals(engine.run(place.segments)).values()), None)

        def compute(names: Sequence[str]) -> list[Row]:
            rows = [row for row in statements.of(names[0]) if row["set"] == "action"]
            return [{"id": names[0], "image": names[0], "odds": {row["text"]: odds(row) for row in rows}}]

        fill(self._work / "control.jsonl", self._with_pairs(), compute)

    def short(self) -> None:
        """The model answers each question in a word, and that answer is scored again as a whole sentence."""
        loaded, sets = self._loaded, (DataSet(str(self._data / f"{name}.jsonl")) for name in ("objects", "aokvqa"))
        items = {item.id: item for own in sets for item in own if item.images[0].name in self._test[: self._count]}

        def compute(names: Sequence[str]) -> list[Row]:
            asked, photos = [items[name] for name in names], [items[name].images[0].name for name in names]
            short = self._generate(self._inputs(photos, [item.prompt() for item in asked]), 8)
            questions = [re.sub(r"\sAnswer .*", "", item.prompt()) for item in asked]
            ids = list(map(loaded.answer_ids, questions, map(_as_sentence, asked, (own.text for own in short))))
            inputs = self._inputs(photos, questions)
            long = uq.score(loaded.model, inputs, ids, CACHED, processor=loaded.processor, claims=True)
            return [
                {"id": item.id, "image": photo, "correct": is_correct(item, word.text, None)}
                | {"word": word.to_json(), "sentence": sentence.to_json()}
                for item, photo, word, sentence in zip(asked, photos, short, long, strict=True)
            ]

        fill(self._work / "short-answers.jsonl", list(items), compute, BATCH)


def _as_sentence(item: Item, short: str) -> str:
    if asked := re.match(r"Is there (an?) (.*) in the image", item.question):
        is_yes = short.lower().startswith("yes")
        return (
            f"Yes, there is {asked[1]} {asked[2]} in the image." if is_yes else f"There is no {asked[2]} in the image."
        )
    if (asked := re.match(r"How many (.*) are in the image", item.question)) and (count := re.match(r"\d+", short)):
        word = rivals.COUNT.senses[int(count[0])][0] if int(count[0]) < len(rivals.COUNT.senses) else count[0]
        return f"There {'is' if word == 'one' else 'are'} {word} {asked[1].removesuffix('s' * (word == 'one'))}."
    letter = re.search(r"\b[A-D]\b", short)
    return f"The answer is {item.choices['ABCD'.index(letter[0])]}." if letter and item.choices else short


if __name__ == "__main__":
    parser = command_line(__doc__)
    parser.add_argument("stages", nargs="+", choices=[name for name in vars(Stages) if name[0] != "_"])
    parser.add_argument("--count", type=int, help="how many photos or receipts; all by default")
    parser.add_argument("--larger", action="store_true", help=f"run {LARGER}")
    args = parser.parse_args()
    model = load(f"HuggingFaceTB/{LARGER if args.larger else SMALL}", device="cpu")
    with torch.no_grad(), FeatureStore(args.work / "features").attach(model.model):
        for stage in args.stages:
            getattr(Stages(model, args.data, args.work, args.count), stage)()
