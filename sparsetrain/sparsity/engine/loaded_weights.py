"""Deciding whether a state dict that is loaded into the model changes its masks.

Weights alone never do. A state that has masks of its own brings them, since its weights mean
nothing under others. The exception is a rewind: masks that are only denser than the present ones
are left out, unless the clock goes back to the same moment.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from sparsetrain.errors import warn
from sparsetrain.sparsity.layers.sharding import count_kept, whole
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Loaded, Mask


class LoadedWeights:
    """Sees each masked weight that is loaded, and keeps what it left out until the next step."""

    def __init__(self, note_write: Callable[[], None], is_scheduled: bool) -> None:
        self._note_write, self._is_scheduled = note_write, is_scheduled
        self.remembers_weights = False
        """Whether to keep weights that came alone even after their use, in case masks follow."""
        self.is_under_way = False
        """Whether a step was taken or resumed, or masks were set."""
        self._is_just_set = False
        self._left_out: dict[Mask, tuple[object, Loaded]] = {}
        #: The masks that we had before any load replaced them, and that a later one may bring back.
        self._own: dict[Mask, Tensor] = {}
        self._doubted: set[Mask] = set()
        self._load: object = None
        self._takes_all = self._awaits_model = False
        #: How many entries were kept when the clock that was loaded last was saved, if it says.
        self._kept_then: list[int] | None = None
        self.masks: list[Mask] = []
        """In the order of `kept_counts`."""

    @property
    def may_resume(self) -> bool:
        """Whether the next load would start a run or resume one, and not rewind it."""
        return self._awaits_model or not self.is_under_way

    def release(self, mask: Mask) -> Tensor | None:
        """Forget a mask that is about to go. Returns the weights that were loaded under it."""
        _, loaded = self._left_out.pop(mask, (None, None))
        # Taking it off reads its layer's weights, and that must not count as the end of the load.
        for other in self.masks:
            other.on_read = None
        self._doubted.discard(mask)
        return None if loaded is None else loaded.values

    def takes(self, load: object, mask: Mask, loaded: Loaded) -> bool:
        """Say whether the saved mask replaces the present one. `load` tells loads apart."""
        if load is not self._load:
            self._load, self._takes_all = load, False
        self._left_out.pop(mask, None)
        self._doubted.discard(mask)
        if loaded.mask is not None and self._is_wanted(mask, loaded.mask, loaded.values):
            self._note_taking(mask)
            return True
        self._left_out[mask], mask.on_read = (load, loaded), self._note_use
        if _is_other_network(mask.mask, loaded):
            self._doubted.add(mask)
        return False

    def see_mask_alone(self, load: object, mask: Mask, stored: Tensor, saved: Tensor) -> None:
        """See a mask whose weight was loaded by an earlier call, as from another shard."""
        _, earlier = self._left_out.get(mask, (None, Loaded(stored, stored.detach(), None)))
        if self.takes(load, mask, loaded := earlier._replace(mask=saved)):
            self._left_out[mask] = load, loaded
            self._take(mask, saved)

    def _is_wanted(self, mask: Mask, saved: Tensor, values: Tensor) -> bool:
        is_derived = isinstance(mask, LatentMask) and mask.is_derived
        is_fresh = not self.is_under_way and (self._is_scheduled or mask in self._own)
        if is_derived or is_fresh or self._takes_all:
            return True
        if self._awaits_model and self._is_of_the_clock(mask, saved):
            return True
        if not count_kept(mask.mask & ~saved):
            return not count_kept(saved != self._own.get(mask, mask.mask))
        # An average that is updated in place still has the masks of the day that it was made.
        if _size(values, saved) < _size(values, mask.mask):
            return False
        self._takes_all = True  # It is no rewind, so the layers before this one take theirs too.
        for other, (load, loaded) in list(self._left_out.items()):
            if load is self._load and loaded.mask is not None:
                self._take(other, loaded.mask)
        return True

    def _is_of_the_clock(self, mask: Mask, saved: Tensor) -> bool:
        """Whether a mask is from the moment at which the loaded clock was saved."""
        counts = self._kept_then
        if counts is None or len(counts) != len(self.masks):
            return True
        return counts[self.masks.index(mask)] == count_kept(saved)

    def note_resume(self, step: int, kept_counts: list[int] | None) -> None:
        """See the clock being loaded, with which the masks go back."""
        # A lottery sets its ticket by hand, and may then rewind the optimizer with the weights.
        if not self._is_just_set:
            self._awaits_model, self._kept_then = True, kept_counts
            self._own.clear()
            for mask, (_, loaded) in list(self._left_out.items()):
                if loaded.mask is not None and self._is_of_the_clock(mask, loaded.mask):
                    self._take(mask, loaded.mask)
        self.is_under_way |= step > 0

    def note_setting(self) -> None:
        """Note masks that the user has set."""
        self._is_just_set = True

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
        """Note a step or a write of masks, after which what was loaded is out of date."""
        self.is_under_way, self._awaits_model, self._is_just_set = True, False, False
        if self._load is not None:
            self._load = None
            self._doubted.clear()
            self._note_use()
            self._left_out.clear()
            self._own.clear()

    def _note_taking(self, mask: Mask) -> None:
        if mask not in self._own and not self._awaits_model:
            self._own[mask] = mask.mask.clone()
        self._note_write()

    @torch.no_grad()
    def _take(self, mask: Mask, kept: Tensor) -> None:
        _, loaded = self._left_out.pop(mask)
        stored, values = loaded.stored, loaded.values.to(loaded.stored)
        was_kept = mask.mask.clone()
        self._note_taking(mask)
        self._doubted.discard(mask)
        mask.write(kept)
        if not mask.keeps_pruned_values:
            stored.copy_(torch.where(was_kept, stored, values))
            mask.zero_pruned(stored)
        elif loaded.mask is None:
            stored.copy_(mask.storing(values, stored))

    def _note_use(self, _stored: Tensor | None = None) -> None:
        """Once the weights are used, a load that came in several calls is over."""
        for mask in self.masks:
            mask.on_read = None
        if not self.remembers_weights:
            self._left_out.clear()
        if self._doubted:
            self._doubted.clear()
            warn(
                "The weights that were loaded were saved under other masks. The present masks "
                "stay, so this is not the saved network. To get that, use "
                "sparsifier.load_with_masks(state)."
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
