"""The sparse backend against dense channels_last: batch 128, fp32, SGD with momentum.

$LOTTERY_RUN may name a lottery run on 32 px data, for its real masks.
"""

import copy
import importlib.util
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import torch
from timing import in_turn, median_ratio, peak_memory, reset_peak_memory, run_chosen, sgd, stepper
from torch import Tensor, nn

import sparsetrain as st
from sparsetrain import deploy, models
from sparsetrain.config.saved_stages import load_stage
from sparsetrain.kernels import operators, simd
from sparsetrain.kernels.index import SparseWeight
from sparsetrain.kernels.layout import to_batch_last
from sparsetrain.kernels.windows import Window
from sparsetrain.records.run_folder import RunFolder


def own_vgg16() -> nn.Sequential:
    """As a user would write it, with ReLUs that are not in place."""
    layers, channels = [], 3
    for width in (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512):
        if width:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        else:
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(512, 10))


# Each with the steps that make one timing, and the number of timings.
NETWORKS = {
    "VGG-16": (models.vgg, 1, 3),
    "VGG-16, own nn.Sequential": (own_vgg16, 1, 3),
    "ResNet-18": (models.resnet18_cifar, 1, 3),
    "ResNet-20": (models.resnet, 1, 9),
    "LeNet-300-100": (models.lenet_300_100, 20, 40),
}


def built(name: str, batch: int = 128) -> tuple[nn.Module, Tensor]:
    inputs = torch.randn(batch, *((1, 28, 28) if "LeNet" in name else (3, 32, 32)))
    layout = torch.channels_last
    return NETWORKS[name][0]().to(memory_format=layout), inputs.contiguous(memory_format=layout)


def training(
    name: str, method: st.parts.Method | None, backend: str = "sparse"
) -> Callable[[], None]:
    model, inputs = built(name)
    optimizer = sgd(model)
    if method is not None:
        st.sparsify(model, optimizer, method, backend=backend)
    return stepper(model, optimizer, inputs, NETWORKS[name][1])


def on_sparseprop(name: str, sparsity: float) -> Callable[[], None]:
    from sparseprop.utils import swap_modules_with_sparse

    model, inputs = built(name)
    st.sparsify(model, None, st.methods.static(sparsity, "uniform"))
    model, inputs = st.bake(model).to(memory_format=torch.contiguous_format), inputs.contiguous()
    with redirect_stdout(StringIO()):  # It times each layer, and keeps dense those that lose.
        model = swap_modules_with_sparse(model, inputs.shape, inplace=True)
    return stepper(model, sgd(model), inputs, NETWORKS[name][1])


def report(label: str, actions: dict[str, Callable[[], object]], rounds: int) -> None:
    """Speed-ups over the first action."""
    (baseline, base_times), *others = in_turn(actions, rounds, warmup=2).items()
    ratios = [f"{name} {median_ratio(base_times, times):.2f}×" for name, times in others]
    print(f"{label}, over {baseline}: {', '.join(ratios)}", flush=True)


def _over_dense(budget: str, names: Iterable[str], sparsities: Iterable[float]) -> None:
    for name in names:
        actions = {"dense": training(name, None)}
        for sparsity in sparsities:
            actions[f"{sparsity:.0%}"] = training(name, st.methods.static(sparsity, budget))
        report(f"{name}, {budget}", actions, NETWORKS[name][2])


def uniform() -> None:
    _over_dense("uniform", NETWORKS, (0.9, 0.95, 0.99))


def erk() -> None:
    _over_dense("erk", ("VGG-16", "ResNet-18", "ResNet-20"), (0.9, 0.95, 0.99))


def sparseprop() -> None:
    if importlib.util.find_spec("sparseprop") is None:
        print("SparseProp is not installed.")
        return
    for name in ("ResNet-20", "VGG-16"):
        ours = training(name, st.methods.static(0.9, "uniform"))
        actions = {
            "dense": training(name, None),
            "SparseProp": on_sparseprop(name, 0.9),
            "ours": ours,
        }
        report(f"{name}, uniform 90%", actions, 3)


def lottery() -> None:
    if "LOTTERY_RUN" not in os.environ:
        print("Set LOTTERY_RUN for real lottery masks.")
        return
    path, actions = Path(os.environ["LOTTERY_RUN"]), {}
    for result in RunFolder(path).results():
        stage = load_stage(path, result["name"], allow_import=False)
        model = st.bake(stage.model).train().to(memory_format=torch.channels_last)
        optimizer = sgd(model)
        if result["sparsity"]:
            st.sparsify(
                model, optimizer, st.methods.fixed(st.nonzero_masks(model)), backend="sparse"
            )
        inputs = torch.randn(128, *stage.input_shape).contiguous(memory_format=torch.channels_last)
        actions[f"{result['sparsity']:.1%}"] = stepper(model, optimizer, inputs)
    report("Lottery masks", actions, 7)


def against_masked() -> None:
    """Where the rule has to choose. Below 0.95 the sparse backend would be too slow."""
    for name, rounds in (("LeNet-300-100", 60), ("ResNet-20", 21), ("VGG-16", 5)):
        for sparsity, budget in (
            (0.2, "uniform"),
            (0.5, "uniform"),
            (0.65, "uniform"),
            (0.8, "uniform"),
            (0.6, "erk"),
        ):
            method = st.methods.static(sparsity, budget)
            actions = {backend: training(name, method, backend) for backend in ("masked", "sparse")}
            report(f"{name}, {budget} {sparsity:.0%}", actions, rounds)


def _peak(name: str, sparsity: float, backend: str) -> int:
    before = reset_peak_memory()
    step = training(name, st.methods.static(sparsity, "uniform"), backend)
    for _ in range(3):
        step()
    return peak_memory() - before


def memory() -> None:
    """What the model and three steps add to a process that has imported everything."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, sparsity in (("VGG-16", 0.7), ("VGG-16", 0.9), ("ResNet-20", 0.9)):
            jobs = [(name, sparsity, backend) for backend in ("masked", "sparse")]
            masked, sparse = pool.starmap(_peak, jobs, chunksize=1)
            print(f"{name}, {sparsity:.0%}: peak memory {sparse / masked:.2f}× masked", flush=True)


def inference() -> None:
    for name in ("VGG-16", "ResNet-20", "LeNet-300-100"):
        for batch in (1, 128):
            dense, inputs = built(name, batch)
            actions = {"dense": partial(dense.eval(), inputs)}
            for sparsity in (0.9, 0.99):
                model = copy.deepcopy(dense)
                st.sparsify(model, None, st.methods.static(sparsity, "uniform"), backend="sparse")
                actions[f"{sparsity:.0%}"] = partial(model, inputs)
            with torch.no_grad():
                report(
                    f"{name}, inference at batch {batch}",
                    actions,
                    NETWORKS[name][2] * (5 if batch == 1 else 1),
                )


def shrunk() -> None:
    model, inputs = built("ResNet-20")
    method = st.methods.magnitude(0.5, "uniform", pattern="channel")
    st.sparsify(model.eval(), None, method, exclude=["last"], example=inputs[:1])
    smaller = deploy.shrink(model, inputs[:1]).to(memory_format=torch.channels_last)
    with torch.no_grad():
        actions = {"dense": partial(st.bake(model), inputs), "shrunk": partial(smaller, inputs)}
        report("ResNet-20 with half its channels, inference at batch 128", actions, 15)


@simd.helper
def _multiply_add_in_registers(address: int, repeats: int) -> None:
    """Twelve independent vectors of eight, which fill the multiply-add units of an AVX2 core."""
    wide, narrow = simd.load(address, simd.zeros(64)), simd.load(address + 256, simd.zeros(32))
    for _ in range(repeats):
        wide = simd.fma(wide, simd.splat(0.5, wide), simd.splat(0.5, wide))
        narrow = simd.fma(narrow, simd.splat(0.5, narrow), simd.splat(0.5, narrow))
    simd.store(address, wide)
    simd.store(address + 256, narrow)


@simd.threaded
def _on_every_thread(address: int, repeats: int, parts: int) -> None:
    for part in simd.prange(parts):
        _multiply_add_in_registers(address + 512 * part, repeats)


def share_of_peak() -> None:
    parts, repeats = simd.thread_count(), 5_000_000
    scratch = torch.ones(128 * parts)
    for channels, side in ((16, 32), (64, 32), (256, 8)):
        weight, window = torch.randn(channels, channels, 3, 3), Window((3, 3), padding=(1, 1))
        mask = torch.rand(weight.shape) < 0.1
        index = SparseWeight(mask, weight, window)
        x = to_batch_last(torch.randn(128, channels, side, side))
        kernels, sides = torch.ops.sparsetrain, index.flat_window
        actions = {
            "peak": partial(_on_every_thread, scratch.data_ptr(), repeats, parts),
            "forward": partial(operators.conv2d, x, weight, None, index),
            "backward": partial(kernels.conv2d_backward, x, x, weight, index.by_input, sides, True),
        }
        times = {name: statistics.median(each) for name, each in in_turn(actions, 9).items()}
        products = int(mask.sum()) * 128 * (side - 2 / 3) ** 2  # Those on padding are no work.
        at_peak = products * times["peak"] / (96 * repeats * parts)
        print(
            f"{channels} channels at {side}×{side}, 90%: forward {at_peak / times['forward']:.0%} "
            f"and backward {2 * at_peak / times['backward']:.0%} of the multiply-add peak"
        )


if __name__ == "__main__":
    run_chosen(
        __doc__,
        uniform,
        erk,
        lottery,
        sparseprop,
        against_masked,
        memory,
        inference,
        shrunk,
        share_of_peak,
    )
