"""Writing a network in each format, and measuring all of them beside dense."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsetrain.deploy import onnx_files
from sparsetrain.deploy.file_header import Architecture
from sparsetrain.deploy.packed import load_packed, save_packed
from sparsetrain.deploy.semi_structured import half_precision_copy
from sparsetrain.deploy.semi_structured_trials import convert_faster
from sparsetrain.deploy.shrinking import masks_whole_units, shrunk_view
from sparsetrain.deploy.shrunk_files import save_shrunk
from sparsetrain.deploy.state_files import save_state_dict
from sparsetrain.deploy.stock_configs import why_undescribed
from sparsetrain.deploy.timing import median_seconds
from sparsetrain.errors import UsageError
from sparsetrain.models.large_models import stop_caching
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.layers.examples import as_arguments
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.baking import bake, stock_view

Predict = Callable[[Tensor], object]
_TIMING_SECONDS = 0.5
_LARGEST_COPIED = 1_000_000_000  # Bytes.
FILE_NAMES = {
    "state_dict": "state_dict.safetensors",
    "packed": "packed.safetensors",
    "onnx": "model.onnx",
    "shrunk": "shrunk.safetensors",
}


class NotApplicableError(UsageError):
    """This network, or this installation, has nothing for a format."""


@dataclass(frozen=True)
class Source:
    """The network to export, with the forms of it that several formats share."""

    model: nn.Module
    """The masked model, in eval mode."""
    inputs: Tensor
    architecture: Architecture | None
    folder: Path
    formats: Collection[str]
    text_inputs: Sequence[str] = ()
    """What a text classifier takes beside `input_ids`, such as `attention_mask`."""
    full_size: Callable[[], nn.Module] | None = None
    """If the model was shrunk before it trained, this builds one of its first size."""

    def path(self, format: str) -> Path:
        return self.folder / FILE_NAMES[format]

    @cached_property
    def why_not_copied(self) -> str | None:
        """Why no other runtime is given the model unasked. Each needs a float32 copy of its own."""
        weights = list(self.model.parameters())
        if any(weight.dtype in (torch.bfloat16, torch.float16) for weight in weights):
            return "The model is in half precision"
        is_large = sum(weight.nbytes for weight in weights) > _LARGEST_COPIED
        return "The model is large" if is_large else None

    @cached_property
    def uses(self) -> dict[str, float]:
        return weight_uses(self.dense, self.inputs[:1])

    def flops_of(self, model: nn.Module) -> float:
        """Count the FLOPs of a form of the model in which each weight is used as often."""
        return _kept_flops(model, self.uses)

    @cached_property
    def dense(self) -> nn.Module:
        return _for_timing(self.model)

    @cached_property
    def baseline(self) -> nn.Module:
        """The network that all are compared with. Its weights may be untrained."""
        return self.dense if self.full_size is None else _for_timing(self.full_size())

    @cached_property
    def is_structured(self) -> bool:
        """Whether the run pruned whole units, so that the model to export is the shrunk one."""
        return masks_whole_units(self.model)

    @cached_property
    def smaller(self) -> nn.Module | None:
        """The stock model without its pruned units, or None if it has its full size."""
        try:
            shrunk = shrunk_view(self.model, self.inputs[:2])
        except UsageError as error:
            raise NotApplicableError(str(error)) from None
        if shrunk is None:
            return None if self.full_size is None else stock_view(self.model)
        return shrunk.model

    def for_save_pretrained(self) -> nn.Module:
        smaller = self.smaller if self.is_structured else None
        model = stock_view(self.model) if smaller is None else smaller
        if (reason := why_undescribed(model)) is not None:
            raise NotApplicableError(
                f"from_pretrained could not load this shrunk model: {reason} Use --format shrunk, "
                "and load that file with sparsetrain.deploy.load_shrunk."
            )
        return model


@dataclass(frozen=True)
class Export:
    """What one format made of the network: its size, its cost, and a way to run it."""

    size: int | None
    """The size in bytes, or None for a format that has no file."""
    flops: float
    """The FLOPs of one example. Pruned weights count unless the format skips them."""
    predict: Predict
    runs_on: str
    own_baseline: "Export | None" = None
    """The dense network in the same runtime, if that is not PyTorch on the CPU."""
    note: str = ""


def dense(source: Source) -> Export:
    model = source.baseline
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    cost = source.flops_of(model) if model is source.dense else flops(model, source.inputs)
    return Export(size, cost, model, "PyTorch")


def state_dict(source: Source) -> Export:
    if source.full_size is not None:
        raise NotApplicableError("The stock model cannot load a shrunk one. Use --format shrunk.")
    save_state_dict(source.model, path := source.path("state_dict"))
    return Export(path.stat().st_size, source.flops_of(source.dense), source.dense, "PyTorch")


def packed(source: Source) -> Export:
    architecture = source.architecture if source.full_size is None else None
    save_packed(source.model, path := source.path("packed"), architecture=architecture)
    size = path.stat().st_size
    if source.why_not_copied:
        return Export(size, source.flops_of(source.model), source.dense, "PyTorch")
    loaded = load_packed(path, source.dense)
    return Export(size, source.flops_of(loaded), loaded, "PyTorch, sparse kernels")


def onnx(source: Source) -> Export:
    """Export to ONNX. The file is of the shrunk network, if the run pruned whole units.

    So it is under other masks, if the `shrunk` format is asked for too.
    """
    if not onnx_files.is_available():
        raise NotApplicableError(onnx_files.INSTALL_ADVICE)

    def as_named(tokens: Tensor) -> onnx_files.Inputs:
        others = {n: torch.full_like(tokens, n == "attention_mask") for n in source.text_inputs}
        return {"input_ids": tokens, **others} if others else tokens

    def saved(model: nn.Module, runs_on: str) -> Export:
        path = source.path("onnx")
        try:
            onnx_files.save_onnx(model, path, as_named(source.inputs[:3]))
        except UsageError as error:
            raise NotApplicableError(str(error)) from None
        run = onnx_files.onnx_runner(path)
        parts = [file for file in (path, onnx_files.data_file_of(path)) if file.exists()]
        size, cost = sum(file.stat().st_size for file in parts), flops(model, source.inputs)
        return Export(size, cost, lambda inputs: run(as_named(inputs)), runs_on)

    smaller = None
    if "shrunk" in source.formats or source.is_structured or source.full_size is not None:
        with suppress(NotApplicableError):
            smaller = source.smaller
    full = source.model if source.full_size is None else source.baseline
    export = baseline = saved(_without_cache(full), "onnxruntime")
    if smaller is not None or source.full_size is not None:
        model = _without_cache(source.model if smaller is None else smaller)
        export = saved(model, "onnxruntime, shrunk")
    return replace(export, own_baseline=baseline)


def shrunk(source: Source) -> Export:
    if source.smaller is None:
        raise NotApplicableError("No channel is always zero. Train with method.pattern=channel.")
    save_shrunk(source.smaller, path := source.path("shrunk"), architecture=source.architecture)
    return replace(smallest(source), size=path.stat().st_size)


def smallest(source: Source) -> Export:
    """The network without its pruned units, if it has any, in PyTorch and with no file."""
    model = source.dense if source.smaller is None else _for_timing(source.smaller)
    return Export(None, flops(model, source.inputs), model, "PyTorch")


def semi_structured(source: Source) -> Export:
    # Activations of a model that was trained in bfloat16 can overflow in float16.
    is_bf16 = any(weight.dtype == torch.bfloat16 for weight in source.model.parameters())
    dtype, runs_on = (torch.bfloat16, "GPU, bf16") if is_bf16 else (torch.float16, "GPU, fp16")
    try:
        converted, names = half_precision_copy(source.dense, dtype)
        outcome = convert_faster(converted, names, source.inputs)
    except UsageError as error:
        raise NotApplicableError(str(error)) from None
    (inputs,), _ = as_arguments(source.inputs, converted)
    cost = source.flops_of(source.dense)
    if not outcome.converted:
        baseline = Export(None, cost, lambda _: converted(inputs), runs_on)
        note = f"{outcome.summary} All layers stay dense. --batch-size sets the input's size."
        return replace(baseline, runs_on=f"{runs_on}, dense", own_baseline=baseline, note=note)
    plain = bake(source.dense).to(inputs.device, dtype)
    halved = set(map(source.dense.get_submodule, outcome.converted))
    saved = sum(
        source.uses.get(name, 0) * slot.parameter.numel()
        for name, slot in find_slots(source.dense).items()
        if any(module in halved and key == "weight" for module, key in slot.owners)
    )
    baseline = Export(None, cost, lambda _: plain(inputs), runs_on)
    return Export(
        None, cost - saved, lambda _: converted(inputs), runs_on, baseline, outcome.summary
    )


FORMATS = {save.__name__: save for save in (state_dict, packed, onnx, shrunk, semi_structured)}


def latencies(exports: Sequence[Export], inputs: Tensor) -> list[float]:
    """Return each export's median time for a batch, in seconds."""
    calls = {export.predict: partial(export.predict, inputs) for export in exports}
    times = dict(zip(calls, median_seconds(list(calls.values()), _TIMING_SECONDS), strict=True))
    return [times[export.predict] for export in exports]


def flops(model: nn.Module, inputs: Tensor) -> float:
    """Count one example's forward FLOPs, leaving out the weights that a mask prunes."""
    return _kept_flops(model, weight_uses(model, inputs[:1]))


def _kept_flops(model: nn.Module, uses: Mapping[str, float]) -> float:
    slots = find_slots(model)

    def kept(name: str) -> int:
        slot = slots[name]
        return slot.parameter.numel() if slot.mask is None else int(slot.mask.mask.count_nonzero())

    return sum(2 * count * kept(name) for name, count in uses.items())


def _without_cache(model: nn.Module) -> nn.Module:
    stop_caching(view := stock_view(model).eval())
    return view


def _for_timing(model: nn.Module) -> nn.Module:
    return _without_cache(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return, unused-ignore]
