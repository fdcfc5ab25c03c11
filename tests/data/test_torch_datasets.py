import pytest
import torch
import torchvision
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from sparsetrain import UsageError
from sparsetrain.data import from_torch
from sparsetrain.data.torch_datasets import as_dataset
from tests.support import refusal, run
from tests.support.own_problem import NoisyCurves, blobs, counting
from tests.support.run_files import stages


def test_a_torchvision_dataset_is_a_target_as_it_stands(capsys):
    keys = ("data.size=60", "data.image_size=[3,8,8]", "data.num_classes=3", "data.validation=9")
    result = stages(run("data._target_=torchvision.datasets.FakeData", *keys, "train.steps=2"))[
        "train"
    ]
    assert (result["test_examples"], result["validation_examples"]) == (6, 9)
    assert (
        "45 training, 9 validation, 6 test images of 3×8×8 in 3 classes" in capsys.readouterr().out
    )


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
        (lambda: {"training": blobs()}, "must return a Dataset"),
    ],
)
def test_what_is_no_dataset_is_named(make, message):
    with pytest.raises(UsageError, match=message):
        as_dataset(make())


def test_our_augmentation_is_refused_for_it(capsys):
    own = "data._target_=tests.support.own_problem.blobs"
    assert "apply torchvision's transforms itself" in refusal(capsys, own, "train.rand_augment=9")
    assert "train.cutmix needs images" in refusal(capsys, own, "train.cutmix=1")
