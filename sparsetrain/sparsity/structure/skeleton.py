"""A copy of a model without its values, on which passes cost no arithmetic and change nothing."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.fake_tensors import fake_maker
from sparsetrain.base.torch_internals.modules import (
    batch_norms,
    own_buffers,
    own_modules,
    own_parameters,
    refresh_recurrent_caches,
)
from sparsetrain.base.torch_internals.tensors import leaves_of, map_leaves
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.layers.examples import as_arguments
from sparsetrain.sparsity.layers.names import unwrap
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking.baking import bake


def skeleton_of(model: nn.Module) -> nn.Module:
    """Copy a model onto the meta device, without its masks and wrappers, and with no cache."""
    model = unwrap(model)
    memo: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError("The model has lazy layers. Run one forward pass first.")
        if is_sharded(tensor):
            raise UsageError("Channels and heads cannot be traced in a sharded model.")
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        memo[id(tensor)] = _in_place_of(tensor, empty)
    skeleton = bake(copy_of(model, memo))
    for module in list(skeleton.modules()):
        children = own_modules(module)
        children.update({key: unwrap(c) for key, c in children.items() if c is not None})
        # A decoder of transformers would return its keys and values, and outputs keep their size.
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
    return skeleton


def _in_place_of(old: Tensor, new: Tensor) -> Tensor:
    return nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new


class FakeModel(nn.Module):
    """A skeleton whose tensors claim to be on `device`, with an example for it.

    It takes the example's tensors and returns a list of tensors, which is all that `torch.export`
    can be relied on to accept. The skeleton is changed, and becomes part of it.
    """

    def __init__(self, skeleton: nn.Module, example: Any, device: torch.device) -> None:
        super().__init__()
        fake = fake_maker()
        args, kwargs = as_arguments(example, skeleton)
        if kwargs.get("use_cache"):
            kwargs["use_cache"] = False
        self._example = args, kwargs
        given = [leaf for leaf in leaves_of(self._example) if isinstance(leaf, Tensor)]
        self.inputs = tuple(fake(tensor, device) for tensor in given)
        _convert_tensors(skeleton, lambda tensor: fake(tensor, device))
        self.model = skeleton

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        left = iter(inputs)
        args, kwargs = map_leaves(
            lambda leaf: next(left) if isinstance(leaf, Tensor) else leaf, self._example
        )
        return list(_held_tensors(self.model(*args, **kwargs), set()))

    def set_mode(self, training: bool, except_in: Collection[str] = ()) -> None:
        """Choose train or eval mode. The modules named in `except_in` stay in eval mode."""
        self.model.train(training)
        # BatchNorm couples the same slices in both modes, and cannot train on a single value.
        for module in (*batch_norms(self.model), *map(self.model.get_submodule, except_in)):
            module.training = False


def _convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    converted = {id(tensor): _in_place_of(tensor, convert(tensor)) for tensor in tensors}
    for module in model.modules():
        # Some modules also keep a parameter or buffer as an ordinary attribute.
        for table in (own_parameters(module), own_buffers(module), vars(module)):
            table.update({k: converted[id(t)] for k, t in table.items() if id(t) in converted})
        refresh_recurrent_caches(module)


def _held_tensors(value: Any, seen: set[int]) -> Iterator[Tensor]:
    """Yield the tensors in an output, which may be any object, such as a distribution."""
    if id(value) in seen or isinstance(value, nn.Module | type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, tuple | list | set | dict):
        items = list(value.values() if isinstance(value, dict) else value)
    else:
        items = [getattr(value, key, None) for key in getattr(value, "__slots__", ())]
        items += [] if callable(value) else getattr(value, "__dict__", {}).values()
    for item in items:
        yield from _held_tensors(item, seen)
