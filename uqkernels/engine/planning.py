"""The segments for each job, worked out from columns and token ids alone."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from uqkernels.engine.segments import Segment


@dataclass(frozen=True)
class PromptLayout:
    """Where things lie in the prompt of one cached sequence.

    Attributes:
        length: the prompt's columns, padding included. The answer starts in this column.
        image_end: the column after the last image token; 0 with no image.
        blocks: runs of columns that see each other both ways, as Gemma 3's image tokens do.
        recurrent: the model has layers that carry a state. They keep no keys for a prefix, and a hidden token
            still moves their state, so such a model's segments start from the prompt's first token.
    """

    sequence: int
    length: int
    image_end: int = 0
    padding: frozenset[int] = frozenset()
    blocks: tuple[range, ...] = ()
    recurrent: bool = False

    def segment(self, prefix: int, end: int, tokens: Sequence[int], hidden: Collection[int] = ()) -> Segment:
        """`tokens` after the first `end` columns, of which those from `prefix` on are computed again."""
        hidden = self.padding.union(hidden)
        if self.recurrent:
            first = next(column for column in range(self.length) if column not in self.padding)
            prefix, rows = 0, list(range(first, end))
        else:  # the last of them may have to predict a token, so it is computed even when it is hidden
            rows = [column for column in range(prefix, end) if column not in hidden or column == end - 1]
        return Segment(sequence=self.sequence, prefix=prefix, recomputed=rows, tokens=tokens, start=end, hidden=hidden)


def _predicting_last(segment: Segment, targets: Sequence[int]) -> Segment:
    return replace(segment, predicting=range(len(segment) - len(targets), len(segment)), targets=targets)


def replay(prompt: PromptLayout, answer: Sequence[int], core: Collection[int], exact: bool) -> Segment:
    """Predict each token of `answer` again, with the columns `core` hidden.

    The exact replay recomputes every surviving token that has seen the core. The cached one recomputes only the
    text after the image.
    """
    restart = prompt.image_end
    if exact:
        restart = min(core)
        restart = next((block.start for block in prompt.blocks if restart in block), restart)
    segment = prompt.segment(min(restart, prompt.length - 1), prompt.length, answer[:-1], core)
    return _predicting_last(segment, answer)


def control(prompt: PromptLayout, answer: Sequence[int]) -> Segment:
    """Predict each token of `answer` again with nothing hidden, which must give what generation gave."""
    return _predicting_last(prompt.segment(prompt.length - 1, prompt.length, answer[:-1]), answer)


def read(prompt: PromptLayout, answer: Sequence[int], last_row: bool = True) -> Segment:
    """Feed a given answer after its prompt, and predict each of its tokens but the first.

    The prefill has predicted the first. The last token's row predicts nothing, so it can be left out.
    """
    segment = prompt.segment(prompt.length, prompt.length, answer if last_row else answer[:-1])
    first = len(segment.recomputed)
    return replace(segment, predicting=range(first, first + len(answer) - 1), targets=answer[1:])


def resume(prompt: PromptLayout, answer: Sequence[int], rows: range) -> Segment:
    """Feed some `rows` of an answer whose earlier tokens are in the cache.

    The closing step is this for the last token, which generation chose and never fed.
    """
    column, tokens = prompt.length + rows.start, answer[rows.start : rows.stop]
    return Segment(sequence=prompt.sequence, prefix=column, tokens=tokens, start=column, hidden=prompt.padding)


def branch(prompt: PromptLayout, end: int, question: Sequence[int], answer: Sequence[int]) -> Segment:
    """Put another `question` after the prompt's first `end` columns, and predict each token of `answer`."""
    return _predicting_last(prompt.segment(end, end, [*question, *answer[:-1]]), answer)


def in_passes(segments: Sequence[Segment], max_rows: int) -> Iterator[Sequence[Segment]]:
    """`segments` in order, in groups of at most `max_rows` rows. A longer segment is a group of its own."""
    first, rows = 0, 0
    for index, segment in enumerate(segments):
        if index > first and rows + len(segment) > max_rows:
            yield segments[first:index]
            first, rows = index, 0
        rows += len(segment)
    if segments:
        yield segments[first:]
