"""The state dict of a baked model, as a file."""

from torch import nn

from sparsetrain.base.added_biases import bias_note
from sparsetrain.deploy.file_header import PathLike, write_export
from sparsetrain.sparsity.masking.baking import stock_view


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
    write_export(path, "state_dict", stock_view(model).state_dict(), None, **bias_note(model))
