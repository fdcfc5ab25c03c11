"""Callbacks watch a run of the runner. What they return is logged."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import check_at_least
from sparsetrain.sparsity.layers.names import find_slots, named_tensors

__all__ = ["Callback", "GradientNorms", "MaskFlips", "Moment"]

Logged = Mapping[str, Any] | None


@dataclass(frozen=True)
class Moment:
    """What a callback sees. The tensors are live, so clone any that you keep."""

    step: int
    model: nn.Module
    data: Dataset
    masks: Mapping[str, Tensor]
    """By plain name, True where kept."""
    previous_masks: Mapping[str, Tensor] = field(default_factory=dict)
    """At a mask update, those from before it."""
    scores: Mapping[str, float] = field(default_factory=dict)
    """At an evaluation, by keys such as `test_accuracy`."""

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Every parameter by plain name, as the forward pass sees it."""
        slots = find_slots(self.model).items()
        return {name: getattr(*slot.owners[0]).detach() for name, slot in slots}

    @cached_property
    def gradients(self) -> dict[str, Tensor]:
        """Of the latest step's mean loss over all ranks, unscaled, by plain name."""
        tensors = named_tensors(self.model).items()
        return {name: tensor.grad for name, tensor in tensors if tensor.grad is not None}


class Callback:
    """A callback needs only the methods that it uses, and need not be a subclass of this.

    Each stage has a new one on every rank. A hook returns nothing, or values by name. A name such
    as `norm/fc1` shares a panel of the report with the others that begin with `norm/`.
    """

    def on_step(self, moment: Moment) -> Logged:
        """The step's gradients are complete, and not yet clipped or applied."""
        return None

    def on_mask_update(self, moment: Moment) -> Logged:
        """A step has ended with new masks."""
        return None

    def on_evaluation(self, moment: Moment) -> Logged:
        """The test split has been scored. The model is in eval mode."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold of it: tensors, numbers and text, in lists and mappings."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


class GradientNorms(Callback):
    """The Euclidean norm of each weight's gradient, and of all gradients together.

    They are logged at the first step, and then at every `every` steps.
    """

    def __init__(self, every: int = 50) -> None:
        check_at_least("every", every, 1)
        self.every = every

    def on_step(self, moment: Moment) -> Logged:
        if moment.step > 1 and moment.step % self.every:
            return None
        norms = {name: gradient.float().norm() for name, gradient in moment.gradients.items()}
        of_weights = [name for name, gradient in moment.gradients.items() if gradient.dim() > 1]
        return {
            "gradient_norm": torch.stack(list(norms.values())).norm(),
            **{f"gradient_norm/{name}": norms[name] for name in of_weights},
        }


class MaskFlips(Callback):
    """How many entries of each mask have been pruned or revived so far, as of each evaluation."""

    def __init__(self) -> None:
        self._flips: dict[str, Tensor] = {}

    def on_mask_update(self, moment: Moment) -> Logged:
        for name, mask in moment.masks.items():
            flipped = (mask != moment.previous_masks[name]).count_nonzero()
            self._flips[name] = flipped + self._flips.get(name, 0)
        return None

    def on_evaluation(self, moment: Moment) -> Logged:
        return {f"mask_flips/{name}": self._flips.get(name, 0) for name in moment.masks}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._flips)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._flips = dict(state)
