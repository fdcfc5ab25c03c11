"""A safetensors file that stores only the kept weights, and where they go."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from sparsetrain.base.added_biases import ADDED_BIASES, add_stored_biases, bias_note
from sparsetrain.base.files import LazyTensors, packed_bits
from sparsetrain.deploy.file_header import Architecture, PathLike, read_export, write_export
from sparsetrain.errors import UsageError
from sparsetrain.models.pruned_weights import packed_shapes, unpacked
from sparsetrain.models.weights import load_weights
from sparsetrain.sparsity.layers.names import Slot, aliases_of, find_slots
from sparsetrain.sparsity.masking.baking import bake, stock_view
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.schedulers import Fixed
from sparsetrain.sparsity.sparsifier import sparsify


def save_packed(
    model: nn.Module, path: PathLike, *, architecture: Architecture | None = None
) -> None:
    """Save a safetensors file that holds only the kept weights, and where they go.

    A masked tensor is packed by its mask, and any other conv or linear weight by its zeros. The
    places of the kept entries are stored as 32-bit indices if under 1 in 32 is kept, and otherwise
    as one bit for each entry. All other tensors are stored whole.

    Args:
        model: A masked or stock model, which is left as it is.
        path: The file to write. An earlier export there is replaced, but no other file that has
            content.
        architecture: The `name` of a function in `sparsetrain.models` and its `arguments`. With it,
            the file can be loaded without a model.

    Examples:
        >>> from pathlib import Path
        >>> from sparsetrain import deploy, models
        >>> model = models.lenet_300_100()
        >>> _ = st.sparsify(model, None, st.methods.magnitude(0.9))
        >>> deploy.save_packed(model, "lenet.safetensors")
        >>> Path("lenet.safetensors").stat().st_size < 150_000  # Dense, it takes over a million.
        True
    """
    slots = find_slots(model)
    aliases, shapes = aliases_of(slots), {}
    # Each part is made as it is written, since all the kept values are most of a second model.
    parts: dict[str, Callable[[], Tensor]] = {}
    for name, tensor in stock_view(model).state_dict().items():
        slot = slots.get(aliases.get(name, ""))
        is_packable = slot is not None and (slot.mask is not None or slot.is_layer_weight)
        if slot is None or not is_packable or (kept := _kept(slot, tensor)).all():
            parts[name] = tensor.detach
            continue
        shapes[name] = list(tensor.shape)
        places = "indices" if 32 * int(kept.count_nonzero()) < len(kept) < 2**31 else "bits"
        parts |= {f"{name}:{p}": partial(_part, p, slot, tensor) for p in ("values", places)}
    more = {"shapes": shapes, **bias_note(model)}
    write_export(path, "packed", LazyTensors(parts), architecture, **more)


def _kept(slot: Slot, tensor: Tensor) -> Tensor:
    if slot.mask is not None:
        return slot.mask.mask.cpu().flatten()
    # -0.0 is kept, so that every bit comes back.
    return (tensor != 0).logical_or_(tensor.signbit()).cpu().flatten()


def _part(part: str, slot: Slot, tensor: Tensor) -> Tensor:
    kept = _kept(slot, tensor)
    if part == "values":  # Selecting takes 8 bytes for each kept entry, so it goes in pieces.
        pieces = zip(tensor.cpu().flatten().split(1 << 18), kept.split(1 << 18), strict=True)
        return torch.cat([values[own] for values, own in pieces])
    return kept.nonzero().flatten().int() if part == "indices" else packed_bits(kept)


def load_packed(path: PathLike, model: nn.Module | None = None) -> nn.Module:
    """Load a file of `save_packed`, as a masked model that runs on the sparse CPU kernels.

    Args:
        path: The file to read.
        model: A model of the same architecture, which is copied and left as it is. It is not needed
            if the file names its architecture, as a run's export of one of our models does.

    Returns:
        A new model in eval mode, with a fixed mask on each packed tensor.

    Raises:
        UsageError: If the file is damaged, is no packed export, or is for another architecture.

    Examples:
        >>> from sparsetrain import deploy, models
        >>> model = models.lenet_300_100()
        >>> _ = st.sparsify(model, None, st.methods.magnitude(0.9))
        >>> architecture = {"name": "lenet_300_100", "arguments": {}}
        >>> deploy.save_packed(model, "lenet.safetensors", architecture=architecture)
        >>> torch.equal(deploy.load_packed("lenet.safetensors").fc1.weight, model.fc1.weight)
        True
    """
    tensors, header, model = read_export(path, "packed", model)
    model, shapes = bake(model), packed_shapes(Path(path), header)
    names = {name.partition(":")[0] for name in (*tensors, *shapes)}
    if header.get(ADDED_BIASES):
        add_stored_biases(model, names)
    stock = model.state_dict()
    for name, wanted in stock.items():
        if name not in shapes and name not in tensors:
            raise UsageError(f"{path} is for another architecture: it lacks {name!r}.")
        shape = shapes[name] if name in shapes else list(tensors[name].shape)
        if shape != list(wanted.shape):
            raise UsageError(
                f"{path} is for another architecture: {name!r} has shape {shape}, not "
                f"{list(wanted.shape)}."
            )
    if extra := names - stock.keys():
        raise UsageError(f"{path} is for another architecture: it has {sorted(extra)[0]!r}.")
    state, masks = unpacked(Path(path), tensors, header)
    load_weights(model, state)
    sparsify(model, None, Method(Fixed(masks)), seed=0, backend="sparse")
    return model.eval()
