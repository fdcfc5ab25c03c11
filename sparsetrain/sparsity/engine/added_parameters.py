"""Handing the parameters that a gradient rule adds, such as scores, to the user's optimizer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from sparsetrain.base.torch_internals.optimizers import lr_scheduler_lists
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.engine import packed_state
from sparsetrain.sparsity.stepping.optimizer_state import Group, groups_by_parameter
from sparsetrain.sparsity.stepping.wrappers import state_holders


@dataclass(frozen=True)
class NewGroup:
    optimizer: Optimizer
    options: Group
    beside: int
    """The index of the group whose weights these parameters belong to."""


def plan_groups(
    optimizers: Sequence[Optimizer],
    added: Mapping[Tensor, Sequence[Tensor]],
    own_options: Callable[[Group], Group],
    can_extend_schedulers: bool,
) -> list[NewGroup]:
    """New parameter groups for `added`, which maps each weight to the parameters beside it.

    They go to the optimizer that trains the weight, with the options of the weight's group,
    except for those that `own_options` gives. A group that holds nothing else is left as it is.
    """
    if not optimizers:
        return []
    holders = {p: (owner, g) for owner in optimizers for p, g in groups_by_parameter(owner).items()}
    for owner in optimizers:  # A resumed run must have the groups that it was first given.
        if count := packed_state.groups_before_ours(owner):
            for later in owner.param_groups[count:]:
                holders |= dict.fromkeys(later["params"], (owner, owner.param_groups[0]))
    ours = {parameter for parameters in added.values() for parameter in parameters}
    planned: dict[int, NewGroup] = {}
    for weight, parameters in added.items():
        optimizer, group = holders.get(weight, (optimizers[0], optimizers[0].param_groups[0]))
        peak = group.get("initial_lr", group["lr"])
        own = own_options({**group, "lr": peak})
        # An optimizer that was built from model.parameters() has them among the weights.
        misplaced = [
            parameter
            for parameter in parameters
            if parameter not in holders
            or (own and not ours.issuperset(holders[parameter][1]["params"]))
        ]
        if not misplaced:
            continue
        if "initial_lr" in group and not can_extend_schedulers:
            raise UsageError(
                "This method adds parameters, which an existing learning-rate scheduler would not "
                "know. Call sparsify, and attach, before you build the scheduler."
            )
        if id(group) not in planned:
            options = {**group, **own, "params": []}
            options.pop(packed_state.KEY, None)
            if "initial_lr" in group and "lr" in own:
                options |= {"initial_lr": own["lr"], "lr": own["lr"] * group["lr"] / (peak or 1)}
            index = [id(other) for other in optimizer.param_groups].index(id(group))
            planned[id(group)] = NewGroup(optimizer, options, index)
        planned[id(group)].options["params"] += misplaced
    for new in planned.values():
        if "param_names" in new.options:
            count = len(new.options["params"])
            new.options["param_names"] = [f"mask_parameter_{index}" for index in range(count)]
    return list(planned.values())


def add_groups(
    groups: Sequence[NewGroup], optimizers: Sequence[Optimizer], lr_schedulers: Sequence[Any]
) -> None:
    """Add the planned groups. Learning-rate schedulers treat each as the group beside it."""
    for new in groups:
        for optimizer in optimizers:
            withdraw(optimizer, new.options["params"])
        new.optimizer.add_param_group(new.options)
        for scheduler in lr_schedulers:
            if scheduler.optimizer in state_holders(new.optimizer):
                _extend(scheduler, new)


def refit_groups(
    optimizers: Sequence[Optimizer],
    added: Mapping[Tensor, Sequence[Tensor]],
    own_options: Callable[[Group], Group],
) -> None:
    """Set the options of our groups again, for a run that starts anew with another length."""
    groups = {p: g for optimizer in optimizers for p, g in groups_by_parameter(optimizer).items()}
    for weight, (parameter, *_) in added.items():
        beside = groups.get(weight, optimizers[0].param_groups[0])
        own = own_options({**beside, "lr": beside.get("initial_lr", beside["lr"])})
        groups[parameter].update({key: value for key, value in own.items() if key != "lr"})


def _extend(scheduler: Any, new: NewGroup) -> None:
    for name, values in lr_scheduler_lists(scheduler):
        if len(values) >= len(new.optimizer.param_groups):  # A resumed scheduler has loaded it.
            continue
        if name == "base_lrs":
            values.append(new.options["initial_lr"])
        elif name == "lr_lambdas":
            # LambdaLR saves nothing of a plain function, so its state still loads into a scheduler
            # that lacks this group.
            values.append(lambda step, factor=values[new.beside]: factor(step))
        else:
            values.append(values[new.beside])


def withdraw(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Take parameters out of an optimizer again.

    A group that this empties stays, since learning-rate schedulers count the groups.
    """
    leaving = set(parameters)
    for group in optimizer.param_groups:
        staying = [
            index for index, parameter in enumerate(group["params"]) if parameter not in leaving
        ]
        for key in ("params", "param_names"):
            if key in group:
                group[key][:] = [group[key][index] for index in staying]
    for parameter in parameters:
        optimizer.state.pop(parameter, None)
