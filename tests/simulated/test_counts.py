"""What an eager step asks of an accelerator: how many operations, and how many waits for it."""

import functools

import pytest
import torch

from sparsetrain.sparsity.sparsifier import engine_of
from tests.support import METHODS, TOY_CONVNET, deep_enough
from tests.support.simulated_device import counted
from tests.support.step_counts import step_counts
from tests.support.trainers import composed, trainer

SIMULATED = (
    *TOY_CONVNET,
    "device=sim",
    "train.batch_size=8",
    "train.steps=16",
    "train.replay=false",
)
MASKING = [name for name in METHODS if name != "small_dense"]
#: Their pruned weights keep their values, and most of them choose new masks at every step.
NEVER_WAITING = ("dpf", "edge_popup", "maskllm", "movement", "srste", "sste", "str", "topkast")


@functools.cache
def in_own_loop(name):
    return step_counts(name, 2).operations.total()


@functools.cache
def in_the_runner(name):
    steps = trainer(*SIMULATED, "model.depth=20", "train.steps=1000", f"method={name}").steps()
    for _ in range(3):
        with counted() as counts:
            next(steps)
    return counts.operations.total()


@pytest.mark.parametrize("count", [in_own_loop, in_the_runner])
@pytest.mark.parametrize(
    ("name", "limit"), [("static", 1.15), ("gmp", 1.15), ("rigl", 1.15), ("srste", 2)]
)
def test_masks_add_few_operations_to_a_resnet20_step(name, limit, count):
    assert 150 < count("dense") < count(name) <= limit * count("dense")


def waits_by_step(name, *overrides):
    """For each step after the first: whether it changed the masks, and how often it waited."""
    if composed(f"method={name}")["method"].get("interval", 1) != 1:
        overrides += ("method.interval=3",)
    if name == "synflow":
        overrides += ("method.iterations=2",)
    made = trainer(*SIMULATED, *deep_enough(name), f"method={name}", *overrides)
    steps, masks, found = made.steps(), engine_of(made.sparsifier).mask_set, []
    next(steps)  # It sends the epoch's order to the device.
    for _ in range(12 if name == "slimming" else 6):
        writes = masks.writes
        with counted() as counts:
            next(steps)
        found.append((masks.writes != writes, counts.waits.total()))
    return found


@pytest.mark.parametrize("name", MASKING)
@pytest.mark.filterwarnings("ignore:These cannot take the pattern")
def test_only_mask_updates_wait_and_no_longer_for_more_layers(name):
    shallow = waits_by_step(name)
    assert [waits for is_update, waits in shallow if not is_update and waits] == []
    if name in NEVER_WAITING:
        assert not any(waits for _, waits in shallow)
    elif any(is_update for is_update, _ in shallow):
        assert waits_by_step(name, "model.depth=14") == shallow
        assert max(waits for _, waits in shallow) <= 6


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("topkast", "method.pattern=block2x2"),
        ("movement", "method.budget=global"),
        ("sste", "method.transposable=true"),
        ("srste", "train.accumulate=2"),
        ("srste", "optim=adamw"),
        ("static", "train.clip_norm=1"),
        ("static", "train.weight_average=0.9"),
        ("static", "train.mixup=0.2"),
    ],
)
def test_options_add_no_wait(name, option):
    assert not any(waits for _, waits in waits_by_step(name, option))


def test_the_device_notices_what_cuda_would():
    values = torch.ones(3, device="sim")
    with pytest.raises(RuntimeError, match="one device"):
        values + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        values.normal_(generator=torch.Generator())
    with counted() as counts:
        (values * 2).view(1, 3)
    assert (counts.operations.total(), counts.waits.total()) == (1, 0)
    with counted() as counts:
        values.sum().item()
        values.cpu()
        values[values > 0]
        torch.tensor([1], device="sim")
    assert counts.waits.total() == 4
