"""Finding the kept weights that lie on a path from the input to the output.

A copy of the model runs on the example as it is, and its operators are recorded. They are then
repeated on levels, by the rules of `path_rules`. A weight is connected if its gradient there is a
signal: it multiplies something that varies with the input, and the output depends on the product.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from sparsetrain.base.torch_internals.operators import Operator, routing_operators
from sparsetrain.base.torch_internals.tensors import leaves_of, map_leaves
from sparsetrain.sparsity.inspection import path_rules
from sparsetrain.sparsity.inspection.path_rules import Call, Traced, UnknownPaths
from sparsetrain.sparsity.layers.examples import as_arguments, tensors_in
from sparsetrain.sparsity.layers.names import Masks, find_slots
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.masking.preservation import preserved_generators

_UNTRACEABLE = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag)
#: Functions that the operators do not show: most take values out of PyTorch.
_HIDDEN = ("numpy", "tolist", "__array__", "__dlpack__", "scaled_dot_product_attention")
#: A true gradient below this share of its tensor's largest may be rounding in a fast convolution.
_ROUNDING = 1e-2
#: A score below this has been masked out of a softmax, which levels cannot express.
_MASKED_SCORE = -5e3
#: The argument that is the layer's input, in the operators that layers call.
_LAYER_INPUTS = {"mm": "self", "bmm": "self", "addmm": "mat1", "convolution": "input"}


def connected_masks(model: nn.Module, masks: Mapping[str, Tensor], example: Any) -> Masks:
    """As `trace_paths`, but empty if the paths are unknown."""
    try:
        return trace_paths(model, masks, example)
    except UnknownPaths:
        return {}


def trace_paths(model: nn.Module, masks: Mapping[str, Tensor], example: Any) -> Masks:
    """For every conv and linear weight, mark the kept entries that link input to output.

    Raises:
        UnknownPaths: With the reason, if that cannot be told for certain.
    """
    if any(isinstance(module, _UNTRACEABLE) for module in model.modules()):
        raise UnknownPaths("it has recurrence, attention or embeddings")
    with preserved_generators(), torch.inference_mode(False), torch.enable_grad():
        plain = bake(model)
        try:
            return _connected(plain.cpu().eval().requires_grad_(False), masks, example)
        except UnknownPaths:
            raise
        except Exception as error:  # A diagnostic must not cost a run its trained weights.
            raise UnknownPaths(f"a pass on the CPU failed with {error!r}") from error


def _connected(plain: nn.Module, masks: Mapping[str, Tensor], example: Any) -> Masks:
    recording, weights, kept = _Recording(), {}, {}
    for name, slot in find_slots(plain).items():
        values = slot.parameter
        mask = masks[name].cpu() if name in masks else torch.ones_like(values, dtype=torch.bool)
        # Only a mask closes a path. A parameter that happens to be zero, as many start, does not.
        values.masked_fill_(values == 0, 0.01).masked_fill_(~mask, 0)
        if slot.is_layer_weight:
            weights[name], kept[name] = values.requires_grad_(), mask.double().requires_grad_()
            recording.start(values, kept[name], "weight")
    if not weights:
        raise UnknownPaths("it has no conv or linear layer")
    args, kwargs = map_leaves(recording.as_input, as_arguments(example, plain))
    with recording, routing_operators(recording.see_operator):
        result = plain(*args, **kwargs)
    outputs = [output for output in _outputs(result) if "input" in recording.origins(output)]
    flows = _gradients(recording.levels_of(outputs), kept)
    for name, gradient in _gradients(outputs, weights).items():
        is_felt = gradient.abs() > _ROUNDING * gradient.abs().max()
        if (is_felt & (flows[name] == 0)).any():
            raise UnknownPaths(f"{name} gets a gradient where no path was found")
    return {name: (kept[name] != 0) & path_rules.is_signal(flow) for name, flow in flows.items()}


def _outputs(result: Any) -> list[Tensor]:
    for leaf in leaves_of(result):
        if not isinstance(leaf, Tensor | Mapping | tuple | list | int | float | str | None):
            raise UnknownPaths(f"it returns a {type(leaf).__name__}, which may hide outputs")
    return list(tensors_in(result))


def _gradients(outputs: list[Tensor], weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of a sum of the outputs, with unequal factors since a softmax sums to 1."""
    if not (outputs := [output for output in outputs if output.requires_grad]):
        raise UnknownPaths("no output has a gradient")
    factors = [1 + torch.rand_like(output) for output in outputs]
    found = torch.autograd.grad(outputs, list(weights.values()), factors, materialize_grads=True)
    return dict(zip(weights, found, strict=True))


@dataclass(frozen=True)
class _Place:
    """Where a tensor lies in memory. Levels are kept by memory, so views need no rules."""

    storage: UntypedStorage
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "_Place":
        offset = int(tensor.storage_offset())
        return _Place(tensor.untyped_storage(), tensor.dtype, tensor.shape, tensor.stride(), offset)

    def within(self, memory: Tensor) -> Tensor:
        return memory.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class _Step:
    """A recorded call. Its arguments hold places for traced tensors, and copies of constants."""

    operator: Operator
    arguments: dict[str, Any]
    results: list[_Place]
    is_from_input: bool


class _Rounded(torch.autograd.Function):
    """Rounds to levels in both passes, so that nothing overflows however deep the model is."""

    @staticmethod
    def forward(ctx: Any, levels: Tensor, is_from_input: bool) -> Tensor:
        ctx.is_from_input = is_from_input
        return path_rules.rounded(levels)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A signal that multiplies an activation says nothing of what the weights before it carry.
        levels = (gradient != 0).double() if ctx.is_from_input else path_rules.rounded(gradient)
        return levels, None


class _Recording(TorchFunctionMode):
    """The operators that work on the input, on weights or on random numbers."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[_Step] = []
        self._origins: dict[UntypedStorage, set[str]] = {}
        self._memory: dict[UntypedStorage, Traced] = {}
        self._obstacle: str | None = None  # Raised afterwards, since the model might catch it.

    def origins(self, value: Any) -> set[str]:
        """Which of `input`, `weight` and `chance` it comes from. A constant comes from none."""
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return set()
        return self._origins.get(value.untyped_storage(), set())

    def start(self, tensor: Tensor, levels: Tensor, origin: str) -> None:
        self._origins[tensor.untyped_storage()] = {origin}
        self._write(_Place.of(tensor), levels)

    def as_input(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            value = value.clone()
            self.start(value, torch.tensor(path_rules.SIGNAL, dtype=torch.float64), "input")
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _HIDDEN and any(map(self.origins, leaves_of((args, kwargs)))):
            self._obstacle = f"it uses {name}"
        return func(*args, **(kwargs or {}))

    def see_operator(
        self, operator: Operator, arguments: dict[str, Any], proceed: Callable[[], Any]
    ) -> Any:
        name = operator.name
        reads_only_shape = name.endswith("_like") or name.startswith("new_")
        operands = [] if reads_only_shape else list(filter(self.origins, leaves_of(arguments)))
        if operator.changes_only_layout or not (operands or operator.is_random):
            return proceed()
        sources = [self.origins(operand) for operand in operands]
        origins = set[str]().union(*sources) or {"chance"}
        before = map_leaves(self._as_recorded, arguments) if operands else {}
        if origins == {"weight"} and isinstance(
            table := before.get(_LAYER_INPUTS.get(name, "")), Tensor
        ):  # A table that a layer reads, such as one of positions, is an input too.
            levels = (table != 0).double() * path_rules.SIGNAL
            before[_LAYER_INPUTS[name]] = Traced(levels, table.dtype)
            origins.add("input")
        for target in leaves_of([arguments[key] for key in operator.written]):
            if not self.origins(target):  # The rest of its memory stays constant.
                whole = target.new_empty(0).set_(target.untyped_storage())
                self._memory[target.untyped_storage()] = Traced((whole != 0).double(), whole.dtype)
        result = proceed()
        places = [_Place.of(tensor) for tensor in tensors_in(result)]
        are_views = places and all(place.storage in self._origins for place in places)
        if are_views and not operator.written:
            return result
        if "weight" in origins and name != "mul":
            is_applied = any("weight" in source and "input" not in source for source in sources)
            if is_applied and ("input" in origins) != (name in path_rules.PRODUCTS):
                self._obstacle = f"it uses a weight in {name}, other than on its input"
        if name.endswith("softmax") and (arguments["self"] < _MASKED_SCORE).any():
            self._obstacle = "it uses a masked softmax"
        for place in places:
            self._origins[place.storage] = self._origins.get(place.storage, set()) | origins
        self._steps.append(_Step(operator, before, places, "input" in origins))
        return result

    def _as_recorded(self, value: Any) -> Any:
        if self.origins(value):
            return _Place.of(value)
        return value.detach().clone() if isinstance(value, Tensor) else value

    def levels_of(self, outputs: list[Tensor]) -> list[Tensor]:
        """Repeat the recorded steps on levels, and return those of the outputs."""
        if self._obstacle:
            raise UnknownPaths(self._obstacle)
        for step in self._steps:
            if not step.results:
                raise UnknownPaths("it turns a tensor into a Python value, on which it may branch")
            if step.arguments:
                arguments = map_leaves(self._read, step.arguments)
                found = path_rules.levels_after(
                    Call(step.operator, arguments, step.results[0].shape)
                )
            else:  # Random numbers, none of which is always zero.
                found = [torch.ones((), dtype=torch.float64)]
            for place, levels in zip(step.results, found, strict=False):
                self._write(place, _Rounded.apply(levels, step.is_from_input))
        return [self._read(_Place.of(output)).levels for output in outputs]

    def _read(self, value: Any) -> Any:
        if not isinstance(value, _Place):
            return value
        memory = self._memory.get(value.storage)
        if memory is None or memory.dtype != value.dtype:
            raise UnknownPaths("it reads an operator's side result, or memory as another dtype")
        return Traced(value.within(memory.levels), value.dtype)

    def _write(self, place: _Place, levels: Tensor) -> None:
        if place.storage in self._memory:
            memory = self._memory[place.storage].levels.clone()
        else:
            size = place.storage.nbytes() // place.dtype.itemsize
            memory = torch.zeros(size, dtype=torch.float64, device="cpu")
        place.within(memory).copy_(levels)
        self._memory[place.storage] = Traced(memory, place.dtype)
