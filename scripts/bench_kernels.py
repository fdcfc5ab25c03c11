"""The CPU kernels against dense and masked PyTorch. kernel_workloads.py has the settings.

`floors` sets the headline speeds beside the least that we accept and what we aim for.
"""

import importlib.util
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import torch
from kernel_workloads import OWN_VGG, WORKLOADS, built, decoding, training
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
from torch import nn

import sparsetrain as st
from sparsetrain import deploy
from sparsetrain.kernels import machine
from sparsetrain.run import run


def on_sparseprop(name: str, sparsity: float) -> Callable[[], None]:
    from sparseprop.utils import swap_modules_with_sparse

    model, inputs = built(name)
    st.sparsify(model, None, st.methods.static(sparsity, "uniform"))
    model, inputs = st.bake(model).to(memory_format=torch.contiguous_format), inputs.contiguous()
    with redirect_stdout(StringIO()):  # It times each layer, and keeps dense those that lose.
        model = swap_modules_with_sparse(model, inputs.shape, inplace=True)
    return stepper(model, sgd(model), inputs, WORKLOADS[name].steps)


def report(label: str, actions: dict[str, Callable[[], object]], rounds: int) -> None:
    """Speed-ups over the first action."""
    (baseline, base_times), *others = in_turn(actions, rounds, warmup=2).items()
    ratios = [f"{name} {median_ratio(base_times, times):.2f}×" for name, times in others]
    print(f"{label}, over {baseline}: {', '.join(ratios)}", flush=True)


def _over_dense(name: str, masks: Iterable[tuple[str, float]]) -> None:
    actions = {"dense": training(name, None)}
    for budget, sparsity in masks:
        actions[f"{budget} {sparsity:.0%}"] = training(name, st.methods.static(sparsity, budget))
    report(name, actions, WORKLOADS[name].timings)


def _beside_floor(label: str, ratios: list[float], floor: float, goal: float) -> None:
    low, ratio, high = statistics.quantiles(ratios)
    verdicts = [
        f"{name} {target:g} "
        + ("met" if ratio >= target else f"missed by {1 - ratio / target:.0%}")
        for name, target in (("floor", floor), ("goal", goal))
    ]
    spread = f"quartiles {low:.2f} to {high:.2f}"
    print(f"{label}: {ratio:.2f}× dense ({spread}); {', '.join(verdicts)}", flush=True)


def _speed_ups(
    dense: Callable[[], object], sparse: Callable[[], object], rounds: int
) -> list[float]:
    times = in_turn({"dense": dense, "sparse": sparse}, rounds)
    return [slow / fast for slow, fast in zip(*times.values(), strict=True)]


def floors() -> None:
    caches = f"{machine.L1_BYTES >> 10} KiB and {machine.L2_BYTES >> 10} KiB"
    print(f"{machine.REGISTERS} registers of {machine.REGISTER_LANES} floats, caches of {caches}")
    for name, budget, floor, goal in (
        ("VGG-16", "uniform", 4.5, 6.5),
        ("VGG-16", "erk", 2.8, 3.5),
        ("Llama", "uniform", 2.3, 4),
    ):
        sparse = training(name, st.methods.static(0.9, budget))
        ratios = _speed_ups(training(name, None), sparse, 15)
        _beside_floor(f"{name} step, {budget} 90%", ratios, floor, goal)
    model, image = _resnet50(torch.channels_last)
    with torch.no_grad():
        ratios = _speed_ups(partial(model, image), partial(_packed(model), image), 101)
    _beside_floor("Packed ResNet-50 at batch 1, uniform 90%", ratios, 2, 4)


def steps() -> None:
    for name in ("VGG-16", OWN_VGG, "ResNet-20", "ResNet-50"):
        _over_dense(name, [("uniform", 0.9), ("erk", 0.9), ("erk", 0.8)])
    _over_dense("Llama", [("uniform", 0.9), ("uniform", 0.8)])


def very_sparse() -> None:
    for name in ("VGG-16", "ResNet-20", "Llama", "LeNet-300-100"):
        _over_dense(name, [("uniform", 0.99), ("erk", 0.99)])


def _packed(model: nn.Module) -> nn.Module:
    """The model at uniform 90%, after a trip through a packed file."""
    sparse = st.bake(model)
    st.sparsify(sparse, None, st.methods.static(0.9, "uniform"))
    with tempfile.TemporaryDirectory() as folder:
        deploy.save_packed(sparse, path := Path(folder) / "packed.safetensors")
        return deploy.load_packed(path, model)


def _on_onnxruntime(model: nn.Module, inputs: torch.Tensor) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin after a call would slow down whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        deploy.save_onnx(model, path := Path(folder) / "dense.onnx", inputs)
        session = onnxruntime.InferenceSession(path, options)
    return partial(session.run, None, {session.get_inputs()[0].name: inputs.contiguous().numpy()})


def _resnet50(layout: torch.memory_format) -> tuple[nn.Module, torch.Tensor]:
    image = torch.randn(1, 3, 224, 224).contiguous(memory_format=layout)
    return built("ResNet-50")[0].to(memory_format=layout).eval(), image


def packed() -> None:
    for layout in (torch.channels_last, torch.contiguous_format):
        model, image = _resnet50(layout)
        actions = {
            "dense": partial(model, image),
            "packed": partial(_packed(model), image),
            "dense on onnxruntime": _on_onnxruntime(model, image),
        }
        with torch.no_grad():
            report(f"ResNet-50 at 90%, one image of 224 px, {layout}", actions, 41)
    language_model = built("Llama")[0].eval()
    with torch.no_grad():
        actions = {"dense": decoding(language_model), "packed": decoding(_packed(language_model))}
        report("Llama at 90%, one token at a time", actions, 21)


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
    """A whole run on the embedded images: 15 rounds of 30 steps, with all that lies between."""
    overrides = "+exp=lottery model=resnet20 lottery.rounds=15 train.steps=30 train.batch_size=128"
    taken = {}
    training("ResNet-20", st.methods.static(0.9))()  # This compiles the kernels if need be.
    for backend in ("sparse", "masked"):
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            settings = f"train.backend={backend}", "wandb.mode=disabled", f"out={folder}/run"
            taken[backend] = seconds(partial(run, *overrides.split(), *settings))
    print(f"ResNet-20 lottery, over masked: {taken['masked'] / taken['sparse']:.2f}×")


def against_masked() -> None:
    """Where the rule has to choose. Below 0.95 the sparse backend would be too slow."""
    batches = {
        "LeNet-300-100": (1, 16, 128, 1024),
        "ResNet-20": (1, 8, 20, 128),
        "VGG-16": (2, 32),
        "Llama": (1,),
    }
    masks = [("uniform", 0.2), ("uniform", 0.5), ("uniform", 0.7), ("uniform", 0.9), ("erk", 0.7)]
    for name, batch in [(key, size) for key, sizes in batches.items() for size in sizes]:
        ratios = []
        for budget, sparsity in masks:
            method = st.methods.static(sparsity, budget)
            actions = {each: training(name, method, each, batch) for each in ("masked", "sparse")}
            times = in_turn(actions, 2 * WORKLOADS[name].timings)
            ratios.append(f"{budget} {sparsity:.0%} {median_ratio(*times.values()):.2f}×")
        print(f"{name} at batch {batch}, over masked: {', '.join(ratios)}", flush=True)


def _peak(name: str, sparsity: float, backend: str) -> int:
    before = reset_peak_memory()
    step = training(name, st.methods.static(sparsity, "uniform"), backend)
    for _ in range(3):
        step()
    return peak_memory() - before


def memory() -> None:
    """What the model and three steps add to a process that has imported everything."""
    cases = ("VGG-16", 0.6), ("VGG-16", 0.9), ("ResNet-20", 0.9), ("Llama", 0.7)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name, sparsity in cases:
            jobs = [(name, sparsity, backend) for backend in ("masked", "sparse")]
            masked, sparse = pool.starmap(_peak, jobs, chunksize=1)
            print(f"{name}, {sparsity:.0%}: peak memory {sparse / masked:.2f}× masked", flush=True)


def inference() -> None:
    for name in ("VGG-16", "ResNet-20", "LeNet-300-100"):
        for batch in (1, 128):
            dense, inputs = built(name, batch)
            actions = {"dense": partial(dense.eval(), inputs)}
            for backend in ("masked", "sparse"):
                model = st.bake(dense)
                st.sparsify(model, None, st.methods.static(0.9, "uniform"), backend=backend)
                actions[backend] = partial(model, inputs)
            with torch.no_grad():
                timings = WORKLOADS[name].timings * (9 if batch == 1 else 1)
                report(f"{name} at 90%, inference at batch {batch}", actions, timings)


if __name__ == "__main__":
    run_chosen(
        __doc__,
        floors,
        steps,
        very_sparse,
        packed,
        lottery,
        sparseprop,
        against_masked,
        memory,
        inference,
    )
