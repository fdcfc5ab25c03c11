"""A copy of a model without its values, on which passes cost no arithmetic and change nothing."""

from collections.abc import Collection, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.fake_tensors import Faker
from sparsetrain.base.torch_internals.modules import (
    batch_norms,
    own_modules,
)
from sparsetrain.base.torch_internals.tensors import leaves_of, map_leaves
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.layers.examples import as_arguments
from sparsetrain.sparsity.layers.names import unwrap
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.structure.branches import Route, Steering
from sparsetrain.sparsity.structure.resizing import held_tensors

_HOOK = "_hf_hook"


def skeleton_of(model: nn.Module) -> nn.Module:
    """Copy a model onto the meta device, without its masks and wrappers, and with no cache."""
    model = unwrap(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("The model has lazy layers. Run one forward pass first.")
    if any(map(is_sharded, model.parameters())):
        raise UsageError("Channels and heads cannot be traced in a sharded model.")
    skeleton = bake(_weightless_copy(model))
    for module in list(skeleton.modules()):
        children = own_modules(module)
        children.update({key: unwrap(c) for key, c in children.items() if c is not None})
        # A decoder of transformers would return its keys and values, and outputs keep their size.
        if getattr(config := getattr(module, "config", None), "use_cache", False):
            config.use_cache = False  # type: ignore[union-attr]
    return skeleton


def _weightless_copy(model: nn.Module) -> nn.Module:
    """Accelerate's hooks are left out. They hold offloaded weights, and would fetch them."""
    memo: dict[int, Any] = {}
    for _, _, tensor in held_tensors(model):
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(empty, requires_grad=False) if is_parameter else empty
    hooked = [vars(module) for module in model.modules() if _HOOK in vars(module)]
    weightless = copy_of(model, memo | {id(attributes[_HOOK]): None for attributes in hooked})
    for attributes in map(vars, weightless.modules()):
        if _HOOK in attributes:
            attributes["forward"] = attributes.pop("_old_forward")
    return weightless


class FakeModel(nn.Module):
    """A copy of a skeleton whose tensors claim to be on `device`, with an example for it.

    It takes the example's tensors and returns a list of tensors, which is all that `torch.export`
    can be relied on to accept.
    """

    def __init__(self, skeleton: nn.Module, example: Any, device: torch.device) -> None:
        super().__init__()
        self.faker = Faker(device)
        args, kwargs = as_arguments(example, skeleton)
        if kwargs.get("use_cache"):
            kwargs["use_cache"] = False
        self._example = args, kwargs
        given = [leaf for leaf in leaves_of(self._example) if isinstance(leaf, Tensor)]
        self.inputs = tuple(map(self.faker.like, given))
        # It is a copy, since a pass may leave caches on the modules.
        fakes = {id(held): self.faker.like(held) for _, _, held in held_tensors(skeleton)}
        self.model = copy_of(skeleton, fakes)
        #: The way to take where the pass branches on a tensor. With None, that is an error.
        self.route: Route | None = None
        #: Where else the latest pass could have gone.
        self.other_routes: list[Route] = []

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        left = iter(inputs)
        args, kwargs = map_leaves(
            lambda leaf: next(left) if isinstance(leaf, Tensor) else leaf, self._example
        )
        steering = Steering(self.route or Route())
        try:
            with nullcontext() if self.route is None else steering.applied():
                outputs = self.model(*args, **kwargs)
        finally:
            self.other_routes[:] = steering.other_routes()
        return list(_tensors_inside([outputs, steering.conditions], set()))

    def set_mode(self, training: bool, except_in: Collection[str] = ()) -> None:
        """Choose train or eval mode. The modules named in `except_in` stay in eval mode."""
        self.model.train(training)
        # BatchNorm couples the same slices in both modes, and cannot train on a single value.
        for module in (*batch_norms(self.model), *map(self.model.get_submodule, except_in)):
            module.training = False


def _tensors_inside(value: Any, seen: set[int]) -> Iterator[Tensor]:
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
        yield from _tensors_inside(item, seen)
