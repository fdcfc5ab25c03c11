"""Running a model on the user's example input."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def as_inputs(example: Any, model: nn.Module, *, ones: bool = False) -> tuple[Any, ...]:
    """Arguments for `model`, on its device and in its dtype. With `ones`, floats become 1."""
    weight = next(model.parameters())

    def converted(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not value.is_floating_point():
            return value.to(weight.device)
        value = value.detach().to(weight.device).to(weight.dtype)
        return torch.ones_like(value) if ones else value

    several = isinstance(example, tuple | list) and not isinstance(example, PackedSequence)
    return tuple(map(converted, example if several else [example]))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def output_sum(output: Any) -> Tensor:
    return torch.stack([t.sum() for t in tensors_in(output) if t.is_floating_point()]).sum()
