"""The state dict of a baked model, as a file."""

from torch import nn

<<<<<<< HEAD
from sparsetrain.deploy.file_header import Architecture, PathLike, read_export, write_export
from sparsetrain.deploy.shrinking import is_resizable, replace_tensors
from sparsetrain.errors import UsageError
from sparsetrain.models.weights import load_weights
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.masking.baking import stock_view
=======
from sparsetrain.deploy.file_header import PathLike, write_export
from sparsetrain.sparsity.masking.baking import bake
>>>>>>> 783718d (wip)


def save_state_dict(model: nn.Module, path: PathLike) -> None:
    """Save a model's weights as a plain safetensors file, with zeros where they are pruned.

    The file has the stock model's keys and no masks, so it loads without sparsetrain.

    Args:
        model: A masked or stock model, which is left as it is.
        path: The file to write. An earlier export there is replaced, but no other file that has
            content.

    Examples:
        >>> from safetensors.torch import load_file
        >>> from sparsetrain import deploy, models
        >>> model = models.lenet_300_100()
        >>> _ = st.sparsify(model, None, st.methods.magnitude(0.9))
        >>> deploy.save_state_dict(model, "weights.safetensors")
        >>> models.lenet_300_100().load_state_dict(load_file("weights.safetensors"))
        <All keys matched successfully>
    """
<<<<<<< HEAD
    write_export(path, "state_dict", stock_view(model).state_dict(), None)


def save_shrunk(
    model: nn.Module, path: PathLike, *, architecture: Architecture | None = None
) -> None:
    """Save a model that `shrink` returned, as a safetensors file for `load_shrunk`.

    Args:
        model: The shrunk model.
        path: The file to write. An earlier export there is replaced, but no other file that has
            content.
        architecture: The `name` of a function in `sparsetrain.models` and the `arguments` of the
            full-sized model. With it, the file can be loaded without a model.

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
    write_export(path, "shrunk", model.state_dict(), architecture)


def load_shrunk(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Load a file of `save_shrunk`, by narrowing a full-sized model to the file's tensors.

    Args:
        path: The file to read.
        model: A stock model of the full size, which is copied and left as it is. It is not needed
            if the file names its architecture, as a run's export of one of our models does.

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
    tensors, _, model = read_export(path, "shrunk", model)
    model = copy_of(model)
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
=======
    write_export(path, "state_dict", bake(model).state_dict(), None)
>>>>>>> 783718d (wip)
