"""A damaged run is named, and stops nothing else."""

import os
import shutil
from pathlib import Path

import pytest

from sparsetrain import analysis, export, report, sweep
from tests.support import QUICK, refusal, run
from tests.support.run_files import edit, sheet, stages
from tests.support.trainers import interrupt

RESULT = "stages/train/result.json"
DAMAGE = {
    "no round": (RESULT, lambda result: result.pop("round")),
    "text for a number": (RESULT, lambda result: result.update(test_accuracy="high")),
    "NaN": (RESULT, lambda result: result.update(sparsity=float("nan"))),
    "layers": (RESULT, lambda result: result["layers"].update(extra=[])),
    "no environment": ("config.yaml", lambda config: config.pop("environment")),
    "no inputs": ("config.yaml", lambda config: config.pop("inputs")),
    "a number for a section": ("config.yaml", lambda config: config.update(model=3)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.filterwarnings("default:.*is damaged")
def test_every_command_names_the_file_and_a_report_goes_on(kind, capsys):
    name, change = DAMAGE[kind]
    run(*QUICK, out="runs/bad")
    run(*QUICK, "seed=1", out="runs/good")
    edit(f"runs/bad/{name}", change)
    named = f"runs/bad/{name} is damaged"
    assert named in refusal(capsys, *QUICK, "out=runs/bad")
    assert named in refusal(capsys, *QUICK, "start.run=runs/bad")
    for command, folder, status in (
        (export, "runs/bad", 1),
        (report, "runs/bad", 1),
        (report, "runs", 0),
    ):
        assert command.main([folder]) == status
        assert named in capsys.readouterr().err
    assert [row["run"] for row in sheet("runs/report/seeds.csv")] == ["good"]
    assert named in Path("runs/report.html").read_text()


@pytest.mark.slow
@pytest.mark.filterwarnings("default:.*is damaged")
def test_a_sweep_goes_on_past_a_damaged_run(capsys):
    line = [*QUICK, "launcher=basic", "out=sweep"]
    assert sweep.main([*line, "seed=0"]) == 0
    edit(next(Path("sweep").glob("train-*/config.yaml")), lambda config: config.pop("seed"))
    assert sweep.main([*line, "seed=0,1", "--dry-run"]) == 0
    assert "damaged" in capsys.readouterr().out
    assert sweep.main([*line, "seed=0,1"]) == 1
    assert "config.yaml is damaged: it lacks seed" in capsys.readouterr().err
    assert [row["seed"] for row in sheet("sweep/report/seeds.csv")] == ["1"]


def test_the_stages_own_results_are_the_record():
    run("+exp=lottery", *QUICK, "lottery.rounds=1")
    shutil.rmtree("out/stages/round_01_reinit")
    shutil.copytree("out/stages/round_00", "out/stages/round_00 copy")
    edit("out/summary.json", lambda summary: summary["stages"][0].pop("sparsity"))
    (found,) = analysis.load_runs("out")
    assert (list(found.stages), found.finished) == (["round_00", "round_01"], False)
    Path("out/summary.json").unlink()
    assert analysis.load_runs("out")[0].stages == found.stages


@pytest.mark.slow
@pytest.mark.parametrize("row", ['{"loss": 1}', "[1]", "null", "{"])
@pytest.mark.filterwarnings("default:.*is damaged")
def test_a_foreign_row_is_named(row, capsys):
    with (run(*QUICK) / "metrics.jsonl").open("a") as log:
        log.write(row + "\n")
    assert "Line 3 of out/metrics.jsonl" in refusal(capsys, *QUICK, "out=out")
    assert report.main(["out"]) == 0
    assert "Line 3 of out/metrics.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize("width", [0.1, 1e6, "wide"])
def test_a_config_that_no_longer_fits_the_weights_is_named(width, capsys):
    edit(run(*QUICK) / "config.yaml", lambda config: config["model"].update(width=width))
    assert export.main(["out"]) == 1
    assert "out/config.yaml" in capsys.readouterr().err


def test_another_runs_checkpoint_is_named(monkeypatch, capsys):
    interrupt(monkeypatch, QUICK, 3)
    shutil.move("out", "other")
    interrupt(monkeypatch, (*QUICK, "model.width=0.1"), 3)
    shutil.copytree("other/stages", "out/stages", dirs_exist_ok=True)
    error = refusal(capsys, *QUICK, "model.width=0.1", "out=out")
    assert "checkpoint in out/stages/train does not fit" in error


@pytest.mark.slow
def test_a_figure_does_not_decide_whether_a_run_is_finished(capsys):
    line = [*QUICK, "launcher=basic", "out=sweep"]
    assert sweep.main(line) == 0
    (folder,) = Path("sweep").glob("train-*")
    (folder / "curve.png").unlink()
    assert sweep.main(line) == 0
    assert "1 finished, 0 to run" in capsys.readouterr().out
    edit(folder / "config.yaml", lambda config: config.update(concluded=False))
    assert sweep.main(line) == 0
    assert (folder / "curve.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", [os.fsdecode(b"r\xe9sultats"), "[old]/run", "{a}", "a*b"])
def test_any_folder_name_trains_resumes_reports_and_exports(name):
    first = stages(run(*QUICK, out=name))
    assert stages(run(*QUICK, out=name)) == first
    assert report.main([name]) == export.main([name, "--format", "state_dict"]) == 0
    assert sweep.main([*QUICK, "launcher=basic", f"out={name}-sweep"]) == 0
