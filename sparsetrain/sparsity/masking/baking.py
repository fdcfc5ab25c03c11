"""Getting from a masked model to plain weights and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.layers.names import Slot, find_slots, masked_attributes, unwrap
from sparsetrain.sparsity.layers.sharding import (
    is_sharded,
)
from sparsetrain.sparsity.masking.frozen_sets import strip_frozen_sets
from sparsetrain.sparsity.masking.install import uninstall
from sparsetrain.sparsity.masking.interop import refresh_ddp_exclusions
from sparsetrain.sparsity.masking.mask import Mask, mask_of
from sparsetrain.sparsity.masking.peft_layers import folding_adapters
from sparsetrain.sparsity.masking.saving import is_computed
from sparsetrain.sparsity.masking.stand_ins import refresh_stand_ins
from sparsetrain.sparsity.masking.target_watch import stop_watching_targets
from sparsetrain.sparsity.masking.zeroing import stop_watching_forward_passes


def bake(model: nn.Module) -> nn.Module:
    """Make an independent copy of `model` out of stock modules, with zeros where it is pruned.

    The copy stores the weights that the forward pass uses, and has no masks or frozen sets. So it
    can be pickled, exported or loaded without sparsetrain. `model` itself stays masked. A LoRA of
    PEFT's over a masked weight is merged into the copy's weight, and is zero there.

    Args:
        model: The model to copy. DDP or `torch.compile` around it is left out of the copy.

    Raises:
        UsageError: If FSDP2 has sharded the model. Use `st.plain_state_dict` there.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
        >>> plain = st.bake(model)
        >>> type(plain) is nn.Linear, plain.weight.tolist()
        (True, [[0.0, -4.0, 0.0, 3.0]])
    """
    return _stock_copy(model, shares_matrices=False)


def stock_view(model: nn.Module) -> nn.Module:
    """As `bake`, but the matrices share the memory of the model's, so it suits any size of model.

    It is for scoring, tracing and saving, and must not be written to in place. Its buffers and
    vectors are copies, as are the weights that a method computes from others.
    """
    return _stock_copy(model, shares_matrices=True)


def _stock_copy(model: nn.Module, shares_matrices: bool) -> nn.Module:
    if any(map(is_sharded, unwrap(model).parameters())):
        raise UsageError(
            "A sharded model cannot be copied, which st.bake and example= need. For stock weights "
            "use st.plain_state_dict(model). For FLOPs, use a model that is not sharded."
        )
    shared = _shared_matrices(unwrap(model)) if shares_matrices else {}
    # The copy's masks are only read, and then dropped.
    masks = {id(m.mask): m.mask.data for m in model.modules() if type(m) is Mask}
    plain, are_final = copy_of(unwrap(model), shared | masks), set(shared.values())
    with folding_adapters(plain):
        for slot in find_slots(plain).values():
            if slot.mask is not None:
                unmask(slot, is_final=slot.parameter in are_final)
    strip_frozen_sets(plain)
    stop_watching_targets(plain)
    for module in plain.modules():
        restore_forward(module)
    refresh_ddp_exclusions(plain)
    refresh_stand_ins(plain)
    return plain


def _shared_matrices(model: nn.Module) -> dict[int, Any]:
    """By the id of each matrix that is stored as it is used, a new parameter on its memory."""
    shared = {}
    for slot in find_slots(model).values():
        stored, mask = slot.parameter, mask_of(slot)
        if type(stored) is not nn.Parameter or stored.dim() < 2 or stored.is_inference():
            continue
        # An embedding with a largest norm writes to its weight in the forward pass.
        if any(getattr(module, "max_norm", None) for module, _ in slot.owners):
            continue
        if mask is not None:
            chains = [masked_attributes(module).get(key) for module, key in slot.owners]
            if mask.editing or any(chain is None or is_computed(chain) for chain in chains):
                continue
            with torch.no_grad():
                if stored.shape != mask.mask.shape or getattr(*slot.owners[0]) is not stored:
                    continue  # Otherwise that read has zeroed the pruned entries.
        shared[id(stored)] = nn.Parameter(stored.data, stored.requires_grad)
    return shared


class ForwardWrapper:
    """Stands in for one model's `forward`, until it is baked or its masks are removed."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.own_forward = vars(model).get("forward")

    def inner(self, *args: Any, **kwargs: Any) -> Any:
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)


def restore_forward(model: nn.Module) -> None:
    stop_watching_forward_passes(model)
    if isinstance(wrapper := vars(model).get("forward"), ForwardWrapper):
        del model.forward
        if wrapper.own_forward is not None:
            model.forward = wrapper.own_forward


def unmask(slot: Slot, is_final: bool = False) -> None:
    """Remove the parametrization, and store the forward pass's weight unless it `is_final`."""
    owners = [(module, key) for module, key in slot.owners if key in masked_attributes(module)]
    assert slot.mask is not None
    # A weight that was resized has lost its mask, and is kept as it is.
    if owners and not is_final and slot.parameter.shape == slot.mask.mask.shape:
        with torch.no_grad():
            slot.parameter.copy_(getattr(*owners[0]))
        torch.clear_autocast_cache()
    for module, key in owners:
        uninstall(module, key)


@contextmanager
def editing(model: nn.Module) -> Iterator[None]:
    """Read and write the stored values of masked weights, in a `with` block.

    Inside the block, a masked `module.weight` is the stored parameter without its mask, and
    gradients are off. So reads and writes also reach the pruned values that a method such as `dpf`
    keeps. Under a method that keeps none, pruned entries return to zero on leaving.

    Args:
        model: The model, or the part of it whose weights to edit.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> sparsifier = st.sparsify(model, None, st.methods.dpf(0.5, end=0))
        >>> model.weight.tolist()
        [[0.0, -4.0, 0.0, 3.0]]
        >>> with st.editing(model):
        ...     model.weight.tolist()
        [[1.0, -4.0, 2.0, 3.0]]
    """
    masked = [
        (slot.parameter, mask)
        for slot in find_slots(model).values()
        if (mask := mask_of(slot)) is not None and not mask.editing
    ]
    for _, mask in masked:
        mask.editing = True
    torch.clear_autocast_cache()
    try:
        with torch.no_grad():
            yield
    finally:
        for parameter, mask in masked:
            mask.editing = False
            if not mask.keeps_pruned_values:
                mask.zero_pruned(parameter)
        torch.clear_autocast_cache()  # A pass inside the block may have cached unmasked weights.
