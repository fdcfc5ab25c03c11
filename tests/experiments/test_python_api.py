import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir

from sparsetrain import UsageError, analysis, models
from sparsetrain.base import files
from sparsetrain.run import main, run
from tests.support import QUICK, ROOT, TOY, refusal
from tests.support.comparisons import assert_same_tensors
from tests.support.own_problem import LANGUAGE
from tests.support.run_files import assert_same_run

OWN_MODEL = (
    *TOY,
    "model._target_=tests.support.own_problem.Net",
    "train.steps=3",
    "wandb.mode=disabled",
)


@pytest.mark.slow
def test_a_run_is_returned_with_its_stock_model_and_leaves_no_trace():
    before = torch.get_rng_state()
    first, second = (run("+exp=lottery", *QUICK, "lottery.rounds=1") for _ in "ab")
    assert torch.equal(torch.get_rng_state(), before)
    assert (first.path, first.stages, first.finished) == (second.path, second.stages, True)
    model, stock = first.model(), models.lenet_300_100((4, 8, 8), 4, width=0.05)
    assert repr(model) == repr(stock)
    assert not model.training
    assert_same_tensors(dict(model.state_dict()), first.weights("round_01"))
    assert_same_tensors(dict(first.model("round_00").state_dict()), first.weights("round_00"))
    with pytest.raises(UsageError, match="Did you mean 'rigl'"):
        run("method=rigel")


def test_a_saved_run_builds_foreign_code_only_when_allowed():
    result = run(*OWN_MODEL)
    assert type(result.model()).__name__ == "Net"
    (loaded,) = analysis.load_runs(result.path)
    with pytest.raises(UsageError, match="allow_import=True"):
        loaded.model()
    assert_same_tensors(dict(loaded.model(allow_import=True).state_dict()), result.weights())


@pytest.mark.slow
def test_it_works_inside_someone_elses_hydra_program(tmp_path):
    files.write_text(tmp_path / "theirs/config.yaml", "answer: 42")
    files.write_text(tmp_path / "mine/exp/short.yaml", "# @package _global_\nseed: 7\n")
    with initialize_config_dir(str(tmp_path / "theirs"), version_base="1.3"):
        assert run("+exp=short", *QUICK, config_dir=tmp_path / "mine").seed == 7
        assert compose("config").answer == 42


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(No weight is|no weights) left")
def test_an_edit_in_a_notebook_is_noticed(monkeypatch):
    notebook = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    cell = (
        "def power(): return {}\ndef score(network):\n    {}\n"
        "    return {{n: w.abs() ** power() for n, w in network.weights.items()}}"
    )
    overrides = (*QUICK, "method=magnitude", "method.score=__main__.score")
    exec(cell.format(1, ""), vars(notebook))
    first = run(*overrides)
    exec(cell.format(1, "# A comment."), vars(notebook))
    assert run(*overrides).path == first.path
    exec(cell.format(-1, ""), vars(notebook))
    with pytest.raises(UsageError, match=r"__main__\.score changed since"):
        run(*overrides)
    assert run(*overrides, "on_code_change=new").path != first.path


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        (*OWN_MODEL, "optim._target_=torch.optim.Adam", "method=gmp", "method.pattern=2:4"),
        (
            "+exp=lottery",
            *LANGUAGE,
            "lottery.rounds=1",
            "train.steps=3",
            "wandb.mode=disabled",
            "wandb.name='\\${no} 1e5'",
        ),
    ],
)
def test_a_run_is_repeated_from_its_own_config(overrides):
    first = run(*overrides)
    again = run(first.path / "config.yaml", "out=again", allow_import=True)
    assert_same_run(first.path, again.path)
    assert again.config["wandb"] == first.config["wandb"]
    assert main([str(again.path / "config.yaml"), "--allow-import"]) == 0
    assert [path.name for path in Path("results/runs").iterdir()] == [first.path.name]
    assert run(first.path / "config.yaml", "seed=1", allow_import=True).path != first.path


def test_a_config_of_the_first_release_is_the_same_run(capsys):
    shutil.copytree(ROOT / "tests/samples/run_format_1", "old")
    assert run("old/config.yaml", "out=old", "distill.teacher=null").finished
    assert "resuming from step 5" in capsys.readouterr().out
    assert "has made its choices already" in refusal(capsys, "old/config.yaml", "method=rigl")
    assert "gone/config.yaml is missing" in refusal(capsys, "gone/config.yaml")


def test_a_repeat_on_other_data_says_so(capsys):
    torch.save(models.lenet_300_100((4, 8, 8), 4, width=0.05).state_dict(), "start.pt")
    first = run(*QUICK, "model.weights=start.pt")
    torch.save(models.lenet_300_100((4, 8, 8), 4, width=0.05).state_dict(), "start.pt")
    with pytest.warns(UserWarning, match="no exact repeat.*weights"):
        assert run(first.path / "config.yaml", allow_import=True).path != first.path
