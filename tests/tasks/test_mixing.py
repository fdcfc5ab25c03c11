"""Mixup and CutMix from a step's numbers, against torchvision and the plain formulas."""

import random

import pytest
import torch
from torch.nn import functional
from torchvision.transforms import v2

from sparsetrain.base.seeds import derive_seed
from sparsetrain.tasks.classification import Classification, Softening
from tests.support import toy_data

LABELS = torch.tensor([0, 3, 1, 2, 1])


def task_with(**softening):
    task = Classification(toy_data())
    task.softening = Softening(**softening)
    return task


def as_vector(numbers):
    return torch.tensor(numbers, dtype=torch.float64)


@pytest.mark.parametrize("form", [list, as_vector])
@pytest.mark.parametrize("size", [(32, 32), (7, 13), (50, 3), (1, 1)])
def test_cutmix_pastes_torchvisions_box_and_weighs_the_labels_by_its_area(size, form):
    task, cutmix = task_with(cutmix=0.7, label_smoothing=0.1), v2.CutMix(alpha=0.7, num_classes=4)
    images, logits = torch.rand(5, 3, *size), torch.randn(5, 4)
    for step in range(20):
        ours, targets = task.mixed((images, LABELS), form(task.mixing(3, step)))
        torch.manual_seed(derive_seed(3, "cutmix", step))
        theirs, probabilities = cutmix(images, LABELS)
        assert torch.equal(ours, theirs)
        loss = functional.cross_entropy(logits, probabilities, label_smoothing=0.1)
        assert task.summed_loss(logits, targets).item() == 5 * loss.item()


@pytest.mark.parametrize("form", [list, as_vector])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_mixup_has_the_bits_of_the_plain_formula(dtype, form):
    task = task_with(mixup=0.8, label_smoothing=0.1)
    for step in range(20):
        inputs, logits = torch.randn(5, 3, 7, 1 + step).to(dtype), torch.randn(5, 4)
        logits.requires_grad_()
        share = random.Random(derive_seed(3, "mixup", step)).betavariate(0.8, 0.8)
        ours, targets = task.mixed((inputs, LABELS), form(task.mixing(3, step)))
        assert torch.equal(ours, inputs.roll(1, 0).lerp(inputs, share))
        own, other = (
            functional.cross_entropy(logits, labels, label_smoothing=0.1)
            for labels in (LABELS, LABELS.roll(1, 0))
        )
        losses = task.summed_loss(logits, targets) / 5, share * own + (1 - share) * other
        assert losses[0].item() == losses[1].item()
        assert torch.equal(*(torch.autograd.grad(loss, logits)[0] for loss in losses))


def test_with_both_a_step_takes_one_and_a_label_has_the_share_of_its_pixels():
    task, blended = task_with(mixup=2.0, cutmix=2.0), 0
    logits = torch.zeros(2, 4, requires_grad=True)
    for step in range(100):
        images = torch.tensor([1.0, 0.0]).view(2, 1, 1, 1).expand(2, 3, 5 + step % 7, 9)
        ours, targets = task.augmented((images, torch.tensor([0, 1])), 0, step)
        # The gradient of cross-entropy is the predicted probability less the wanted one.
        wanted = 0.25 - torch.autograd.grad(task.summed_loss(logits, targets), logits)[0][0]
        own = ours[0].mean().item()
        assert wanted.tolist() == pytest.approx([own, 1 - own, 0, 0], abs=1e-6)
        values = set(ours[0].unique().tolist())
        assert len(values) == 1 or values == {0, 1}
        blended += not values <= {0, 1}
    assert 35 < blended < 65


def test_label_smoothing_alone_needs_no_numbers():
    task, logits = task_with(label_smoothing=0.2), torch.randn(5, 4)
    assert task.mixing(0, 0) == []
    _, targets = task.mixed((torch.zeros(5, 1), LABELS), as_vector([]))
    expected = functional.cross_entropy(logits, LABELS, label_smoothing=0.2)
    assert task.summed_loss(logits, targets).item() == 5 * expected.item()
