"""Making PyTorch's own wrappers treat masks correctly."""

import functools
import re
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from sparsetrain.base.torch_internals.modules import (
    COMPILED_CHILD,
    ddp_exclusions,
    own_buffers,
    own_modules,
    set_ddp_exclusions,
)
from sparsetrain.sparsity.layers.names import masked_attributes, unwrap, wrappers
from sparsetrain.sparsity.masking import frozen_sets
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.stand_ins import add_stand_ins, needs_stand_ins, pass_order_on

_OURS = re.compile(r"parametrizations\.\w+\.0\.\w*mask$|_frozen$")


@runtime_checkable
class ChoosesForAverage(Protocol):
    """A mask that cannot be handed on to an average of its weights, which needs one of its own."""

    allowed: Tensor | None

    def mask_of_average(self, average: Tensor) -> Tensor: ...

    def write(self, mask: Tensor) -> None: ...


def refresh_ddp_exclusions(model: nn.Module) -> None:
    """Keep DDP, present or future, from broadcasting masks and frozen sets at every step."""
    root = unwrap(model)
    names = _our_buffers(root)
    # A DDP around a compiled model sees the same buffers under a prefix.
    ours = [*names, *(f"{COMPILED_CHILD}.{name}" for name in names)]
    theirs = [name for name in ddp_exclusions(root) if not _OURS.search(name)]
    set_ddp_exclusions(root, [*theirs, *ours])
    for wrapper in wrappers(model):
        if isinstance(wrapper, DistributedDataParallel):
            wrapper.parameters_to_ignore.update(ours)


def _our_buffers(model: nn.Module) -> list[str]:
    return [
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        for name in (
            own_buffers(module) if isinstance(module, Mask) else frozen_sets.names_in(module)
        )
    ]


@functools.cache
def support_later_wrappers() -> None:
    """Adapt the wrappers that are put around a masked or frozen model from now on."""
    register_module_module_registration_hook(_on_submodule)


def _on_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if (replaced := own_modules(parent).get(name)) is not None and replaced is not child:
        for module in replaced.modules():
            if isinstance(module, Mask) and module.owner is not None:
                module.owner.note_replacement()
    if child is not None:
        pass_order_on(child, parent)
    is_average = isinstance(parent, AveragedModel) and name == "module"
    if child is None or not (is_average or needs_stand_ins(parent)) or not _our_buffers(child):
        return
    add_stand_ins(parent)
    if is_average:  # It must copy the masks, and not average them.
        vars(parent)["update_parameters"] = functools.partial(_update_average, parent)
        for module in child.modules():
            if isinstance(module, Mask):
                module.holds_average = True


def _update_average(average: Any, model: nn.Module) -> None:
    """Update an AveragedModel with its bool buffers hidden, and then copy those across."""
    kept, live = _bool_buffers(average.module), _bool_buffers(model)
    for module, key, _ in (*kept, *live):
        own_buffers(module)[key] = None
    try:
        type(average).update_parameters(average, model)
    finally:
        for module, key, buffer in (*kept, *live):
            own_buffers(module)[key] = buffer
    for (_, _, target), (_, _, source) in zip(kept, live, strict=True):
        target.copy_(source)
    choose_masks(average.module)


def choose_masks(model: nn.Module) -> None:
    """Let the masks that must do so follow the stored weights, which may be an average."""
    for module in model.modules():
        for chain in masked_attributes(module).values():
            if isinstance(chain[0], ChoosesForAverage):
                chain[0].write(chain[0].mask_of_average(chain.original.detach()))


def _bool_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    return [
        (module, key, buffer)
        for module in model.modules()
        for key, buffer in own_buffers(module).items()
        if buffer is not None and buffer.dtype == torch.bool
    ]
