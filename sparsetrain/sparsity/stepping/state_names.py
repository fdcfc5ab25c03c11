"""Saving an optimizer's state by its parameters' names, and not by their positions."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sparsetrain.base.torch_internals.modules import own_parameters
from sparsetrain.base.torch_internals.tensors import leaves_of
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import Masking, masked_attributes, named_tensors
from sparsetrain.sparsity.stepping.optimizer_state import Group, entry_state, groups_by_parameter

_NAMES_KEY = "plain_names"


def named_state(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The state of each parameter, without the groups' options."""
    return {name: dict(optimizer.state[p]) for name, p in tensors.items() if p in optimizer.state}


def load_named_state(
    optimizer: Optimizer, tensors: Mapping[str, Tensor], state: Mapping[str, Any]
) -> None:
    positions = {parameter: index for index, parameter in enumerate(groups_by_parameter(optimizer))}
    by_position = {positions[tensors[name]]: saved for name, saved in state.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": by_position})
    lay_out_like_parameters(optimizer)


def lay_out_like_parameters(optimizer: Optimizer) -> None:
    """Fused kernels walk memory in order, so state must be laid out like its parameter."""
    for parameter in groups_by_parameter(optimizer):
        for value in entry_state(optimizer, parameter).values():
            value.data = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def in_released_order(model: nn.Module) -> dict[str, Tensor]:
    """The parameters by plain name, in the order that masking gave them in version 0.1."""
    names = {parameter: name for name, parameter in named_tensors(model).items()}

    def walk(module: nn.Module) -> Iterator[Tensor]:
        masked = masked_attributes(module)
        yield from (p for key, p in own_parameters(module).items() if key not in masked)
        for child in module.children():
            if isinstance(child, ParametrizationList) and isinstance(child[0], Masking):
                yield child.original
            yield from walk(child)

    return {names[parameter]: parameter for parameter in walk(model) if parameter in names}


def key_state_by_name(
    optimizer: Optimizer, tensors: Callable[[], Mapping[str, Tensor]]
) -> list[RemovableHandle]:
    """Make state from version 0.1 find its parameters, which `tensors` lists in that order.

    Masking then moved `weight` behind `bias`, and PyTorch matches state by position. So a followed
    optimizer saved the names. Any other state shows the old order only by its shapes.
    """

    def reorder(_: Optimizer, state: dict[str, Any]) -> dict[str, Any] | None:
        saved_names = state.get(_NAMES_KEY)
        if saved_names is None or len(saved_names) != len(optimizer.param_groups):
            return None
        names = {parameter: name for name, parameter in tensors().items()}
        groups = [
            _reordered(group, saved, [names.get(parameter) for parameter in own["params"]])
            for group, saved, own in zip(
                state["param_groups"], saved_names, optimizer.param_groups, strict=True
            )
        ]
        return {key: value for key, value in state.items() if key != _NAMES_KEY} | {
            "param_groups": groups
        }

    def reorder_by_shapes(_: Optimizer) -> None:
        for group in optimizer.param_groups:
            states = [optimizer.state.get(parameter, {}) for parameter in group["params"]]
            if all(map(_fits, states, group["params"])):
                continue
            places = {parameter: place for place, parameter in enumerate(tensors().values())}
            released = sorted(group["params"], key=lambda p: places.get(p, len(places)))
            if all(map(_fits, states, released)):
                optimizer.state.update(zip(released, states, strict=True))

    reorder_by_shapes(optimizer)  # It may have loaded its state before it was followed.
    return [
        optimizer.register_load_state_dict_pre_hook(reorder),
        optimizer.register_load_state_dict_post_hook(reorder_by_shapes),
    ]


def _fits(state: Any, parameter: Tensor) -> bool:
    shapes = [v.shape for v in leaves_of(state) if isinstance(v, Tensor) and v.numel() > 1]
    return not shapes or parameter.shape in shapes


def _reordered(group: Group, saved: list[str | None], wanted: list[str | None]) -> Group:
    if differing := set(saved) ^ set(wanted):
        raise UsageError(
            "The saved optimizer state is for other parameters: "
            f"{sorted(map(str, differing))} are on one side only."
        )
    # Parameters from outside the model have no name, and keep their order.
    positions: dict[str | None, list[int]] = {}
    for position, name in enumerate(saved):
        positions.setdefault(name, []).append(position)
    order = [positions[name].pop(0) for name in wanted]
    listed = [key for key in ("params", "param_names") if key in group]
    return {**group, **{key: [group[key][position] for position in order] for key in listed}}
