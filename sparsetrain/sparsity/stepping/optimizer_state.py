"""The state that an optimizer keeps for each entry of a parameter."""

from typing import Any, Literal

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from sparsetrain.base.torch_internals.tensors import local_part
from sparsetrain.sparsity.layers.sharding import count_kept, is_sharded, whole
from sparsetrain.sparsity.stepping.wrappers import state_holders

Group = dict[str, Any]

FIRST_MOMENTS = ("momentum_buffer", "exp_avg")
SECOND_MOMENTS = ("exp_avg_sq", "square_avg")
#: Copies towards which an optimizer moves the weights: those of schedule-free and Lookahead.
_RUNNING_COPIES = ("z", "lookahead_slow_buff", "slow_params", "slow_buffer", "cached_params")
#: Copies that begin at the weights and then go their own way: MADGRAD's start and ASGD's average.
_STARTING_COPIES = ("x0", "ax")
_COUNTERS = ("step", "eta", "mu", "mu_product")
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.Rprop, optim.ASGD),
)


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether each entry's update is known to depend on that entry alone."""
    return type(optimizer) in _ELEMENTWISE


def groups_by_parameter(optimizer: Optimizer) -> dict[Tensor, Group]:
    return {parameter: group for group in optimizer.param_groups for parameter in group["params"]}


def entry_state(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The state tensors that hold one value for each entry of `parameter`, or of its shard."""
    return {key: local_part(state) for key, state in _as_stored(optimizer, parameter).items()}


def _as_stored(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    """The tensors of `entry_state`, sharded if the optimizer's are."""
    if isinstance(optimizer, optim.LBFGS):  # Its history spans all parameters.
        return {}
    return {
        key: value
        for holder in state_holders(optimizer)
        for key, value in holder.state.get(parameter, {}).items()
        if isinstance(value, Tensor) and value.shape == parameter.shape and key not in _COUNTERS
    }


def initial_value(key: str, group: Group) -> float:
    """What a state entry holds before the first step."""
    if key == "step_size":  # Rprop
        return float(group["lr"])
    if key == "sum":  # Adagrad
        return float(group.get("initial_accumulator_value", 0))
    return 0.0


def weight_copy_kind(
    optimizer: Optimizer, key: str, state: Tensor, values: Tensor
) -> Literal["running", "starting"] | None:
    """Say which kind of copy of the weights a state tensor is, or None for a moment or a sum."""
    if key in _RUNNING_COPIES or key in _STARTING_COPIES:
        return "running" if key in _RUNNING_COPIES else "starting"
    is_torchs = (
        type(optimizer).__module__.startswith("torch.") and len(state_holders(optimizer)) == 1
    )
    if is_torchs or key in (*FIRST_MOMENTS, *SECOND_MOMENTS):
        return None
    # State under an unknown name is taken for a copy if its values lie near the weights.
    verdicts = vars(optimizer).setdefault("_sparsetrain_copies", {})
    if key not in verdicts and (size := float(values.float().norm())) > 0:
        verdicts[key] = float((state.float() - values.float()).norm()) < 0.3 * size
    return "running" if verdicts.get(key) else None


def align_weight_copies(optimizer: Optimizer, parameter: Tensor, entries: Tensor) -> None:
    """Give the optimizer's running copies the present values, so that they pull no entry away."""
    values, entries = local_part(parameter).detach(), local_part(entries)
    for key, state in entry_state(optimizer, parameter).items():
        if weight_copy_kind(optimizer, key, state, values) == "running":
            torch.where(entries, values.to(state), state, out=state)


def reset_entries(optimizer: Optimizer, parameter: Tensor, group: Group, where: Tensor) -> None:
    for key, state in entry_state(optimizer, parameter).items():
        state.masked_fill_(local_part(where), initial_value(key, group))


def clear_momentum(optimizer: Optimizer) -> None:
    for parameter in groups_by_parameter(optimizer):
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
    for key, stored in _as_stored(optimizer, parameter).items():
        if key in SECOND_MOMENTS:
            moment, typical = local_part(stored), _mean_of_nonzero(stored)
            seeded = torch.maximum(local_part(parameter.grad).square(), typical)
            moment.copy_(torch.where(local_part(kept) & (moment == 0), seeded, moment))


def _mean_of_nonzero(moment: Tensor) -> Tensor:
    """Average over the whole tensor. If it is sharded, every rank must call this."""
    if is_sharded(moment):
        return (whole(moment.sum()) / max(count_kept(moment != 0), 1)).to(moment.device)
    # Half precision can hold neither the count nor the sum of a large layer.
    total = moment.sum(dtype=torch.promote_types(moment.dtype, torch.float32))
    return total / moment.count_nonzero().clamp(min=1)
