"""A pytest plugin that prints each failure at once. pytest prints them at the end, which a time limit may cut off."""

import os
import sys
from typing import Any


def pytest_runtest_logreport(report: Any) -> None:
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", file=sys.__stdout__, flush=True)
