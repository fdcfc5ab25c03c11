"""Comparing a replay with an eager step from the same state."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sparsetrain.base import determinism, graphs

#: Kernels that are not repeatable may differ by this share of what the step changes in a tensor.
_TOLERANCE = 0.05


def agree(
    replay: Callable[[], Sequence[Tensor]],
    run_eagerly: Callable[[], Sequence[Tensor]],
    state: Sequence[Tensor],
    device: torch.device,
) -> bool:
    """Take a step in both ways, and say whether their results and their `state` afterwards agree.

    `state` is every tensor that a step may write to. The eager step is the one that stays.
    """
    state = [tensor.data for tensor in state]
    generator = graphs.generator_of(device)
    draws, saved = generator.get_state(), [tensor.clone() for tensor in state]
    replayed_results = [result.clone() for result in replay()]
    is_exact, changes = determinism.is_repeatable(device), []
    # The two trade places one tensor at a time, so that a single copy of the state is enough.
    for index, tensor in enumerate(state):
        before, saved[index] = saved[index], tensor.clone()
        if not is_exact:
            changes.append(_distance(before, tensor))
        tensor.copy_(before)
    generator.set_state(draws)
    results = run_eagerly()
    if [result.shape for result in results] != [result.shape for result in replayed_results]:
        return False
    if is_exact:
        pairs = zip([*saved, *replayed_results], [*state, *results], strict=True)
        return not torch.stack([_differs(replayed, eager) for replayed, eager in pairs]).any()
    # A gradient that is pure rounding noise can move one tensor either way, so the median counts.
    errors, sizes = torch.stack(list(map(_distance, saved, state))), torch.stack(changes)
    has_moved = (sizes > 0) | (errors > 0)
    return not (errors / sizes)[has_moved].nanmedian() > _TOLERANCE


def _differs(first: Tensor, second: Tensor) -> Tensor:
    return ((first != second) & ~(first.isnan() & second.isnan())).any()


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first.float() - second.float()).square().sum().sqrt()
