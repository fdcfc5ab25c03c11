"""Benchmarks of a finished run whose model is too large for the device."""

import json
from pathlib import Path

import pytest

from sparsetrain.job.benchmarks import stage_scores
from sparsetrain.run import run
from sparsetrain.training import placement
from tests.support.hub_folders import WORDS, saved_gpt2


def test_a_finished_run_is_scored_block_by_block(monkeypatch):
    saved_gpt2()
    Path("a.txt").write_text(text := " ".join(WORDS[2:] * 2))
    Path("rows.jsonl").write_text(json.dumps({"text": text}))
    task = {
        "task": "rows",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": "rows.jsonl", "cache_dir": "datasets"},
        "test_split": "train",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
    }
    Path("tasks").mkdir()
    Path("tasks/rows.yaml").write_text(json.dumps(task))
    words = ("+exp=oneshot_lm", "model.name=gpt2", "data.train=null", "data.test=a.txt")
    words += ("wandb.mode=disabled",)
    scoring = ("benchmarks.tasks=[rows]", "benchmarks.include_path=tasks")
    whole = run(*words, *scoring, "device=cpu", "out=whole")
    run(*words, "device=cpu", "out=later")
    places, streamed = set(), stage_scores.streamed

    def noting_place(model, device):
        places.add((model.device.type, device.type))
        return streamed(model, device)

    monkeypatch.setattr(stage_scores, "streamed", noting_place)
    monkeypatch.setattr(placement, "_free_bytes", lambda device: 1000)
    later = run(*words, *scoring, "device=sim", "out=later")
    assert places == {("cpu", "sim")}
    key = "test_rows_bits_per_byte"
    assert later.result()[key] == pytest.approx(whole.result()[key])
