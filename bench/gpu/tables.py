"""The table of `host.py`'s results, for `bench/report.py`."""

import json

from bench.markdown import table
from bench.timing import RESULTS

_TARGET = 1.03


def gpu_host() -> str:
    found, rows = json.loads((RESULTS / "gpu_host.json").read_text()), []
    for dtype, kernels in (
        ("bfloat16", "flash attention in unwatched layers"),
        ("float32", "our kernels in all layers"),
    ):
        observed, unobserved = (found[dtype][f"{name}_over_sdpa"] for name in ("observed", "unobserved"))
        ratios = ["{median:.2f}x ({low:.2f} to {high:.2f})".format(**own) for own in (observed, unobserved)]
        verdict = "met" if observed["high"] <= _TARGET else "**missed**"
        step = f"{found[dtype]['seconds']['sdpa'] * 1e3:.0f}"
        rows.append([f"{dtype}, with {kernels}", step, *ratios, f"{_TARGET}x: {verdict}"])
    return table(["A decode step", "`sdpa`, ms", "Observed", "Unobserved", "Target, observed"], rows)
