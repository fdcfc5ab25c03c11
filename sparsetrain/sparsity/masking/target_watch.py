"""Noticing that a state dict masks other tensors than the model does, before it is loaded."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from sparsetrain.base.torch_internals.modules import load_hooks, remove_load_hook
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.install import uninstall
from sparsetrain.sparsity.masking.mask import mask_of
from sparsetrain.sparsity.masking.saving import METADATA_KEY


@dataclass
class TargetWatch:
    """A load hook of a whole model, which reports the tensors that a state has masks for."""

    disputed: Collection[str]
    """The tensors that are masked by default now and were not before, or the other way round."""
    match: Callable[[Collection[str]], None] | None
    """Takes the names of the saved masks. A copy of the model has no Sparsifier, and so none."""
    changes_masks = True

    def __call__(self, model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        paths = {module: prefix + path for path, module in model.named_modules()}
        slots, saved, unmasked = find_slots(model), set(), set()
        for name, slot in slots.items():
            module, key = slot.owners[0]
            path = paths[module].removesuffix(".")
            start, metadata = f"{path}." if path else "", getattr(state, "_metadata", {})
            hidden = metadata.get(path, {}).get(METADATA_KEY, {})
            if f"{start}parametrizations.{key}.0.mask" in state or key in hidden:
                saved.add(name)
            elif slot.mask is not None and name in self.disputed and start + key in state:
                unmasked.add(name)
        masked = {name for name, slot in slots.items() if slot.mask is not None}
        # Weights alone, or a part of a state, say nothing of what the run masked.
        if not saved or not masked <= saved | unmasked:
            return
        if self.match is not None:
            self.match(saved)
            return
        for name in unmasked:
            if (mask := mask_of(slots[name])) is not None:
                mask.stop_guarding()
            for module, key in slots[name].owners:
                uninstall(module, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return TargetWatch, (self.disputed, None)


def stop_watching_targets(model: nn.Module) -> None:
    for module in model.modules():
        for key, hook in load_hooks(module).items():
            if isinstance(hook, TargetWatch):
                remove_load_hook(module, key)
