import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sparsetrain import UsageError, export, runs
from sparsetrain.__main__ import COMMANDS, main
from sparsetrain.analysis import load_runs
from sparsetrain.base import files
from sparsetrain.deploy import measured_formats
from sparsetrain.experiments.kinds import KINDS
from sparsetrain.records.filters import Filter
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.settings import EXPERIMENT_SECTIONS
from tests.support import QUICK, ROOT, refusal, run
from tests.support.invented_runs import HOSTILE, SAMPLE, invent
from tests.support.run_files import assert_same_run, edit, file_contents, stages

LOTTERY = ("+exp=lottery", *QUICK, "lottery.rounds=3", "lottery.control_rounds=[1]")


def listed(capsys, *arguments):
    """The printed rows by their first cell, with single spaces."""
    capsys.readouterr()
    assert runs.main(arguments) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    return {words[0]: " ".join(words[1:]) for words in lines if words}


def weights_in(folder):
    return sorted(path.parent.name for path in Path(folder).glob("stages/*/weights.safetensors"))


def test_runs_are_listed_with_state_progress_result_size_and_what_differs(capsys):
    invent("all/a", 0, {"optim.lr": 0.5}, test_accuracy=0.75)
    invent("all/b", 1, {"optim.lr": 0.25, "method.note": HOSTILE}, test_accuracy=0.5)
    Path("all/a/big").write_bytes(bytes(2_000_000))
    invent("all/broken")
    Path("all/broken/config.yaml").write_text("{")
    invent("all/edited")
    edit("all/edited/config.yaml", lambda config: config.update(task="mine"))
    shutil.copytree(SAMPLE, "all/deep/partial")
    rows = listed(capsys, "all")
    assert re.fullmatch(r"finished 1 of 1 .*optim.lr=0.5.*seed=0 0.00 75.00 2.0 MB", rows["a"])
    assert HOSTILE in rows["b"]
    assert rows["broken"].startswith("damaged")
    assert rows["edited"].startswith("damaged")
    assert rows["deep/partial"].startswith("stopped 1 of ")
    with RunFolder(Path("all/deep/partial")).held():
        assert listed(capsys, "all")["deep/partial"].startswith("running")
    for where, names in {
        "state=finished": "a b",
        "test_accuracy<0.6": "b",
        "optim.lr=.5,0.25": "a b",
        "size>1e6": "a",
        f"method.note={HOSTILE}": "b",
        "state=running": "",
    }.items():
        found = listed(capsys, "all", "--paths", "--where", where, "--where", "experiment=train")
        assert list(found) == [f"all/{name}" for name in names.split()]


def test_a_released_run_differs_from_a_new_one_only_in_what_was_typed(capsys):
    shutil.copytree(ROOT / "tests/samples/release_1/folders/sweep", "all")
    (old,) = Path("all").glob("train-*")
    run(str(old / "config.yaml"), "seed=1", "method.score=magnitude", out="all/new")
    assert re.match(
        r"finished 1 of 1 gmp, method.score=magnitude, seed=1 \d", listed(capsys, "all")["new"]
    )


@pytest.mark.parametrize(
    ("written", "value", "matches"),
    [
        ("k=1e-2", 0.01, True),
        (" k = 1 ", 1.0, True),
        ("k=1", True, False),
        ("k=True", True, True),
        ("k=1,null", None, True),
        ("k!=1,2", None, True),
        ("k<1", None, False),
        ("k>=2", 2, True),
        ("k=[first,last],[]", ["first", "last"], True),
        ("k={a:0.5}", {"a": 0.5}, True),
        ("k=2:4", "2:4", True),
        ("k=a,b", "a,b", True),
        ("k=a*", "ab", False),
    ],
)
def test_filters_by_hand(written, value, matches):
    assert Filter.parse(written).matches({"k": value}) == matches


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
    listed(capsys, "moved", "--free", "--yes")
    assert weights_in("moved/lottery") == ["round_00", "round_03"]
    longer = (*LOTTERY, "lottery.rounds=4", "lottery.control_rounds=null")
    assert stages(run(*longer, out="moved/lottery")) == stages(run(*longer, out="reference"))
    with pytest.raises(UsageError, match=r"were freed.* --redo"):
        load_runs("moved")[0].weights("round_02")

    run(*QUICK, "model.weights=moved/lottery/stages/round_04/weights.safetensors", out="loaded")
    listed(capsys, "moved", "--free", "--final", "--yes")
    assert weights_in("moved/lottery") == ["round_04"]
    assert "were freed" in refusal(
        capsys, *QUICK, "start.run=moved/lottery", "start.stage=round_00"
    )


def test_freeing_leaves_unfinished_runs_and_other_peoples_files(capsys):
    shutil.copytree(SAMPLE, "all/partial")
    folder = run(*LOTTERY, out="all/lottery")
    (folder / "stages/round_01/weights.safetensors").write_bytes(b"mine")
    shutil.copytree(folder / "stages/round_02", folder / "stages/my copy")
    assert "It is stopped" in listed(capsys, "all", "--free", "--final", "--yes")["partial"]
    assert weights_in(folder) == ["my copy", "round_01"]
    assert weights_in("all/partial") == ["round_00"]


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
    assert not (folder / "report.html").exists()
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


def test_a_run_is_redone_under_edited_code(own_code, capsys):
    score = "def score(network):\n    return {{n: {}w for n, w in network.weights.items()}}\n"
    files.write_text(Path("my_score.py"), score.format(""))
    line = (*QUICK, "method=magnitude", "method.score=my_score.score")
    first = stages(run(*line))
    files.write_text(Path("my_score.py"), score.format("-"))
    del sys.modules["my_score"]
    listed(capsys, "out", "--redo", "--yes")
    assert stages(run(*line)) != first
    run(*line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("all --yes", "does nothing without"),
        ("all --final", "does nothing without --free"),
        ("--redo --yes", "Say which runs"),
        ("all --where state=done", "Choose from: finished, running"),
        ("all --free --yes --where method!=dnse", "Choose from: dense"),
        ("nowhere", "does not exist"),
    ],
)
def test_a_mistake_is_named(line, message, capsys):
    invent("all/a")
    assert runs.main(line.split()) == 1
    assert message in capsys.readouterr().err


def test_help_listings_and_misspelt_names_load_no_torch():
    invent("results/runs/a")
    lines = [
        *(f"{command} --help" for command in COMMANDS),
        *("runs", "run +exp=lotery", "run +exp=train method=rgl", "run -m method=set,rgl"),
        *("sweep +sweep=method", "sweep +exp=train method=set,rgl", "run +exp=train train.epoch=1"),
    ]
    program = (
        "import contextlib, sys\nfrom sparsetrain.__main__ import main\n"
        f"for line in {lines}:\n"
        "    with contextlib.suppress(SystemExit):\n        main(line.split())\n"
        "    assert 'torch' not in sys.modules, line\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Did you mean") == 6


def test_what_is_listed_without_torch_is_complete():
    assert tuple(kind.name for kind in KINDS if kind.has_section) == EXPERIMENT_SECTIONS
    assert (*measured_formats.FORMATS, "hf") == export.FORMATS


def test_the_command_finds_modules_in_the_working_directory(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each not in ("", os.curdir)])
    files.write_text(
        Path("my_penalty.py"), "def zero(model):\n    return 0 * next(model.parameters()).sum()\n"
    )
    assert main(["run", *QUICK, "task.penalty=my_penalty.zero"]) == 0
    del sys.modules["my_penalty"]
    with pytest.raises(SystemExit):
        main(["swep"])
    assert "Did you mean 'sweep'" in capsys.readouterr().err
