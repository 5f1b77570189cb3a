import pytest

from bench.speed import limits
from bench.timing import Race
from uqkernels.hf.models.loading import load


@pytest.fixture
def race(benchmark):
    """Run contestants in interleaved rounds under pytest-benchmark; returns each one's seconds in every round."""

    def run(contestants, rounds):
        contest = Race(contestants)
        contest.warm_up()
        benchmark.pedantic(contest.round, rounds=rounds)
        benchmark.extra_info["median_seconds"] = contest.medians()
        return contest.times

    return run


@pytest.fixture(scope="session")
def hardware():
    return limits.measure()


@pytest.fixture(scope="session")
def fused():
    """The real SmolVLM-256M, as the commands load it."""
    return load(device="cpu")


@pytest.fixture(scope="session")
def unfused():
    return load(device="cpu", fuse=False)
