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
    """The state of a run that a callback's hook is given.

    The tensors are those that training uses, so clone any that you keep. A plain name is a tensor's
    name in the unmasked model, such as `fc1.weight`.

    Args:
        step: The number of the step that is being taken or has just ended, counted from 1.
        model: The model that is being trained or, at an evaluation, the one that was scored.
        data: The run's dataset.
        masks: The masks by plain name. An entry is True where the weight is kept.
        previous_masks: In `on_mask_update`, the masks from before the update. Otherwise empty.
        scores: In `on_evaluation`, the scores by keys such as `test_accuracy`. Otherwise empty.

    Examples:
        Make one yourself to try a callback without a run.

        >>> from sparsetrain.callbacks import Moment
        >>> from sparsetrain.data import fashion_mini
        >>> moment = Moment(step=1, model=nn.Linear(4, 2), data=fashion_mini(), masks={})
        >>> sorted(moment.weights), moment.gradients
        (['bias', 'weight'], {})
    """

    step: int
    model: nn.Module
    data: Dataset
    masks: Mapping[str, Tensor]
    previous_masks: Mapping[str, Tensor] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Every parameter by plain name, as the forward pass sees it."""
        slots = find_slots(self.model).items()
        return {name: getattr(*slot.owners[0]).detach() for name, slot in slots}

    @cached_property
    def gradients(self) -> dict[str, Tensor]:
        """The unscaled gradients of the latest step's mean loss over all ranks, by plain name."""
        tensors = named_tensors(self.model).items()
        return {name: tensor.grad for name, tensor in tensors if tensor.grad is not None}


class Callback:
    """The hooks by which your code can watch a run.

    A callback needs only the methods that it uses, and need not be a subclass of this. Each stage
    of a run makes a new one on every rank. A hook returns None, or values by name, which are
    logged. A name such as `norm/fc1` shares a panel of the report with the others that begin with
    `norm/`. Only rank 0's values are logged. A plain function counts as a callback with `on_step`.
    The callbacks are part of a run's identity.

    On a GPU, a run with a callback of yours is replayed only if `st.replayable` declares it. If it
    has `on_step`, it also needs a method `needs_step(step)`, which says in which steps that hook
    has anything to do. Those steps run eagerly.

    Examples:
        >>> from sparsetrain.callbacks import Callback, Moment
        >>> from sparsetrain.data import fashion_mini
        >>> class Kept(Callback):
        ...     def on_evaluation(self, moment):
        ...         return {f"kept/{name}": int(m.sum()) for name, m in moment.masks.items()}
        >>> masks = {"weight": torch.eye(2, dtype=torch.bool)}
        >>> Kept().on_evaluation(Moment(1, nn.Linear(2, 2), fashion_mini(), masks))
        {'kept/weight': 2}

        A run takes it by its import path, as in `'callbacks=[my_module.Kept]'`.
    """

    def on_step(self, moment: Moment) -> Logged:
        """Called when the step's gradients are complete, and not yet clipped or applied."""
        return None

    def on_mask_update(self, moment: Moment) -> Logged:
        """Called when a step has ended with new masks."""
        return None

    def on_evaluation(self, moment: Moment) -> Logged:
        """Called when the test split has been scored. The model is in eval mode."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold: tensors, numbers and text, in lists and mappings."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned, when a run resumes."""


class GradientNorms(Callback):
    """Log the Euclidean norm of each weight's gradient, and of all gradients together.

    The total is logged as `gradient_norm`. Each parameter with two or more dimensions also gets
    `gradient_norm/NAME`. The norms are taken before clipping.

    Args:
        every: The number of steps between two logs. The first step is logged too.

    Examples:
        >>> from sparsetrain.callbacks import GradientNorms, Moment
        >>> from sparsetrain.data import fashion_mini
        >>> model = nn.Linear(2, 1, bias=False)
        >>> model(torch.tensor([3.0, 4.0])).backward()
        >>> GradientNorms(every=20).on_step(Moment(40, model, fashion_mini(), masks={}))
        {'gradient_norm': tensor(5.), 'gradient_norm/weight': tensor(5.)}
    """

    def __init__(self, every: int = 50) -> None:
        check_at_least("every", every, 1)
        self.every = every

    def needs_step(self, step: int) -> bool:
        return step == 1 or step % self.every == 0

    def on_step(self, moment: Moment) -> Logged:
        if not self.needs_step(moment.step):
            return None
        norms = {name: gradient.float().norm() for name, gradient in moment.gradients.items()}
        of_weights = [name for name, gradient in moment.gradients.items() if gradient.dim() > 1]
        return {
            "gradient_norm": torch.stack(list(norms.values())).norm(),
            **{f"gradient_norm/{name}": norms[name] for name in of_weights},
        }


class MaskFlips(Callback):
    """Log how often the entries of each mask have been pruned or revived so far in the stage.

    The counts are logged at each evaluation, as `mask_flips/NAME`. An entry that is pruned in one
    update and revived in a later one counts twice.

    Examples:
        >>> from sparsetrain.callbacks import MaskFlips, Moment
        >>> from sparsetrain.data import fashion_mini
        >>> before = {"weight": torch.tensor([[True, False, True]])}
        >>> after = {"weight": torch.tensor([[False, True, True]])}
        >>> moment = Moment(100, nn.Linear(3, 1), fashion_mini(), after, previous_masks=before)
        >>> flips = MaskFlips()
        >>> flips.on_mask_update(moment)
        >>> flips.on_evaluation(moment)
        {'mask_flips/weight': tensor(2)}
    """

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
