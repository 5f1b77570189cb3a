"""The table of `docs/vllm.md`, from the rounds that `vllm_measure.py` has stored."""

from statistics import fmean, geometric_mean

from bench.markdown import table
from bench.timing import load


def _share(rounds: list[dict[str, float]], way: str) -> str:
    """Of stock vLLM's throughput, with the lowest and the highest round."""
    shares = [own["stock"] / own[way] for own in rounds]
    return f"{geometric_mean(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"


def vllm_cost() -> str:
    rows = []
    for clients, rounds in load("vllm")["seconds"].items():
        per_minute = 60 * int(clients) / fmean(own["stock"] for own in rounds)
        rows.append([clients, str(len(rounds)), f"{per_minute:.1f}", _share(rounds, "vauq"), _share(rounds, "claims")])
    return table(["Clients", "Rounds", "Stock vLLM, requests a minute", "With VAUQ", "With claims too"], rows)
