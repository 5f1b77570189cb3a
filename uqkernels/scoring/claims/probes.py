"""The segments that test an answer's claims, and the signals that come back from them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from uqkernels.engine import planning
from uqkernels.engine.segments import Reading, Segment
from uqkernels.errors import UnsupportedError
from uqkernels.scoring.claims import questions, signals
from uqkernels.scoring.claims.asking import Asking, Template
from uqkernels.scoring.claims.claim import Claim, Mention
from uqkernels.scoring.claims.grounding import SIGNALS, Grounding
from uqkernels.scoring.claims.in_place import InPlace
from uqkernels.scoring.claims.json_values import JsonValues
from uqkernels.scoring.claims.mentions import is_english
from uqkernels.scoring.claims.questions import QuestionAndAnswer
from uqkernels.scoring.claims.subject import Subject
from uqkernels.text.alignment import sentences, words

_READ = ("number", "quote", "answer", "field")  # the kinds whose text may have been read from the image
_IN_A_SENTENCE = ("object", "attribute", "relation")
_LONGEST_SENTENCE = 300  # characters, for a question that quotes it


class Probes:
    """Run `segments` in any pass that has `grounding.options`, and give their readings to `claims`.

    What is said again has the signals of its first mention: the later ones copy it from the text, and say nothing
    about the image. A repeated JSON value keeps its own signals if they are the more doubtful.
    """

    def __init__(self, subject: Subject, template: Template | None, grounding: Grounding) -> None:
        self._subject, self._grounding, prompt = subject, grounding, subject.prompt
        self._sentences = sentences(subject.aligned.text) if subject.foreign else []
        first: dict[tuple[str, str], Mention] = {}
        self._source = [first.setdefault((own.kind, own.topic), own) if own.topic else own for own in subject.mentions]
        self._tokens = {own: subject.aligned.tokens(own.start, own.stop) for own in subject.mentions}
        pairs = zip(subject.mentions, self._source, strict=True)
        self._distinct = [own for own, source in pairs if own is source or own.kind == "field"]
        self._own_rows = self._read_own_rows() if prompt.image_end else []
        # A recurrent model would have to compute the whole prompt again for each question.
        template = template if prompt.image_end and not prompt.recurrent else None
        asked = {own: self._questions(own) for own in self._distinct} if template is not None else {}
        self.asking = Asking(prompt, template, asked)
        fields = [own for own in subject.mentions if own.kind == "field" and subject.tokenizer is not None]
        self._values = JsonValues(subject.tokenizer, prompt, subject.token_ids, subject.aligned, fields)
        # "It is red" needs the question that it answers.
        leans = "?" in (subject.question or "") and any(own.about == questions.UNNAMED for own in self._distinct)
        anew = subject.foreign and not leans
        self._in_place = InPlace(
            subject, self._distinct, template.ask(questions.CAPTION) if anew and template else None
        )
        self.segments = [*self._own_rows, *self.asking.segments, *self._values.segments, *self._in_place.segments]

    def _read_own_rows(self) -> list[Segment]:
        """Of a name, the last token's row, which has read all of it. Of text that is read from the image, every row."""
        subject = self._subject
        spans = []
        for own in self._distinct:
            tokens = self._tokens[own]
            spans.append(range(tokens[0 if own.kind in _READ else -1], tokens[-1] + 1))
        if subject.cached and not subject.prompt.recurrent:
            resumed = (planning.resume(subject.prompt, subject.token_ids, span) for span in spans)
            return [replace(own, mass_rows=[range(len(own))], state_rows=[len(own) - 1]) for own in resumed]
        if not spans:
            return []
        whole = planning.read(subject.prompt, subject.token_ids[: max(span.stop for span in spans)])
        rows = [range(len(whole.recomputed) + span.start, len(whole.recomputed) + span.stop) for span in spans]
        return [replace(whole, predicting=range(0), targets=(), mass_rows=rows, state_rows=[own[-1] for own in rows])]

    def _is_given(self, mention: Mention) -> bool:
        """Whether the probability of its words is a matter of wording: the model did not pick them for the image.

        So it is with somebody else's text, with a thing that the question named, and with an answer in a sentence.
        """
        subject, text = self._subject, self._subject.aligned.text
        if mention.kind == "field" or subject.foreign:
            return mention.kind != "field"
        if mention.kind == "answer":
            return bool(words(text[mention.stop :])) or len(subject.mentions) > 1 or bool(mention.topic)
        if mention.kind not in ("object", "word") or subject.question is None:
            return False
        forms = (mention.name.rpartition(" ")[2], text[mention.start : mention.stop].rpartition(" ")[2])
        return any(re.search(rf"\b{re.escape(own)}(?:e?s)?\b", subject.question, re.IGNORECASE) for own in forms)

    def _questions(self, mention: Mention) -> list[tuple[str, QuestionAndAnswer]]:
        """Each with the signal that it goes into."""
        subject, said = self._subject, self._subject.aligned.text[mention.start : mention.stop]
        question = subject.question if subject.question and is_english(subject.question) else None
        found = []
        if mention.kind in ("object", "absence"):
            found.append(("check", QuestionAndAnswer(mention.about or questions.check(mention.name), True)))
        elif mention.kind == "answer" and question:
            again = questions.in_any_words if self._is_given(mention) else questions.reworded
            found += (("reask", own) for own in again(question, said))
        elif mention.about:
            found += (("asked", own) for own in questions.among_rivals(said, mention.about, mention.beside, question))
        if subject.foreign and mention.kind in _IN_A_SENTENCE:
            sentence = next(subject.aligned.text[start:stop] for start, stop in self._sentences if mention.start < stop)
            quoted = questions.shows(" ".join(sentence[:_LONGEST_SENTENCE].split()))
            found.append(("sentence", QuestionAndAnswer(quoted, True)))
        return found

    def claims(
        self, readings: Sequence[Reading], values: signals.TokenValues, is_image: Tensor, prompt_states: Tensor | None
    ) -> list[Claim]:
        """The claims with their signals, and no doubt yet. `is_image` is [P], and `prompt_states` [P, hidden]."""
        found = {own: signals.from_tokens(values, self._tokens[own]) for own in self._distinct}
        waiting = iter(readings)
        heat = self._add_own_signals(found, list(islice(waiting, len(self._own_rows))), is_image, prompt_states)
        for more in (
            self.asking.signals(list(islice(waiting, len(self.asking.segments)))),
            self._values.signals(list(islice(waiting, len(self._values.segments))), values.logprob),
            self._in_place.signals(list(waiting)),
            {own: {"given": 1.0} for own in self._distinct if self._is_given(own)},
        ):
            for own, added in more.items():
                found[own].update(added)
        if not all(math.isfinite(value) for own in found.values() for value in own.values()):
            raise UnsupportedError("the model gave NaN or infinity for a claim; float16 may have overflowed")
        text, claims = self._subject.aligned.text, []
        for own, source in zip(self._subject.mentions, self._source, strict=True):
            source = own if own in found and found[own]["surprise"] > found[source]["surprise"] else source
            looks = heat.get(source, [])
            claims.append(
                Claim(
                    text[own.start : own.stop], own.start, own.stop, math.nan, False, own.kind, own.name,
                    dict(found[source]), self._tokens[own], looks, self._image_of(looks),
                )
            )  # fmt: skip
        return claims

    def _image_of(self, heat: Sequence[float]) -> int | None:
        """The image whose tokens are the warmest on average, so that a large image has no advantage."""
        numbers = self._subject.image_numbers
        if not numbers or numbers[-1] == 0 or not any(heat):
            return 0 if numbers and numbers[-1] == 0 else None
        index = torch.tensor(numbers)
        return int((index.bincount(torch.tensor(heat)) / index.bincount()).argmax())

    def _add_own_signals(
        self,
        found: dict[Mention, dict[str, float]],
        readings: Sequence[Reading],
        is_image: Tensor,
        prompt_states: Tensor | None,
    ) -> dict[Mention, list[float]]:
        """Adds the attention and the lens. Returns each claim's heat map."""
        if not readings:
            return {}
        columns = is_image.nonzero()[:, 0]
        mass = torch.cat([reading.mass[..., columns] for reading in readings])
        rows = mass.new_tensor([len(rows) for own in self._own_rows for rows in own.mass_rows])
        mass = mass / rows.view(-1, *[1] * (mass.dim() - 1))
        if prompt_states is None:
            measured, heat = self._grounding.measure_attention(mass)
        else:
            states = torch.cat([reading.states[:, 0] for reading in readings])
            measured, heat = self._grounding.measure(mass, states, prompt_states[columns])
        for own, values in zip(self._distinct, measured.tolist(), strict=True):
            found[own].update(zip(SIGNALS, values, strict=False))
        return dict(zip(self._distinct, heat.tolist(), strict=True))
