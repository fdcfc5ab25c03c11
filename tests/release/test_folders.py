"""Folders that the first release wrote are found, extended, reported and loaded."""

import shutil
from pathlib import Path

import pytest

import sparsetrain as st
from sparsetrain import UsageError, analysis, deploy, export, report, reproduce, sweep
from sparsetrain.papers import record_files
from sparsetrain.run import main
from tests.support import run
from tests.support.comparisons import assert_same_tensors
from tests.support.own_code import SCORE, save_module
from tests.support.released import SAMPLES, write_every_dataset
from tests.support.run_files import file_contents, sheet, stages, tensors

TINY = ["model.width=0.01", "train.steps=6", "train.backend=masked", "wandb.mode=disabled"]
SWEEP = [
    *("+exp=train", "method=gmp", "method.sparsity=0.5", "method.score=my_scores.mine"),
    *("launcher=basic", "out=sweep", *TINY),
]


@pytest.fixture(autouse=True)
def released_folders(own_code):
    shutil.copytree(SAMPLES / "folders", ".", dirs_exist_ok=True, copy_function=shutil.copy)
    save_module("my_scores.py", SCORE)


@pytest.mark.slow
@pytest.mark.filterwarnings("default:.*did not record its code")
def test_a_sweep_is_extended_and_its_report_renewed_and_later_edits_are_noticed(capsys):
    (folder,) = Path("sweep").glob("train-*")
    before = file_contents(folder / "stages")
    assert sweep.main([*SWEEP, "seed=0,1"]) == 0
    shown = capsys.readouterr()
    assert "1 finished, 1 to run" in shown.out
    assert "taken to be of the present my_scores.py" in shown.err
    assert "In the way" not in shown.err
    assert sheet("sweep/report/results.csv")[0]["seeds"] == "2"
    assert file_contents(folder / "stages") == before
    assert report.main([str(folder)]) == 0
    run(*SWEEP[:4], *TINY, out=folder)
    assert "In the way" not in capsys.readouterr().err
    save_module("my_scores.py", SCORE.replace("w.abs()", "-w.abs()"))
    assert sweep.main([*SWEEP, "seed=0"]) == 1


def test_a_users_file_among_a_released_report_is_still_theirs(capsys):
    Path("sweep/report/results.tex").write_text("My table")
    assert report.main(["sweep"]) == 1
    assert ": sweep/report/results.tex. Move" in capsys.readouterr().err


@pytest.mark.slow
def test_a_started_run_gets_the_flops_of_its_source_once(capsys):
    (source,) = Path("sweep").glob("train-*")
    own = stages("started")["train"]["training_flops"]
    assert report.main(["started"]) == 0
    assert analysis.load_runs("started")[0].result()["inherited_training_flops"] is None
    for _ in range(2):
        result = stages(run("+exp=train", "start.run=sweep", *TINY, out="started"))["train"]
        assert result["total_training_flops"] == own + stages(source)["train"]["training_flops"]
    assert "1 of 1 stages are finished" in capsys.readouterr().out


@pytest.mark.filterwarnings("default:.*(did not record its code|are training examples too)")
def test_a_run_on_streamed_data_is_found(capsys):
    write_every_dataset()
    Path("results").mkdir()
    shutil.move("streamed", "results/runs")
    data = ["data=imagenet", "data.root=images", "data.size=8", "data.workers=0"]
    assert main(["+exp=train", *data, "train.batch_size=3", "optim.lr=0.01", *TINY]) == 0
    assert "1 of 1 stages are finished" in capsys.readouterr().out


def test_an_export_loads_and_is_replaced():
    loaded = deploy.load_packed("started/exports/train/packed.safetensors")
    assert_same_tensors(st.bake(loaded).state_dict(), tensors("started"))
    assert export.main(["started", "--format", "packed", "state_dict"]) == 0


def test_a_record_is_judged_and_can_be_made_again(capsys):
    assert reproduce.main(["lee2019", "--recorded", "--results", "records"]) == 0
    assert "96.87 ± 0.21" in capsys.readouterr().out
    record_files.check_is_free(folder := Path("records/lee2019"))
    (folder / "figure.png").write_bytes(b"mine")
    with pytest.raises(UsageError, match=r": records/lee2019/figure\.png\. Move"):
        record_files.check_is_free(folder)
