"""Choosing the device, and setting PyTorch's global switches for a run on it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn

from sparsetrain.base import accelerators
from sparsetrain.base.determinism import deterministic_kernels
from sparsetrain.base.precision import allowing_tf32
from sparsetrain.base.seeds import seed_every_library
from sparsetrain.errors import UsageError, check_at_least, warn
from sparsetrain.sparsity.backends.registry import AUTO, MASKED, SPARSE, device_obstacle, pattern_of
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.training.settings import TrainSettings

_NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def choose_device(name: str) -> torch.device:
    """Turn the `device` key into a device that exists.

    `auto` takes the accelerator, if there is one. Under torchrun each rank takes its own.
    """
    if name == "auto":
        if (present := accelerators.registered()) is None:
            _check_no_gpu_is_wasted()
        is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
        # MPS has a single GPU and no collectives.
        name = "cpu" if present is None or (is_launched and present.type == "mps") else present.type
    try:
        device = torch.device(name)
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "meta":
        raise UsageError(
            f"device must be auto, cpu, cuda, cuda:N, xpu, mps or another accelerator that PyTorch "
            f"has registered, not {name!r}."
        )
    if device.type == "cpu":
        return device
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= (count := accelerators.count(device)):
        advice = _install_advice() if device.type == "cuda" and not count else ""
        raise UsageError(
            f"device={name} needs GPU {index}, but PyTorch sees {count} GPUs of that kind. "
            f"{advice}Use device=cpu, or fewer processes."
        )
    return device if device.type == "mps" else torch.device(device.type, index)


def _check_no_gpu_is_wasted() -> None:
    """Warn, or under Slurm raise, if the machine seems to have a GPU that PyTorch does not see.

    That happens when PyTorch is too new for the driver, and `auto` would silently take the CPU.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles"):
        return
    advice = f"{_install_advice()}To train on the CPU, set device=cpu."
    indices = os.environ.get("SLURM_JOB_GPUS") or os.environ.get("SLURM_STEP_GPUS")
    if indices or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        raise UsageError(f"This Slurm job holds a GPU, but PyTorch cannot use it. {advice}")
    if visible is not None or _NVIDIA_DRIVER.exists():
        warn(f"There seems to be a GPU that PyTorch cannot use, so the CPU trains. {advice}")


def _install_advice() -> str:
    built_for = "without CUDA" if torch.version.cuda is None else f"for CUDA {torch.version.cuda}"
    return (
        f"This PyTorch {torch.__version__} is built {built_for}. Install one that suits the GPU "
        "and the driver that nvidia-smi shows, as docs/gpus.md explains. "
    )


@contextmanager
def configured(
    device: torch.device, settings: TrainSettings, threads: int | None
) -> Iterator[None]:
    """Set PyTorch's switches, which hold for the whole process, and put them back afterwards.

    Runs can share one such block if they agree on `train.deterministic`, `tf32` and `precision`.
    """
    with ExitStack() as stack:
        if threads is not None:
            check_at_least("threads", threads, 1)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        is_strict = settings.deterministic is True
        if is_strict or (settings.deterministic and device.type != "cpu"):
            stack.enter_context(deterministic_kernels(device, is_strict))
        if device.type != "cpu" and device.index is not None:
            torch.accelerator.set_device_index(device)
        if device.type == "cuda":
            _check_gpu(device, settings)
            stack.enter_context(allowing_tf32(settings.tf32))
            # Timing picks other kernels from one process to the next, which round differently.
            cudnn = torch.backends.cudnn
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = not settings.deterministic
        yield


def _check_gpu(device: torch.device, settings: TrainSettings) -> None:
    try:
        torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        name = accelerators.name_of(device)
        raise UsageError(f"PyTorch has no kernels for the {name}. {_install_advice()}") from None
    # Emulated bf16, as on a T4, is slower than fp32.
    if settings.precision == "bf16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UsageError("This GPU has no bf16. Use train.precision=fp16.")


def choose_backend(
    device: torch.device,
    settings: TrainSettings,
    method: Method | None = None,
    weights: torch.dtype = torch.float32,
) -> str:
    """Name the backend in force, with `auto` settled for this method and dtype of the weights."""
    if settings.backend != AUTO:
        return settings.backend
    return MASKED if kernels_obstacle(device, settings, method, weights) else SPARSE


def kernels_obstacle(
    device: torch.device, settings: TrainSettings, method: Method | None, weights: torch.dtype
) -> str | None:
    """Say why the device's kernels could take no layer of this run, or return None."""
    pattern = Pattern() if method is None else pattern_of(method)
    halves = {"bf16": torch.bfloat16, "fp16": torch.float16}
    return device_obstacle(device, pattern, halves.get(settings.precision, weights))


def uses_channels_last(model: nn.Module, device: torch.device, asked: bool | None) -> bool:
    """Decide on the memory layout. `asked` is `train.channels_last`, and None leaves it to us."""
    convs = {name: m for name, m in model.named_modules() if isinstance(m, nn.Conv2d)}
    # In this layout oneDNN writes out of bounds, and gives wrong weight gradients or crashes, when
    # a strided 1×1 convolution has fewer inputs than a vector has lanes (oneDNN report 6035).
    unsafe = [
        name
        for name, conv in convs.items()
        if device.type == "cpu" and conv.kernel_size == (1, 1) and max(conv.stride) > 1
        if conv.in_channels // conv.groups < 16
    ]
    if asked and unsafe:
        raise UsageError(
            f"train.channels_last=true is unsafe on the CPU for {unsafe[0]}, a strided 1×1 "
            "convolution with under 16 inputs: PyTorch corrupts memory on it. Leave the key null."
        )
    if not convs:
        return False
    if asked is not None:
        return asked
    return not unsafe and device.type != "mps"


def seed_global_generators(seed: int, device: torch.device, every_library: bool) -> None:
    """Like torch.manual_seed for one device, and cheap enough to call at every step."""
    if every_library:
        seed_every_library(seed)
    else:
        torch.default_generator.manual_seed(seed)
    accelerators.seed(device, seed)
