"""What every file in conf/method must satisfy. A new file joins by existing."""

import inspect
import re
from itertools import product

import pytest
import torch

import sparsetrain as st
from sparsetrain import models
from sparsetrain.job.binding import bind_job
from sparsetrain.sparsity.parts.patterns import FanIn, NOfM
from sparsetrain.training.checkpoints import Checkpoints
from tests.support import METHODS, ROOT, STRUCTURED, TOY, deep_enough, run
from tests.support.comparisons import assert_same_tensors
from tests.support.own_code import save_module
from tests.support.own_problem import LANGUAGE, VOCABULARY
from tests.support.run_files import assert_same_run, stages, tensors
from tests.support.trainers import MLP, composed, interrupt, start_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:.*(rows to fit them on|stay dense|[Nn]o weights? (is )?left)"
    ),
]
CONVNET = (*TOY, "model._target_=tests.support.toy_convnet", "~model.width", "~model.init")
WITHOUT_NORMS = [name for name in METHODS if name != "slimming"]


def job(name, *overrides):
    return bind_job(composed(f"method={name}", *overrides))


def trainer(name, *overrides):
    made = job(name, *overrides)
    if made.method.narrows_to is not None:
        pytest.skip("it changes the architecture, and then trains as method=dense does")
    bench = made.workbench()
    return bench.trainer(bench.initial_model(), made.method)


def test_slimming_learns_and_ends_with_its_share_of_the_channels():
    """It needs norms, which the models of the other two tests of learning lack."""
    assert (
        stages(run(*CONVNET, "method=slimming", "train.epochs=16"))["train"]["test_accuracy"] > 0.6
    )
    weights, masks = tensors("out"), tensors("out", kind="masks")
    assert not any(weights[key][~mask].any() for key, mask in masks.items())
    assert masks["1.weight"].sum() + masks["5.weight"].sum() == 8


@pytest.mark.parametrize("name", [name for name in WITHOUT_NORMS if name not in STRUCTURED])
def test_it_learns_and_ends_with_exact_counts_in_a_valid_pattern(name):
    overrides = ("+exp=train", "train.epochs=2")
    result = stages(run(f"method={name}", *overrides, *start_for(name, *overrides)))["train"]
    assert result["test_accuracy"] > 0.6
    weights, masks = tensors("out"), tensors("out", kind="masks")
    assert not any(weights[key][~mask].any() for key, mask in masks.items())
    kept, total = (sum(int(f(mask)) for mask in masks.values()) for f in (torch.sum, torch.numel))
    assert result["sparsity"] == (total - kept) / total

    made = job(name)
    if made.method.narrows_to is not None:
        assert result["parameters"] == pytest.approx(26_620 + 410, rel=0.02)
        return
    models.lenet_300_100().load_state_dict(weights, strict=True)
    target, pattern = made.config["method"].get("sparsity"), made.method.pattern
    if target is None:
        assert (kept == total) == made.method.is_dense
    elif isinstance(pattern, FanIn):
        assert all(len(set(mask.sum(1).tolist()) - {0}) == 1 for mask in masks.values())
        assert 0 <= total * (1 - target) - kept < sum(map(len, masks.values()))
    else:
        assert kept == total - round(target * total)
    if isinstance(pattern, NOfM):
        assert all((mask.view(-1, pattern.m).sum(1) == pattern.n).all() for mask in masks.values())


@pytest.mark.parametrize("name", WITHOUT_NORMS)
def test_it_learns_a_language_with_exact_counts(name):
    sparsity = ["method.sparsity=0.5"] if "sparsity" in job(name).config["method"] else []
    overrides = (*LANGUAGE, "train.steps=40", *start_for(name, *LANGUAGE))
    if name == "edge_popup":  # No weight learns, so a dense head would stay random.
        overrides += ("masks.include=[blocks,head]",)
    result = stages(run(*overrides, f"method={name}", *sparsity))["train"]
    assert result["test_perplexity"] < VOCABULARY / 2  # A guess has the whole vocabulary's.
    weights, masks = tensors("out"), tensors("out", kind="masks")
    assert not any(weights[key][~mask].any() for key, mask in masks.items())
    if name in STRUCTURED:
        assert result["unit_sparsity"] == 0.5
    elif sparsity and name != "small_dense":
        assert result["masked_sparsity"] == pytest.approx(0.5, abs=0.03 if name == "srigl" else 0)


@pytest.mark.parametrize(
    ("name", "problem"),
    [*product(METHODS, ["sgd", "adamw"]), *product(WITHOUT_NORMS, ["language"])],
)
def test_resume_is_bit_identical_and_baking_changes_nothing(name, problem, tmp_path):
    if name in ("variational_dropout", "maskllm") and problem == "sgd":
        problem = "adam"
    convnet = (*TOY, *deep_enough(name)) if name == "shortgpt" else CONVNET
    overrides = LANGUAGE if problem == "language" else (*convnet, f"optim={problem}")
    if name in ("rigl", "srigl", "granet"):
        overrides += ("method.interval=2",)
    if "sparsity" in (made := job(name)).config["method"] and name not in ("srste", "sste"):
        overrides += ("method.sparsity=0.5",)
    whole, checkpoints = trainer(name, *overrides), Checkpoints(tmp_path)
    for step in whole.steps():
        if step == 9:  # In the middle of an epoch.
            checkpoints.save(step, whole.state_dict())
    resumed = trainer(name, *overrides)
    resumed.load_state_dict(checkpoints.load())
    assert next(resumed.steps()) == 10
    list(resumed.steps())
    assert_same_tensors(resumed.model.state_dict(), whole.model.state_dict())
    assert resumed.flops.total() == whole.flops.total()
    assert resumed.window.take() == whole.window.take()
    if "interval" in made.config["method"]:
        assert resumed.sparsifier.last_update.step > 9

    inputs = torch.randint(9, (5, 8)) if problem == "language" else torch.randn(5, 4, 8, 8)
    baked, masked = (each.eval()(inputs) for each in (st.bake(whole.model), whole.model))
    assert torch.equal(baked, masked)


@pytest.mark.parametrize("name", METHODS)
def test_the_file_lists_every_argument_with_the_librarys_default(name):
    section = composed(f"method={name}")["method"]
    parameters = inspect.signature(getattr(st.methods, name)).parameters
    assert list(section) == ["_target_", *parameters]
    different = {key for key, each in parameters.items() if section[key] != each.default}
    if "budget" in different and parameters["budget"].default is None:  # The pattern chooses it.
        assert section["budget"] == "global"
        different.remove("budget")
    assert different <= {"sparsity"} | ({"init"} if name == "edge_popup" else set())


@pytest.mark.parametrize(
    "overrides",
    [
        ("method._target_=my_parts.steady",),
        ("method=rigl", "method.pattern=my_parts.FanOut", "method.budget=my_parts.DenserEarly"),
    ],
)
def test_the_manuals_own_parts_hold_and_resume(overrides, own_code, monkeypatch):
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    save_module("my_parts.py", re.search(r"# my_parts\.py.*?(?=```)", page, re.DOTALL)[0])
    overrides = (*MLP, *overrides, "method.sparsity=0.5")
    assert interrupt(monkeypatch, overrides, 10) > 0
    assert_same_run(run(*overrides), run(*overrides, out="whole"))
    mask = tensors("out", kind="masks")["fc1.weight"]
    assert mask.float().mean() == pytest.approx(0.5, abs=0.02)
    assert (len(mask.sum(0).unique()) == 1) == ("method=rigl" in overrides)
