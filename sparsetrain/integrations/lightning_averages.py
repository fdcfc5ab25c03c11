"""Keeping the copies that Lightning's averaging callbacks hold as sparse as the model."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from torch import Tensor

from sparsetrain.base.torch_internals.averaging import average_of, set_average
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.frozen_sets import FrozenTensor, frozen_tensors
from sparsetrain.sparsity.masking.interop import ChoosesForAverage, choose_masks
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask, mask_of
from sparsetrain.sparsity.masking.saving import plain_state_dict

_SWA = callbacks.StochasticWeightAveraging
_AVERAGING = (_SWA, getattr(callbacks, "WeightAveraging", _SWA))  # Older versions have only SWA.
_KEY = "sparsetrain_averages"


def add_keepers(trainer: Trainer) -> None:
    """Put an `AverageKeeper` right after each averaging callback that has none yet."""
    given: list[Callback] = vars(trainer)["callbacks"]
    kept = [keeper.averaging for keeper in given if isinstance(keeper, AverageKeeper)]
    listed = []
    for callback in given:
        listed.append(callback)
        if isinstance(callback, _AVERAGING) and callback not in kept:
            listed.append(AverageKeeper(callback))
    vars(trainer)["callbacks"] = listed


class AverageKeeper(Callback):
    """Gives one averaging callback a masked copy of the model, and mends it after each update.

    Such a callback copies the model before it is masked, and pairs the tensors of the two by their
    places. So the copy needs the same masks and frozen sets. Checkpoints get a stock model's keys.
    """

    def __init__(self, averaging: Callback) -> None:
        self.averaging = averaging
        self._loaded: dict[str, Any] | None = None
        self._is_started = False
        #: Each mask of the model, with its copy and the average that the copy is on.
        self._masked: list[tuple[Mask, Mask, Tensor]] = []
        self._frozen: list[tuple[FrozenTensor, FrozenTensor]] = []
        self._revisions: dict[Mask, object] = {}

    def start(self, model: LightningModule) -> None:
        """Copy the model again, now that it is masked, and bring back a checkpoint's average."""
        earlier = average_of(self.averaging)
        if earlier is None:
            return
        average = copy_of(model).to(next(earlier.parameters()).device)
        set_average(self.averaging, average)
        slots, copies = find_slots(model), find_slots(average)
        masks = ((mask_of(slots[n]), mask_of(slot), slot.parameter) for n, slot in copies.items())
        self._masked = [(live, own, values) for live, own, values in masks if live and own]
        for _, own, _ in self._masked:
            own.holds_average = True
        self._frozen = list(zip(frozen_tensors(model), frozen_tensors(average), strict=True))
        self._is_started = True
        self.take_loaded()

    def take_loaded(self) -> None:
        if (average := average_of(self.averaging)) is not None and self._loaded is not None:
            average.load_state_dict(self._loaded, strict=False)
        self._loaded, self._revisions = None, {}
        self.align()

    @torch.no_grad()
    def align(self) -> None:
        """Give the average the model's masks and frozen values.

        Where a pruned weight loses its value, so does its average. Where the mask follows from the
        weights, that is also what keeps the average from being denser.
        """
        for live, own, values in self._masked:
            if isinstance(own, ChoosesForAverage):
                own.write(own.mask_of_average(values))
                continue
            is_derived = isinstance(live, LatentMask) and live.is_derived
            if self._revisions.get(live) == live.revision() and not is_derived:
                continue
            self._revisions[live] = live.revision()
            for source, target in zip(live.buffers(), own.buffers(), strict=True):
                if source.dtype == torch.bool:
                    target.copy_(source)
            if is_derived or not live.keeps_pruned_values:
                own.zero_pruned(values)
        for frozen, copied in self._frozen:
            if not frozen.released:  # An average of equal values need not round to that value.
                copied.write(frozen.entries)
                values = copied.parameter.data
                torch.where(copied.entries, frozen.parameter.to(values.device), values, out=values)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" or isinstance(self.averaging, _SWA):  # It has just made a new copy.
            self._is_started, self._masked, self._frozen = False, [], []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.align()
        self._follow_weights(trainer, pl_module)

    def _follow_weights(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """See an average that has masks of its own come into the model, or leave it."""
        swa = self.averaging if trainer.state.fn == "fit" else None
        if isinstance(swa, _SWA) and trainer.current_epoch > swa.swa_end:
            choose_masks(pl_module)  # It hands over no buffers.
        for live, _, _ in self._masked:
            if isinstance(live, ChoosesForAverage):
                live.write(live.mask.clone())  # A swap through `.data` leaves its cache stale.

    on_validation_epoch_start = on_validation_epoch_end = on_train_end = _follow_weights

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self.align()

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        self.align()

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self.align()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if not self._is_started or (average := average_of(self.averaging)) is None:
            return
        self.align()
        state = average.state_dict()
        holder, key = self._place_in(checkpoint)
        holder[key] = plain_state_dict(average, state)
        # Only pruned values and what a method learns beside them cannot be found again.
        if any(live.keeps_pruned_values for live, _, _ in self._masked):
            beside = {name: value for name, value in state.items() if name not in holder[key]}
            checkpoint.setdefault(_KEY, {})[self.averaging.state_key] = beside

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        holder, key = self._place_in(checkpoint)
        if (state := holder.get(key)) is not None:
            self._loaded = {**state, **checkpoint.get(_KEY, {}).get(self.averaging.state_key, {})}

    def _place_in(self, checkpoint: dict[str, Any]) -> tuple[dict[str, Any], str]:
        if isinstance(self.averaging, _SWA):
            return checkpoint["callbacks"].get(self.averaging.state_key, {}), "average_model_state"
        return checkpoint, "state_dict"
