"""Running a model on the user's example input."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def run_example(model: nn.Module, example: Any, *, ones: bool = False) -> Any:
    """Call `model` on the example, on its device and in its dtype. With `ones`, floats become 1."""
    args, kwargs = as_arguments(example, model, ones=ones)
    return model(*args, **kwargs)


def as_arguments(
    example: Any, model: nn.Module, *, ones: bool = False
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Turn an example into the model's arguments and keywords, on its device and in its dtype.

    A tuple or list holds the arguments. A mapping holds the keywords if `forward` accepts them, and
    is otherwise passed as one argument.
    """
    weight = next(model.parameters())
    # An offloaded weight is on no device, and Accelerate moves the inputs to where they are needed.
    device = "cpu" if weight.is_meta else weight.device

    def converted(value: Any) -> Any:
        if type(value) is dict:
            return {key: converted(item) for key, item in value.items()}
        if not isinstance(value, Tensor):
            return value
        if not value.is_floating_point():
            return value.to(device)
        value = value.detach().to(device).to(weight.dtype)
        return torch.ones_like(value) if ones else value

    if isinstance(example, Mapping) and _takes_keywords(model, example):
        return (), converted(dict(example))
    several = isinstance(example, tuple | list) and not isinstance(example, PackedSequence)
    return tuple(map(converted, example if several else [example])), {}


def _takes_keywords(model: nn.Module, keywords: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(**keywords)
    except TypeError:
        return False
    return True


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def output_sum(output: Any) -> Tensor:
    return torch.stack([t.sum() for t in tensors_in(output) if t.is_floating_point()]).sum()
