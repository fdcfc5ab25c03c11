"""The host's and the device's parts of a batch."""

from dataclasses import fields, replace

import pytest
import torch

from sparsetrain.data import TensorSplit
from sparsetrain.data.renumbering import RenumberedSplit
from sparsetrain.data.texts.window_split import WindowSplit
from tests.support import toy_data

INDICES = torch.tensor([7, 2, 9, 0, 4]).split(3)


def images():
    return toy_data().train


def windows():
    return WindowSplit(torch.arange(40).view(10, 4).numpy(), torch.arange(10))


def renumbered():
    return RenumberedSplit(images(), torch.tensor([2, 0, 3, 1]))


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("make", [images, windows, renumbered])
def test_a_plan_is_a_view_of_one_table_and_holds_all_that_varies(make, seed):
    split = make()
    plans = list(split.plans(INDICES, seed))
    assert len({plan.untyped_storage().data_ptr() for plan in plans}) == 1
    for plan, indices, batch in zip(plans, INDICES, split.batches(INDICES, seed), strict=True):
        assert plan.dtype == torch.long
        assert plan.is_contiguous()
        assert torch.equal(plan[:, 0], indices)
        torch.testing.assert_close(make().assembled(plan.clone()), batch, rtol=0, atol=0)
    assert not list(split.plans([], seed))


class Negated(TensorSplit):
    def batches(self, indices, seed=None):
        for pixels, labels in super().batches(indices, seed):
            yield -pixels, labels


def test_a_users_code_runs_when_a_batch_is_planned():
    plain = images()
    negated = Negated(*(getattr(plain, field.name) for field in fields(plain)))
    inverted = replace(plain, transform=torch.bitwise_not)
    for split in (negated, inverted):
        for plan, (pixels, _) in zip(
            split.plans(INDICES, 5), plain.batches(INDICES, 5), strict=True
        ):
            assert split.assembled(plan) is plan
            torch.testing.assert_close(plan[0], -pixels)
