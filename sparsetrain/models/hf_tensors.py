"""Handing tensors to `from_pretrained`, which knows the names that they had in earlier versions."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparsetrain.base.added_biases import layers_with_added_biases, mark_added_biases
from sparsetrain.models.hf_source import library, note_untied_head


def is_of_transformers(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def holding(skeleton: Any, tensors: Mapping[str, Tensor]) -> nn.Module:
    """A model like `skeleton`, which may be on the meta device, that is made of these tensors.

    It has their dtype and their memory, and no weight is drawn for it.
    """
    sizes: Counter[torch.dtype] = Counter()
    for tensor in filter(torch.is_floating_point, tensors.values()):
        sizes[tensor.dtype] += tensor.numel()
    model, _ = _loaded(skeleton, tensors, sizes.most_common(1)[0][0])
    note_untied_head(model)
    mark_added_biases(model, layers_with_added_biases(skeleton))
    # `save_pretrained` would keep the names that these tensors had. Without that memory it writes
    # those of the hub, which other programs and versions read too.
    vars(model).pop("_weight_conversions", None)
    if skeleton.can_generate():
        model.generation_config = skeleton.generation_config
    held: nn.Module = model
    return held


def under_todays_names(tensors: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Rename, split and stack stored tensors as the installed transformers has them in `model`.

    They are returned as they are if they have those names, or are another architecture's.
    """
    if not is_of_transformers(model) or tensors.keys() <= model.state_dict().keys():
        return dict(tensors)
    dtypes = [tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()]
    widest = max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    loaded, report = _loaded(model, tensors, widest)
    if report["unexpected_keys"]:
        return dict(tensors)
    misfits = {key for key, *_ in report["mismatched_keys"]}
    state = loaded.state_dict(keep_vars=True)
    drawn = {id(state[key]) for key in (*report["missing_keys"], *misfits) if key in state}
    found = {key: tensor.detach() for key, tensor in state.items() if id(tensor) not in drawn}
    return found | {key: tensors[key] for key in misfits & tensors.keys()}


def masks_under_todays_names(
    masks: Mapping[str, Tensor], read_weights: Callable[[], Mapping[str, Tensor]], model: nn.Module
) -> Mapping[str, Tensor]:
    """The same for the masks that were stored with the weights that `read_weights` gives."""
    if not is_of_transformers(model) or masks.keys() <= model.state_dict().keys():
        return masks
    # A tensor that is stacked from several needs a mask for each of them.
    numbers = {name: torch.ones_like(w) for name, w in read_weights().items() if name not in masks}
    numbers |= {name: mask.float() for name, mask in masks.items()}
    parameters = dict(model.named_parameters())  # A tied weight has its mask under its first name.
    renamed = under_todays_names(numbers, model)
    is_no_mask = any(((mask != 0) & (mask != 1)).any() for mask in masks.values())
    if is_no_mask or renamed.keys() == numbers.keys():
        return masks
    return {name: renamed[name].bool() for name in parameters if name in renamed}


def earlier_names(model: nn.Module) -> dict[str, str]:
    """For each tensor, the name that it has on the hub, and had before transformers renamed it.

    It is empty if no name differs, or if more than the names do, as with stacked experts.
    """
    if not is_of_transformers(model):
        return {}
    from transformers.core_model_loading import revert_weight_conversion

    shapes = {
        name: torch.empty_like(own, device="meta") for name, own in model.state_dict().items()
    }
    todays = {id(own): name for name, own in shapes.items()}
    like: Any = copy.copy(model)
    vars(like).pop("_weight_conversions", None)  # Those would give the names of its checkpoint.
    try:
        reverted = revert_weight_conversion(like, dict(shapes))
    except Exception:  # Not every conversion has a reverse, and each fails in its own way.
        return {}
    names = {todays[id(own)]: name for name, own in reverted.items() if id(own) in todays}
    changed = {earlier for name, earlier in names.items() if earlier != name}
    is_renaming = names.keys() == shapes.keys() and not changed & shapes.keys()
    return names if changed and is_renaming else {}


def _loaded(like: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype) -> tuple[Any, Any]:
    kind: Any = parametrize.type_before_parametrizations(like)
    with library(f"these weights into a {kind.__name__}"), torch.random.fork_rng(devices=[]):
        model, report = kind.from_pretrained(
            None,
            config=copy.deepcopy(like.config),
            state_dict=dict(tensors),
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    return model, report
