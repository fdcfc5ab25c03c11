"""The parametrization that turns a stored weight into the weight that the forward pass uses."""

from typing import Any, Protocol

import torch
from torch import Tensor

from sparsetrain.sparsity.layers.names import Masking, Slot, reject_data_parallel
from sparsetrain.sparsity.masking.capture import GradientCapture
from sparsetrain.sparsity.stepping.hooks import Step
from sparsetrain.sparsity.stepping.optimizer_state import Group
from sparsetrain.torch_internals import (
    own_buffers,
    refuse_data_parallel,
    version_of,
)

# threshold_backward(x, gate, 0) is where(gate > 0, x, 0). On the CPU it runs at the speed of a
# product, several times faster than torch.where, and unlike a product it turns inf into 0.
_gated = torch.ops.aten.threshold_backward.default
_gated_into = torch.ops.aten.threshold_backward.grad_input


class Kernel(Protocol):
    """What runs a masked layer in place of its dense forward pass."""

    #: Whether the latest pass that needed gradients ran on the kernel.
    trains_sparse: bool | None

    def choice(self) -> str: ...

    def take_over_sgd(self, step: Step, weight: Tensor) -> None: ...


class Mask(Masking):
    """Zeroes the pruned entries of a weight and of its gradient.

    The `mask` buffer is bool, True where kept, and is only ever written in place, so that
    compiled graphs stay valid.
    """

    keeps_pruned_values = False

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", torch.ones_like(weight, dtype=torch.bool))
        self.editing = False
        self.capture: GradientCapture | None = None
        self.kernel: Kernel | None = None
        self._writes = 0
        # A float copy of the mask. Only a Sparsifier's own masks keep one: a write through
        # `.data`, which is how averaged copies are often updated, would leave it stale.
        self.caches_gate = False
        self._gate: tuple[Tensor, Tensor, int] | None = None

    def forward(self, weight: Tensor) -> Tensor:
        return weight if self.editing else self.effective(weight)

    def effective(self, weight: Tensor) -> Tensor:
        if self.capture is None:
            return self.select(weight)
        # The capture masks the gradient at the parameter, outside any compiled graph.
        return straight_through(self.select(weight.detach()), weight)

    def select(self, values: Tensor) -> Tensor:
        """`values` where kept, and exactly 0 elsewhere."""
        if torch.compiler.is_compiling() or (gate := self._gate_for(values)) is None:
            return torch.where(self.mask, values, 0)
        selected: Tensor = _gated(values, gate, 0)
        return selected

    def zero_pruned(self, values: Tensor) -> None:
        values = values.data  # No new version: nothing that a graph has saved changes.
        if (gate := self._gate_for(values)) is None:
            values.masked_fill_(~self.mask, 0)
        else:
            _gated_into(values, gate, 0, grad_input=values)

    def write(self, mask: Tensor) -> None:
        # Through `.data`, so that a graph that awaits its backward pass sees the new mask.
        self.mask.data.copy_(mask)
        self._writes += 1
        if self._gate is not None and self._gate[1] is self.mask:
            self._gate[0].data.copy_(mask)

    def revision(self) -> tuple[int, int, int]:
        """Changes whenever the mask may have."""
        mask = own_buffers(self)["mask"]
        return id(mask), 0 if mask.is_inference() else version_of(mask), self._writes

    def _gate_for(self, values: Tensor) -> Tensor | None:
        if not (self.caches_gate and values.is_cpu and values.is_floating_point()):
            return None
        mask = own_buffers(self)["mask"]
        if self._gate is not None:
            gate, source, version = self._gate
            if source is mask and version == version_of(mask) and gate.dtype == values.dtype:
                return gate
        if mask.is_inference():
            return None
        with torch.inference_mode(False):
            self._gate = (mask.to(values.dtype), mask, version_of(mask))
        return self._gate[0]

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no Sparsifier."""
        links = dict.fromkeys(("capture", "kernel", "_gate"))
        return {**vars(self), **links, "editing": False, "caches_gate": False}


refuse_data_parallel(Mask, reject_data_parallel)


def mask_of(slot: Slot) -> Mask | None:
    return slot.mask if isinstance(slot.mask, Mask) else None


class LatentMask(Mask):
    """A mask whose pruned entries keep their stored values. The hooks are for subclasses."""

    keeps_pruned_values = True
    edits_gradient = False
    #: Whether the mask follows from the parameters after every step, and so cannot be set.
    is_derived = False

    def learners(self) -> Tensor | None:
        """The entries whose gradient must be computed, or None for all."""
        return None

    def held(self) -> Tensor | None:
        """The entries that an optimizer step must not move, if any."""
        return None

    def edit_gradient(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        """Add a penalty, once for each step and after unscaling."""

    def refresh(self, weight: Tensor) -> None:
        """Bring what depends on the mask or the weight up to date."""


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """`value` in the forward pass; its whole gradient goes to `source`."""
    result: Tensor = _StraightThrough.apply(value, source)
    return result
