"""A result belongs to the code and the files that made it."""

import importlib
import shutil
from pathlib import Path

import pytest
from hypothesis import given, strategies
from PIL import Image

from sparsetrain import analysis, data, report, sweep
from sparsetrain.records.user_code import code_digests
from sparsetrain.run import main
from tests.support import QUICK, QUICK_KEYS, refusal, run
from tests.support.own_code import SCORE, save_module
from tests.support.released import write_every_dataset
from tests.support.run_files import file_contents, sheet

pytestmark = pytest.mark.usefixtures("own_code")

GMP = (*QUICK, "method=gmp", "method.score=my_scores.mine")
SWEEP = [*GMP, "launcher=basic", "out=sweep"]
NEGATED = SCORE.replace("w.abs()", "-w.abs()")


@pytest.fixture
def edited():
    save_module("my_scores.py", SCORE)
    assert sweep.main([*SWEEP, "seed=0"]) == 0
    save_module("my_scores.py", NEGATED)


def seeds_of_rows():
    return sorted(row["seeds"] for row in sheet("sweep/report/results.csv"))


@pytest.mark.slow
def test_a_sweep_after_an_edit_stops_before_anything_runs(edited, capsys):
    before = file_contents("sweep")
    assert sweep.main([*SWEEP, "seed=0,1"]) == 1
    error = capsys.readouterr().err
    assert all(part in error for part in ("my_scores.py changed", "=new", "=keep"))
    assert file_contents("sweep") == before


@pytest.mark.slow
@pytest.mark.filterwarnings("default:.*different versions")
def test_a_new_run_lies_beside_the_old_one_and_is_never_averaged_with_it(edited, capsys):
    (old,) = Path("sweep").glob("train-*")
    before = file_contents(old)
    assert sweep.main([*SWEEP, "seed=0,1", "on_code_change=new"]) == 0
    assert file_contents(old) == before
    assert report.main(["sweep"]) == 0
    assert "different versions of my_scores.py" in capsys.readouterr().err
    assert seeds_of_rows() == ["1", "2"]
    for text, seeds in ((NEGATED, "seed=0,1"), (SCORE, "seed=0")):  # Each finds its own runs.
        save_module("my_scores.py", text)
        assert sweep.main([*SWEEP, seeds]) == 0
        assert "finished, 0 to run" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("default:.*It is kept")
def test_a_kept_run_counts_as_the_new_codes_from_then_on(edited, capsys):
    assert sweep.main([*SWEEP, "seed=0,1", "on_code_change=keep"]) == 0
    assert "1 finished, 1 to run" in capsys.readouterr().out
    assert seeds_of_rows() == ["2"]
    assert sweep.main([*SWEEP, "seed=0,1"]) == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("default:.*different versions")
def test_runs_that_start_from_other_code_are_not_averaged_either(edited):
    assert sweep.main([*SWEEP, "seed=1"]) == 0
    assert sweep.main([*QUICK, "start.run=sweep", "seed=0,1", "launcher=basic", "out=next"]) == 0
    assert [row["seeds"] for row in sheet("next/report/results.csv")] == ["1", "1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("model._target_=my_code.make", "from sparsetrain.models import lenet_300_100 as make"),
        ("data._target_=my_code.make", "from tests.support import toy_data as make"),
        ("method=gmp method._target_=my_code.make", "from sparsetrain.methods import gmp as make"),
        ("method=rigl method.grow=my_code.mine", SCORE),
    ],
)
def test_a_users_model_data_or_method_is_followed(line, text, capsys):
    save_module("my_code.py", f"{text}\nFACTOR = 1\n")
    run(*QUICK, *line.split())
    save_module("my_code.py", f"{text}\nFACTOR = 2\n")
    assert "my_code.py changed" in refusal(capsys, *QUICK, *line.split(), "out=out")


def test_imports_are_followed_through_the_project_and_not_into_libraries():
    project = {
        "my_project/__init__.py": "import json, torch",
        "my_project/scores.py": "from . import near\ndef mine():\n    import my_space.deep.late",
        "my_project/near.py": "from .inner.util import *",
        "my_project/inner/__init__.py": "",
        "my_project/inner/util.py": "from .. import scores",
        "my_space/deep/late.py": "raise SystemExit",
    }
    for path, text in {**project, "my_project/unused.py": ""}.items():
        save_module(path, text)
    importlib.import_module("my_project.scores")
    values = [
        "my_project.scores.mine",
        "torch.nn.Linear",
        "fc1.weight",
        "sparsetrain.models.vgg",
        3,
    ]
    assert list(code_digests(values)) == sorted(project)


def test_comments_docstrings_and_blank_lines_are_no_change():
    def digests(text):
        save_module("my_scores.py", text)
        importlib.import_module("my_scores")
        return code_digests(["my_scores.mine"])

    @given(strategies.lists(strategies.sampled_from(["", "  ", "# Café", '    """Why."""'])))
    def check(lines):
        head, body = SCORE.splitlines()
        assert digests("\r\n".join(["\ufeff# Mine", head, *lines, body + "  # Why."])) == plain

    plain = digests(SCORE)
    check()
    assert digests(NEGATED) != plain


@pytest.mark.filterwarnings("default:.*older code still runs")
def test_a_module_that_was_edited_after_its_import_is_recorded_as_it_runs(capsys):
    save_module("my_scores.py", SCORE)
    run(*GMP)
    Path("my_scores.py").write_text(NEGATED)
    run(*GMP, "seed=1", out="second")
    assert "the older code still runs" in capsys.readouterr().err
    assert len(analysis.group_runs(analysis.load_runs("out", "second"))) == 1


@pytest.mark.slow
def test_streamed_files_that_change_under_the_same_names_make_another_run(capsys):
    write_every_dataset()
    for number, path in enumerate(sorted(Path("images/val").rglob("*.png"))):
        Image.new("L", (8, 8), number).save(path)  # Or they would be the training images.
    image = Path("images/train/n01440764/0.bmp")
    Image.new("RGB", (8, 8), "red").save(image)
    line = ["data=imagenet", *QUICK_KEYS, "data.size=8", "data.workers=0", "train.steps=1"]
    before = data.imagenet("images").fingerprint()
    assert main([*line, "data.root=images"]) == 0
    run(*line, "data.root=images")
    assert main([*line, f"data.root={shutil.copytree('images', 'moved')}"]) == 0
    assert len(analysis.load_runs("results")) == 1
    Image.new("RGB", (8, 8), "blue").save(image)  # Of the same size in bytes.
    assert data.imagenet("images").fingerprint() != before
    assert "files have changed" in refusal(capsys, *line, "data.root=images", "out=out")
    assert main([*line, "data.root=images", "seed=1"]) == main([*line, "data.root=images"]) == 0
    with pytest.warns(UserWarning, match="versions of the data's files"):
        groups = analysis.group_runs(analysis.load_runs("results"))
    assert sorted(len(group.runs) for group in groups) == [1, 2]
