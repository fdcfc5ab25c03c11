"""`method=fixed`: training under masks that come from a file, or from the zeros of the weights."""

import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.experiments.workbench import MaskSelection
from sparsetrain.models.hf_tensors import masks_under_todays_names
from sparsetrain.models.weights import read_tensors, without_wrappers
from sparsetrain.sparsity.inspection.ends import chosen_targets
from sparsetrain.sparsity.layers.names import (
    Masks,
    aliases_of,
    checked_masks,
    find_slots,
    named_tensors,
)

#: Below this share, zeros are taken for rounding, as in weights that were saved in half precision.
_NOTABLE_ZEROS = 0.01
#: How `torch.nn.utils.prune` and a masked model name a mask in their state dicts.
_MASK_KEY = re.compile(r"(.*)parametrizations\.(\w+)\.0\.mask|(.*)_mask")


@dataclass(frozen=True)
class FixedMasks:
    """The `method` section under `method=fixed`."""

    masks: str | None = None

    def masks_for(self, model: nn.Module, selection: MaskSelection) -> Masks:
        """Read the masks, or find the zeros of `model`. Tensors with nothing pruned get none."""
        if self.masks is None:
            slots = find_slots(model)
            names = chosen_targets(
                model, selection.include, selection.exclude, None, selection.all_matrices
            )
            # A tensor of nothing but zeros is an initialisation, such as that of a new head.
            masks = {n: slots[n].parameter != 0 for n in names if slots[n].parameter.any()}
        else:
            masks = _read_masks(Path(self.masks).expanduser(), model)
        if pruning := {name: mask for name, mask in masks.items() if not mask.all()}:
            return pruning
        if self.masks is not None:
            raise UsageError(f"method.masks={self.masks} prunes nothing: every entry is kept.")
        raise UsageError(
            "The zeros of the starting weights are to be kept, and these have none. Give "
            "pruned weights in model.weights=, or a file of masks in method.masks=."
        )


def share_of_pruned_weights(model: nn.Module) -> float:
    """The share of the layers' weights that are zeros, or 0 if rounding explains them."""
    weights = [slot.parameter for slot in find_slots(model).values() if slot.is_layer_weight]
    zeros = sum(int((weight == 0).count_nonzero()) for weight in weights if weight.any())
    share = zeros / max(sum(map(Tensor.numel, weights)), 1)
    return share if share >= _NOTABLE_ZEROS else 0.0


def _read_masks(path: Path, model: nn.Module) -> Masks:
    if not path.is_file():
        raise UsageError(f"The file method.masks={path} does not exist.")
    saved, tensors = read_tensors(path), named_tensors(model)
    named_as_masks = {
        "".join(filter(None, found.groups())): mask
        for name, mask in saved.items()
        if (found := _MASK_KEY.fullmatch(name)) and not name.endswith("backward_mask")
    }
    renamed = masks_under_todays_names(named_as_masks or saved, dict, model)
    masks = without_wrappers(dict(renamed), tensors)
    for name, mask in masks.items():
        if not ((mask == 0) | (mask == 1)).all():
            raise UsageError(
                f"In {path}, {name!r} has values other than 0 and 1, so it is no mask. For the "
                "zeros of pruned weights, give the file as model.weights= instead."
            )
    try:
        as_bool = {name: mask.to(torch.bool) for name, mask in masks.items()}
        return checked_masks(as_bool, tensors, aliases_of(find_slots(model)))
    except UsageError as error:
        raise UsageError(f"The masks in {path} do not fit the model. {error}") from None
