"""Assembling and mixing batches inside a CUDA graph. These are skipped without a CUDA device."""

import pytest
import torch

from sparsetrain.tasks.classification import Classification, Softening
from tests.support import toy_data
from tests.support.images import strongly_augmented

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def deterministic_kernels():
    """An operation that has no deterministic kernel then raises."""
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(was_on, warn_only=warned_only)


def replays(function, arguments):
    """Capture `function` once, and yield its result for each of the arguments."""
    fixed, graph = arguments[0].clone(), torch.cuda.CUDAGraph()
    function(fixed)
    with torch.cuda.graph(graph):
        result = function(fixed)
    for argument in arguments:
        fixed.copy_(argument)
        graph.replay()
        yield result


# CUDA sorts the pixels of small and of large images by different kernels.
@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 19), (3, 96, 96)])
def test_a_replayed_rand_augment_equals_the_eager_one_and_nearly_the_cpus(shape):
    on_host, indices = strongly_augmented(shape, 384), torch.arange(384).split(128)
    split = on_host.to(torch.device("cuda"))
    replayed = replays(split.assembled, list(split.plans(indices, 1)))
    eager, of_host = split.batches(indices, 1), on_host.batches(indices, 1)
    for ours, expected, (pixels, _) in zip(replayed, eager, of_host, strict=True):
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)
        # A product that CUDA rounds the other way can move a pixel by a level.
        assert ((ours[0].cpu() - pixels).abs() > 1e-4).float().mean() < 0.01


def test_replayed_mixup_and_cutmix_equal_the_eager_ones_and_the_cpus():
    task = Classification(toy_data())
    task.softening = Softening(label_smoothing=0.1, mixup=1.0, cutmix=1.0)
    on_host = torch.rand(4, 3, 6, 9), torch.arange(4)
    on_device = tuple(tensor.cuda() for tensor in on_host)

    def mixed(numbers, batch=on_device):
        inputs, targets = task.mixed(batch, numbers)
        return inputs, task.summed_loss(inputs[:, 0, 0, :4], targets)

    steps = [task.mixing(0, step) for step in range(8)]
    vectors = torch.tensor(steps, dtype=torch.float64).cuda()
    for ours, numbers in zip(replays(mixed, vectors), steps, strict=True):
        torch.testing.assert_close(ours, mixed(numbers), rtol=0, atol=0)
        torch.testing.assert_close(ours, mixed(numbers, on_host), check_device=False)
