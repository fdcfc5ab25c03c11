"""Refusing a model that cannot fit in the machine's memory, before any weight is loaded."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import nn

from sparsetrain.errors import UsageError

_CONTROL_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def check_model_fits(
    build: Callable[[], nn.Module], name: str, prunes: bool, trains_on_cpu: bool
) -> None:
    """Count only what the run is sure to need, so that none is refused which could finish.

    `build` makes the model, and must work on the meta device.
    """
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        weights = list(build().parameters())
    size, count = sum(w.nbytes for w in weights), sum(w.numel() for w in weights)
    # A mask takes a byte for each weight. Half of them are counted, as some may stay dense.
    needed = size * (2 if trains_on_cpu else 1) + (count // 2 if prunes else 0)
    if needed <= (limit := memory_limit()):
        return
    if trains_on_cpu:
        remedy = "Train on a GPU, or train only adapters with lora.rank"
    else:
        remedy = "Set model.dtype=bfloat16, which halves the weights" if size > 3 * count else ""
    raise UsageError(
        f"There is not enough memory for {name}. Its {count / 1e9:.1f} billion parameters need at "
        f"least {needed / 1e9:,.1f} GB here, and this process may have {limit / 1e9:,.1f} GB. "
        f"{f'{remedy}, or use' if remedy else 'Use'} a machine with more memory or a smaller model."
    )


def memory_limit() -> int:
    """The machine's memory, or less if a container or a Slurm job limits it, and the swap space."""
    limits, lines = [psutil.virtual_memory().total], []
    with suppress(OSError):
        lines = _OWN_GROUPS.read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):  # The second version of control groups, and the first.
            file = "memory.limit_in_bytes" if controllers else "memory.max"
            for place in (inner := Path(group.lstrip("/")), *inner.parents):
                with suppress(OSError, ValueError):  # Where there is no limit, it says "max".
                    limits.append(int((_CONTROL_GROUPS / controllers / place / file).read_text()))
    return int(min(limits) + psutil.swap_memory().total)
