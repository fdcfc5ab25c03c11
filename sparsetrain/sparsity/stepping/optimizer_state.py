"""The per-entry state of an optimizer, and saving it by name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sparsetrain.errors import UsageError

Optimizers = Optimizer | Iterable[Optimizer] | None
Group = dict[str, Any]

FIRST_MOMENTS = ("momentum_buffer", "exp_avg")
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
_COUNTERS = ("step", "eta", "mu", "mu_product")
_NAMES_KEY = "plain_names"
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def as_optimizers(optimizers: Optimizers) -> list[Optimizer]:
    if optimizers is None:
        return []
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                f"Expected an optimizer, several or None, not {type(optimizer).__name__}."
            )
    return list(dict.fromkeys(listed))


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether each entry's update is known to depend on that entry alone."""
    return type(optimizer) in _ELEMENTWISE


def groups_by_parameter(optimizer: Optimizer) -> dict[Tensor, Group]:
    return {parameter: group for group in optimizer.param_groups for parameter in group["params"]}


def entry_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The state tensors that hold one value for each entry of `parameter`."""
    if isinstance(optimizer, optim.LBFGS):  # Its history spans all parameters.
        return {}
    return {
        key: value
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor) and value.shape == parameter.shape and key not in _COUNTERS
    }


def initial_value(key: str, group: Group) -> float:
    """What a state entry holds before the first step."""
    if key == "step_size":  # Rprop
        return float(group["lr"])
    if key == "sum":  # Adagrad
        return float(group.get("initial_accumulator_value", 0))
    return 0.0


def reset_entries(optimizer: Optimizer, parameter: Tensor, group: Group, where: Tensor) -> None:
    for key, state in entry_state(optimizer, parameter).items():
        state.masked_fill_(where, initial_value(key, group))


def clear_momentum(optimizer: Optimizer) -> None:
    for parameter in optimizer.state:
        for key, state in entry_state(optimizer, parameter).items():
            if key in FIRST_MOMENTS:
                state.zero_()


def seed_second_moments(optimizer: Optimizer, parameter: Tensor, kept: Tensor) -> None:
    """Give entries that start afresh the second moment that their gradient suggests.

    Adam corrects its zero start by the step count of the whole tensor, so an entry that joins
    late goes uncorrected and takes steps of up to 6.5 times the learning rate.
    """
    if parameter.grad is None:
        return
    for key, moment in entry_state(optimizer, parameter).items():
        if key in _SECOND_MOMENTS:
            typical = moment.sum() / moment.count_nonzero().clamp(min=1)
            seeded = torch.maximum(parameter.grad.square(), typical)
            moment.copy_(torch.where(kept & (moment == 0), seeded, moment))


def named_state(optimizer: Optimizer, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """The state of each parameter, without the groups' options."""
    return {name: dict(optimizer.state[p]) for name, p in tensors.items() if p in optimizer.state}


def load_named_state(
    optimizer: Optimizer, tensors: Mapping[str, Tensor], state: Mapping[str, Any]
) -> None:
    positions = {parameter: index for index, parameter in enumerate(groups_by_parameter(optimizer))}
    by_position = {positions[tensors[name]]: saved for name, saved in state.items()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": by_position})
    # Fused kernels walk memory in order, so state must be laid out like its parameter.
    for parameter in positions:
        for key, value in entry_state(optimizer, parameter).items():
            optimizer.state[parameter][key] = torch.empty_like(parameter).copy_(value)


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
