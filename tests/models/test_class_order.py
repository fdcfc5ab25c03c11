"""A pretrained classifier's outputs go by the names of the classes, whatever its library."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from PIL import Image
from timm.models import save_for_hf

from sparsetrain import UsageError, models
from sparsetrain.config.composing import compose_config
from sparsetrain.data.images.class_names import imagenet_classes
from sparsetrain.job.binding import bind_job
from sparsetrain.records import migrations
from tests.support.hub_folders import saved_bert

NAMES = ["zebra", "Ant", "moth"]
SORTED = [1, 2, 0]
TIMM = ("model=timm", "model.name=tiny")


def workbench(*overrides, classes=("ant", "moth", "zebra")):
    for shade, name in enumerate(classes):
        (folder := Path("photos", "val", name)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (90 + shade,) * 3).save(folder / "1.png")
    words = ["data=folder", "data.root=photos", "train.epochs=0", *overrides]
    return bind_job(compose_config(words)).workbench()


def saved_timm(names=NAMES):
    model = timm.create_model("test_resnet", num_classes=3)
    save_for_hf(model, "tiny", model_config={"label_names": names}, safe_serialization=True)
    return model.state_dict()


@pytest.mark.parametrize("names", [NAMES, {"2": "moth", "0": "zebra", "1": "ant"}])
@pytest.mark.parametrize(
    "source",
    [TIMM, ("model=timm", "model.name=test_resnet", "model.weights=tiny/model.safetensors")],
)
def test_timms_outputs_follow_its_label_names(source, names):
    state, weights = saved_timm(names), workbench(*source).given_weights
    for name in ("fc.weight", "fc.bias"):
        assert torch.equal(weights[name], state[name][SORTED])


def test_a_teachers_file_is_ordered_too():
    state = saved_timm()
    for shade, name in enumerate(("ant", "moth", "zebra")):
        Path("photos/train", name).mkdir(parents=True)
        Image.new("RGB", (8, 8), (50 + shade,) * 3).save(f"photos/train/{name}/1.png")
    words = ("model=timm", "model.name=test_resnet", "distill.teacher=tiny/model.safetensors")
    teacher = workbench(*words, "train.epochs=1", "train.batch_size=3").task.teacher
    assert torch.equal(teacher.fc.weight, state["fc.weight"][SORTED])


def test_data_with_some_of_the_classes_is_numbered_as_the_classifier_is():
    saved_timm()
    assert workbench(*TIMM, classes=("moth", "zebra")).data.test.labels.tolist() == [2, 0]


@pytest.mark.slow
def test_other_names_are_refused_unless_they_are_to_go_by_position():
    state = saved_timm(["cat", "dog", "eel"])
    with pytest.raises(UsageError, match=r"other classes \(cat, dog, eel\).*match_classes=false"):
        workbench(*TIMM)
    weights = workbench(*TIMM, "model.match_classes=false").given_weights
    assert torch.equal(weights["fc.weight"], state["fc.weight"])
    assert "fc.weight" not in workbench(*TIMM, "model.new_classifier=true").given_weights


def test_torchvisions_outputs_follow_its_categories(monkeypatch):
    published = torchvision.models.SqueezeNet1_1_Weights
    state = models.torchvision(classes=3, name="squeezenet1_1").state_dict()
    monkeypatch.setattr(published, "get_state_dict", lambda *_, **__: state)
    monkeypatch.setitem(published.DEFAULT.meta, "categories", NAMES)
    weights = workbench("model=squeezenet1_1", "model.weights=torchvision:DEFAULT").given_weights
    assert torch.equal(weights["classifier.1.weight"], state["classifier.1.weight"][SORTED])


def test_a_file_of_transformers_follows_the_config_beside_it():
    saved_bert("base", labels=["bad", "good"])
    state = saved_bert("tuned", labels=["good", "bad"]).state_dict()
    Path("a.csv").write_text("text,label\ngood film,good\nbad plot,bad\n")
    words = ["data=labelled_text", "data.test=a.csv", "train.epochs=0", "model=hf"]
    words += ["model.name=base", "model.weights=tuned/model.safetensors"]
    weights = bind_job(compose_config(words)).workbench().given_weights
    assert torch.equal(weights["classifier.weight"], state["classifier.weight"].flip(0))


def test_a_run_that_was_saved_with_outputs_by_position_keeps_them_so():
    state = saved_timm()
    workbench(*TIMM)
    config = compose_config(["data=folder", "data.root=photos", "train.epochs=0", *TIMM])
    del config["model"]["match_classes"]
    stored = config | {"format": migrations.RUN_FORMAT, "environment": {}}
    config["model"] = migrations.config(stored)["model"]
    assert torch.equal(bind_job(config).workbench().given_weights["fc.weight"], state["fc.weight"])


@pytest.mark.parametrize("has_train", [False, True])
@pytest.mark.parametrize(("outputs", "labels"), [(1000, [5, 300, 999]), (3, [0, 1, 2])])
def test_wordnet_ids_are_matched_to_a_plain_file_of_weights(has_train, outputs, labels):
    ids = [imagenet_classes()[number] for number in (5, 300, 999)]
    for shade, name in enumerate(ids if has_train else ()):
        (folder := Path("photos", "train", name)).mkdir(parents=True)
        Image.new("RGB", (8, 8), (40 + shade,) * 3).save(folder / "1.png")
    torch.save(timm.create_model("test_resnet", num_classes=outputs).state_dict(), "w.pt")
    bench = workbench("model=timm", "model.name=test_resnet", "model.weights=w.pt", classes=ids)
    assert (bench.data.classes, bench.data.test.labels.tolist()) == (outputs, labels)
