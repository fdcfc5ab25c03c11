import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torchvision.transforms import v2

from sparsetrain import data
from sparsetrain.base.seeds import derive_seed
from sparsetrain.data.images.transforms import stronger_augmentation
from tests.support import run
from tests.support.released import write_every_dataset
from tests.support.run_files import assert_same_run
from tests.support.trainers import MLP, data_of_steps, interrupt, trainer


def test_rand_augment_and_erasing_are_torchvisions_on_the_pixels():
    split = data.fashion_mini().test
    ours = next(split.transformed(stronger_augmentation(9, 0.5, 1)).batches([torch.arange(8)], 3))[
        0
    ]
    theirs, images = v2.Compose([v2.RandAugment(), v2.RandomErasing(0.5, value=114)]), []
    for index in range(8):
        torch.manual_seed(derive_seed(3, "transform", index))
        images.append(theirs(split.images[index]))
    expected = next(replace(split, images=torch.stack(images)).batches([torch.arange(8)]))[0]
    assert torch.equal(ours, expected)
    assert not torch.equal(ours, next(split.batches([torch.arange(8)]))[0])


def test_streamed_images_take_them_in_training_alone():
    write_every_dataset()
    plain = data.imagenet("images", size=16, workers=0).train
    stronger, order = plain.transformed(stronger_augmentation(None, 1.0, 3)), [torch.arange(6)]
    for seed, is_same in ((None, True), (1, False)):
        assert torch.equal(*(next(s.batches(order, seed))[0] for s in (plain, stronger))) == is_same


def test_cutmix_weighs_the_labels_by_the_area_that_was_pasted():
    made = trainer(*MLP, "train.cutmix=5", "train.steps=1")
    plain, seen = copy.deepcopy(made.model), []
    made.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    list(made.steps())
    step = next(data_of_steps(made))
    inputs, labels = step.pieces[0]
    pasted = (seen[0] != inputs).any(0).any(0).float().mean()
    assert 0 < pasted < 1
    targets = functional.one_hot(labels, 4).float()
    expected = functional.cross_entropy(plain(seen[0]), targets.lerp(targets.roll(1, 0), pasted))
    assert made.window.take()["train_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.slow
def test_a_vit_with_all_of_them_resumes_exactly(monkeypatch):
    keys = ("train.rand_augment=9", "train.random_erasing=0.3", "train.cutmix=1", "train.mixup=0.2")
    vit = ("model=vit", "model.layers=1", "model.patch=7", "model.features=16", "method=rigl")
    overrides = (*vit, *keys, "train.steps=8", "train.batch_size=16")
    assert interrupt(monkeypatch, overrides, 4) > 0
    assert_same_run(run(*overrides), run(*overrides, out="whole"))
