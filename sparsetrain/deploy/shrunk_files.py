"""Saving a shrunk model, and narrowing a full-sized one to load it."""

import importlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base import files
from sparsetrain.base.added_biases import ADDED_BIASES, bias_note, lacking_biases, mark_added_biases
from sparsetrain.deploy.file_header import Architecture, PathLike, read_export, write_export
from sparsetrain.deploy.stock_configs import update_configs, why_undescribed
from sparsetrain.errors import UsageError
from sparsetrain.models.hf_source import library
from sparsetrain.models.hf_tensors import is_of_transformers
from sparsetrain.models.weights import load_weights
from sparsetrain.sparsity.masking.baking import stock_view
from sparsetrain.sparsity.structure.depth import KEPT_BLOCKS, keep_blocks
from sparsetrain.sparsity.structure.resizing import replace_tensors
from sparsetrain.sparsity.structure.size_attributes import Sizes, restore_sizes, sizes_of

#: These keys of a config could make transformers fetch code, so none is taken from a file.
_CODE_KEYS = ("attn_implementation", "experts_implementation", "auto_map", "quantization_config")


def save_shrunk(
    model: nn.Module, path: PathLike, *, architecture: Architecture | None = None
) -> None:
    """Save a model that `shrink` returned, as a safetensors file for `load_shrunk`.

    Args:
        model: The shrunk model.
        path: The file to write. An earlier export there is replaced, but no other file that has
            content.
        architecture: The `name` of a function in `sparsetrain.models` and the `arguments` of the
            full-sized model. With it, the file can be loaded without a model. So can that of a
            model of transformers.

    Examples:
        >>> from safetensors.torch import load_file
        >>> from sparsetrain import deploy
        >>> model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 2))
        >>> _ = nn.init.zeros_(model[0].weight[3:])
        >>> smaller = deploy.shrink(model, torch.rand(2, 4))
        >>> deploy.save_shrunk(smaller, "shrunk.safetensors")
        >>> load_file("shrunk.safetensors")["0.weight"].shape
        torch.Size([3, 4])
    """
    plain = stock_view(model)
    more = {"sizes": sizes_of(plain), "transformers": _description(plain), **bias_note(plain)}
    write_export(path, "shrunk", plain.state_dict(), architecture, **more)


def load_shrunk(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Load a file of `save_shrunk`, by narrowing a full-sized model to the file's tensors.

    Args:
        path: The file to read.
        model: A stock model of the full size, which is left as it is. The result has its device
            and dtype. It is not needed if the file names its architecture, as a run's export of
            one of our models does. Nor is it for a model of transformers, unless that has lost
            blocks and no config describes what is left.

    Returns:
        A new model in eval mode.

    Raises:
        UsageError: If the file is damaged, is no shrunk export, or is for another architecture.

    Examples:
        >>> from sparsetrain import deploy
        >>> model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.ReLU(), nn.Linear(8, 2))
        >>> _ = nn.init.zeros_(model[0].weight[3:])
        >>> smaller = deploy.shrink(model, torch.rand(2, 4))
        >>> deploy.save_shrunk(smaller, "shrunk.safetensors")
        >>> deploy.load_shrunk("shrunk.safetensors", model)[0]
        Linear(in_features=4, out_features=3, bias=False)
    """
    file, is_own_model = Path(path).expanduser(), model is None
    if model is None and (description := (files.header_of(file) or {}).get("transformers")):
        model = _built(description, path)
    tensors, header, full = read_export(path, "shrunk", model)
    smaller = stock_view(full).eval()
    adds_biases = is_own_model or bool(header.get(ADDED_BIASES))
    try:
        narrow(smaller, tensors, header.get("sizes") or {}, adds_biases)
    except UsageError as error:
        raise UsageError(f"{path} is for another architecture: {error}") from None
    return smaller


def shorten(model: nn.Module, sizes: Sizes) -> None:
    """Delete from a stock model the blocks that a shrunk one lacks, unless it has lost them too."""
    for name, module in list(model.named_modules()):
        kept = sizes.get(name, {}).get(KEPT_BLOCKS)
        if kept and isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > max(kept):
            keep_blocks(model, name, kept)


def narrow(
    model: nn.Module, tensors: Mapping[str, Tensor], sizes: Sizes, adds_biases: bool = True
) -> None:
    """Give a stock model the whole state of a shrunk one, in place. The tensors are not copied.

    With `adds_biases`, those that the model lacks are taken for ones that pruning has added.
    """
    shorten(model, sizes)
    if (added := lacking_biases(model, tensors)) and not adds_biases:
        raise UsageError(f"it has {added[0]!r}.")
    mark_added_biases(model, added)
    state = model.state_dict()
    if lacking := state.keys() - tensors.keys():
        raise UsageError(f"see {min(lacking)!r}.")
    fitted = {name: _fitted(model, name, tensor) for name, tensor in tensors.items()}
    del state  # It would keep the full-sized tensors alive.
    # New memory is given first, since the model's own may be shared with another model.
    replace_tensors(model, ((name, torch.empty_like(t)) for name, t in fitted.items()))
    load_weights(model, fitted, adopt=True)
    restore_sizes(model, sizes)
    update_configs(model)


def undrawn(build: Callable[[], Any]) -> Any:
    """Build a model of transformers without drawing its weights, whose memory is then not taken."""
    with importlib.import_module("transformers.initialization").no_init_weights():
        model = build()
    model.tie_weights()
    return model


def _fitted(model: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """Check that a tensor can be a part of the model's, and give it that one's dtype and device."""
    path, _, key = name.rpartition(".")
    try:
        module = model.get_submodule(path)
        old = getattr(module, key)
    except AttributeError:
        raise UsageError(f"see {name!r}.") from None
    if old is None and key == "bias" and tensor.dim() == 1 and ADDED_BIASES in vars(module):
        old = module.weight
    elif not isinstance(old, Tensor) or old.dim() != tensor.dim():
        raise UsageError(f"see {name!r}.")
    elif any(size > whole for size, whole in zip(tensor.shape, old.shape, strict=True)):
        shapes = f"{tuple(tensor.shape)}, and only {tuple(old.shape)} in the model"
        raise UsageError(f"{name!r} has the shape {shapes}.")
    assert isinstance(old, Tensor)
    return tensor.to(old.dtype) if old.is_meta else tensor.to(old)


def _description(model: Any) -> dict[str, Any] | None:
    """What is needed to build a stock model of transformers again."""
    if not (is_of_transformers(model) and type(model).__module__.startswith("transformers.")):
        return None
    # A stock block's behaviour may depend on its place, so a file with fewer needs the full model.
    if why_undescribed(model) and any(hasattr(module, KEPT_BLOCKS) for module in model.modules()):
        return None
    generation = getattr(model, "generation_config", None)
    return {
        "class": type(model).__name__,
        "config": json.loads(model.config.to_json_string(use_diff=False)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "generation": generation and json.loads(generation.to_json_string()),
    }


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {k: _without_code(v) for k, v in value.items() if k[0] != "_" and k not in _CODE_KEYS}


def _built(description: Mapping[str, Any], path: PathLike) -> nn.Module:
    with library(f"the model of {Path(path).name}") as (transformers, _):
        kind = getattr(transformers, description["class"])
        if not issubclass(kind, transformers.PreTrainedModel):
            raise files.DamagedFileError(f"{path} describes no valid model.")
        config = kind.config_class.from_dict(_without_code(description["config"]))
        model = undrawn(lambda: kind(config))
        for parameter in model.parameters():
            dtype = getattr(torch, description["dtype"])
            parameter.data = torch.empty_like(parameter, dtype=dtype)
        if description["generation"]:
            settings = _without_code(description["generation"])
            model.generation_config = transformers.GenerationConfig.from_dict(settings)
    built: nn.Module = model
    return built
