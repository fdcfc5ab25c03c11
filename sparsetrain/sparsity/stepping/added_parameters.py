"""Handing the parameters that a gradient rule adds, such as scores, to the user's optimizer."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.stepping.optimizer_state import Group, groups_by_parameter


def plan_groups(
    optimizers: Sequence[Optimizer],
    added: Mapping[Tensor, Sequence[Tensor]],
    own_options: Callable[[Group], Group],
) -> list[tuple[Optimizer, Group]]:
    """New parameter groups for `added`, which maps each weight to the parameters beside it.

    They go to the optimizer that trains the weight, with the options of the weight's group,
    except for those that `own_options` gives.
    """
    if not optimizers:
        return []
    homes = {p: (each, g) for each in optimizers for p, g in groups_by_parameter(each).items()}
    planned: dict[int, tuple[Optimizer, Group]] = {}
    for weight, parameters in added.items():
        missing = [parameter for parameter in parameters if parameter not in homes]
        if not missing:
            continue
        optimizer, group = homes.get(weight, (optimizers[0], optimizers[0].param_groups[0]))
        if "initial_lr" in group:
            raise UsageError(
                "This method adds parameters, which an existing rate scheduler would not know. "
                "Call sparsify before you build the scheduler."
            )
        if id(group) not in planned:
            options = {**group, **own_options(group), "params": []}
            if "param_names" in group:
                options["param_names"] = []
            planned[id(group)] = optimizer, options
        planned[id(group)][1]["params"] += missing
    for _, options in planned.values():
        if "param_names" in options:
            options["param_names"] = [f"mask_parameter_{i}" for i in range(len(options["params"]))]
    return list(planned.values())


def withdraw(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Take parameters out again. An emptied group stays, since rate schedulers count groups."""
    leaving = set(parameters)
    for group in optimizer.param_groups:
        staying = [index for index, each in enumerate(group["params"]) if each not in leaving]
        for key in ("params", "param_names"):
            if key in group:
                group[key][:] = [group[key][index] for index in staying]
    for parameter in parameters:
        optimizer.state.pop(parameter, None)
