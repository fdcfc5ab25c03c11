"""What masks cost: in a training step, in mask updates, and in one global selection.

The models are 90% sparse and run on the masked backend. LeNet's step is so short that masking the
gradient, and the weights after the step, both show. `torch.nn.utils.prune` does less: it leaves the
stored weights alone, so an optimizer can move their pruned entries.

RigL's update needs little memory on the CPU, because layers are updated one at a time and the dense
gradient takes the place of the 32-bit copy of each mask. Other devices keep no such copy of a large
mask, so there the dense gradient should add one copy of the weights.
"""

import multiprocessing
import os
import statistics
from collections.abc import Callable
from itertools import combinations

import torch
import torchvision
from timing import (
    in_turn,
    median_ratio,
    peak_memory,
    reset_peak_memory,
    run_chosen,
    seconds,
    sgd,
    stepper,
)
from torch import Tensor, nn
from torch.nn.utils import prune

import sparsetrain as st
from sparsetrain import models


def training(
    model: nn.Module, method: st.parts.Method | None, inputs: Tensor, steps: int = 1
) -> Callable[[], None]:
    optimizer = sgd(model)
    if method is not None:
        st.sparsify(model, optimizer, method, total_steps=10_000)
    return stepper(model, optimizer, inputs, steps)


def lenet_step() -> None:
    """In pairs, since each further model takes cache from the others."""
    inputs = torch.randn(128, 1, 28, 28)

    def step(name: str) -> Callable[[], None]:
        model = models.lenet_300_100()
        for layer in (model.fc1, model.fc2, model.fc3) if name == "torch.nn.utils.prune" else ():
            prune.l1_unstructured(layer, "weight", 0.9)
        return training(model, st.methods.magnitude(0.9) if name == "masked" else None, inputs, 10)

    for base, name in combinations(("dense", "torch.nn.utils.prune", "masked"), 2):
        # Where a model's tensors happen to lie in memory moves its time by several percent.
        runs = [in_turn({base: step(base), name: step(name)}, 12) for _ in range(25)]
        ratio = statistics.median(median_ratio(times[name], times[base]) for times in runs)
        print(f"LeNet-300-100, {name} step: {ratio:.3f}× {base}")


def resnet20_step() -> None:
    """100 steps each, which hold one update at the default interval. Totals, not medians."""
    inputs = torch.randn(128, 3, 32, 32).contiguous(memory_format=torch.channels_last)
    methods = {
        "dense": None,
        "masked": st.methods.magnitude(0.9),
        "rigl": st.methods.rigl(0.9),
        "set": st.methods.set(0.9),
        "gmp": st.methods.gmp(0.9, start=0),
    }
    steps = {
        name: training(models.resnet().to(memory_format=torch.channels_last), method, inputs)
        for name, method in methods.items()
    }
    times = in_turn(steps, rounds=100)
    for name in list(methods)[1:]:
        print(f"ResNet-20, {name} step: {sum(times[name]) / sum(times['dense']):.3f}× dense")


def _select(ours: bool) -> tuple[float, float]:
    model = torchvision.models.resnet50()
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    weight_bytes = sum(layer.weight.nbytes for layer in layers)
    before = reset_peak_memory()
    if ours:
        taken = seconds(lambda: st.sparsify(model, None, st.methods.magnitude(0.9)))
    else:
        targets = [(layer, "weight") for layer in layers]
        taken = seconds(
            lambda: prune.global_unstructured(targets, prune.L1Unstructured, amount=0.9)
        )
    return taken, (peak_memory() - before) / weight_bytes


def global_masks() -> None:
    """Each in a fresh process, so that one's freed memory does not hide the other's peak."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (ours, our_peak), (theirs, their_peak) = pool.map(_select, [True, False], chunksize=1)
    print(f"ResNet-50, global masks: {theirs / ours:.1f}× as fast as global_unstructured")
    print(f"  peak extra memory: {our_peak:.2f}× the weights, against {their_peak:.2f}×")


def _peaks_of_rigl() -> tuple[float, float]:
    """In copies of the weights: above an ordinary step's peak, and from the start of `step()`."""
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(36)))
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters())
    sparsifier = st.sparsify(model, optimizer, st.methods.rigl(0.9, interval=3), total_steps=100)
    peaks = []
    for _ in range(3):
        reset_peak_memory()
        optimizer.zero_grad()
        model(torch.randn(8, 2048)).square().mean().backward()
        in_backward, before_step = peak_memory(), reset_peak_memory()
        optimizer.step()
        peaks.append(max(in_backward, peak_memory()))
    assert sparsifier.last_update is not None
    assert sparsifier.last_update.grown
    return (peaks[2] - peaks[1]) / weight_bytes, (peak_memory() - before_step) / weight_bytes


def rigl_memory() -> None:
    """151 million parameters under AdamW. The third step updates the masks."""
    # The allocator then returns each large block at once, so the resident size is what is in use.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        whole_step, update = pool.apply(_peaks_of_rigl)
    print(f"RigL, 151M parameters, a step with an update: {whole_step:.2f}× the weights more")
    print(f"  inside optimizer.step(), over what backward() left: {update:.2f}×")


if __name__ == "__main__":
    run_chosen(__doc__, lenet_step, resnet20_step, global_masks, rigl_memory)
