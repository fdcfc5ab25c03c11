"""What `runs --free` and `runs --redo` remove, and what they leave."""

import shutil
import sys
from pathlib import Path

import pytest

from sparsetrain import UsageError, report, sweep
from sparsetrain.analysis import load_runs
from sparsetrain.base import files
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.run import main
from tests.support import QUICK, refusal, run
from tests.support.invented_runs import SAMPLE
from tests.support.run_files import assert_same_run, file_contents, stages
from tests.support.runs_command import listed, weights_in

LOTTERY = ("+exp=lottery", *QUICK, "lottery.rounds=3", "lottery.control_rounds=[1]")
SCORE = "def score(network):\n    return {{n: {}w for n, w in network.weights.items()}}\n"


@pytest.mark.slow
def test_freeing_shows_first_and_keeps_what_other_runs_need(capsys):
    run(*LOTTERY, out="first/lottery")
    run(*QUICK, "start.run=first/lottery", "start.stage=round_01", out="second/started")
    run(
        *QUICK,
        "distill.teacher=first/lottery",
        "distill.stage=round_01_reinit",
        out="second/taught",
    )
    Path("first").rename("moved")
    before = file_contents("moved")
    assert listed(capsys, "moved", "--free")["lottery"].startswith("weights of round_02 ")
    assert file_contents("moved") == before
    listed(capsys, "moved", "--free", "--yes")
    assert weights_in("moved/lottery") == ["round_00", "round_01", "round_01_reinit", "round_03"]

    shutil.rmtree("second")
    listed(capsys, "moved", "--free", "--yes", "--ignore-missing")
    assert weights_in("moved/lottery") == ["round_00", "round_03"]
    longer = (*LOTTERY, "lottery.rounds=4", "lottery.control_rounds=null")
    assert stages(run(*longer, out="moved/lottery")) == stages(run(*longer, out="reference"))
    with pytest.raises(UsageError, match=r"were freed.* --redo"):
        load_runs("moved")[0].weights("round_02")

    run(
        *QUICK,
        "method=fixed",
        "model.weights=moved/lottery/stages/round_04/weights.safetensors",
        out="loaded",
    )
    listed(capsys, "moved", "--free", "--final", "--yes", "--ignore-missing")
    assert weights_in("moved/lottery") == ["round_04"]
    assert "were freed" in refusal(
        capsys, *QUICK, "start.run=moved/lottery", "start.stage=round_00"
    )


@pytest.mark.slow
def test_freeing_leaves_unfinished_runs_and_other_peoples_files(capsys):
    shutil.copytree(SAMPLE, "all/partial")
    folder = run(*LOTTERY, out="all/lottery")
    (folder / "stages/round_01/weights.safetensors").write_bytes(b"mine")
    shutil.copytree(folder / "stages/round_02", folder / "stages/my copy")
    assert "It is stopped" in listed(capsys, "all", "--free", "--final", "--yes")["partial"]
    assert weights_in(folder) == ["my copy", "round_01"]
    assert weights_in("all/partial") == ["round_00"]


@pytest.mark.slow
@pytest.mark.filterwarnings("default:In the way")
def test_a_run_is_redone_by_its_own_command_and_keeps_the_users_files(capsys):
    folder = run(*LOTTERY, out="all/lottery")
    shutil.copytree(folder, "reference")
    mine = [folder / "notes.txt", folder / "stages/round_01/notes.txt", folder / "curve.png"]
    for path in mine:
        path.write_text("mine")
    shutil.copytree(folder / "stages/round_02", folder / "stages/kept")
    (folder / "stages/round_03/result.json").write_text("{")
    before = file_contents(folder)
    listed(capsys, "all", "--redo")
    assert file_contents(folder) == before
    listed(capsys, "all", "--redo", "--yes", "--where", "state=damaged")
    assert weights_in(folder) == ["kept"]
    left = {"config.yaml", "notes.txt", "curve.png", "stages"}
    assert {path.name for path in folder.glob("[!.]*")} == left
    shutil.rmtree(folder / "stages/kept")
    assert listed(capsys, "all")["lottery"].startswith("empty 0 of 5")
    assert_same_run(run(*LOTTERY, out=folder), "reference")
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_a_run_that_another_needs_or_that_is_running_is_not_redone(capsys):
    source = run(*QUICK, out="all/source")
    run(*QUICK, f"start.run={source}", out="all/started")
    assert "needs train" in listed(capsys, str(source), "--redo", "--yes")["source"]
    with RunFolder(Path("all/started")).held():
        assert "It is running" in listed(capsys, "all", "--redo", "--yes")["started"]
    assert weights_in(source) == weights_in("all/started") == ["train"]
    listed(capsys, "all", "--redo", "--yes")
    assert weights_in(source) == weights_in("all/started") == []


@pytest.mark.slow
def test_a_run_is_redone_under_edited_code(own_code, capsys):
    files.write_text(Path("my_score.py"), SCORE.format(""))
    line = (*QUICK, "method=magnitude", "method.score=my_score.score")
    first = stages(run(*line))
    files.write_text(Path("my_score.py"), SCORE.format("-"))
    del sys.modules["my_score"]
    listed(capsys, "out", "--redo", "--yes")
    assert stages(run(*line)) != first
    run(*line)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["distill.teacher", "start.run"])
def test_a_run_and_its_source_are_redone_although_the_source_comes_out_otherwise(
    key, own_code, capsys
):
    files.write_text(Path("my_score.py"), SCORE.format(""))
    source = (*QUICK, "method=magnitude", "method.score=my_score.score")
    dependent = (*QUICK, f"{key}=all/source")
    run(*source, out="all/source")
    first = stages(run(*dependent, out="all/dependent"))
    files.write_text(Path("my_score.py"), SCORE.format("-"))
    del sys.modules["my_score"]
    listed(capsys, "all", "--redo", "--yes")
    run(*source, out="all/source")
    assert "holds a different" in refusal(capsys, *dependent, "optim.lr=1e-4", "out=all/dependent")
    assert stages(run(*dependent, out="all/dependent")) != first
    assert_same_run("all/dependent", run(*dependent, out="all/reference"))
    listed(capsys, "all", "--redo", "--yes")  # No note of the first dependent is left to stop it.
    assert weights_in("all/source") == []


@pytest.mark.slow
def test_a_redone_student_in_the_usual_folder_leaves_no_empty_run_behind(capsys):
    student = [*QUICK, "distill.teacher=teacher"]
    run(*QUICK, out="teacher")
    assert main(student) == 0
    (before,) = Path("results/runs").iterdir()
    (before / "notes.txt").write_text("mine")
    listed(capsys, "teacher", "results", "--redo", "--yes")
    run(*QUICK, "train.accumulate=4", out="teacher")  # The same run, but for rounding.
    assert main(student) == 0
    (after,) = load_runs("results")
    assert after.finished
    assert after.path != before
    assert (after.path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_redoing_removes_the_reports_that_show_the_run_and_no_others(capsys):
    assert sweep.main([*QUICK, "seed=0,1", "launcher=basic", "out=all/sweep"]) == 0
    first, second = sorted(Path("all/sweep").glob("train-*"))
    assert report.main([str(first)]) == 0
    assert report.main([str(second), "--out", "all"]) == 0
    Path("all/sweep/report/results.tex").write_text("Edited")
    listed(capsys, "all", "--redo", "--yes", "--where", "seed=0")
    assert not (first / "report").exists()
    assert list(Path("all/sweep").glob("report*/*")) == [Path("all/sweep/report/results.tex")]
    assert not Path("all/sweep/report.html").exists()
    assert Path("all/report/results.csv").exists()
    assert (second / "report.html").exists()


@pytest.mark.parametrize(
    ("link", "target", "given"),
    [
        ("mine/linked", "theirs/a", "mine"),
        ("mine/linked", "theirs/a", "mine/linked"),
        ("mine/linked", "theirs", "mine"),
        ("mine/copy/stages", "theirs/a/stages", "mine"),
        ("mine/copy/stages/train", "theirs/a/stages/train", "mine"),
    ],
)
def test_nothing_is_removed_through_a_link(link, target, given, capsys):
    run(*QUICK, out="theirs/a")
    shutil.copytree("theirs/a", "mine/copy")
    shutil.rmtree(link, ignore_errors=True)
    Path(link).symlink_to(Path(target).absolute())
    before = file_contents("theirs")
    listed(capsys, given, "--free", "--final", "--yes")
    assert "link" in " ".join(listed(capsys, given, "--redo", "--yes").values())
    assert file_contents("theirs") == before


def test_a_link_to_the_whole_folder_or_within_it_hinders_nothing(capsys):
    run(*QUICK, out="scratch/run")
    Path("scratch/best").symlink_to("run")
    Path("mine").symlink_to("scratch")
    assert list(listed(capsys, "mine", "--paths")) == ["mine/run"]
    listed(capsys, "mine", "--redo", "--yes")
    assert weights_in("scratch/run") == []


def test_tidying_a_run_leaves_the_runs_inside_it(capsys):
    outer = run(*QUICK, out="outer")
    inner = run(*QUICK, "seed=1", out="outer/inner")
    before = file_contents(inner)
    listed(capsys, outer, "--free", "--final", "--yes")
    assert "only lies inside" in listed(capsys, outer, "--redo", "--yes")["outer/inner"]
    assert not (outer / "summary.json").exists()
    assert file_contents(inner) == before


def test_freed_weights_can_be_put_back(capsys):
    weights = run(*QUICK) / "stages/train/weights.safetensors"
    shutil.copy(weights, "backup")
    listed(capsys, "out", "--free", "--final", "--yes")
    shutil.copy("backup", weights)
    assert load_runs("out")[0].weights().keys() == files.load_tensors(Path("backup"))[0].keys()
