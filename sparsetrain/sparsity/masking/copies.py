"""Noticing a copy of a model that takes the model's new weights, and keeps its old masks."""

import weakref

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

    def __call__(self, stored: Tensor) -> None:
        origin, mask = self._origin(), self._mask
        if origin is None or mask.revision()[1:] != self._own or stored.grad is not None:
            mask.on_read = None  # Someone looks after the copy's mask, or trains the copy.
            return
        if origin.revision() == self._seen or graphs.is_capturing(stored.device):
            return
        self._seen, self._changes = origin.revision(), self._changes + 1
        # A look makes the host wait, and some methods write their masks at every step.
        if self._changes.bit_count() == 1 and self._has_taken_weights(origin, stored.detach()):
            self._seen, self._changes = (0, 0, -1), 0
            raise UsageError(
                "This copy has taken new weights, but still has the masks from when it was made, "
                "and the model's have changed since. Copy the model's buffers into it too, or use "
                "torch.optim.swa_utils.AveragedModel. For a copy without masks, use st.bake(model)."
            )

    def _has_taken_weights(self, origin: Mask, stored: Tensor) -> bool:
        own = self._mask.mask
        if (
            stored.is_meta
            or origin.mask.is_meta
            or not stored.shape == own.shape == origin.mask.shape
        ):
            return False
        theirs = origin.mask.to(own.device)
        if not self._mask.keeps_pruned_values:
            return bool((theirs & ~own & (stored != 0)).any())
        is_moved = not torch.equal(_sample_of(stored), self._sample.to(stored))
        return is_moved and not torch.equal(theirs, own)


def _sample_of(stored: Tensor) -> Tensor:
    return stored.detach()[:1].flatten()[:_SAMPLED]
