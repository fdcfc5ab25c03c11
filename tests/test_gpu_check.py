"""scripts/check_gpu runs the marked tests of any file, the urgent first, and records everything."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="kills groups")]

MARKED = """
import os, signal, pytest

def test_unmarked():
    assert False

@pytest.mark.cuda
@pytest.mark.parametrize("case", [1, 2])
def test_other(case):
    assert case == 2, "it is wrong"
    if "DIES" in os.environ:
        os.kill(os.getpid(), signal.SIGKILL)  # As at the time limit.

@pytest.mark.cuda
@pytest.mark.parametrize("case", [1, 2, 3])
def test_replay(case):
    pass
"""


def checked(*options):
    Path("test_marked.py").write_text(MARKED)
    main = runpy.run_path(str(ROOT / "scripts/check_gpu"))["main"]
    shared = ["--device=cpu", "--tests", ".", "--workers=1", "--out=out.json", "--commit=given"]
    assert main([*shared, *options]) == 1
    return json.loads(Path("out.json").read_text())


@pytest.fixture(autouse=True)
def without_plugins(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


def test_the_tests_and_a_benchmark_are_recorded_with_the_commit(capsys):
    tiny = ["model.depth=8", "model.width=0.25", "data.side=8", "--batch-size=2", "--interval=2"]
    name = "resnet20:nondeterministic"
    record = checked("--benchmarks", name, "--", *tiny, "--methods", "srste")
    assert (record["environment"]["commit"] != "given") == (ROOT / ".git").exists()
    ((test, message),) = record["tests"]["failed"].items()
    assert test.endswith("test_other[1]")
    assert "it is wrong" in message
    assert (record["tests"]["passed"], record["tests"]["not_run"]) == (4, [])
    cases = ["plain", "plain with prune", "dense eager", "srste eager"]
    assert list(record[name]["speed_over_plain"]) == cases
    assert "no target is judged" in capsys.readouterr().out


def test_the_outcomes_before_the_time_limit_are_kept(monkeypatch):
    monkeypatch.setenv("DIES", "1")
    Path("test_broken.py").write_text("import a_missing_package")
    tests = checked("--benchmarks")["tests"]
    assert (tests["error"], tests["passed"], len(tests["failed"])) == ("out of time", 2, 1)
    left = [test.partition("::")[2] for test in tests["not_run"]]
    assert left == ["test_other[2]", "test_replay[3]"]
    (message,) = tests["not_collected"].values()
    assert "a_missing_package" in message
