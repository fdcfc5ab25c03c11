"""Writing a network in each format, and measuring it beside dense."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsetrain.deploy import onnx_files
from sparsetrain.deploy.file_header import Architecture
from sparsetrain.deploy.packed import load_packed, save_packed
from sparsetrain.deploy.semi_structured import semi_structured_layers, to_semi_structured
from sparsetrain.deploy.shrinking import shrink
from sparsetrain.deploy.state_files import save_shrunk, save_state_dict
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.baking import bake

Predict = Callable[[Tensor], Tensor]
_TIMING_SECONDS = 1.0


class NotApplicableError(UsageError):
    """This network, or this installation, has nothing for a format."""


@dataclass(frozen=True)
class Source:
    model: nn.Module
    """Masked, and in eval mode."""
    inputs: Tensor
    architecture: Architecture | None
    folder: Path


@dataclass(frozen=True)
class Export:
    path: Path | None
    flops: float
    """Of the kept weights if the format skips zeros, and otherwise of all weights."""
    seconds: float
    dense_seconds: float


def state_dict(source: Source) -> Export:
    save_state_dict(source.model, path := source.folder / "state_dict.safetensors")
    plain = _dense(source)
    return _measured(source, path, plain, flops(plain, source.inputs))


def packed(source: Source) -> Export:
    path = source.folder / "packed.safetensors"
    save_packed(source.model, path, architecture=source.architecture)
    loaded = load_packed(path, _dense(source))
    return _measured(source, path, loaded, flops(loaded, source.inputs))


def onnx(source: Source) -> Export:
    if not onnx_files.is_available():
        raise NotApplicableError(onnx_files.INSTALL_ADVICE)
    onnx_files.save_onnx(source.model, path := source.folder / "model.onnx", source.inputs[:3])
    runner = onnx_files.onnx_runner(path.read_bytes())
    return _measured(source, path, runner, flops(bake(source.model), source.inputs))


def shrunk(source: Source) -> Export:
    try:
        smaller = _channels_last(shrink(source.model, source.inputs[:2]))
    except UsageError as error:
        raise NotApplicableError(str(error)) from None
    cost = flops(smaller, source.inputs)
    if cost == flops(bake(source.model), source.inputs):
        raise NotApplicableError("No channel is always zero. Train with method.pattern=channel.")
    save_shrunk(
        smaller, path := source.folder / "shrunk.safetensors", architecture=source.architecture
    )
    return _measured(source, path, smaller, cost)


def semi_structured(source: Source) -> Export:
    try:
        converted = to_semi_structured(source.model)
    except UsageError as error:
        raise NotApplicableError(str(error)) from None
    dense, inputs = _dense(source).cuda().half(), source.inputs.cuda().half()
    uses = weight_uses(dense, inputs[:1])
    halved = [name for name, why in semi_structured_layers(dense).items() if why is None]
    saved = sum(uses[f"{n}.weight"] * dense.get_parameter(f"{n}.weight").numel() for n in halved)
    return Export(None, flops(dense, inputs) - saved, *_timed_in_turn(converted, dense, inputs))


FORMATS = {each.__name__: each for each in (state_dict, packed, onnx, shrunk, semi_structured)}


def flops(model: nn.Module, inputs: Tensor) -> float:
    slots = find_slots(model)
    return sum(
        2
        * uses
        * (slots[n].parameter.numel() if (m := slots[n].mask) is None else int(m.mask.sum()))
        for n, uses in weight_uses(model, inputs[:1]).items()
    )


def _dense(source: Source) -> nn.Module:
    return _channels_last(bake(source.model))


def _channels_last(model: nn.Module) -> nn.Module:
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return, unused-ignore]


def _measured(source: Source, path: Path, predict: Predict, cost: float) -> Export:
    return Export(path, cost, *_timed_in_turn(predict, _dense(source), source.inputs))


@torch.no_grad()
def _timed_in_turn(first: Predict, second: Predict, inputs: Tensor) -> tuple[float, float]:
    def seconds(predict: Predict) -> float:
        began = time.perf_counter()
        predict(inputs).cpu()
        return time.perf_counter() - began

    seconds(first), seconds(second)  # Kernels are compiled, and indices built, on first use.
    times: list[tuple[float, float]] = []
    while len(times) < 3 or (len(times) < 200 and sum(map(sum, times)) < _TIMING_SECONDS):
        times.append((seconds(first), seconds(second)))
    return statistics.median(a for a, _ in times), statistics.median(b for _, b in times)
