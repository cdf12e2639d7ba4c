"""Makes pytest note each outcome at once, reach every file early, resume, and outlive a device fault."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from tkernels.autotune.measuring.workers import device_fault
from tkernels.perf.collect import outcomes
from tkernels.perf.collect.order import in_turns
from tkernels.perf.collect.outcomes import Outcome


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="the file of outcomes")
    parser.addoption("--began", type=float, help="when this run began, so that all its workers select the same tests")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config))


class _Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._path, self._began = config.option.outcomes, config.option.began
        # With xdist the workers collect, and the controller hears of every test, even one that crashed its worker.
        self._worker = getattr(config, "workerinput", {}).get("workerid")
        self._outcomes: dict[str, Outcome] = {}
        self._has_faulted = False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._worker in (None, "gw0"):
            outcomes.append(self._path, *(Outcome(item.nodeid, "selected") for item in items))
        by_function = in_turns(items, lambda item: item.nodeid.partition("[")[0])
        by_name = {item.nodeid: item for item in in_turns(by_function, lambda item: item.path)}
        items[:] = [by_name[name] for name in outcomes.left_to_do(self._path, by_name, self._began)]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            outcome = Outcome(report.nodeid, report.outcome, report.longreprtext)
            outcomes.append(self._path, Outcome(report.nodeid, "selected"), outcome)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._worker is None:
            outcomes.append(self._path, Outcome(nodeid, "started"))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report, error = (yield), call.excinfo and call.excinfo.value
        lacks_package = isinstance(error, ModuleNotFoundError) and "." not in str(error.name)
        if fault := device_fault():  # Launches are asynchronous, so the test itself may not have met it.
            self._has_faulted = True
            report.outcome, report.longrepr = "failed", report.longrepr if report.failed else fault
        elif lacks_package and item.get_closest_marker("ecosystem"):
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, str(error))
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._worker is None:
            self._note(report)
        if self._has_faulted:  # The report is out. Nothing more can run in this process, and xdist starts another.
            os._exit(1)

    def _note(self, report: pytest.TestReport) -> None:
        name, earlier = report.nodeid, self._outcomes.get(report.nodeid)
        if earlier is not None and earlier.state == "failed":  # The first failure names the cause.
            return
        if not report.passed or report.when == "call":
            self._outcomes[name] = Outcome(name, report.outcome, report.longreprtext)
        # A test has passed only once its fixtures have let go.
        if name in self._outcomes and (report.failed or report.when == "teardown"):
            outcomes.append(self._path, self._outcomes[name])
