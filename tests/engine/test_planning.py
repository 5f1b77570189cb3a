from dataclasses import replace

from uqkernels.engine import planning
from uqkernels.engine.planning import PromptLayout

# Two columns of padding, one of text, an image in columns 3 to 7, and two more of text.
PROMPT = PromptLayout(sequence=4, length=10, image_end=8, padding=frozenset({0, 1}))
ANSWER, CORE = [21, 22, 23], [5, 7]


def test_exact_replay_recomputes_what_survives_after_the_first_core_token():
    segment = planning.replay(PROMPT, ANSWER, CORE, exact=True)
    assert (segment.sequence, segment.prefix, segment.columns) == (4, 5, [6, 8, 9, 10, 11])
    assert (segment.hidden, segment.predicting, segment.targets) == ({0, 1, 5, 7}, range(2, 5), ANSWER)


def test_cached_replay_starts_after_the_image():
    segment = planning.replay(PROMPT, ANSWER, CORE, exact=False)
    assert (segment.prefix, segment.columns, segment.predicting) == (8, [8, 9, 10, 11], range(1, 4))


def test_a_block_that_sees_ahead_is_recomputed_whole():
    segment = planning.replay(replace(PROMPT, blocks=(range(3, 8),)), ANSWER, CORE, exact=True)
    assert (segment.prefix, segment.recomputed) == (3, [3, 4, 6, 8, 9])


def test_a_recurrent_model_recomputes_hidden_tokens_too_but_no_padding():
    segment = planning.replay(replace(PROMPT, recurrent=True), ANSWER, CORE, exact=True)
    assert (segment.prefix, segment.columns) == (0, list(range(2, 12)))


def test_a_branch_takes_the_columns_of_the_text_that_it_replaces():
    segment = planning.branch(PROMPT, 8, [31, 32, 33], [41, 42])
    assert (segment.prefix, segment.tokens, segment.columns) == (8, [31, 32, 33, 41], [8, 9, 10, 11])
    assert (segment.predicting, segment.targets) == (range(2, 4), [41, 42])


def test_passes_keep_the_order_and_the_cap():
    segments = [planning.read(PROMPT, [7] * size) for size in (3, 2, 9, 1, 4, 1)]
    assert [list(map(len, group)) for group in planning.in_passes(segments, 5)] == [[3, 2], [9], [1, 4], [1]]
    assert not list(planning.in_passes([], 5))
