import multiprocessing
import os
import sys

import pytest
import torch
import torchvision
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from sparsetrain import UsageError
from sparsetrain.data import from_torch
from sparsetrain.data.holding_out import holding_out_by
from sparsetrain.data.own import torch_split
from sparsetrain.data.torch_datasets import as_dataset
from tests.support import refusal, run
from tests.support.own_problem import NoisyCurves, blobs, counting
from tests.support.run_files import stages


@pytest.mark.slow
def test_a_torchvision_dataset_is_a_target_as_it_stands(capsys):
    keys = ("data.size=60", "data.image_size=[3,8,8]", "data.num_classes=3", "data.validation=9")
    result = stages(run("data._target_=torchvision.datasets.FakeData", *keys, "train.steps=2"))[
        "train"
    ]
    held = result["test_examples"]
    assert result["validation_examples"] == 9
    described = f"{51 - held} training, 9 validation, {held} test images of 3×8×8 in 3 classes"
    assert described in capsys.readouterr().out


def test_one_dataset_of_random_values_is_learnt_and_found_again(capsys):
    overrides = ("data._target_=tests.support.own_problem.blobs", "train.batch_size=16")
    assert stages(run(*overrides))["train"]["test_accuracy"] > 0.75
    run(*overrides)
    assert "finished already" in capsys.readouterr().out


def test_an_examples_augmentation_depends_on_the_seed_and_its_index_alone():
    alone, shared = (from_torch(NoisyCurves(20, 0), workers=count).train for count in (0, 2))
    before, order = torch.get_rng_state(), torch.arange(18)
    whole = next(alone.batches([order], 5))[0]
    pieces = torch.cat([inputs for inputs, _ in shared.batches(order.flip(0).split(5), 5)])
    assert torch.equal(pieces.flip(0), whole)
    assert not (next(alone.batches([order], 6))[0] == whole).any()
    assert torch.equal(torch.get_rng_state(), before)


def test_the_fingerprint_follows_every_example():
    inputs, labels = blobs().tensors
    first = from_torch(TensorDataset(inputs, labels)).fingerprint()
    assert from_torch(list(zip(inputs.clone(), labels, strict=True))).fingerprint() == first
    inputs[37, 2] += 1
    assert from_torch(TensorDataset(inputs, labels)).fingerprint() != first


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": [1.0 * n, 2.0], "y": n % 2} for n in range(30))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: (blobs(), blobs(4)), (90, None, 90, "classification", 4)),
        (
            lambda: (blobs(), Subset(blobs(), [0]), Subset(blobs(), [1, 2])),
            (90, 1, 2, "classification", 3),
        ),
        (
            lambda: {"train": blobs(), "val": Subset(blobs(), [0])},
            (90, None, 1, "classification", 3),
        ),
        (lambda: {"test": NoisyCurves(5, 0)}, (None, None, 5, "regression", 1)),
        (Stream, (27, None, 3, "classification", 2)),
        (lambda: TensorDataset(torch.arange(40).view(10, 4)), (9, None, 1, "causal_lm", 40)),
        (lambda: TensorDataset(torch.ones(10, 4)), (9, None, 1, None, 1)),
    ],
)
def test_the_splits_and_the_task_are_found(make, expected):
    with holding_out_by("position"):
        found = as_dataset(make())
    sizes = [split and len(split) for split in (found.train, found.validation, found.test)]
    assert (*sizes, found.task, found.classes) == expected


def test_images_become_what_to_tensor_makes():
    plain, converted = (
        torchvision.datasets.FakeData(2, (3, 4, 5), transform=each)
        for each in (None, torchvision.transforms.ToTensor())
    )
    assert torch.equal(from_torch(None, plain).test.example()[0], converted[0][0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (DataLoader(blobs()), blobs()), "Return its .dataset"),
        (lambda: [torch.tensor(each) for each in counting(9, 0)], "collate="),
        (lambda: TensorDataset(torch.ones(0, 2)), "has no examples"),
        (lambda: TensorDataset(torch.ones(20, 2), -torch.ones(20).long()), "the label -1"),
        (lambda: Subset(blobs(), [0, 1, 99]), "Example 99 cannot be read: IndexError"),
        (lambda: {"training": blobs()}, "must return a Dataset.* the key 'training'"),
        (lambda: {"train": blobs(), "val": blobs(), "dev": blobs()}, "both 'val' and 'dev'"),
        (
            lambda: [([1.0, n], None if n == 70 else 0) for n in range(99)],
            "Example 70 .* no number",
        ),
    ],
)
def test_what_is_no_dataset_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        as_dataset(make())


def test_our_augmentation_is_refused_for_it(capsys):
    own = "data._target_=tests.support.own_problem.blobs"
    assert "apply torchvision's transforms itself" in refusal(capsys, own, "train.rand_augment=9")
    assert "train.cutmix needs images" in refusal(capsys, own, "train.cutmix=1")


class Large(Dataset):
    """Each example is so large that the run's identity has only a sample of them."""

    def __init__(self):
        self.shades, self.labels = list(range(40)), [n % 2 for n in range(40)]

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return torch.full((5, 5), float(self.shades[index])), self.labels[index]


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate])
@pytest.mark.parametrize("edited", ["shades", "labels"])
def test_a_change_outside_the_identitys_sample_is_noticed(edited, collate, monkeypatch):
    monkeypatch.setattr(torch_split, "_MOST_BYTES_READ", 500)
    rows = Large()
    before = from_torch(None, rows, collate=collate, classes=2)
    expected = before.fingerprint_by_name(), before.fingerprint()
    assert from_torch(None, Large(), collate=collate).fingerprint() == expected[1]
    getattr(rows, edited)[13] -= 1
    after = from_torch(None, rows, collate=collate, classes=2)
    assert after.fingerprint_by_name() == expected[0]
    assert after.fingerprint() != expected[1]


@pytest.mark.parametrize("key", ["validation", "val", "valid", "dev"])
def test_a_validation_set_without_a_test_set_has_one_role_and_the_run_says_which(key):
    found = as_dataset({"train": blobs(), key: Subset(blobs(), [0, 1]), "test": None})
    assert (len(found.train), found.validation, len(found.test)) == (90, None, 2)
    assert f"validation set '{key}' is scored as the test split" in found.description()[1]
    with_test = as_dataset({"train": blobs(), key: Subset(blobs(), [0, 1]), "test": blobs()})
    assert (len(with_test.validation), with_test.note) == (2, None)


@pytest.fixture
def start_method():
    before = multiprocessing.get_start_method(allow_none=True)
    yield lambda method: multiprocessing.set_start_method(method, force=True)
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="workers fork only on Linux")
@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_workers_take_a_lambda_however_python_starts_processes(method, start_method):
    start_method(method)
    rows = [float(n) for n in range(4)]
    found = from_torch(None, rows, collate=lambda some: (os.getppid(), sum(some)), workers=1)
    batches = list(found.test.batches(torch.arange(4).split(2)))
    assert batches == [(os.getpid(), 1.0), (os.getpid(), 5.0)]  # No fork server lies between.
