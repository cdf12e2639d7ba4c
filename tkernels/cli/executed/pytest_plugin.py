"""`run --execute` copies this file into the folder of the run, and has pytest load it from there.

It does not import tkernels, because that imports torch, and a conftest.py may set variables before it does so.
"""

import json
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: Any, call: Any) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and call.excinfo is not None and getattr(call.excinfo.value, "tkernels_left_out", False):
        path, line, _ = item.location
        report.outcome = "skipped"
        report.longrepr = (path, (line or 0) + 1, f"Skipped: tkernels left it out: {call.excinfo.value}")

    if report.when == "call" or (report.when == "setup" and report.skipped):
        with Path(__file__).with_name(f"{os.getpid()}.tests").open("a", encoding="utf-8") as file:
            print(json.dumps([item.nodeid, report.skipped and not hasattr(report, "wasxfail")]), file=file)
