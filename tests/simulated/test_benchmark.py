"""scripts/bench_gpu.py times what it says that it times, and judges the targets rightly."""

import importlib
import json
import re
from pathlib import Path

import pytest

from sparsetrain.training.trainer import Trainer
from tests.support import ROOT

TINY = ["resnet20", "deterministic", "model.depth=8", "model.width=0.25", "data.side=8"]
TINY += ["--device=sim", "--batch-size=2", "--rounds=1"]


@pytest.fixture
def bench_gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("bench_gpu")


@pytest.mark.slow
def test_every_kind_of_step_is_timed_beside_the_plain_loop(bench_gpu, capsys):
    options = ["--methods", "rigl", "--side-by-side", "2", "--interval=9", "--json=times.json"]
    assert bench_gpu.main([*TINY, *options]) == 0
    result = json.loads(Path("times.json").read_text())
    modes = ("eager", "replayed", "2 side by side")
    ours = [f"{method} {mode}" for method in ("dense", "rigl") for mode in modes]
    times = result["ms_per_step"]
    assert list(times) == ["plain", "plain with prune", *ours]
    speeds = {name: times["plain"] / time for name, time in times.items()}
    assert result["speed_over_plain"] == pytest.approx(speeds, abs=0.002)
    verdicts = re.findall(r"^  (met|MISSED) ", capsys.readouterr().out, re.MULTILINE)
    assert verdicts == ["met" if target["is_met"] else "MISSED" for target in result["targets"]]
    assert len(verdicts) == 5


def test_steps_that_were_not_replayed_are_refused(bench_gpu, monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "replayed_steps", 0)
    assert bench_gpu.main([*TINY, "--methods", "dense", "--side-by-side", "--interval=2"]) == 1
    assert "took 0 of 2 steps in the case 'dense replayed'" in capsys.readouterr().err


def test_the_targets_are_judged_from_the_ratios(bench_gpu):
    times = {"plain": 10, "dense replayed": 2, "static replayed": 2.08, "rigl replayed": 2.5}
    times |= {"static 2 side by side": 1.25, "static 4 side by side": 1, "rigl 2 side by side": 2}
    verdicts = [
        (target["ratio"], target["is_met"]) for target in bench_gpu.judged(times, "resnet20")
    ]
    static, rigl = (
        [(4.808, False), (10, True), (1.04, True)],
        [(4, False), (5, False), (1.25, False)],
    )
    assert verdicts == [(5, True), *static, *rigl]
    assert [target["ratio"] for target in bench_gpu.judged(times, "resnet50")] == [1.04, 1.25]
