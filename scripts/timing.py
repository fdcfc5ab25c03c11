"""What the benchmarks share. They report ratios of things timed in turn within one run."""

import argparse
import os
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.records.provenance import processor_name

Times = dict[str, list[float]]
#: These can keep PyTorch's kernels from the processor's widest instructions.
_NARROWING = (
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "DNNL_MAX_CPU_ISA",
    "MKL_ENABLE_INSTRUCTIONS",
)


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def in_turn(
    actions: Mapping[str, Any],
    rounds: int,
    warmup: int = 2,
    timer: Callable[[Any], float] = seconds,
) -> Times:
    """Time each action once a round, in rotating order, so that drift hits all alike."""
    names = list(actions)
    times: Times = {name: [] for name in names}
    for index in range(-warmup, rounds):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            taken = timer(actions[name])
            if index >= 0:
                times[name].append(taken)
    return times


def median_ratio(times: list[float], baseline: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(times, baseline, strict=True))


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def stepper(
    model: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    inputs: Tensor,
    steps: int = 1,
) -> Callable[[], None]:
    """Whole training steps. The labels are fresh each time, so that gradients never vanish."""

    def step() -> None:
        for _ in range(steps):
            labels = torch.randint(10, (len(inputs),), device=inputs.device)
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return step


def peak_memory() -> int:
    """This process's highest resident size so far, in bytes. Linux only."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def reset_peak_memory() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def run_chosen(description: str | None, *benchmarks: Callable[[], None]) -> None:
    """Run the benchmarks that the command line names, or all."""
    named = {benchmark.__name__: benchmark for benchmark in benchmarks}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(named))
    names = parser.parse_args().names or list(named)
    if unknown := set(names) - set(named):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    print(f"torch {torch.__version__}, {processor_name()}, {torch.get_num_threads()} threads")
    if held := [name for name in _NARROWING if os.environ.get(name)]:
        parser.error(f"unset {', '.join(held)}: speeds are measured against PyTorch as it comes")
    for name in names:
        torch.manual_seed(0)
        named[name]()
