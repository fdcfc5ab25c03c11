"""Noticing a copy of a model that takes the model's new weights, and keeps its old masks."""

import weakref
from typing import NoReturn

import torch
from torch import Tensor

from sparsetrain.base import graphs
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.masking.mask import Mask

_SAMPLED = 64


class StaleMaskCheck:
    """Is called whenever the copy's weight is read. A hand-written average is the usual cause."""

    def __init__(self, origin: Mask, mask: Mask, stored: Tensor) -> None:
        self._origin, self._mask = weakref.ref(origin), mask
        self._seen, self._own = origin.revision(), mask.revision()[1:]
        self._sample = _sample_of(stored).clone()
        self._changes = 0
        #: The model's mask at the latest look, to compare with what is written to the copy's next.
        self._offered: Tensor | None = None
        self._offered_at = mask.revision()

    def __call__(self, stored: Tensor) -> None:
        origin, mask = self._origin(), self._mask
        if origin is None or stored.grad is not None:
            mask.on_read = None  # The copy is on its own, or is being trained.
            return
        if graphs.is_capturing(stored.device) or stored.is_meta or origin.mask.is_meta:
            return
        is_written = mask.revision()[1:] != self._own
        if self._offered is not None and mask.revision() != self._offered_at:
            offered, self._offered = self._offered, None
            if (mask.mask >= offered).all() and (
                mask.mask > offered | origin.mask.to(offered)
            ).any():
                _refuse(
                    "masks that were averaged, as timm's ModelEmaV2 does and ModelEmaV3 does not"
                )
        if origin.revision() == self._seen:
            return
        self._seen, self._changes = origin.revision(), self._changes + 1
        # A look makes the host wait, and some methods write their masks at every step.
        if self._changes.bit_count() > 1 or origin.mask.shape != stored.shape:
            return
        if is_written and mask.keeps_pruned_values:
            self._offered, self._offered_at = origin.mask.to(mask.mask, copy=True), mask.revision()
        elif not is_written and self._has_taken_weights(origin, stored.detach()):
            self._seen, self._changes = (0, 0, -1), 0
            _refuse("the masks from when it was made, although the model's have changed")

    def _has_taken_weights(self, origin: Mask, stored: Tensor) -> bool:
        own = self._mask.mask
        theirs = origin.mask.to(own.device)
        if not self._mask.keeps_pruned_values:
            return bool((theirs & ~own & (stored != 0)).any())
        is_moved = not torch.equal(_sample_of(stored), self._sample.to(stored))
        return is_moved and not torch.equal(theirs, own)


def _refuse(fault: str) -> NoReturn:
    raise UsageError(
        f"This copy takes the model's weights, but has {fault}. Copy the model's bool buffers into "
        "it, or use torch.optim.swa_utils.AveragedModel. For a copy without masks, use st.bake."
    )


def _sample_of(stored: Tensor) -> Tensor:
    return stored.detach()[:1].flatten()[:_SAMPLED]
