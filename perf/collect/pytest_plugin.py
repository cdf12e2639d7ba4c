"""The pytest plugin of a collection's test stage.

It writes each test's outcome to the file at once, and leaves out the tests that passed in an earlier run. It orders
the rest so that every test file is reached early. After a device fault, it ends the process that has the fault.
"""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from tkernels.autotune.measuring.workers import device_fault
from tkernels.perf.collect import outcomes
from tkernels.perf.collect.order import in_turns
from tkernels.perf.collect.outcomes import CheckOutcome


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="the file of outcomes")
    parser.addoption("--began", type=float, help="when this run began, so that all its workers select the same tests")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(config))


class _Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._path = config.option.outcomes
        self._began = config.option.began
        # With xdist, the workers collect the tests. The controller records the outcomes, because it hears of every
        # test, even one that crashed its worker. This is None in the controller, and without xdist.
        self._worker = getattr(config, "workerinput", {}).get("workerid")
        self._outcomes: dict[str, CheckOutcome] = {}
        self._has_faulted = False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._worker in (None, "gw0"):  # Every worker collects the same tests, so one records them.
            outcomes.append(self._path, *(CheckOutcome(item.nodeid, "selected") for item in items))

        # The files take turns, and within each file the test functions take turns with their parameters.
        functions_in_turns = in_turns(items, lambda item: item.nodeid.partition("[")[0])
        files_in_turns = in_turns(functions_in_turns, lambda item: item.path)
        by_name = {item.nodeid: item for item in files_in_turns}
        items[:] = [by_name[name] for name in outcomes.left_to_do(self._path, by_name, self._began)]

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            outcome = CheckOutcome(report.nodeid, report.outcome, report.longreprtext)
            outcomes.append(self._path, CheckOutcome(report.nodeid, "selected"), outcome)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if self._worker is None:
            outcomes.append(self._path, CheckOutcome(nodeid, "started"))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = None if call.excinfo is None else call.excinfo.value
        lacks_package = isinstance(error, ModuleNotFoundError) and "." not in str(error.name)

        if fault := device_fault():  # Launches are asynchronous, so the test itself may not have met it.
            self._has_faulted = True
            if not report.failed:
                report.outcome = "failed"
                report.longrepr = fault
        elif lacks_package and item.get_closest_marker("ecosystem"):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, str(error))  # pytest's form for a skip: file, line and reason.
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._worker is None:
            self._note(report)
        if self._has_faulted:
            # The failure has been reported. Nothing more can run in this process, and xdist will start another.
            os._exit(1)

    def _note(self, report: pytest.TestReport) -> None:
        """Combine the reports of a test's setup, call and teardown into one outcome."""
        name = report.nodeid
        earlier = self._outcomes.get(name)
        if earlier is not None and earlier.state == "failed":  # The first failure names the cause.
            return
        if not report.passed or report.when == "call":
            self._outcomes[name] = CheckOutcome(name, report.outcome, report.longreprtext)
        # A test has passed only once its fixtures have been torn down.
        if name in self._outcomes and (report.failed or report.when == "teardown"):
            outcomes.append(self._path, self._outcomes[name])
