import pytest

from bench.timing import Race


@pytest.fixture
def race(benchmark):
    """Run contestants in interleaved rounds under pytest-benchmark; returns each one's median seconds."""

    def run(contestants, rounds):
        contest = Race(contestants)
        contest.warm_up()
        benchmark.pedantic(contest.round, rounds=rounds)
        benchmark.extra_info["median_seconds"] = contest.medians()
        return contest.medians()

    return run
