"""Letting a saved state decide which tensors are masked, where the default has changed since.

Version 0.1 masked conv and linear weights alone, with a language model's head and routers among
them. A run that began so goes on so, through any number of resumes.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import ranks
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.engine import added_parameters, packed_state
from sparsetrain.sparsity.engine.first_masks import Setup, first_masks, step_factors
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.scheduling import Scheduling
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.sharding import count_kept
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.target_watch import TargetWatch
from sparsetrain.sparsity.parts.budgets import FittedBudget
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Rows

ROWS_ADVICE = 'To go on with a run of version 0.1 that pruned channels, give pattern="rows".'


class SavedTargets:
    """Adds and drops targets until they are those of the run that is being resumed."""

    def __init__(
        self,
        setup: Setup,
        method: Method,
        masks: MaskSet,
        scheduling: Scheduling,
        on_change: Callable[[], None],
    ) -> None:
        self._method, self._masks, self._scheduling = method, masks, scheduling
        self._model, self._targets, self._on_change = setup.network.model, setup.targets, on_change
        self._step_factors = setup.step_factors
        self._is_settled = False
        if self._targets.units is not None:
            watch = TargetWatch(list(masks.tensors), self._check_masks_whole_groups)
            self._model.register_load_state_dict_pre_hook(watch)
        elif disputed := self._targets.disputed:
            led = [name for name, leader in setup.followers.items() if leader in disputed]
            watch = TargetWatch([*disputed, *led], self._match_model)
            self._model.register_load_state_dict_pre_hook(watch)

    def match_packed(self, packed: packed_state.PackedState) -> None:
        """See the state that an optimizer carries, whose masks may have been saved elsewhere."""
        if (record := packed_state.record_of(packed))["method"] != self._method.description():
            return
        if record["has_masks"]:
            self.match(packed_state.section_of(packed, "masks"))
        elif record["targets"] is not None:
            self.match(record["targets"])
        elif not self._is_settled and (
            self._masks.added() or any(self._scheduling.scheduler_states())
        ):
            # It cannot wait for the model's, since it holds something for each masked tensor.
            self.match(self._targets.conv_and_linear)

    @torch.no_grad()
    def match(self, saved: Collection[str]) -> None:
        """See the names of the masks in a state that is about to be loaded."""
        self._is_settled, disputed, slots = True, self._targets.disputed, find_slots(self._model)
        # A mask that a tensor has already is a starting mask, or another Sparsifier's.
        coming = [n for n in disputed if n in saved and n in slots and slots[n].mask is None]
        going = [name for name in disputed if name in self._masks.targets and name not in saved]
        is_other_run = not set(self._masks.targets) <= {*saved, *disputed}
        if is_other_run or not (coming or going):
            return
        self._check_can_change(coming, going)
        for name in coming:
            weight = slots[name].parameter.detach()
            mask = self._method.rule.parametrization(weight, torch.Generator())
            if isinstance(mask, LatentMask):
                mask.start(weight, mask.mask, slots[name].kind.layout)
            self._train_beside(slots[name].parameter, list(mask.parameters()))
            self._masks.add_target(name, slots[name], mask)
        for name in going:
            for optimizer, _ in self._masks.optimizer_groups():
                own = self._masks.targets[name].parametrization.parameters()
                added_parameters.withdraw(optimizer, list(own))
            self._masks.drop_target(name)
        self._masks.sort_targets(list(slots))
        self._scheduling.follow_targets()
        if self._method.supar:
            self._scale_steps_again()
        self._on_change()

    def _match_model(self, saved: Collection[str]) -> None:
        # In the middle of a run, an older state is a rewind, and takes no mask away.
        is_rewind = not self._masks.loads.may_resume
        self.match({*saved, *self._masks.targets} if is_rewind else saved)

    def _check_masks_whole_groups(self, saved: Collection[str]) -> None:
        """Refuse a state that would change the masks of only some of a group's members."""
        if missing := [name for name in self._masks.targets if name not in saved]:
            raise UsageError(
                f"This state has masks, but none for {missing[0]!r}, whose channels or heads are "
                f"pruned here. {ROWS_ADVICE}"
            )

    def _check_can_change(self, coming: list[str], going: list[str]) -> None:
        """Refuse where the start settled something for all tensors that cannot be done again."""
        masks = (tensor.mask for tensor in self._masks.targets.values())
        is_pruned = any(count_kept(mask) < mask.numel() for mask in masks)
        is_fitted = any(
            isinstance(part.budget, FittedBudget) and (is_pruned or part.needs_calibration)
            for part in self._method.schedulers
            if part.updates_masks
        )
        has_followers = coming and isinstance(self._method.pattern, Rows)
        is_averaged = self._masks.added() and ranks.world_size() > 1
        if is_fitted or has_followers or is_averaged or (going and self._masks.is_sharded):
            change = f"masks {coming[0]!r}" if coming else f"leaves {going[0]!r} dense"
            raise UsageError(
                f"This state {change}, unlike the default, and this run cannot change that once "
                "it is set up. Name the state's masked weights in include= of st.sparsify."
            )

    def _train_beside(self, weight: Tensor, added: list[Any]) -> None:
        """Put a weight's added parameters in the group that has those of its group's weights."""
        others = self._masks.added()
        for _, groups in self._masks.optimizer_groups() if added else ():
            held = [(w, own[0]) for w, own in others.items() if own[0] in groups]
            alike = (own for w, own in held if groups.get(w) is groups.get(weight))
            if held:
                group = groups[next(alike, held[0][1])]
                group["params"] += added
                if "param_names" in group:
                    count = len(group["params"])
                    group["param_names"] = [f"mask_parameter_{n}" for n in range(count)]
                return

    def _scale_steps_again(self) -> None:
        """SuPar's factors follow from the first masks, whose budget is now shared otherwise."""
        targets = replace(self._targets, names=list(self._masks.targets), followers={})
        masks = first_masks(self._scheduling.network(0, {}), self._method, targets).masks
        self._step_factors.clear()
        self._step_factors.update(step_factors({name: masks[name] for name in targets.names}))
