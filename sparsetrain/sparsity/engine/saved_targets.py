"""Letting a saved state decide which tensors are masked, where the default has changed since."""

from collections.abc import Callable, Collection

import torch

from sparsetrain.sparsity.engine.first_masks import Setup
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.scheduling import Scheduling
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.head_watch import HeadWatch
from sparsetrain.sparsity.parts.method import Method


class SavedTargets:
    """Masks a language model's head after all, if the run that is being resumed pruned it."""

    def __init__(
        self,
        setup: Setup,
        method: Method,
        masks: MaskSet,
        scheduling: Scheduling,
        on_change: Callable[[], None],
    ) -> None:
        self._method, self._masks, self._scheduling = method, masks, scheduling
        self._dense_head, self._on_change = setup.dense_head, on_change
        if self._dense_head is not None:
            head = find_slots(setup.network.model)[self._dense_head].module
            head.register_load_state_dict_pre_hook(HeadWatch(self._mask_head))

    def match(self, saved: Collection[str]) -> None:
        """See the names of the masks in a state that is about to be loaded."""
        if self._dense_head in saved:
            self._mask_head()

    @torch.no_grad()
    def _mask_head(self) -> None:
        name = self._dense_head
        if name is not None and self._masks.add_target(name, self._method):
            self._scheduling.include_target(name)
            self._on_change()
