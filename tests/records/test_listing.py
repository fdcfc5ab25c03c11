import errno
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sparsetrain import export, report, runs, sweep
from sparsetrain.__main__ import COMMANDS, main
from sparsetrain.analysis import load_runs
from sparsetrain.base import files
from sparsetrain.deploy import measured_formats
from sparsetrain.experiments.kinds import KINDS
from sparsetrain.records import listing
from sparsetrain.records.filters import Filter
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.settings import EXPERIMENT_SECTIONS
from tests.support import QUICK, ROOT, refusal, run
from tests.support.invented_runs import HOSTILE, SAMPLE, invent
from tests.support.run_files import edit, file_contents, sheet
from tests.support.runs_command import listed

LOTTERY = ("+exp=lottery", *QUICK, "lottery.rounds=3", "lottery.control_rounds=[1]")


@pytest.mark.filterwarnings("default:.*is damaged")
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


@pytest.mark.slow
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


def test_failed_runs_are_listed_with_their_reasons(capsys):
    failures = {"diverged": ("The loss became NaN.", True), "crashed": (HOSTILE, False)}
    for name, (reason, diverged) in failures.items():
        invent(f"all/{name}")
        failure = {"failure": {"reason": reason, "diverged": diverged}, "stages": ["train", "more"]}
        edit(f"all/{name}/config.yaml", lambda config, failure=failure: config.update(failure))
    invent("all/fine")
    assert runs.main(["all"]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"diverged +failed, diverged +1 of 2", shown)
    assert re.search(r"crashed +failed +1 of 2", shown)
    assert f"crashed failed: {HOSTILE}" in shown
    assert "1 finished, 2 failed" in shown
    assert list(listed(capsys, "all", "--paths", "--where", "diverged=true")) == ["all/diverged"]


@pytest.mark.slow
def test_a_run_on_a_read_only_mount_is_listed_as_it_is_and_not_tidied(monkeypatch, capsys):
    run(*LOTTERY, out="all/lottery")
    open_file = os.open

    def read_only(path, flags, *arguments, **options):
        if flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        return open_file(path, flags, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", read_only)
        patch.setattr(os, "access", lambda _, mode, **__: not mode & os.W_OK)
        assert listed(capsys, "all")["lottery"].startswith("finished 5 of 5")
        assert listed(capsys, "all", "--free", "--yes")["lottery"] == "It is read-only."
        assert export.main(["all/lottery"]) == 1
        assert "Give one in --out" in capsys.readouterr().err


@pytest.mark.slow
def test_runs_inside_a_run_are_listed_and_reported(capsys):
    outer = run(*QUICK, out="all/outer")
    size = listing.size_of(outer)
    line = (*QUICK, "start.run=all", "method=static")
    run(*line, out=outer / "finetuned")
    assert sweep.main([*QUICK, "seed=1,2", "launcher=basic", "out=all/outer/seeds"]) == 0
    shutil.rmtree(outer / "seeds/report")
    (outer / "seeds/report.html").unlink()
    assert len(listed(capsys, "all", "--paths")) == len(load_runs("all")) == 4
    assert [found.path for found in load_runs(outer)][:2] == [outer, outer / "finetuned"]
    assert listing.size_of(outer) < size + 5000
    assert report.main(["all"]) == 0
    assert len(sheet("all/report/seeds.csv")) == 4
    run(*line, out=outer / "finetuned")  # The folder of runs still means the outer one.
    assert "1 of 1 stages are finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("out", "message"), [("all", "is a folder of runs"), ("all/a/stages/b", "among the stages")]
)
def test_a_run_is_refused_a_place_where_it_would_be_mistaken(out, message, capsys):
    invent("all/a")
    before = file_contents("all")
    assert message in refusal(capsys, *QUICK, f"out={out}")
    assert file_contents("all") == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("all --yes", "does nothing without"),
        ("all --final", "does nothing without --free"),
        ("all --ignore-missing", "does nothing without"),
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


@pytest.mark.slow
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
