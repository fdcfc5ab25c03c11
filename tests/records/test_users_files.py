"""No command removes or replaces a file that it did not write."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sparsetrain import UsageError, deploy, export, report, sweep
from sparsetrain.base import files
from sparsetrain.training.checkpoints import Checkpoints
from tests.support import QUICK, refusal, run
from tests.support.run_files import assert_same_run, file_contents, rows, sheet
from tests.support.small_models import mlp
from tests.support.trainers import interrupt


def put(*paths):
    for path in paths:
        files.write_text(Path(path), f"The user's {path}")
    return {Path(path): Path(path).read_bytes() for path in paths}


def are_intact(contents):
    return all(path.read_bytes() == content for path, content in contents.items())


def dead_pid():
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        pass
    return process.pid


@pytest.mark.parametrize("name", ["report.html", "curve.png", "wandb/id", ".lock"])
def test_a_run_refuses_a_folder_in_which_it_would_replace_a_file(name, capsys):
    theirs = put(f"out/{name}")
    assert name in refusal(capsys, *QUICK, "out=out")
    assert are_intact(theirs)
    assert not Path("out/config.yaml").exists()


def test_a_run_removes_its_own_leftovers_and_nothing_that_looks_like_them(monkeypatch):
    pid, line = dead_pid(), (*QUICK, "checkpoint.every=1")
    theirs = put("out/.draft.partial", f"out/.draft.{pid}.partial")
    interrupt(monkeypatch, line, 3)
    theirs |= put("out/stages/train/checkpoint-best.safetensors", "out/stages/train/.a.partial")
    ours = put(f"out/.config.yaml.{pid}.partial", f"out/stages/train/.result.json.{pid}.partial")
    run(*line)
    assert are_intact(theirs)
    assert not any(path.exists() for path in ours)


@pytest.mark.filterwarnings("default:In the way")
def test_a_page_that_the_user_edited_is_kept_when_the_run_goes_on(capsys):
    line = ("+exp=lottery", *QUICK, "lottery.controls=[]")
    run(*line, "lottery.rounds=0")
    page = Path("out/report.html")
    page.write_text(edited := page.read_text() + "<p>My remark</p>")
    run(*line, "lottery.rounds=1")
    assert page.read_text() == edited
    assert "out/report.html" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.filterwarnings("default:.*set-aside")
def test_a_file_with_the_name_of_a_checkpoint_or_of_weights_is_set_aside(monkeypatch):
    line, stage = (*QUICK, "checkpoint.every=1"), Path("out/stages/train")
    interrupt(monkeypatch, line, 3)
    cut_short = stage / "checkpoint-000000003.safetensors"
    cut_short.write_bytes(cut_short.read_bytes()[:-9])
    names = [f"checkpoint-{step:09d}.safetensors" for step in (0, 5, 99)] + ["weights.safetensors"]
    contents = [*put(*(stage / name for name in names)).values(), cut_short.read_bytes()]
    contents += put(stage / "checkpoint-000000005.safetensors.set-aside").values()
    files.save_tensors(other_kind := stage / "checkpoint-000000077.safetensors", {}, {"format": 1})
    contents.append(other_kind.read_bytes())
    assert_same_run(run(*line), run(*line, out="whole"))
    assert set(contents) <= set(file_contents(stage).values())


def test_saving_checkpoints_keeps_a_file_that_appears_in_the_meantime():
    checkpoints = Checkpoints(Path("stage"))
    theirs = put(*(f"stage/checkpoint-{step:09d}.safetensors" for step in (2, 50, 60)))
    checkpoints.save(1, {"step": 1})
    with pytest.warns(UserWarning, match="kept as checkpoint-000000002.safetensors.set-aside"):
        checkpoints.save(2, {"step": 2})
    assert len(file_contents("stage")) == 5
    checkpoints.clear()
    assert sorted(file_contents("stage").values()) == sorted(theirs.values())


def test_a_last_row_without_its_newline_is_kept():
    before = rows(run(*QUICK))
    Path("out/metrics.jsonl").write_text(Path("out/metrics.jsonl").read_text().rstrip())
    assert rows(run(*QUICK)) == before


@pytest.mark.slow
def test_a_report_refuses_to_replace_files_and_removes_only_its_own(capsys):
    run(*QUICK, out="a")
    run(*QUICK, "method=static", out="b")
    theirs = put("report/flops.png", "report/results.tex", "report/interpolation.png")
    assert report.main(["a", "b"]) == 1
    assert "report/flops.png, report/results.tex" in capsys.readouterr().err
    assert file_contents("report") == theirs
    for path in list(theirs)[:2]:
        path.unlink()
        theirs.pop(path)
    assert report.main(["a", "b"]) == 0
    theirs |= put("report/classes.csv")  # Edited, and no part of the next report.
    assert report.main(["a", "--out", "."]) == 0
    assert are_intact(theirs)
    assert not Path("report/flops.png").exists()


@pytest.mark.slow
@pytest.mark.filterwarnings("default:In the way")
def test_a_sweep_keeps_an_edited_table_and_writes_the_rest(capsys):
    line = [*QUICK, "launcher=basic", "out=sweep"]
    assert sweep.main([*line, "seed=0"]) == 0
    theirs = put("sweep/report/results.tex")
    assert sweep.main([*line, "seed=0,1"]) == 0
    assert are_intact(theirs)
    assert "sweep/report/results.tex" in capsys.readouterr().err
    assert sheet("sweep/report/results.csv")[0]["seeds"] == "2"


@pytest.mark.slow
def test_an_export_replaces_only_exports_and_tidies_after_a_killed_one(capsys):
    run(*QUICK)
    theirs = put("here/model.onnx", "here/.model.partial")
    assert export.main(["out", "--out", "here"]) == 1
    assert "not written by sparsetrain: here/model.onnx" in capsys.readouterr().err
    assert file_contents("here") == theirs
    (leftover,) = put(f"here/.packed.safetensors.{dead_pid()}.partial")
    for _ in range(2):
        assert export.main(["out", "--out", "here", "--format", "state_dict"]) == 0
    assert are_intact(theirs)
    assert not leftover.exists()


@pytest.mark.parametrize("save", [deploy.save_packed, deploy.save_state_dict, deploy.save_shrunk])
def test_saving_from_python_keeps_other_weights(save):
    save_file({"w": torch.ones(2)}, "pretrained.safetensors")
    Path("notes.txt").write_text("Its metadata has the key sparsetrain_format.")
    before = file_contents(".")
    for name in ("pretrained.safetensors", "notes.txt"):
        with pytest.raises(UsageError, match="was kept"):
            save(mlp(), name)
    assert file_contents(".") == before
    Path("temporary").touch()
    save(mlp(), "temporary")
    assert Path("temporary").stat().st_size
