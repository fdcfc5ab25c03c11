"""A run's numbers mean what they say, and a run says what it found."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.nn.utils import prune

import sparsetrain as st
from sparsetrain import models, report
from sparsetrain.base import files
from tests.support import QUICK, QUICK_KEYS, refusal, run
from tests.support.comparisons import assert_same_tensors
from tests.support.run_files import sheet, stages, tensors

FOLDER = ("data=folder", "data.root=pets", *QUICK_KEYS)


@pytest.mark.slow
def test_total_flops_include_every_run_that_led_here():
    dense = stages(run(*QUICK, out="dense"))["train"]
    lottery = ("+exp=lottery", *QUICK, "lottery.rounds=1")
    rounds = stages(run(*lottery, "start.run=dense", out="lottery"))
    spent = dense["training_flops"] + sum(rounds[f"round_0{r}"]["training_flops"] for r in (0, 1))
    assert rounds["round_01"]["total_training_flops"] == spent
    more = stages(run(*QUICK, "start.run=lottery", out="more"))["train"]
    assert more["total_training_flops"] == spent + more["training_flops"]
    again = stages(run(*QUICK, "start.run=lottery", "start.take=ticket"))["train"]
    assert again["total_training_flops"] == spent  # It takes the place of round 1.


@pytest.fixture
def pets():
    for split in ("train", "val"):
        for name, colour in {"cat": "red", "dog": "green", "eel": "blue"}.items():
            Path("pets", split, name).mkdir(parents=True)
            for index in range(2):
                image = Image.new("RGB", (8, 8), colour)
                image.putpixel((index, len(split)), (0, 0, 0))
                image.save(f"pets/{split}/{name}/{index}.png")


@pytest.mark.slow
def test_classes_are_compared_by_name(pets, capsys):
    run(*FOLDER, out="trained")
    run(*FOLDER, "start.run=trained", "train.steps=0", out="same")
    for split in ("train", "val"):
        shutil.move(f"pets/{split}/cat", f"pets/{split}/z_cat")
    for start in ("start.run=trained", "model.weights=trained/stages/train/weights.safetensors"):
        for steps in (0, 1):
            assert "'cat'" in refusal(capsys, *FOLDER, start, f"train.steps={steps}")
    run(*FOLDER, "start.run=trained", "model.new_classifier=true", out="new")


@pytest.mark.slow
def test_a_run_prints_what_it_found_and_a_report_names_the_classes(pets, capsys):
    files.write_text(Path("pets/train/cat/notes.txt"), "")
    shutil.copy("pets/train/cat/0.png", "pets/train/cover.png")
    shutil.rmtree("pets/val/eel")
    run(*FOLDER, out="runs/dense")
    assert capsys.readouterr().out.partition("Device: cpu")[0].splitlines()[:3] == [
        "Data: pets, with 6 training, 4 test images of 3×8×8 in 3 classes (cat, dog, eel).",
        "Passed over 2 in pets/train: .txt files (1), images outside class folders (1).",
        "pets/val lacks 1 of the classes, such as 'eel'.",
    ]
    run(*FOLDER, "method=static", out="runs/static")
    assert report.main(["runs"]) == 0
    worst = sheet("runs/report/classes.csv")[0]["worst_classes"]
    assert sorted(re.findall(r"[a-z]+", worst)) == ["cat", "dog"]


def pruned_by_torch():
    model = models.lenet_300_100((4, 8, 8), 4, width=0.05)
    layers = {name: model.get_submodule(name) for name in ("fc1", "fc2", "fc3")}
    for layer in layers.values():
        prune.l1_unstructured(layer, "weight", 0.8)
    return model, {f"{name}.weight": layer.weight_mask.bool() for name, layer in layers.items()}


def test_the_zeros_of_given_weights_need_a_choice_and_can_be_adopted(capsys):
    model, masks = pruned_by_torch()
    st.take_torch_masks(model)
    torch.save(model.state_dict(), "pruned.pt")
    error = refusal(capsys, *QUICK, "model.weights=pruned.pt")
    assert re.search("80.00% of .* are zeros.*method=fixed", error)
    result = stages(run(*QUICK, "model.weights=pruned.pt", "method=fixed"))["train"]
    assert result["sparsity"] == 0.8
    assert_same_tensors({name: tensors("out")[name] != 0 for name in masks}, masks)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("form", ["bool", "integers under DDP", "torch's pruning", "ours"])
def test_masks_from_a_file(form, capsys):
    model, masks = pruned_by_torch()
    if form == "bool":
        save_file(masks, "masks")
    elif form == "integers under DDP":
        torch.save({f"module.{name}": mask.int() for name, mask in masks.items()}, "masks")
    else:
        if form == "ours":
            st.sparsify(model, None, st.methods.fixed(st.take_torch_masks(model)))
        torch.save(model.state_dict(), "masks")
    line = (*QUICK, "method=fixed")
    assert_same_tensors(tensors(run(*line, "method.masks=masks"), kind="masks"), masks)
    run(*line, f"method.masks={shutil.copy('masks', 'moved')}")
    save_file({name: ~mask for name, mask in masks.items()}, "masks")
    assert "inputs.masks" in refusal(capsys, *line, "method.masks=masks", "out=out")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "these have none"),
        ({"fc3.weight": torch.rand(4, 5)}, "other than 0 and 1"),
        ({"fc3.weight": torch.zeros(5, 4)}, r"has shape \(5, 4\)"),
        ({"fc3.weight": torch.ones(4, 5)}, "prunes nothing"),
        ({"head.weight": torch.zeros(4, 5)}, "'head.weight' names no tensor"),
    ],
)
def test_masks_that_cannot_be_right_are_refused(content, message, capsys):
    torch.save(content, "masks.pt")
    given = "null" if content is None else "masks.pt"
    assert re.search(message, refusal(capsys, *QUICK, "method=fixed", f"method.masks={given}"))


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("method=rigl method.seed_moments=true", "seed_moments"),
        ("method=rigl method.seed_moments=true optim=adam", None),
        ("method=rigl train.score_examples=5", "train.score_examples"),
        ("method=snip train.score_examples=5", None),
        ("method=rigl method.grow=snip train.score_examples=5", None),
        ("method=topkast optim.weight_decay=0", "explore"),
        ("method=topkast", None),
    ],
)
def test_whether_a_key_acts_depends_on_the_method(line, idle, capsys):
    if idle is None:
        run(*QUICK, *line.split())
    else:
        assert idle in refusal(capsys, *QUICK, *line.split())
