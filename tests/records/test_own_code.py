"""An edit to a checkout of sparsetrain, or to a saved model's code, counts as a change of code."""

import shutil
from pathlib import Path

import pytest
import torch

import sparsetrain
from sparsetrain import UsageError, analysis, export, sweep
from sparsetrain.records import sources
from sparsetrain.records.own_code import own_digests
from tests.support import QUICK, TOY, refusal, run
from tests.support.own_code import save_module
from tests.support.run_files import sheet

pytestmark = [
    pytest.mark.usefixtures("own_code"),
    pytest.mark.filterwarnings("default:.*(different versions|It is kept)"),
]
SWEEP = [*QUICK, "launcher=basic", "out=sweep"]
MODEL = """from torch import nn

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.ReLU(), nn.Linear(8, 4))
"""
OWN = (*TOY, "model._target_=my_net.net", "train.steps=2", "train.backend=masked")


def seeds_of_rows(folder):
    return sorted(row["seeds"] for row in sheet(f"{folder}/report/results.csv"))


def edit_checkout(monkeypatch, folder="sparsetrain/sparsity/parts"):
    monkeypatch.setattr(sources, "own_digests", lambda: own_digests() | {folder: "edited"})


def test_only_an_edit_to_code_that_results_depend_on_changes_a_digest():
    def digests(name, path=None, change=None):
        for part in ("methods", "cli"):
            shutil.copytree(Path(sparsetrain.__file__).parent / part, Path(name, part))
        if path is not None:
            Path(name, path).write_text(change(Path(name, path).read_text()))
        return own_digests(Path(name).absolute())

    plain = digests("plain")
    assert list(plain) == ["sparsetrain/methods"]
    assert digests("a", "methods/gradual.py", lambda text: f'"""New."""\n{text}# Why.\n') == plain
    assert digests("b", "cli/messages.py", lambda text: f"{text}WIDTH = 1\n") == plain
    assert digests("c", "methods/gradual.py", lambda text: text.replace("75%", "76%")) != plain
    assert digests("d", "methods/gradual.py", lambda text: f"{text}WIDTH = 0\n") != plain


@pytest.mark.slow
def test_seeds_from_before_and_after_an_edit_to_the_checkout_are_not_averaged(monkeypatch, capsys):
    assert sweep.main([*SWEEP, "seed=0"]) == 0
    edit_checkout(monkeypatch)
    assert sweep.main([*SWEEP, "seed=0,1"]) == 1
    assert "sparsetrain/sparsity/parts changed" in capsys.readouterr().err
    assert sweep.main([*SWEEP, "seed=1"]) == 0
    assert [len(group.runs) for group in analysis.group_runs(analysis.load_runs("sweep"))] == [1, 1]
    assert sweep.main([*SWEEP, "seed=0,1", "on_code_change=keep"]) == 0
    assert seeds_of_rows("sweep") == ["2"]


@pytest.mark.slow
def test_an_upgrade_is_no_edit(monkeypatch):
    assert sweep.main([*SWEEP, "seed=0"]) == 0
    edit_checkout(monkeypatch)
    monkeypatch.setattr(sources, "__version__", "99.0")
    assert sweep.main([*SWEEP, "seed=0,1"]) == 0
    assert seeds_of_rows("sweep") == ["2"]


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["theirs", "ours"])
def test_students_of_teachers_that_other_code_made_are_not_averaged(edited, monkeypatch):
    for seed in (0, 1):
        sign = "-" if seed and edited == "theirs" else ""
        save_module("my_penalty.py", f"def cost(model):\n    return {sign}model.fc1.bias.sum()")
        if seed and edited == "ours":
            edit_checkout(monkeypatch)
        run(*QUICK, "task.penalty=my_penalty.cost", f"seed={seed}", out=f"teachers/{seed}")
    assert sweep.main([*SWEEP, "distill.teacher=teachers", "seed=0,1"]) == 0
    assert seeds_of_rows("sweep") == ["1", "1"]


@pytest.mark.slow
def test_a_saved_model_is_not_rebuilt_with_edited_code_unless_asked(capsys):
    save_module("my_net.py", MODEL)
    (saved,) = analysis.load_runs(run(*OWN, out="source"))
    save_module("my_net.py", MODEL.replace("ReLU", "Tanh"))
    with pytest.raises(UsageError, match=r"my_net.py changed.*on_code_change='keep'"):
        saved.model(allow_import=True)
    kept = saved.model(allow_import=True, on_code_change="keep")
    assert torch.equal(kept[1].weight, saved.weights()["1.weight"])
    exporting = ["source", "--format", "state_dict", "--allow-import"]
    assert export.main(exporting) == 1
    assert "my_net.py changed" in capsys.readouterr().err
    assert export.main([*exporting, "--on-code-change", "keep"]) == 0
    for link in ("start.run=source", "distill.teacher=source"):
        assert "my_net.py changed" in refusal(capsys, *OWN, link)
    run(*OWN, "start.run=source", "on_code_change=new")


def test_of_our_own_code_only_an_edit_to_the_models_stops_a_saved_one(monkeypatch):
    (saved,) = analysis.load_runs(run(*QUICK))
    edit_checkout(monkeypatch)
    saved.model()
    edit_checkout(monkeypatch, "sparsetrain/models")
    with pytest.raises(UsageError, match="sparsetrain/models changed"):
        saved.model()
