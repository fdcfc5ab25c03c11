"""What a mask engine saves, as a state dict of its own or inside its optimizer's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.records import migrations
from sparsetrain.sparsity.engine import packed_state
from sparsetrain.sparsity.engine.followed_optimizers import FollowedOptimizers
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.packed_state import PackedState
from sparsetrain.sparsity.engine.resuming import Resumed
from sparsetrain.sparsity.engine.saved_targets import ROWS_ADVICE, SavedTargets
from sparsetrain.sparsity.engine.scheduling import Scheduling
from sparsetrain.sparsity.masking import peft_layers
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Rows, Units
from sparsetrain.sparsity.parts.schedulers import Fixed

#: Masks of one sparsity differ in how many they keep of every so many entries.
_SAMPLE_STRIDE = 3
_WEIGHTS = "weights"


class SavedState:
    """Saves and loads the masks, the clock and the schedulers' state of one engine."""

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        masks: MaskSet,
        scheduling: Scheduling,
        followed: FollowedOptimizers,
        targets: SavedTargets,
    ) -> None:
        self._method, self._masks, self._scheduling = method, masks, scheduling
        self._model, self._followed, self._targets = model, followed, targets
        self.awaited_count: int | None = None
        """How many entries the saved masks keep, if the engine started before they were loaded."""
        self._awaited_sample: list[int] | None = None
        self.unsaved: list[str] = []
        """The weights that the state loaded last should have held. Earlier releases saved none."""

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._record(),
            "masks": {name: tensor.mask.clone() for name, tensor in self._masks.tensors.items()},
            "schedulers": self._scheduling.scheduler_states(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        packed_state.check_format(state)
        masks = migrations.sparsifier_masks(state, self._masks.unpruned_followers)
        state = migrations.sparsifier_state(state)
        self._check_is_not_by_rows(state)
        packed_state.check_method(state, self._method)
        self._targets.match(masks)
        masks = self._masks.checked_and_complete(masks)
        self._scheduling.load(state, state["schedulers"])
        self._masks.restore(masks)
        peft_layers.resume_adapters(self._model, state["dense_adapters"])
        self._masks.loads.note_resume(self._scheduling.step, self._masks.kept_counts())

    def pack(self) -> PackedState:
        record = self._record() | {
            "updates_masks": self._method.updates_masks,
            "targets": list(self._masks.targets),
            "turns": self._followed.turns.record(),
            "kept": self._masks.kept_counts(),
            "sample": self._masks.kept_counts(_SAMPLE_STRIDE),
        }
        packed = packed_state.pack(record, self._scheduling, self._masks)
        if packed_state.record_of(packed)["has_masks"]:
            packed |= packed_state.as_section(_WEIGHTS, self._weights_that_we_changed())
        return packed

    def fits(self, packed: PackedState) -> bool:
        self._check_is_not_by_rows(packed_state.record_of(packed))
        self._targets.match_packed(packed)
        masked = {name: tensor.parameter for name, tensor in self._masks.tensors.items()}
        return packed_state.is_to_be_loaded(packed, self._method, masked)

    def unpack(self, packed: PackedState) -> None:
        self._targets.match_packed(packed)
        packed_state.unpack(packed, self._scheduling, self._masks)
        self._restore_weights(packed)
        self._followed.turns.start_step()
        record = packed_state.record_of(packed)
        self._followed.turns.load(record["turns"])
        peft_layers.resume_adapters(self._model, record["dense_adapters"])
        self._awaited_sample = record["sample"] if record["step"] else None

    @torch.no_grad()
    def take_masks(self, packed: PackedState) -> None:
        """Complete weights that were just loaded with what was saved beside them, but the clock."""
        if packed_state.record_of(packed)["has_masks"] and self.fits(packed):
            sections = (packed_state.section_of(packed, name) for name in ("masks", "latent"))
            self._masks.restore(*sections)
            self._restore_weights(packed)

    def check_masks_came(self) -> None:
        """Refuse to go on with a run whose clock was loaded, and whose masks were not."""
        awaited, self.awaited_count = self.awaited_count, None
        has_first_masks = self._masks.writes == 1 and awaited is None
        if has_first_masks and self._awaited_sample is not None:
            self._check_first_masks_are_the_saved_ones()
        if awaited is None or self._kept_count() in (None, awaited):
            return
        self._masks.take_loaded()
        kept = self._kept_count() or 0
        # A kept weight can be 0. That matters only where it is about to grow, or to be ranked.
        if kept > awaited or (kept < awaited and self._method.updates_masks):
            self.awaited_count = awaited
            raise UsageError(
                f"The optimizer's state is from a run whose masks kept {awaited:,} entries, but "
                f"these keep {kept:,}. Load the model's state, or the Sparsifier's, after "
                f"st.sparsify. To start anew, delete {packed_state.KEY!r} from its first group."
            )

    def _check_first_masks_are_the_saved_ones(self) -> None:
        is_given = any(isinstance(scheduler, Fixed) for scheduler in self._method.schedulers)
        if not is_given and self._masks.kept_counts(_SAMPLE_STRIDE) not in (
            None,
            self._awaited_sample,
        ):
            raise UsageError(
                "The optimizer's state is from a run with other masks than st.sparsify has just "
                "made. Load the model's state after st.sparsify, and not before. Under Lightning, "
                f"use the SparsityCallback. To start anew, delete {packed_state.KEY!r} from the "
                "optimizer's first group."
            )

    def _check_is_not_by_rows(self, record: Mapping[str, Any]) -> None:
        """Name the cause where a program that said `channel` meets its own earlier state."""
        if isinstance(self._method.pattern, Units) and repr(Rows()) in (record["method"] or ""):
            raise UsageError(
                f"This state is of a run that pruned each layer's rows alone. {ROWS_ADVICE}"
            )

    def _record(self) -> dict[str, Any]:
        return {
            "format": packed_state.STATE_FORMAT,
            "method": self._method.description(),
            "dense_adapters": peft_layers.dense_adapters(self._model),
            **self._scheduling.record(),
        }

    def _kept_count(self) -> int | None:
        return None if (counts := self._masks.kept_counts()) is None else sum(counts)

    def _weights_that_we_changed(self) -> dict[str, Tensor]:
        """Return the weights that do not learn, if the method does more than to mask them once.

        A framework leaves such weights out of its checkpoints, as it does the base of an adapter.
        A model that was pruned further has lost some that an earlier checkpoint keeps.
        """
        if not (self._method.updates_masks or rewrites_weights(self._method)):
            return {}
        return {
            name: tensor.parameter.detach()
            for name, tensor in self._masks.tensors.items()
            if tensor.latent is None and not tensor.parameter.requires_grad
        }

    def _restore_weights(self, packed: PackedState) -> None:
        saved = packed_state.section_of(packed, _WEIGHTS)
        for name, values in saved.items():
            self._masks.tensors[name].parameter.copy_(values)
        self.unsaved = [name for name in self._weights_that_we_changed() if name not in saved]


def rewrites_weights(method: Method) -> bool:
    """Whether a kept weight may differ from its first value, even if it does not learn."""
    revives = any(scheduler.revives for scheduler in method.schedulers)
    return method.refits_weights or method.sets_initial_values or revives


def resumed_from(
    packed: PackedState | None, method: Method, parameters: Mapping[str, Tensor]
) -> Resumed | None:
    """Say what a saved state settles at the start, or None if the first masks must be made."""
    if (
        packed is None
        or (record := packed_state.record_of(packed))["method"] != method.description()
    ):
        return None
    if method.supar and (method.updates_masks or not record["has_masks"]):
        return None  # Its learning rates follow from the first masks.
    if not record["has_masks"]:
        can_wait = record["step"] and record["kept"] is not None and not method.keeps_pruned_values
        return Resumed(record["step"], None, record["quotas"]) if can_wait else None
    masks = packed_state.section_of(packed, "masks")
    untrained = {
        name for name in masks if name in parameters and not parameters[name].requires_grad
    }
    # Weights that the method wrote and that do not learn may be missing from the checkpoint.
    is_lost = method.refits_weights and untrained and not packed_state.section_of(packed, _WEIGHTS)
    if is_lost:
        return None
    return Resumed(record["step"], masks, record["quotas"])
