"""The trainer's own steps on a GPU, with all its switches, on random images.

It times one model in one setting, and prints one line of JSON. `scripts/check_gpu` runs them all.
"""

import argparse
import json
import sys
import time
from functools import partial
from itertools import islice

import torch
from timing import in_turn

from sparsetrain.config.composing import compose_config
from sparsetrain.data import Dataset, TensorSplit
from sparsetrain.data.dataset import Normalisation
from sparsetrain.data.images.in_memory import Augmentation
from sparsetrain.job.binding import bind_job
from sparsetrain.training import hardware

SIDES = {"resnet20": 32, "resnet50": 224}
SETTINGS = {"bf16": "false", "compiled": "true", "cuda_graphs": "reduce-overhead"}
METHODS = {
    "dense": ["method=dense"],
    "masked": ["method=static"],
    "rigl": ["method=rigl", "method.interval=100"],
    "srste": ["method=srste", "masks.exclude=[first]"],
}
#: Five rounds are a hundred steps, and so hold one of RigL's updates.
STEPS, ROUNDS = 20, 5


def noise(side: int, examples: int) -> Dataset:
    images = torch.randint(256, (examples, 3, side, side), dtype=torch.uint8)
    colours = Normalisation([0.5] * 3, [0.25] * 3)
    split = TensorSplit(images, torch.randint(10, (examples,)), colours, Augmentation(4, True))
    return Dataset("noise", 10, split, split.subset(torch.arange(8)))


def usual_batch_size(model: str, device: torch.device) -> int:
    """Twelve copies of each model train side by side under `check_gpu`."""
    if model == "resnet20":
        return 128
    gigabytes = torch.cuda.get_device_properties(device).total_memory / 1e9
    return 128 if gigabytes > 70 else 32 if gigabytes > 20 else 16


def measure(arguments: argparse.Namespace) -> dict[str, object]:
    device = hardware.choose_device(arguments.device)
    batch_size = arguments.batch_size or usual_batch_size(arguments.model, device)
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = "bf16" if has_bf16 else "fp16" if device.type == "cuda" else "fp32"
    shared = [
        *("data._target_=bench_gpu.noise", f"+data.side={SIDES[arguments.model]}"),
        *(f"+data.examples={STEPS * batch_size}", f"train.batch_size={batch_size}"),
        *(f"model={arguments.model}", f"device={device}", f"train.precision={precision}"),
        *(f"train.compile={SETTINGS[arguments.setting]}", "train.backend=masked"),
        *("train.steps=10000", "optim.lr=0.01", "optim.weight_decay=1e-4"),
    ]
    jobs = {name: bind_job(compose_config([*shared, *own])) for name, own in METHODS.items()}
    with hardware.configured(device, jobs["dense"].recipe.settings, None):
        actions, first_steps = {}, {}
        # All are built before any compiles, since building one may empty PyTorch's cache.
        for name, job in jobs.items():
            bench = job.workbench()
            steps = bench.trainer(bench.initial_model(), job.method).steps()
            actions[name] = partial(lambda steps: list(islice(steps, STEPS)), steps)
        for name, action in actions.items():
            began = time.perf_counter()
            action()
            first_steps[name] = round(time.perf_counter() - began, 1)
        if arguments.wait:
            print("ready", flush=True)
            sys.stdin.readline()
        times = {name: sum(each) for name, each in in_turn(actions, ROUNDS, warmup=0).items()}
    return {
        "precision": precision,
        "batch_size": batch_size,
        "dense_ms_per_step": round(1000 * times["dense"] / (STEPS * ROUNDS), 2),
        "over_dense": {name: round(taken / times["dense"], 3) for name, taken in times.items()},
        "first_steps_seconds": first_steps,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SIDES)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--wait", action="store_true", help="once warm, wait for a line of input")
    print(json.dumps(measure(parser.parse_args())))
