"""`lora.rank=`: training adapters under the masks, with the other weights fixed."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from sparsetrain.errors import UsageError, check_at_least
from sparsetrain.experiments.method_fit import starts_trained
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.parts.low_rank import LowRank
from sparsetrain.sparsity.parts.method import Method

_HALF = (torch.bfloat16, torch.float16)
_WIDEN = "Set model.dtype=float32."


@dataclass(frozen=True)
class LoraSettings:
    """The `lora` section of a config."""

    rank: int | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        if self.rank is not None:
            check_at_least("lora.rank", self.rank, 1)
        if self.alpha is not None and not self.alpha > 0:
            raise UsageError(f"lora.alpha must be positive, not {self.alpha}.")

    def check_combines(self, method: Method, is_single_run: bool) -> None:
        if self.rank is None:
            return
        if not is_single_run:
            raise UsageError(
                "lora.rank is for a single run, and not for a lottery, a scan or an instability "
                "analysis. To recover one of their stages, give it as start.run."
            )
        if any(scheduler.quantises_weights for scheduler in method.schedulers):
            raise UsageError("lora.rank would move the weights off the grid of method.bits.")
        if method.narrows_to is not None or not (method.is_dense or method.is_one_shot):
            raise UsageError(
                "lora.rank needs masks that are made at the start and then stay, as those of "
                "magnitude, wanda and sparsegpt do. Run this method first, and give its folder as "
                "start.run."
            )

    def applied_to(self, method: Method, bench: Workbench) -> Method:
        """The method with the same masks, under which only adapters and new layers learn."""
        if self.rank is None:
            return method
        if not starts_trained(bench):
            raise UsageError(
                "lora.rank keeps the weights fixed, and these are random. Give start.run, "
                "model.weights or a pretrained model."
            )
        new = new_tensors(bench)
        if narrow := [name for name, tensor in new.items() if tensor.dtype in _HALF]:
            raise UsageError(
                f"{narrow[0]} is new and must be trained in full beside lora.rank, but most of its "
                f"updates would be rounded away in half precision. {_WIDEN}"
            )
        is_half = any(tensor.dtype in _HALF for tensor in bench.inspected_model().parameters())
        if is_half and bench.recipe.settings.weight_average is not None:
            raise UsageError(f"train.weight_average would stand still in half precision. {_WIDEN}")
        adapting = copy.copy(method)
        adapting.rule = LowRank(self.rank, self.alpha or 2 * self.rank, frozenset(new))
        return adapting


def new_tensors(bench: Workbench) -> dict[str, Tensor]:
    """The parameters that the starting weights lack, and that were drawn at random."""
    if bench.start is None:
        return {}
    slots, given = find_slots(bench.inspected_model()).items(), set(bench.start.names)
    return {name: slot.parameter for name, slot in slots if given.isdisjoint(slot.names)}


def check_trains_new_tensors(method: Method, bench: Workbench) -> None:
    """Refuse a method for trained networks, such as MaskLLM, that would leave a new head random."""
    if method.rule.trains_weights or not method.needs_trained_weights:
        return
    if stuck := [name for name in new_tensors(bench) if not method.rule.trains(name)]:
        raise UsageError(
            f"{stuck[0]} is new, and this method trains no weights, so it would stay random. Train "
            "the model first, and give that run as start.run."
        )
