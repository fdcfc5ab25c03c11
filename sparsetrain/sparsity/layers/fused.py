"""The matrix products inside PyTorch's attention, recurrent and bilinear functions.

Each of these takes several weights or inputs in one call, so no hook on a module shows what a
weight is multiplied by. The functions are watched and not their modules, since a subclass may have
any `forward`. While they are watched, attention does not take its fast path.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_ATTENTION = inspect.signature(functional.multi_head_attention_forward)
_RECURRENCES = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_CELLS = (torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell)
#: A float mask is added to attention's logits, so a key with less than this is never attended to.
_IGNORED_BELOW = -1000


@dataclass(frozen=True)
class Inputs:
    """Vectors along the last axis. Sequences have the shape (batch, tokens, features)."""

    values: Tensor
    real: Tensor | None = None
    """Marks the tokens that are not padding, if the call says which are."""


@dataclass(frozen=True)
class Product:
    """One weight's part in one call."""

    weight: Tensor
    uses: float
    """The multiply-adds that each entry of the weight costs."""
    inputs: Callable[[], Sequence[Inputs]]
    """Computes what it multiplies: once, or for each of packed query, key and value weights."""
    is_self_attention: bool = False
    """Whether it is the output projection of attention whose queries are its keys."""
    real: Tensor | None = None
    """If so, marks the tokens that are not padding, if the call says which are."""


class FusedProducts(TorchFunctionMode):
    """Inside the block, shows `see` each product, in the order in which they are computed."""

    def __init__(self, see: Callable[[Product], None]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))  # First, so that PyTorch reports bad arguments.
        for product in _products(func, args, kwargs or {}):
            self._see(product)
        return result


def _products(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Product]:
    if func is functional.multi_head_attention_forward:
        yield from _in_attention(_ATTENTION.bind(*args, **kwargs).arguments)
    elif func in _RECURRENCES and not kwargs:
        yield from _Recurrence(func, args).products()
    elif func in _CELLS and not kwargs:
        inputs, state, from_inputs, from_state = args[:4]
        yield _product(from_inputs, Inputs(inputs))
        yield _product(from_state, Inputs(state[0] if func is torch.lstm_cell else state))
    elif func is torch.bilinear:
        given = dict(zip(("input1", "input2", "weight"), args, strict=False)) | kwargs
        first, second = given["input1"], given["input2"]
        # The first input's axis runs fastest, as the input channels of a convolution do.
        pairs = lambda: [Inputs((second[..., None] * first[..., None, :]).flatten(-2))]  # noqa: E731
        yield Product(given["weight"], _vectors(first), pairs)


def _vectors(values: Tensor) -> int:
    return values.shape[:-1].numel()


def _product(weight: Tensor, *parts: Inputs) -> Product:
    return Product(weight, sum(_vectors(part.values) for part in parts) / len(parts), lambda: parts)


def _batch_first(values: Tensor) -> Tensor:
    return values.transpose(0, 1) if values.dim() == 3 else values


def _in_attention(given: dict[str, Any]) -> Iterator[Product]:
    query, key, value = given["query"], given["key"], given["value"]
    if (real := given.get("key_padding_mask")) is not None:
        real = real > _IGNORED_BELOW if real.is_floating_point() else ~real
    is_to_itself = query.shape == key.shape and query.data_ptr() == key.data_ptr()
    real_queries = real if is_to_itself else None
    parts = [
        Inputs(_batch_first(values), own)
        for values, own in ((query, real_queries), (key, real), (value, real))
    ]
    if given.get("use_separate_proj_weight"):
        for letter, part in zip("qkv", parts, strict=True):
            yield _product(given[f"{letter}_proj_weight"], part)
    else:
        yield _product(given["in_proj_weight"], *parts)

    def attended() -> list[Inputs]:
        """Attend once more, with an identity as the output projection."""
        identity = torch.eye(query.shape[-1]).to(given["out_proj_weight"])
        unprojected: Any = given | {"out_proj_weight": identity, "out_proj_bias": None}
        values, _ = functional.multi_head_attention_forward(**unprojected)
        return [Inputs(_batch_first(values), real_queries)]

    yield Product(given["out_proj_weight"], _vectors(query), attended, is_to_itself, real_queries)


class _Recurrence:
    """One call of an RNN, GRU or LSTM, unrolled in eval mode to find what it keeps to itself."""

    def __init__(self, func: Any, args: Sequence[Any]) -> None:
        self._func, self._is_packed = func, not isinstance(args[3], bool)
        if self._is_packed:
            inputs, sizes, state, tensors, self._has_biases, layers, _, _, is_two_way = args
            self._steps = inputs.split(sizes.tolist())
        else:
            inputs, state, tensors, self._has_biases, layers, _, _, is_two_way, batch_first = args
            self._steps = inputs.unbind(1 if batch_first else 0)
        self._uses, self._directions = _vectors(inputs), 2 if is_two_way else 1
        self._first_states = tuple(state) if func is torch.lstm else (state, state)
        size = len(tensors) // (layers * self._directions)
        #: For each layer and direction: its two weights, then any biases, then any projection.
        self._cells = [tensors[start : start + size] for start in range(0, len(tensors), size)]

    def products(self) -> Iterator[Product]:
        unrolled = functools.cache(self._unrolled)

        def inputs(cell: int, place: int) -> list[Inputs]:
            steps = unrolled()[cell][place]
            return [Inputs(torch.cat(steps) if self._is_packed else torch.stack(steps, 1))]

        for cell, tensors in enumerate(self._cells):
            for place, weight in enumerate(tensor for tensor in tensors if tensor.dim() == 2):
                yield Product(weight, self._uses, functools.partial(inputs, cell, place))

    def _unrolled(self) -> list[list[list[Tensor]]]:
        """For each cell and each of its weights, the inputs at each step."""
        steps, found = list(self._steps), []
        for first in range(0, len(self._cells), self._directions):
            outputs = []
            for direction in range(self._directions):
                order = slice(None, None, -1 if direction else 1)
                columns = zip(*self._run(first + direction, steps[order]), strict=True)
                previous, unprojected, output = (list(column)[order] for column in columns)
                found.append([steps, previous, unprojected])
                outputs.append(output)
            steps = [torch.cat(both, 1) for both in zip(*outputs, strict=True)]
        return found

    def _run(self, cell: int, steps: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each step's state before it, and after it without and with the projection."""
        tensors = self._cells[cell]
        biases = tensors[2:4] if self._has_biases else (None, None)
        hidden, memory = (state[cell] for state in self._first_states)
        for inputs in steps:
            count = len(inputs)  # In a packed batch, the shorter sequences are the last.
            before = hidden[:count]
            from_inputs = functional.linear(inputs, tensors[0], biases[0])
            from_state = functional.linear(before, tensors[1], biases[1])
            if self._func is torch.lstm:
                admit, keep, new, show = (from_inputs + from_state).chunk(4, 1)
                kept = keep.sigmoid() * memory[:count] + admit.sigmoid() * new.tanh()
                memory, after = torch.cat([kept, memory[count:]]), show.sigmoid() * kept.tanh()
            elif self._func is torch.gru:
                reset, keep, _ = (from_inputs + from_state).sigmoid().chunk(3, 1)
                new = (from_inputs.chunk(3, 1)[2] + reset * from_state.chunk(3, 1)[2]).tanh()
                after = (1 - keep) * new + keep * before
            else:
                total = from_inputs + from_state
                after = total.tanh() if self._func is torch.rnn_tanh else total.relu()
            output = functional.linear(after, tensors[-1]) if len(tensors) % 2 else after
            hidden = torch.cat([output, hidden[count:]])
            yield before, after, output
