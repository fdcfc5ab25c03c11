"""Time the trainer's steps, eager, replayed and side by side, beside a plain PyTorch loop.

It takes one model in one setting, on random images. `scripts/check_gpu` runs several.

It runs in bf16 if the GPU has it. The cases take turns in one process, and each is reported as its
speed over the plain loop, which is dense and eager, reuses one batch, and has PyTorch's fastest
kernels in every setting. The trainer's steps include gathering and augmenting the batch, but not
what a sweep does between steps, such as logging. Side by side, the time is for one step of one run.
The script fails if a graph did not take a step that it calls replayed.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from timing import in_turn, seconds, sgd, stepper
from torch import nn
from torch.nn.utils import prune

from sparsetrain.base import graphs
from sparsetrain.base.streams import Stream
from sparsetrain.cli.statuses import exit_status
from sparsetrain.config.composing import compose_config
from sparsetrain.data import Dataset, TensorSplit
from sparsetrain.data.dataset import Normalisation
from sparsetrain.data.images.in_memory import Augmentation
from sparsetrain.errors import UsageError
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.binding import bind_job
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.training import compiling, hardware
from sparsetrain.training.settings import TrainSettings

#: Each model's image size, and the steps of its epoch. ResNet-20 has those of CIFAR-10.
MODELS = {"resnet20": (32, 390), "resnet50": (224, 50)}
SETTINGS = {
    "deterministic": ["train.deterministic=auto"],
    "nondeterministic": ["train.deterministic=false"],
    "compiled": ["train.deterministic=auto", "train.compile=true"],
}
METHODS = {
    "dense": ["method=dense"],
    "static": ["method=static"],
    "rigl": ["method=rigl"],
    "srste": ["method=srste", "masks.exclude=[first]"],  # Three inputs cannot be 2:4.
}
#: ResNet-20's speed over the plain loop, alone and side by side, and the time with masks.
SPEED_ALONE, SPEED_SIDE_BY_SIDE, TIME_OVER_DENSE = 5, 10, 1.05
#: They compile, capture the graph and check it.
FIRST_STEPS = 8


def noise(side: int, examples: int) -> Dataset:
    images = torch.randint(256, (examples, 3, side, side), dtype=torch.uint8)
    colours = Normalisation([0.5] * 3, [0.25] * 3)
    split = TensorSplit(images, torch.arange(examples) % 10, colours, Augmentation(4, True))
    return Dataset("noise", 10, split, split.subset(torch.arange(8)))


class Run:
    """Something that takes steps on a stream."""

    def __init__(self, stream: Stream, step: Callable[[], object], trainer: Any = None) -> None:
        self._stream, self._step, self._trainer = stream, step, trainer
        for _ in range(FIRST_STEPS):
            self.step()
        stream.wait()

    def step(self) -> None:
        with self._stream.current():
            self._step()

    @property
    def replayed_steps(self) -> int:
        return 0 if self._trainer is None else self._trainer.replayed_steps


@dataclass
class Case:
    """Runs that take turns. One timing is `steps` steps of each, under the switches `settings`."""

    runs: Sequence[Run]
    steps: int
    settings: TrainSettings
    fewest_replays: int | None = None
    """How many steps of each run a graph must take in a timing. None means that it takes none."""

    def timed(self, name: str, device: torch.device) -> float:
        """Return the seconds for one step of one run."""
        before = [run.replayed_steps for run in self.runs]
        with hardware.configured(device, self.settings, None):
            taken = seconds(self._take_steps)
        for run, earlier in zip(self.runs, before, strict=True):
            replays, fewest = run.replayed_steps - earlier, self.fewest_replays
            if replays > 0 if fewest is None else replays < fewest:
                raise UsageError(
                    f"A graph took {replays} of {self.steps} steps in the case '{name}', so its "
                    "time would not be what its name says."
                )
        return taken / (self.steps * len(self.runs))

    def _take_steps(self) -> None:
        for _ in range(self.steps):
            for run in self.runs:
                run.step()


def plain_run(bench: Workbench, stream: Stream, is_pruned: bool) -> Run:
    """A loop as one writes it by hand, on one batch that is on the device already."""
    model, settings = bench.initial_model(), bench.recipe.settings
    for layer in model.modules():
        if is_pruned and isinstance(layer, nn.Conv2d | nn.Linear):
            prune.random_unstructured(layer, "weight", 0.9)
    is_channels_last = hardware.uses_channels_last(model, bench.device, None)
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    with stream.current():
        model.to(bench.device, memory_format=layout)
        images = torch.randn(settings.batch_size, *bench.data.test.input_shape)
        images = images.contiguous(memory_format=layout).to(bench.device)
    forward = model
    if settings.precision == "bf16":
        forward = torch.autocast(bench.device.type, torch.bfloat16)(model)
    return Run(stream, stepper(forward, sgd(model), images))


def trainer_run(bench: Workbench, method: Method, stream: Stream) -> Run:
    with stream.current():
        trainer = bench.trainer(bench.initial_model(), method)
    return Run(stream, trainer.steps().__next__, trainer)


def method_cases(
    bench: Workbench, method: Method, streams: Sequence[Stream], arguments: argparse.Namespace
) -> dict[str, Case]:
    """Each replayed timing holds one of RigL's updates, and so do all eager ones together."""
    settings, interval = bench.recipe.settings, arguments.interval
    eager = trainer_run(bench.with_settings(replay=False), method, streams[0])
    cases = {"eager": Case([eager], math.ceil(interval / arguments.rounds), settings)}
    if not graphs.has_graphs(bench.device):
        return cases
    counts = [1, *arguments.side_by_side]
    if settings.compile and not compiling.is_shareable(settings, method.keeps_pruned_values):
        counts = [1]  # A sweep gives such a run a process of its own.
    runs = [
        trainer_run(replace(bench, seed=seed).with_settings(replay=True), method, streams[seed])
        for seed in range(max(counts))
    ]
    # A mask update and the step before it run eagerly, unless every step has an update.
    fewest = interval - 2 if method.updates_masks and not method.keeps_pruned_values else interval
    for count in counts:
        name = "replayed" if count == 1 else f"{count} side by side"
        cases[name] = Case(runs[:count], interval, settings, fewest)
    return cases


def usual_batch_size(model: str, device: torch.device) -> int:
    """Four graphs of ResNet-50 must fit beside the other benchmarks of `check_gpu`."""
    if model == "resnet20":
        return 128
    memory = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else 0
    return 64 if memory > 70e9 else 32 if memory > 35e9 else 8


def shared_overrides(arguments: argparse.Namespace, device: torch.device) -> list[str]:
    batch_size = arguments.batch_size or usual_batch_size(arguments.model, device)
    side, epoch = MODELS[arguments.model]
    # fp16 is never replayed, so a GPU without bf16 takes fp32.
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return [
        *("data._target_=bench_gpu.noise", f"+data.side={side}"),
        *(f"+data.examples={epoch * batch_size}", f"train.batch_size={batch_size}"),
        *(f"model={arguments.model}", f"device={device}", "train.backend=masked"),
        *("train.steps=100000", "optim.lr=0.01", "optim.weight_decay=1e-4"),
        f"train.precision={'bf16' if has_bf16 else 'fp32'}",
        *SETTINGS[arguments.setting],
        *arguments.overrides,
    ]


def warm_cases(arguments: argparse.Namespace, device: torch.device) -> dict[str, Case]:
    shared, cases, streams = shared_overrides(arguments, device), {}, []
    for name in dict.fromkeys(["dense", *arguments.methods]):
        interval = [f"method.interval={arguments.interval}"] if name == "rigl" else []
        job = bind_job(compose_config([*shared, *METHODS[name], *interval]))
        with hardware.configured(device, job.recipe.settings, None):
            bench = job.workbench()
            Stream(device).wait()  # The data must have arrived before other streams read it.
            streams = streams or [Stream(device) for _ in range(max([1, *arguments.side_by_side]))]
            for mode, case in method_cases(bench, job.method, streams, arguments).items():
                cases[f"{name} {mode}"] = case
    # Whatever our setting is, the plain loops get PyTorch's fastest kernels.
    fastest, plain = replace(bench.recipe.settings, deterministic=False), {}
    with hardware.configured(device, fastest, None):
        for name, is_pruned in (("plain", False), ("plain with prune", True)):
            run = plain_run(bench, streams[0], is_pruned)
            plain[name] = Case([run], cases["dense eager"].steps, fastest)
    return plain | cases


def judged(times: dict[str, float], model: str) -> list[dict[str, Any]]:
    """Each target, with the ratio that was measured and whether that meets it."""
    targets = []

    def judge(target: str, ratio: float, is_met: bool) -> None:
        targets.append({"target": target, "ratio": round(ratio, 3), "is_met": is_met})

    for method in METHODS:
        if (alone := times.get(f"{method} replayed")) is None:
            continue
        together = [
            time for name, time in times.items() if name.startswith(method) and "side" in name
        ]
        if model == "resnet20":
            speed = times["plain"] / alone
            judge(f"{method}: at least {SPEED_ALONE}× the plain loop", speed, speed >= SPEED_ALONE)
        if model == "resnet20" and together:
            speed, least = times["plain"] / min(together), SPEED_SIDE_BY_SIDE
            judge(f"{method}, side by side: at least {least}× for each run", speed, speed >= least)
        if method != "dense":
            cost, most = alone / times["dense replayed"], TIME_OVER_DENSE
            judge(f"{method}: at most {most}× the time of dense", cost, cost <= most)
    return targets


def wait_for_turn(arguments: argparse.Namespace) -> None:
    """`check_gpu` warms its benchmarks up together, and then lets one at a time have the GPU."""
    if arguments.wait:
        print("ready", flush=True)
        sys.stdin.readline()


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    device = hardware.choose_device(arguments.device)
    with compiling.shared():
        cases = warm_cases(arguments, device)
        wait_for_turn(arguments)
        timings = in_turn(
            {name: name for name in cases},
            arguments.rounds,
            warmup=0,
            timer=lambda name: cases[name].timed(name, device),
        )
    times = {name: sum(taken) / len(taken) for name, taken in timings.items()}
    settings = cases["dense eager"].settings
    return {
        "precision": settings.precision,
        "batch_size": settings.batch_size,
        "ms_per_step": {name: round(1000 * time, 3) for name, time in times.items()},
        "speed_over_plain": {name: round(times["plain"] / time, 3) for name, time in times.items()},
        "targets": judged(times, arguments.model),
    }


def check_is_new(file: Path | None) -> None:
    if file and (file.exists() or not file.parent.is_dir()):
        raise UsageError(f"{file} must be a new file in a folder that exists.")


def print_targets(targets: Sequence[dict[str, Any]]) -> None:
    for target in targets:
        verdict = "met" if target["is_met"] else "MISSED"
        print(f"  {verdict:<7}{target['ratio']:6.2f}  {target['target']}")


def report(arguments: argparse.Namespace) -> int:
    check_is_new(arguments.json)
    result = measure(arguments)
    print(f"In {result['precision']} at batch {result['batch_size']}, one step of one run takes:")
    for name, speed in result["speed_over_plain"].items():
        print(f"  {name:<22}{result['ms_per_step'][name]:9.2f} ms {speed:6.2f}× the plain speed")
    print_targets(result["targets"])
    if not result["targets"]:
        print("  This device has no graphs, so no step was replayed and no target is judged.")
    if arguments.json:
        arguments.json.write_text(json.dumps(result))
    return 0


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="as for a run")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--side-by-side", nargs="*", type=positive, help="by default 2 4 8 for ResNet-20"
    )
    parser.add_argument(
        "--interval", type=positive, default=100, help="the steps in a timing, and between updates"
    )
    parser.add_argument("--rounds", type=positive, default=2, help="the timings of each case")
    parser.add_argument("--json", type=Path, help="a new file for the results")
    parser.add_argument("--wait", action="store_true", help="once warm, wait for a line of input")
    arguments = parser.parse_args(argv)
    if arguments.side_by_side is None:  # One ResNet-50 keeps a GPU busy.
        arguments.side_by_side = [2, 4, 8] if arguments.model == "resnet20" else []
    return exit_status(lambda: report(arguments))


if __name__ == "__main__":
    sys.exit(main())
