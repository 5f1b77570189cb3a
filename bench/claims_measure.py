"""The runs behind docs/claims-results.md: texts about COCO's photographs, with their claims.

    python -m bench.claims_measure DATA WORK STAGE ... [--photos DEVELOPMENT TEST]

Each stage keeps its claims and their signals under WORK, and resumes. `bench/claims_figures.py` turns them into
figures, so other weights can be tried without the model. "descriptions" needs `bench/claims_texts.py` first.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

import uqkernels as uq
from bench.claims_data import LARGER, ROWS, SMALL, Row, chosen_photos, command_line, fill
from bench.claims_planted import Statements
from bench.claims_texts import BATCH, PROMPT, TOKENS
from bench.claims_truth import Truth
from uqkernels.engine.capture_spec import CaptureSpec
from uqkernels.evaluation.datasets.data import DataSet
from uqkernels.evaluation.datasets.items import Item
from uqkernels.evaluation.datasets.labels import is_correct
from uqkernels.files.images import read_image
from uqkernels.hf.fuse.linear import few_row_products
from uqkernels.hf.models.anatomy import examine
from uqkernels.hf.models.features import FeatureStore
from uqkernels.hf.models.loading import LoadedModel, load
from uqkernels.hf.models.template import question_template
from uqkernels.hf.observe import tracing
from uqkernels.hf.passes.engine import TransformersEngine
from uqkernels.scoring.claims import rivals
from uqkernels.scoring.claims.doubt import DEFAULT
from uqkernels.scoring.claims.in_place import InPlace
from uqkernels.scoring.claims.mentions import find_mentions
from uqkernels.scoring.claims.questions import CAPTION
from uqkernels.scoring.claims.subject import Subject
from uqkernels.scoring.foreign import Checker
from uqkernels.scoring.second_look import is_borderline, look_again
from uqkernels.text.alignment import align

CACHED = uq.VAUQConfig(replay="cached")


def _claims(answer: uq.Answer, attention: bool = False) -> list[Row]:
    return [claim.to_json(attention) for claim in answer.claims or ()]


def _row(name: str, image: str, answer: uq.Answer) -> Row:
    return {"id": name, "image": image, **answer.to_json(), "claims": _claims(answer, attention=True)}


class Stages:
    def __init__(self, loaded: LoadedModel, data: Path, work: Path, photos: list[str]) -> None:
        self._loaded, self._data, self._work, self._photos = loaded, data, work, photos

    def _inputs(self, photos: Sequence[str], questions: Sequence[str]) -> dict:
        return self._loaded.prompts([[read_image(self._data / "images" / name)] for name in photos], questions)

    def _generate(self, photos: Sequence[str], questions: Sequence[str], tokens: int) -> list[uq.Answer]:
        with few_row_products(self._loaded.model):
            return uq.generate(
                self._loaded.model, self._inputs(photos, questions), CACHED, processor=self._loaded.processor,
                claims=True, max_new_tokens=tokens, do_sample=False,
            )  # fmt: skip

    def descriptions(self) -> None:
        written, loaded = {row["id"]: row for row in ROWS.read(self._work / f"{SMALL}-texts.jsonl")}, self._loaded

        def compute(names: Sequence[str]) -> list[Row]:
            ids, inputs = [written[name]["token_ids"] for name in names], self._inputs(names, [PROMPT] * len(names))
            answers = uq.score(loaded.model, inputs, ids, CACHED, processor=loaded.processor, claims=True)
            return list(map(_row, names, names, answers))

        fill(self._work / f"{SMALL}.jsonl", [name for name in self._photos if name in written], compute)

    def second_look(self) -> None:
        """Only for the mentions of COCO's categories, since no other has a label."""
        rows, truth = {row["id"]: row for row in ROWS.read(self._work / f"{SMALL}.jsonl")}, Truth(self._data)

        def compute(names: Sequence[str]) -> list[Row]:
            row, photo = rows[names[0]], read_image(self._data / "images" / names[0])
            labelled = {one.claim["start"] for one in truth.named(row) if one.claim}
            stored = {name: row[name] for name in uq.Answer.__dataclass_fields__ if name in row}
            objects = [DEFAULT.judge(uq.Claim(**own)) for own in row["claims"] if own["kind"] == "object"]
            answer = uq.Answer(**stored | {"claims": objects})
            answer = look_again(self._loaded, [photo], answer, lambda x: x.start in labelled and is_borderline(x))
            odds = [[x.start, x.signals["second_look"]] for x in answer.claims if "second_look" in x.signals]
            return [{"id": names[0], "image": names[0], "odds": odds}]

        fill(self._work / "second-look.jsonl", [name for name in self._photos if name in rows], compute)

    def larger(self) -> None:
        def compute(names: Sequence[str]) -> list[Row]:
            return list(map(_row, names, names, self._generate(names, [PROMPT] * len(names), TOKENS)))

        fill(self._work / f"{LARGER}.jsonl", self._photos, compute, BATCH)

    def captions(self) -> None:
        checker, statements = Checker(self._loaded), Statements(self._data)

        def compute(names: Sequence[str]) -> list[Row]:
            rows, photo = statements.of(names[0]), read_image(self._data / "images" / names[0])
            texts = list(dict.fromkeys(row["text"] for row in rows))
            _, answers = checker.check([photo], texts)
            claims = dict(zip(texts, map(_claims, answers), strict=True))
            return [{"id": names[0], "image": names[0], "texts": [x | {"claims": claims[x["text"]]} for x in rows]}]

        fill(self._work / "captions.jsonl", self._photos, compute)

    def control(self) -> None:
        """Each planted word's odds among its rivals with the image hidden. Which image that is does not matter."""
        loaded, anatomy = self._loaded, examine(self._loaded.model)
        inputs = self._inputs(self._photos[:1], [CAPTION])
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

        fill(self._work / "control.jsonl", self._photos, compute)

    def _questions(self) -> dict[str, Item]:
        sets = (DataSet(str(self._data / f"{name}.jsonl")) for name in ("objects", "aokvqa"))
        return {item.id: item for own in sets for item in own if item.images[0].name in self._photos}

    def short(self) -> None:
        items = self._questions()

        def compute(names: Sequence[str]) -> list[Row]:
            asked, photos = [items[name] for name in names], [items[name].images[0].name for name in names]
            return [
                _row(item.id, photo, own)
                | {"kind": item.columns.get("kind", "choice"), "correct": is_correct(item, own.text, None)}
                for item, photo, own in zip(
                    asked, photos, self._generate(photos, [x.prompt() for x in asked], 16), strict=True
                )
            ]

        fill(self._work / "short-answers.jsonl", list(items), compute, BATCH)

    def sentences(self) -> None:
        """The model answers each short question in a word, and that answer is scored again as a whole sentence."""
        loaded, items = self._loaded, self._questions()

        def compute(names: Sequence[str]) -> list[Row]:
            asked, photos = [items[name] for name in names], [items[name].images[0].name for name in names]
            inputs = self._inputs(photos, [item.prompt() for item in asked])
            said = loaded.model.generate(**inputs, max_new_tokens=4, do_sample=False)[:, inputs["input_ids"].shape[1] :]
            short = [text.strip() for text in loaded.tokenizer.batch_decode(said, skip_special_tokens=True)]
            questions = [re.sub(r"\sAnswer .*", "", item.prompt()) for item in asked]
            ids = list(map(loaded.answer_ids, questions, map(_as_sentence, asked, short)))
            inputs = self._inputs(photos, questions)
            answers = uq.score(loaded.model, inputs, ids, CACHED, processor=loaded.processor, claims=True)
            return [
                _row(item.id, photo, answer)
                | {"kind": item.columns.get("kind", "choice"), "short": text, "correct": is_correct(item, text, None)}
                for item, photo, text, answer in zip(asked, photos, short, answers, strict=True)
            ]

        fill(self._work / "sentences.jsonl", list(items), compute, BATCH)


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
    args = parser.parse_args()
    for stage in args.stages:
        model = load(f"HuggingFaceTB/{LARGER if stage == 'larger' else SMALL}", device="cpu")
        with torch.no_grad(), FeatureStore(args.work / "features").attach(model.model):
            getattr(Stages(model, args.data, args.work, chosen_photos(args)), stage)()
