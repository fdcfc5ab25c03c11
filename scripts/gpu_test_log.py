"""The pytest plugin of `check_gpu`. It orders the tests, and writes each outcome down at once.

pytest's own reports come at the end, so a run that is stopped at its time limit would have none.
"""

import json
from collections import Counter
from pathlib import Path

import pytest

#: The tests whose paths or names have these words come first, in this order.
URGENT = ("replay", "graph", "side_by_side", "determin", "repeat")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="a file for one line of JSON for each event")


class Log:
    def __init__(self, path: Path) -> None:
        self._path = path

    def _write(self, test: str, outcome: str, message: str = "") -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps([test, outcome, message[:300]]) + "\n")

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Every test's first case comes before any test's second."""
        cases, ranks = Counter[str](), {}
        for item in items:
            test = item.nodeid.partition("[")[0]
            cases[test] += 1
            urgency = next((i for i, word in enumerate(URGENT) if word in test), len(URGENT))
            ranks[item] = cases[test], urgency
            self._write(item.nodeid, "not_run")
        items.sort(key=ranks.__getitem__)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write(report.nodeid, "not_collected", report.longreprtext.splitlines()[-1])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._write(report.nodeid, "failed", crash.message if crash else report.longreprtext)
        elif report.skipped or report.when == "call":
            self._write(report.nodeid, report.outcome)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Log(config.getoption("outcomes")))
