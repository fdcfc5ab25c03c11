"""A label of a user's dataset means one class in every split, and a faulty target is named."""

import unicodedata
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate
from torchvision.datasets import ImageFolder

from sparsetrain import UsageError, data, tasks
from sparsetrain.data.renumbering import renumbered
from tests.support import refusal, run, toy_data
from tests.support.run_files import stages

SHADES = {"ant": 50, "bée": 100, "bed": 150, "cat": 200}


def folder(root, names, **options):
    """Each class has one image, whose shade tells its name."""
    for name in names:
        Path(root, name).mkdir(parents=True)
        shade = SHADES.get(unicodedata.normalize("NFC", name), 1)
        Image.new("RGB", (2, 2), (shade,) * 3).save(Path(root, name, "a.png"))
    return ImageFolder(root, **options)


def assert_labels_name_the_pictures(found):
    for split in found.splits().values():
        images, labels = next(split.batches([torch.arange(len(split))]))
        shades = (images[:, 0, 0, 0] * 255).round().tolist()
        assert [SHADES[found.class_names[label]] for label in labels] == shades
        assert split.value_ranges().highest_target.tolist() == labels.tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: (folder("a", SHADES), folder("b", ["bed", "cat"])),
        lambda: (Subset(folder("a", SHADES), [3, 0]), Subset(folder("b", ["ant", "cat"]), [1])),
        lambda: (folder("a", SHADES), folder("b", ["cat"]), folder("c", ["be\u0301e", "bed"])),
        lambda: (
            ConcatDataset([folder("a", ["bed", "cat"]), folder("b", ["ant", "cat"])]),
            ConcatDataset([folder("c", ["cat"]), folder("d", ["bed"])]),
        ),
        lambda: (folder("a", ["be\u0301e", "bée", "cat"]), folder("b", ["bée", "cat"])),
        lambda: (folder("a", SHADES), folder("b", ["cat"], target_transform=torch.tensor)),
    ],
)
def test_image_folders_are_matched_by_name(make):
    found = data.torch_datasets.as_dataset(make())
    assert len(set(found.class_names)) == found.classes
    assert_labels_name_the_pictures(found)


def test_labels_that_the_user_has_matched_are_left_alone():
    matched = folder("b", ["bed", "cat"], target_transform=[1, 3].__getitem__)
    assert_labels_name_the_pictures(data.from_torch(folder("a", SHADES), matched))
    rewritten = folder("c", ["cat"])
    rewritten.samples = [(path, 3) for path, _ in rewritten.samples]
    assert_labels_name_the_pictures(data.from_torch(ImageFolder("a"), rewritten))


def listing(names, labels):
    rows = TensorDataset(torch.rand(len(labels), 2), torch.tensor(labels))
    rows.classes = names
    return rows


def halved(label):
    return label // 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: (folder("a", SHADES), folder("b", ["ant", "Cat"])),
            "test set has the class 'Cat', which the training set lacks. Did you mean 'cat'",
        ),
        (
            lambda: [
                folder(root, names, target_transform=halved)
                for root, names in (("a", SHADES), ("b", ["ant", "cat"]))
            ],
            "'cat' has the label 1 in the training set, but 0 in the test set",
        ),
        (
            lambda: (listing(["x", "y"], [0, 1]), listing(["y", "x"], [0, 1])),
            "'x' has the label 0 in the training set, but 1 in the test set",
        ),
        (
            lambda: (listing(["x", "y"], [0, 1]), listing(["x", "z"], [0, 1])),
            "label 1 is the class 'y' in the training set, but 'z' in the test set",
        ),
        (lambda: (folder("a", ["-1", "0", "1", "2"]), folder("b", ["0"])), "have no label"),
    ],
)
def test_classes_that_cannot_be_matched_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        data.from_torch(*make())


@pytest.mark.parametrize("collate", [None, default_collate])
def test_hugging_face_datasets_are_matched_by_their_class_labels(collate):
    datasets = pytest.importorskip("datasets")

    def table(names, labels):
        rows = datasets.Dataset.from_dict({"x": [[1.0, n] for n in labels], "label": labels})
        return rows.cast_column("label", datasets.ClassLabel(names=names)).with_format("torch")

    training = table(["good", "bad", "dull"], [0, 1, 2])
    found = data.from_torch(training, table(["dull", "good"], [0, 1, 1]), collate=collate)
    assert found.class_names == ["good", "bad", "dull"]
    assert next(found.test.batches([torch.arange(3)]))["label"].tolist() == [2, 0, 0]
    with pytest.raises(UsageError, match="class 'fine', which the training set lacks"):
        data.from_torch(training, table(["good", "fine"], [0, 1]), collate=collate)


def test_any_dataset_can_take_a_classifiers_numbering():
    toy = toy_data()
    named = data.Dataset("toy", 4, toy.train, toy.test, class_names=["a", "b", "c", "e\u0301"])
    found = renumbered(named, ["é", "x", "c", "b", "a"]).holding_out(9)
    images, labels = next(found.test.batches([torch.arange(50)]))
    plain_images, plain = next(toy.test.batches([torch.arange(50)]))
    assert torch.equal(images, plain_images)
    assert labels.tolist() == [[4, 3, 2, 0][label] for label in plain]
    assert (found.classes, len(found.validation)) == (5, 9)
    assert torch.equal(found.test.example_digests(), toy.test.example_digests())
    with pytest.raises(UsageError, match="class 'c', which the classifier lacks"):
        renumbered(named, ["a", "b", "é"])


def problem(kind: str):
    """The data of the runs below, of 40 training and 20 test examples."""
    inputs, values, labels = torch.rand(60, 4), torch.rand(60), torch.arange(60) % 3
    targets = {"prices": (values * 9e6).long(), "ids": labels * 700, "from_1": labels + 1}.get(kind)
    if kind == "stray":
        targets = labels.index_fill(0, torch.tensor(47), -1)
    elif kind in ("target", "input"):
        targets = values
        (values if kind == "target" else inputs)[47] = torch.nan
    train, test = (
        TensorDataset(inputs[part], targets[part]) for part in (slice(40), slice(40, 60))
    )
    if kind in ("from_1", "stray"):
        train.classes = ["x", "y", "z"]
    return train, test


class Masking(tasks.Supervised):
    def summed_loss(self, outputs, targets):
        known = targets.isfinite()
        return (outputs[known, 0] - targets[known]).square().sum()


@pytest.fixture
def own(monkeypatch):
    from tests.support import own_problem

    monkeypatch.setattr(own_problem, "problem", problem, raising=False)
    monkeypatch.setattr(own_problem, "Masking", Masking, raising=False)
    quick = ("model.width=0.05", "train.steps=2", "train.backend=masked", "optim.lr=1e-9")
    return ("data._target_=tests.support.own_problem.problem", *quick)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("from_1", "Example 2 of the training set has the label 3, but the 3 classes are"),
        ("from_1", "seem to start at 1, so subtract 1"),
        ("stray", "Example 7 of the test set has the label -1"),
        ("prices", "If they are values, such as prices, add task=regression"),
        ("target", "Example 7 of the test set has NaN or an infinity in its target"),
        ("input", "Example 7 of the test set has NaN or an infinity in its input"),
    ],
)
def test_a_faulty_example_is_named_before_training(kind, message, own, capsys):
    assert message in refusal(capsys, *own, f"data.kind={kind}", "out=out")
    assert not Path("out").exists()


@pytest.mark.slow
def test_whole_numbers_serve_the_task_that_is_named(own):
    prices = stages(run(*own, "data.kind=prices", "task=regression", "train.clip_norm=1"))["train"]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = problem("prices")[1].tensors[1].double().mean().item()
    assert prices["test_mae"] == pytest.approx(expected, rel=1e-4)  # The model says about 0.
    ids = stages(run(*own, "data.kind=ids", "task=classification", out="ids"))["train"]
    assert ids["test_loss"] == pytest.approx(torch.tensor(1401.0).log().item(), rel=0.1)


def test_a_task_that_masks_missing_targets_may_have_them(own):
    masking = "task._target_=tests.support.own_problem.Masking"
    assert 0 < stages(run(*own, "data.kind=target", masking))["train"]["test_loss"] < 9


class Wrapper(torch.utils.data.Dataset):
    def __init__(self, inner, order=None, relabel=int):
        self.inner, self.order, self.relabel = inner, order or range(len(inner)), relabel

    def __len__(self):
        return len(self.order)

    def __getitem__(self, index):
        image, label = self.inner[self.order[index]]
        return image, self.relabel(label)


@pytest.mark.parametrize(
    "wrap",
    [
        Wrapper,
        lambda inner: Wrapper(Wrapper(inner)),
        lambda inner: Subset(Wrapper(Subset(inner, range(len(inner))[::-1])), [1, 0]),
        lambda inner: Wrapper(ConcatDataset([inner, inner])),
    ],
)
def test_wrapped_image_folders_are_matched_by_name(wrap):
    found = data.from_torch(wrap(folder("a", SHADES)), wrap(folder("b", ["bed", "cat"])))
    assert_labels_name_the_pictures(found)


def test_a_wrapper_that_picks_or_relabels_is_checked_and_never_renumbered():
    training, test = Wrapper(folder("a", SHADES)), folder("b", ["bed", "cat"])
    assert_labels_name_the_pictures(
        data.from_torch(training, Wrapper(test, relabel=[1, 3].__getitem__))
    )
    with pytest.raises(UsageError, match=r"'cat' has the label 3 .* give it a \.classes"):
        data.from_torch(training, Wrapper(test, order=[1]))


def test_hugging_face_streams_are_matched_by_their_class_labels():
    datasets = pytest.importorskip("datasets")

    def stream(names):
        rows = datasets.Dataset.from_dict({"x": [[1.0]] * len(names), "label": range(len(names))})
        return rows.cast_column("label", datasets.ClassLabel(names=names)).to_iterable_dataset()

    found = data.from_torch(stream(["a", "b", "c"]), stream(["c", "b"]))
    assert found.class_names == ["a", "b", "c"]
    assert next(found.test.batches([torch.arange(2)]))["label"].tolist() == [2, 1]


def test_class_names_follow_a_target_transform_or_are_dropped():
    merged = folder("a", SHADES, target_transform=halved)
    assert data.from_torch(merged, merged).class_names is None
    turned = ImageFolder("a", target_transform=lambda label: 3 - label)
    assert_labels_name_the_pictures(data.from_torch(turned, turned))
    wrapped = Wrapper(ImageFolder("a"), relabel=halved)
    assert data.from_torch(wrapped, wrapped).class_names is None
