"""Deciding whether a state dict that is loaded into the model changes its masks.

Weights alone never do. A state that has masks of its own brings them, since its weights mean
nothing under others. The exception is a rewind: once training is under way, masks that are only
denser than the present ones are left out, unless the clock goes back with them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsetrain.errors import warn
from sparsetrain.sparsity.layers.sharding import count_kept, whole
from sparsetrain.sparsity.masking.mask import LatentMask, Loaded, Mask


class LoadedWeights:
    """Sees each masked weight that is loaded, and keeps what it left out until the next step."""

    def __init__(self, note_write: Callable[[], None]) -> None:
        self._note_write = note_write
        self.remembers_weights = False
        """Whether to remember weights that came alone too, in case their masks follow."""
        self.is_under_way = False
        """Whether a step was taken or resumed, or masks were set."""
        self._left_out: dict[Mask, tuple[object, Loaded]] = {}
        self._doubted: list[Mask] = []
        self._load: object = None
        self._takes_all = self._awaits_model = False

    @property
    def may_resume(self) -> bool:
        """Whether the next load would start a run or resume one, and not rewind it."""
        return self._awaits_model or not self.is_under_way

    def release(self, mask: Mask) -> Tensor | None:
        """Forget a mask that is about to go. Returns the weights that were loaded under it."""
        _, loaded = self._left_out.pop(mask, (None, None))
        return None if loaded is None else loaded.values

    def takes(self, load: object, mask: Mask, loaded: Loaded) -> bool:
        """Say whether the saved mask replaces the present one. `load` tells loads apart."""
        if load is not self._load:
            self._load, self._takes_all, self._awaits_model = load, self._awaits_model, False
            self._drop_doubts()
        self._left_out.pop(mask, None)
        if loaded.mask is not None and self._is_wanted(mask, loaded.mask, loaded.values):
            self._note_write()
            return True
        if loaded.mask is not None or self.remembers_weights:
            self._left_out[mask] = load, loaded
        if _is_other_network(mask.mask, loaded):
            mask.on_read = self._warn
            self._doubted.append(mask)
        return False

    def _is_wanted(self, mask: Mask, saved: Tensor, values: Tensor) -> bool:
        is_derived = isinstance(mask, LatentMask) and mask.is_derived
        if is_derived or not self.is_under_way:
            return True
        if not count_kept(mask.mask & ~saved):
            return self._takes_all or not count_kept(saved & ~mask.mask)
        # An average that is updated in place still has the masks of the day that it was made.
        if _size(values, saved) < _size(values, mask.mask):
            return False
        self._takes_all = True  # It is no rewind, so the layers before this one take theirs too.
        for other, (load, loaded) in list(self._left_out.items()):
            if load is self._load and loaded.mask is not None:
                self._take(other, loaded.mask)
        return True

    def note_resume(self, is_scheduled: bool, step: int) -> None:
        """See the clock being loaded. The masks of a schedule go back with it."""
        if is_scheduled or not self.is_under_way:
            self._awaits_model = self._load is None
            for mask, (_, loaded) in list(self._left_out.items()):
                if loaded.mask is not None:
                    self._take(mask, loaded.mask)
        self.is_under_way |= step > 0

    def restore(self, mask: Mask, kept: Tensor) -> None:
        """Write a mask that was saved apart from the weights, which may have been loaded first."""
        if mask in self._left_out:
            self._take(mask, kept)
        else:
            mask.write(kept)

    def take_all(self) -> None:
        """Give the weights that were just loaded their own masks, or else those of their zeros."""
        for mask, (_, loaded) in list(self._left_out.items()):
            kept = loaded.values != 0 if loaded.mask is None else loaded.mask
            # Many a tensor starts as nothing but zeros, and is not pruned for that.
            self._take(mask, kept if loaded.mask is not None or count_kept(kept) else mask.mask)

    def forget(self) -> None:
        """Note a step, after which what was loaded is out of date."""
        self.is_under_way, self._awaits_model = True, False
        if self._load is not None:
            self._left_out.clear()
            self._load = None
            self._drop_doubts()

    @torch.no_grad()
    def _take(self, mask: Mask, kept: Tensor) -> None:
        _, loaded = self._left_out.pop(mask)
        stored, values = loaded.stored, loaded.values.to(loaded.stored)
        was_kept = mask.mask.clone()
        mask.write(kept)
        if not mask.keeps_pruned_values:
            stored.copy_(torch.where(was_kept, stored, values))
            mask.zero_pruned(stored)
        elif loaded.mask is None:
            stored.copy_(mask.storing(values, stored))
        mask.on_read = None
        self._note_write()

    def _drop_doubts(self) -> None:
        while self._doubted:
            self._doubted.pop().on_read = None

    def _warn(self, _stored: Tensor) -> None:
        self._drop_doubts()
        warn(
            "The weights that were loaded were saved under other masks. The present masks stay, so "
            "this is not the saved network. To get that, use sparsifier.load_with_masks(state)."
        )


def _is_other_network(present: Tensor, loaded: Loaded) -> bool:
    """Whether these weights are pruned, but not as the present masks would prune them."""
    nonzero = loaded.values.to(present.device) != 0
    if not count_kept(nonzero & ~present):
        return False
    if loaded.mask is not None:
        return count_kept(loaded.mask) < loaded.mask.numel() and not count_kept(
            nonzero & ~loaded.mask
        )
    # An average has the entries of several masks, and so more than any one of them keeps.
    loses_some = count_kept(present & ~nonzero & (loaded.stored.detach() != 0))
    return bool(loses_some) and count_kept(nonzero) <= count_kept(present)


def _size(values: Tensor, kept: Tensor) -> float:
    return float(whole(torch.where(kept, values.to(kept.device), 0).float().square().sum()))
