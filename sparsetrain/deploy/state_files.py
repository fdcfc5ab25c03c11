"""State dicts as files: of a baked model, and of a shrunk one."""

import copy

from torch import nn

from sparsetrain.deploy.file_header import Architecture, PathLike, read_export, write_export
from sparsetrain.deploy.shrinking import is_resizable, replace_tensors
from sparsetrain.errors import UsageError
from sparsetrain.models.weights import load_weights
from sparsetrain.sparsity.masking.baking import bake


def save_state_dict(model: nn.Module, path: PathLike) -> None:
    """A plain safetensors file that loads strictly into the stock model."""
    write_export(path, "state_dict", bake(model).state_dict(), None)


def save_shrunk(
    model: nn.Module, path: PathLike, *, architecture: Architecture | None = None
) -> None:
    """Save what `shrink` returned."""
    write_export(path, "shrunk", model.state_dict(), architecture)


def load_shrunk(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """A copy of the full-sized `model`, narrowed to the file's tensors, in eval mode."""
    tensors, _, model = read_export(path, "shrunk", model)
    model = copy.deepcopy(model)
    if differing := tensors.keys() ^ model.state_dict().keys():
        raise UsageError(f"{path} is for another architecture: see {sorted(differing)[0]!r}.")
    for name, module in model.named_modules():
        if is_resizable(module):
            own = {key: tensors[f"{name}.{key}".lstrip(".")] for key in module.state_dict()}
            replace_tensors(module, own)
    try:
        load_weights(model, tensors)
    except RuntimeError as error:
        raise UsageError(f"{path} is for another architecture: {error}") from None
    return model.eval()
