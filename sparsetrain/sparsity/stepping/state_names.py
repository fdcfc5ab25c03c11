"""Saving an optimizer's state by its parameters' names, and not by their positions."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sparsetrain.errors import UsageError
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


def key_state_by_name(
    optimizer: Optimizer, tensors: Callable[[], Mapping[str, Tensor]]
) -> list[RemovableHandle]:
    """Make saved state find its parameter by name.

    Masking moves `weight` behind `bias` in `parameters()`, and PyTorch matches state by position.
    """

    def current_names() -> list[list[str | None]]:
        names = {parameter: name for name, parameter in tensors().items()}
        return [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]

    def add_names(_: Optimizer, state: dict[str, Any]) -> None:
        state[_NAMES_KEY] = current_names()

    def reorder(_: Optimizer, state: dict[str, Any]) -> dict[str, Any] | None:
        saved_names, wanted_names = state.get(_NAMES_KEY), current_names()
        if saved_names is None:
            saved_names = _names_by_shape(state, wanted_names, tensors())
        if saved_names is None or len(saved_names) != len(wanted_names):
            return None
        groups = [
            _reordered(group, saved, wanted)
            for group, saved, wanted in zip(
                state["param_groups"], saved_names, wanted_names, strict=True
            )
        ]
        return {**state, "param_groups": groups, _NAMES_KEY: wanted_names}

    return [
        optimizer.register_state_dict_post_hook(add_names),
        optimizer.register_load_state_dict_pre_hook(reorder),
    ]


def _names_by_shape(
    state: Mapping[str, Any], wanted: list[list[str | None]], tensors: Mapping[str, Tensor]
) -> list[list[str | None]] | None:
    """Work out from its shapes which parameters a saved state without names is for.

    Returns their names if it was saved in a stock model's order, or None to load it by position.
    """
    if any(isinstance(key, str) for key in state["state"]):
        return None  # torch.distributed.checkpoint has matched it by name, and put it in order.
    saved = [
        [state["state"].get(index, {}) for index in g["params"]] for g in state["param_groups"]
    ]
    if list(map(len, saved)) != list(map(len, wanted)):
        return None  # PyTorch refuses it.

    def fits(order: list[list[str | None]]) -> bool:
        for names, group in zip(order, saved, strict=True):
            for name, own in zip(names, group, strict=True):
                shapes = [v.shape for v in own.values() if isinstance(v, Tensor) and v.numel() > 1]
                if name is not None and shapes and tensors[name].shape not in shapes:
                    return False
        return True

    places: dict[str | None, int] = {name: place for place, name in enumerate(tensors)}
    stock = [sorted(names, key=lambda name: places.get(name, len(places))) for names in wanted]
    if stock == wanted or (fits(wanted) and not fits(stock)):
        return None
    if fits(stock) and not fits(wanted):
        return stock
    if any(isinstance(value, Tensor) for own in state["state"].values() for value in own.values()):
        raise UsageError(
            "This optimizer state has no names, and its shapes do not show which parameter each "
            "part is for, since masking reorders parameters(). If it is from a stock model, load "
            "it before st.sparsify. If it is from a masked one, call st.sparsify with None for the "
            "optimizer, then build and load the optimizer, and then call sparsifier.attach."
        )
    return None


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
