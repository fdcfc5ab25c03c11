"""Giving layers 2:4 weights, after trials that show them to be right and to be faster."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.base.torch_internals.semi_structured import (
    Product,
    SemiStructuredWeight,
    as_product,
)
from sparsetrain.deploy.output_check import outputs_of
from sparsetrain.deploy.timing import median_seconds
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.layers.examples import as_arguments, tensors_in

#: Rounding in bf16 moves a layer's outputs by under 1%, and a deep model's by a few percent.
_LAYER_TOLERANCE, _MODEL_TOLERANCE = 0.02, 0.1
#: A layer counts as faster under this share of its dense time. A smaller gain may be noise.
_FASTER = 0.95
_LAYER_SECONDS, _MODEL_SECONDS, _BURST = 0.1, 0.5, 8
#: These hand a tensor's values to other code, such as a Triton kernel, and return no tensor.
_RAW_READS = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.numpy, Tensor.tolist)


@dataclass(frozen=True)
class Outcome:
    """The names of the layers that were converted, and a summary for the user."""

    converted: list[str]
    summary: str


class _Call(NamedTuple):
    """All that the time of one of a layer's products depends on, besides the weight's shape."""

    input_shape: tuple[int, ...]
    is_contiguous: bool
    has_bias: bool


class _Trial(NamedTuple):
    time_ratio: float
    fuses_transpose: bool


class _KernelError(UsageError):
    """The sparse kernel fails, or is wrong, for some weight and input."""


@torch.no_grad()
def convert_all(model: nn.Module, names: Sequence[str]) -> None:
    """Convert the named layers, whatever their speed."""
    for name in names:
        layer = model.get_submodule(name)
        try:
            layer.weight = _compressed(layer, False, [])
        except _KernelError as error:
            raise UsageError(f"In {name!r}, {error}. Use st.bake(model) on this GPU.") from None


@torch.no_grad()
def convert_faster(model: nn.Module, names: Sequence[str], example: Any) -> Outcome:
    """Convert those of the named layers that gain on the example, if the whole model then does."""
    layers = {name: model.get_submodule(name) for name in names}
    dense = {name: layer.get_parameter("weight") for name, layer in layers.items()}

    def install(weights: Mapping[str, nn.Parameter]) -> None:
        for name, weight in weights.items():
            layers[name].weight = weight

    # With a parameter of its own, a tied head's uses can be told from those of the embedding.
    install({name: nn.Parameter(weight.data, False) for name, weight in dense.items()})
    with _Uses(layers) as uses:
        expected = outputs_of(model, example, "eval")
    install(dense)
    sparse, why_none = _faster_weights(layers, uses)
    if not sparse:
        return Outcome([], f"No layer is faster as a 2:4 tensor on this input. {why_none}")

    install(sparse)
    _check_model(model, example, expected)
    del expected
    args, kwargs = as_arguments(example, model)

    def run_with(weights: Mapping[str, nn.Parameter]) -> Any:
        install(weights)
        return model(*args, **kwargs)

    forms = [{name: dense[name] for name in sparse}, sparse]
    before, after = median_seconds([partial(run_with, form) for form in forms], _MODEL_SECONDS)
    install(sparse if after < before else dense)
    count = f"{len(sparse)} of the {len(layers)} layers that qualify"
    whole = f"the model takes {after / before:.2f} times as long as dense"
    if after < before:
        return Outcome(list(sparse), f"2:4 tensors are faster in {count}, and {whole}.")
    return Outcome([], f"No layer is faster within the model. {count} gain alone, but {whole}.")


def _check_model(model: nn.Module, example: Any, expected: Sequence[Tensor]) -> None:
    try:
        fault = _difference(outputs_of(model, example, "eval"), expected, _MODEL_TOLERANCE)
    except Exception as error:  # The forward pass is the user's code.
        if is_out_of_memory(error):
            raise
        fault = f"fails with {described(error)}"
    if fault:
        raise UsageError(f"With 2:4 tensors, the model {fault}. Use st.bake(model) on this GPU.")


class _Uses(TorchFunctionMode):
    """Records the products that each layer's weight enters, and the weights with other uses."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._layers = layers
        self._names = {id(layer.weight): name for name, layer in layers.items()}
        self.calls: dict[str, list[_Call]] = {name: [] for name in layers}
        self.read_otherwise: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        product = as_product(func, args, kwargs or {})
        for tensor in tensors_in([args, kwargs]):
            if (name := self._names.get(id(tensor))) is None:
                continue
            if (
                product is not None
                and product.weight is tensor
                and product.is_transposed == _is_transposed(self._layers[name])
            ):
                inputs, has_bias = product.inputs, product.bias is not None
                self.calls[name].append(_Call(inputs.shape, inputs.is_contiguous(), has_bias))
            # Reading its shape or dtype costs nothing, and neither does a cast that returns it.
            elif func in _RAW_READS or any(output is not tensor for output in tensors_in(result)):
                self.read_otherwise.add(name)
        return result


def _faster_weights(
    layers: Mapping[str, nn.Module], uses: _Uses
) -> tuple[dict[str, nn.Parameter], str]:
    """Return the 2:4 weights of the layers that gain, and what to tell the user if none does."""
    # Layers of one shape and use share a trial, which is quicker and treats all blocks alike.
    trials: dict[object, _Trial] = {}
    sparse, ratios, obstacles = {}, {}, {}
    for name, layer in layers.items():
        calls = uses.calls[name]
        if name in uses.read_otherwise:
            obstacles[name] = "the model also needs the weight in its dense form"
        elif not calls:
            obstacles[name] = "the input never reaches the weight"
        else:
            kind = (layer.get_parameter("weight").shape, _is_transposed(layer), *calls)
            try:
                if kind not in trials:
                    trials[kind] = _trial(layer, calls)
                ratios[name] = trials[kind].time_ratio
                if ratios[name] < _FASTER:
                    sparse[name] = _compressed(layer, trials[kind].fuses_transpose, calls)
            except _KernelError as error:
                ratios.pop(name, None)
                obstacles[name] = str(error)
    sentences = [f"In {name!r}, {why}." for name, why in list(obstacles.items())[:1]]
    if ratios:
        best = min(ratios, key=ratios.__getitem__)
        sentences.append(
            f"The best, {best!r}, takes {ratios[best]:.2f} times as long as dense. Sparse tensor "
            "cores pay for wide layers on thousands of tokens at once."
        )
    return sparse, " ".join(sentences)


def _trial(layer: nn.Module, calls: Sequence[_Call]) -> _Trial:
    """Time the layer's products with the dense weight, and with each way to get the sparse ones."""
    weights, failures = {}, []
    for fuses_transpose in (False, True):
        try:
            weights[fuses_transpose] = _compressed(layer, fuses_transpose, calls)
        except _KernelError as error:
            failures.append(error)
    if not weights:
        raise failures[0]
    products = {call: _random_product(layer, call) for call in calls}

    def run_with(weight: Tensor) -> Tensor:
        for call in calls:
            result = products[call]._replace(weight=weight).compute()
        return result

    runs = [partial(run_with, w) for w in (layer.get_parameter("weight"), *weights.values())]
    dense, *sparse = median_seconds(runs, _LAYER_SECONDS, _BURST)
    return min(_Trial(time / dense, fuses) for time, fuses in zip(sparse, weights, strict=True))


def _compressed(layer: nn.Module, fuses_transpose: bool, calls: Sequence[_Call]) -> nn.Parameter:
    """Compress the layer's weight, and check it on these calls and on one that needs padding."""
    dense, is_transposed = layer.get_parameter("weight"), _is_transposed(layer)
    ragged = _Call((13, dense.shape[not is_transposed]), False, layer.bias is not None)
    try:
        weight = SemiStructuredWeight.compress(dense, is_transposed, fuses_transpose)
        for call in dict.fromkeys([ragged, *calls]):
            product = _random_product(layer, call)
            found = product._replace(weight=weight).compute()
            if fault := _difference([found], [product.compute()], _LAYER_TOLERANCE):
                raise _KernelError(f"the sparse kernel {fault}")
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise _KernelError(f"the sparse kernel fails with {described(error)}") from None
    return nn.Parameter(weight, requires_grad=False)


def _random_product(layer: nn.Module, call: _Call) -> Product:
    """Make up a product like `call`, since keeping every layer's real inputs would fill the GPU."""
    weight, is_transposed = layer.get_parameter("weight"), _is_transposed(layer)
    generator = torch.Generator(weight.device).manual_seed(0)

    def drawn(*shape: int) -> Tensor:
        return weight.new_empty(shape).uniform_(-0.5, 0.5, generator=generator)

    *leading, width = call.input_shape
    inputs = drawn(*leading, width if call.is_contiguous else 2 * width)[..., :width]
    # At the scale of the weights, the bias neither hides a wrong product nor is hidden by it.
    bias = drawn(weight.shape[is_transposed]) * weight.abs().max() * 4 if call.has_bias else None
    return Product(inputs, weight, bias, is_transposed)


def _is_transposed(layer: nn.Module) -> bool:
    """Whether the layer is transformers' `Conv1D`, which is the only other kind that qualifies."""
    return not isinstance(layer, nn.Linear)


def _difference(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str:
    """Describe how the outputs differ, or return nothing if they agree within the tolerance."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return "gives outputs of other shapes"
    for ours, dense in zip(found, expected, strict=True):
        if dense.is_floating_point():
            is_finite, dtype = dense.isfinite(), torch.promote_types(dense.dtype, torch.float32)
            gap, size = (
                torch.linalg.vector_norm(values.where(is_finite, 0), dtype=dtype).item()
                for values in (ours - dense, dense)
            )
            if not gap <= tolerance * size:
                return f"gives outputs that are off by {gap:.3g}, where their norm is {size:.3g}"
    return ""
