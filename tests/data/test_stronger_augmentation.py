"""Batched RandAugment and random erasing, against torchvision's on one image at a time."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as operations

from sparsetrain import data
from sparsetrain.data.images.rand_augment import OPERATIONS, RandAugment
from sparsetrain.data.images.transforms import StrongerAugmentation, image_seeds, transform_each
from sparsetrain.errors import UsageError
from tests.support import run, toy_data
from tests.support.images import varied_images
from tests.support.released import write_every_dataset
from tests.support.run_files import assert_same_run
from tests.support.trainers import MLP, data_of_steps, interrupt, trainer


def torchvisions_operations(magnitude, sign, height, width):
    def scaled(strongest, weakest=0.0):
        return torch.linspace(weakest, strongest, 31)[magnitude].item()

    affine = partial(operations.affine, angle=0.0, translate=[0, 0], scale=1.0, shear=[0.0, 0.0])
    shear, factor = math.degrees(math.atan(sign * scaled(0.3))), 1 + sign * scaled(0.9)
    return {
        "Identity": torch.clone,
        "ShearX": partial(affine, shear=[shear, 0.0], center=[0, 0]),
        "ShearY": partial(affine, shear=[0.0, shear], center=[0, 0]),
        "TranslateX": partial(affine, translate=[int(sign * scaled(150 / 331 * width)), 0]),
        "TranslateY": partial(affine, translate=[0, int(sign * scaled(150 / 331 * height))]),
        "Rotate": partial(operations.rotate, angle=sign * scaled(30)),
        "Brightness": partial(operations.adjust_brightness, brightness_factor=factor),
        "Color": partial(operations.adjust_saturation, saturation_factor=factor),
        "Contrast": partial(operations.adjust_contrast, contrast_factor=factor),
        "Sharpness": partial(operations.adjust_sharpness, sharpness_factor=factor),
        "Posterize": partial(operations.posterize, bits=round(8 - magnitude / 7.5)),
        "Solarize": partial(operations.solarize, threshold=255 * scaled(0.0, weakest=1.0)),
        "AutoContrast": operations.autocontrast,
        "Equalize": operations.equalize,
    }


def torchvisions(magnitude, erasing):
    """It reaches `transform_each` as a user's transform, and so gets one image at a time."""
    first = [] if magnitude is None else [v2.RandAugment(magnitude=magnitude)]
    return v2.Compose([*first, v2.RandomErasing(erasing, value=114)])


@pytest.mark.parametrize("magnitude", [0, 4, 9, 19, 30])
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 19), (3, 21, 45), (3, 2, 5), (1, 1, 1)])
def test_each_operation_gives_torchvisions_pixels_at_both_signs(shape, magnitude):
    images, variants = varied_images(5, shape), torch.arange(28)
    changed = RandAugment(magnitude, shape, images.device)(
        images.repeat(28, 1, 1, 1), variants.repeat_interleave(5)
    )
    for variant, ours in enumerate(changed.split(5)):
        name, sign = OPERATIONS[variant // 2], (-1) ** variant
        theirs = torchvisions_operations(magnitude, sign, *shape[1:])[name]
        assert torch.equal(ours, theirs(images)), (name, sign)


@pytest.mark.parametrize(
    ("shape", "magnitude", "erasing", "count"),
    [
        ((3, 20, 24), 9, 0.25, 400),
        ((1, 28, 28), 17, 0.0, 100),
        ((4, 16, 16), None, 0.5, 200),
        ((3, 3, 60), None, 1.0, 200),  # Most boxes do not fit, and some images get none.
        ((3, 224, 224), 9, 0.5, 24),  # The CPU takes these a few at a time.
    ],
)
def test_the_draws_are_torchvisions_from_the_same_seeds(shape, magnitude, erasing, count):
    images, seeds = varied_images(count, shape), image_seeds(range(count), 3)
    theirs = transform_each(torchvisions(magnitude, erasing), images, seeds)
    ours = transform_each(StrongerAugmentation(magnitude, erasing), images.clone(), seeds)
    assert torch.equal(ours, theirs)
    assert not torch.equal(ours, images)


def test_operations_signs_and_boxes_have_their_distribution():
    draws = StrongerAugmentation(9, 0.25).draw(image_seeds(range(14_000), 0), 100, 100)
    for variants in draws.T[:2]:
        assert (variants // 2).bincount().tolist() == pytest.approx([1000] * 14, rel=0.12)
        is_signed = (variants >= 2) & (variants < 20)
        assert (variants[is_signed] % 2).float().mean() == pytest.approx(0.5, abs=0.02)
    heights, widths = (draws[:, 4:] - draws[:, 2:4])[draws[:, 4] > draws[:, 2]].T
    assert len(heights) == pytest.approx(3500, rel=0.05)
    assert (heights * widths).float().mean() == pytest.approx(1750, rel=0.04)
    assert (heights / widths).log().std() == pytest.approx(math.log(11) / 12**0.5, rel=0.04)


def test_held_images_take_them_after_their_crop_in_any_batch():
    split = data.fashion_mini().test
    split = replace(split, augmentation=toy_data().train.augmentation)
    order, before = torch.arange(24), split.images.clone()
    theirs, _ = next(split.transformed(torchvisions(9, 0.5)).batches([order], 3))
    ours = split.transformed(StrongerAugmentation(9, 0.5))
    pieces = [ours.assembled(plan)[0] for plan in ours.plans(order.flip(0).split(7), 3)]
    assert torch.equal(torch.cat(pieces).flip(0), theirs)
    assert torch.equal(*(next(s.batches([order]))[0] for s in (ours, split)))
    assert torch.equal(split.images, before)


def test_streamed_images_take_them_in_training_alone():
    write_every_dataset()
    plain, order = data.imagenet("images", size=16, workers=0).train, [torch.arange(6)]
    ours, theirs = (
        plain.transformed(make(9, 1.0)) for make in (StrongerAugmentation, torchvisions)
    )
    assert torch.equal(*(next(s.batches(order, 1))[0] for s in (ours, theirs)))
    for seed, is_same in ((None, True), (1, False)):
        assert torch.equal(*(next(s.batches(order, seed))[0] for s in (plain, ours))) == is_same


def test_a_users_split_can_call_them_on_one_image():
    image, results = torch.zeros(3, 16, 16, dtype=torch.uint8), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(StrongerAugmentation(None, 1.0)(image))
    assert results[0].unique().tolist() == [0, 114]
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert not image.any()


def test_what_they_cannot_serve_is_refused():
    split = toy_data().train
    with pytest.raises(UsageError, match="grey or RGB images, not 4 channels"):
        split.transformed(StrongerAugmentation(9, 0.0))
    with pytest.raises(UsageError, match="take the place of this TensorSplit's own transform"):
        replace(split, transform=torch.bitwise_not).transformed(StrongerAugmentation(None, 0.5))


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
