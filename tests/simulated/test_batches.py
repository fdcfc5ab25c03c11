"""The device's part of a batch is one fixed sequence of operations, with no wait."""

from functools import partial

import pytest
import torch

from sparsetrain.data.renumbering import RenumberedSplit
from sparsetrain.data.texts.window_split import WindowSplit
from sparsetrain.tasks.classification import Classification, Softening
from tests.support import toy_data
from tests.support.images import strongly_augmented
from tests.support.simulated_device import counted

SPLITS = {
    "stronger": partial(strongly_augmented, (3, 20, 24), 300),
    "stronger and grey": partial(strongly_augmented, (1, 28, 19), 300),
    "images": lambda: toy_data().train,
    "windows": lambda: WindowSplit(torch.arange(96).view(24, 4).numpy(), torch.arange(24)),
    "renumbered": lambda: RenumberedSplit(toy_data().train, torch.tensor([2, 0, 3, 1])),
}


@pytest.mark.parametrize("name", SPLITS)
def test_a_batch_is_assembled_by_the_same_operations_and_equals_the_cpus(name):
    on_host, operations = SPLITS[name](), []
    indices = torch.arange(len(on_host) // 3 * 3).chunk(3)
    split = on_host.to(torch.device("sim"))
    with counted() as counts:
        plans = list(split.plans(indices, 1))
    assert counts.waits.total() == 1
    for plan, expected in zip(plans, on_host.batches(indices, 1), strict=True):
        with counted() as counts:
            batch = split.assembled(plan)
        assert not counts.waits
        operations.append(counts.operations)
        torch.testing.assert_close(batch, expected, rtol=0, atol=0, check_device=False)
    assert operations[0] == operations[1] == operations[2]
    assert operations[0].total() < 200


def test_a_corpus_that_is_too_large_for_the_device_is_sent_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr("sparsetrain.data.texts.window_split._MOST_HELD", 10)
    on_host, indices = SPLITS["windows"]().subset(torch.arange(3, 20)), torch.arange(9).chunk(3)
    split = on_host.to(torch.device("sim"))
    assert split.held is None
    for plan, expected in zip(split.plans(indices), on_host.batches(indices), strict=True):
        assert plan.device.type == "sim"
        assert torch.equal(split.assembled(plan).cpu(), expected)


def test_mixup_and_cutmix_run_the_same_operations_from_a_vector_and_equal_those_of_a_list():
    task, operations = Classification(toy_data()), []
    task.softening = Softening(label_smoothing=0.1, mixup=1.0, cutmix=1.0)
    batch = torch.rand(4, 3, 6, 9).to("sim"), torch.arange(4).to("sim")
    logits = torch.randn(4, 4).to("sim")
    steps = [task.mixing(0, step) for step in range(8)]
    assert {numbers[0] == 1 for numbers in steps} == {True, False}
    for numbers in steps:
        results = []
        for form in (numbers, torch.tensor(numbers, dtype=torch.float64).to("sim")):
            with counted() as counts:
                inputs, targets = task.mixed(batch, form)
                loss = task.summed_loss(logits, targets)
            assert not counts.waits
            results.append((inputs.cpu(), loss.cpu()))
        operations.append(counts.operations)
        torch.testing.assert_close(*results, rtol=0, atol=0)
    assert all(counts == operations[0] for counts in operations)
