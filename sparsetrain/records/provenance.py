"""The code and the hardware that a run used."""

import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from sparsetrain import __version__
from sparsetrain.base import accelerators, ranks
from sparsetrain.base.determinism import is_repeatable
from sparsetrain.training.hardware import choose_backend
from sparsetrain.training.settings import TrainSettings

_CHECKOUT = Path(__file__).resolve().parents[2]


def environment(device: torch.device, settings: TrainSettings) -> dict[str, Any]:
    return {
        "sparsetrain": __version__,
        "commit": _own_commit(),
        "torch": str(torch.__version__),
        "device": str(device),
        "hardware": processor_name() if device.type == "cpu" else accelerators.name_of(device),
        "ranks": ranks.world_size(),
        "threads": torch.get_num_threads(),
        "backend": choose_backend(device, settings),
        "tf32": settings.tf32 and device.type == "cuda",
        "accumulate": settings.accumulate,
        "repeatable": is_repeatable(device),
        "nondeterministic_operations": [],
    }


def describe(environment: dict[str, Any]) -> str:
    """One line on the device, for the start of a run."""
    counts = f"{environment['threads']} CPU threads"
    if environment["ranks"] > 1:
        counts = f"{environment['ranks']} ranks, each with {counts}"
    return f"Device: {environment['device']}, {environment['hardware']}, {counts}."


def _own_commit() -> str | None:
    """The checkout's commit. An installed copy has none, even inside another repository."""
    if not (_CHECKOUT / ".git").exists():
        return None
    git = ["git", "--no-optional-locks", "-C", str(_CHECKOUT)]
    with suppress(OSError, subprocess.CalledProcessError):
        commit, changes = (
            subprocess.run([*git, *query], capture_output=True, check=True, text=True).stdout
            for query in (["rev-parse", "HEAD"], ["status", "--porcelain", "sparsetrain", "conf"])
        )
        return commit[:12] + ("-modified" if changes else "")
    return None


def processor_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            name = found[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"
