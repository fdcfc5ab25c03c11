"""The parametrization that turns a stored weight into the weight that the forward pass uses."""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.dispatch import (
    is_transforming,
    is_under_torch_func,
    while_tracing,
)
from sparsetrain.base.torch_internals.modules import (
    after_conversions,
    after_loads,
    own_buffers,
    refuse_data_parallel,
)
from sparsetrain.base.torch_internals.tensors import is_plain_backward, local_part, version_of
from sparsetrain.errors import warn
from sparsetrain.sparsity.layers.batched import is_batchable
from sparsetrain.sparsity.layers.names import Masking, Slot, reject_data_parallel
from sparsetrain.sparsity.layers.sharding import (
    is_sharded,
    placed_like,
)
from sparsetrain.sparsity.masking.capture import GradientCapture, GradientGuard
from sparsetrain.sparsity.masking.resting import INTEGERS, RestingWeight, as_integers
from sparsetrain.sparsity.stepping.hooks import Step

# threshold_backward(x, gate, 0) is where(gate > 0, x, 0). On the CPU it runs at the speed of a
# product, several times faster than torch.where, and unlike a product it turns inf into 0.
_gated = torch.ops.aten.threshold_backward.default
#: For a tensor of this many entries or more, saving memory matters more than a cached gate does.
_LARGE = 1 << 20
#: From this many entries on, a masked copy of a gradient costs more than a further hook does.
_BEYOND_CACHE = 1 << 16


class Kernel(Protocol):
    """What runs a masked layer in place of its dense forward pass."""

    backend: str

    def choice(self) -> str:
        """Say "sparse" or "dense": what the latest training pass ran on, or else any other."""

    def reason(self) -> str | None:
        """Say why that pass ran dense, if it did."""

    def follow_capture(self, is_armed: bool) -> None: ...

    def kind_of_pass(self) -> Hashable: ...

    def has_masked(self, gradient: Tensor) -> bool:
        """Whether the kernel computed this gradient, which is then already zero where pruned."""

    def update(self, step: Step, weight: Tensor) -> bool:
        """Do the optimizer's work on the weight if it can do so faster, and say whether it did."""


class Binding(Protocol):
    """What gives a mask its kernel."""

    def follow(self) -> None:
        """Catch up with a write to the mask, or with the layer's move to a device or dtype."""


class Loads(Protocol):
    """What decides whether a load changes the masks."""

    def takes(self, load: object, mask: "Mask", loaded: "Loaded") -> bool: ...

    def see_mask_alone(self, load: object, mask: "Mask", stored: Tensor, saved: Tensor) -> None: ...


class Loaded(NamedTuple):
    """What a state dict holds for one masked weight."""

    stored: Tensor
    """The parameter that it is loaded into."""
    values: Tensor
    mask: Tensor | None


class Owner(Protocol):
    """What a mask needs of the `MaskSet` that it belongs to."""

    #: Whether `state_dict()` has only the keys of a stock model, as it does under a callback.
    saves_plain: bool

    @property
    def loads(self) -> Loads: ...

    def stored_weights(self) -> Iterator[tuple["Mask", Tensor]]: ...

    def has_inner_hooks(self) -> bool: ...

    def note_plain_save(self) -> None: ...

    def note_replacement(self) -> None: ...


class Mask(Masking):
    """Zeroes the pruned entries of a weight and of its gradient.

    The `mask` buffer is bool, True where kept, and is only ever written in place, so that
    compiled graphs stay valid.
    """

    keeps_pruned_values = False
    #: Whether a write to the weight can make it non-zero where pruned, until the mask catches up.
    may_lag = False
    #: Whether a pass without gradients uses the kept entries just as they are stored.
    is_stored_where_kept = True

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("mask", torch.ones_like(weight, dtype=torch.bool))
        self.is_sharded = is_sharded(weight)
        self.is_tied = False
        self.holds_average = False
        """Whether the stored weight is an average over steps, whose pruned entries may return."""
        self.on_read: Callable[[Tensor], None] | None = None
        """Sees the stored weight at each read, for a check or a warning that waits until then."""
        self.editing = False
        self.owner: Owner | None = None
        self.capture: GradientCapture | None = None
        self.binding: Binding | None = None
        self.kernel: Kernel | None = None
        self.declined: str | None = None
        """Why the layer has no kernel, although a backend was asked for."""
        self.lifetime = math.inf
        """The steps between the updates around the present one, if they are few."""
        self.is_in_stock_layer = False
        """Other layers may ask for write access just to read, so watching for writes is in vain."""
        self.resting: RestingWeight | None = None
        self._guard: GradientGuard | None = None
        self._writes = 0
        self._has_trained = False
        self._zero: Tensor | None = None
        # The gate is a cached copy of the mask as numbers, with the buffer and the version that it
        # was made from. Only a mask with an owner keeps one: a write through `.data`, which is how
        # averaged copies are often updated, would leave it stale.
        self._gate: tuple[Tensor, Tensor, int] | None = None

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        self.note_own_buffer()

    def note_own_buffer(self) -> None:
        """Remember the mask buffer, to notice when `functional_call` puts another in its place."""
        self._own_buffer, self.resting = [own_buffers(self)["mask"]], None

    def note_conversion(self) -> None:
        """Keep the mask's values through `to_empty`, which gives its buffer arbitrary ones."""
        old, new = self._own_buffer[0], own_buffers(self)["mask"]
        if new is not old and not (new.is_meta or is_sharded(new) or is_sharded(old)):
            new.fill_(True) if old.is_meta else new.copy_(old)
        self.note_own_buffer()

    def forward(self, weight: Tensor) -> Tensor:
        # What FSDP2 gathers is made of shards that are zero where pruned.
        return weight if self.editing or self.is_sharded else self.effective(weight)

    def effective(self, weight: Tensor) -> Tensor:
        """Compute the weight that the forward pass uses from the stored one."""
        if self.capture is None:
            return self.select(weight)
        if self.captures(weight):
            # The guard sees the dense gradient and then masks it, outside any compiled graph.
            return straight_through(self.select(weight.detach()), weight)
        if weight.requires_grad and torch.is_grad_enabled() and not is_under_torch_func():
            # A graph serves every step, also the armed ones.
            is_missed = torch.compiler.is_compiling() or (self.capture.armed and not weight.is_leaf)
            if is_missed and not isinstance(weight, torch.nn.Parameter):
                _warn_of_stand_in()
        return self.select(weight)

    def captures(self, weight: Tensor) -> bool:
        """Whether `weight` may be sent its dense gradient, for the guard to record and then mask.

        A stand-in from `functional_call` has no guard. Unlike `guards`, this can be traced.
        """
        if not torch.compiler.is_compiling():
            return self.capture is not None and self.guards(weight)
        return self._guard is not None and weight is self._guard.captured

    def guard(self, parameter: Tensor) -> None:
        """Mask this parameter's gradient from now on, in place of any earlier one's."""
        if self.owner is None or self.guards(parameter) or parameter.is_inference():
            return
        self.stop_guarding()
        if is_sharded(parameter) and not self.is_sharded:
            return
        if not self.keeps_pruned_values:
            is_large = parameter.is_cpu and parameter.numel() >= _BEYOND_CACHE
            in_place = self._mask_in_place if is_large else None
            is_masked = None if self.kernel is None else self.kernel.has_masked
            self._guard = GradientGuard(
                parameter, self._masked_gradient, self.capture, self.mask, in_place, is_masked
            )
        elif self.capture is not None:
            self._guard = GradientGuard(parameter, lambda whole: whole, self.capture, self.mask)

    def use_kernel(self, kernel: Kernel | None, parameter: Tensor) -> None:
        """Have a kernel run the layer. The gradients that it makes need no masking."""
        self.kernel = kernel
        self.stop_guarding()
        self.guard(parameter)

    def update_kernel(self) -> None:
        if self.binding is not None:
            self.binding.follow()

    def kernel_obstacle(self) -> str | None:
        """Say why the weight of a pass that starts now may be non-zero where pruned, if it may."""
        if self.editing:
            return "st.editing has lifted its mask"
        if own_buffers(self)["mask"] is not self._own_buffer[0]:
            return "functional_call has replaced its mask"
        return None

    def needs_dense_gradient(self) -> bool:
        """Whether the gradient of the forward pass's weight is needed at pruned entries too."""
        return self.capture is not None and self.capture.armed

    def _masked_gradient(self, gradient: Tensor) -> Tensor:
        if not is_plain_backward(gradient) or (gate := self._resting_gate(gradient)) is None:
            return self.select(gradient)
        return gradient.view(gate.dtype).mul(gate).view(gradient.dtype)

    def _mask_in_place(self, gradient: Tensor) -> None:
        if (gate := self._resting_gate(gradient)) is None:
            self.zero_pruned(gradient)
        else:
            gradient.view(gate.dtype).mul_(gate)

    def _resting_gate(self, gradient: Tensor) -> Tensor | None:
        if not self._has_trained:
            self._has_trained, self.resting = True, None
        if gradient.is_cpu and self._gives_way(gradient):
            return None
        if (resting := self.resting) is not None and resting.version == version_of(resting.mask):
            return resting.gate
        return self.integer_gate(gradient) if gradient.is_cpu else None

    def guards(self, weight: Tensor) -> bool:
        """Whether this mask's gradient hook is on `weight`."""
        return self._guard is not None and not is_under_torch_func() and self._guard.covers(weight)

    def stop_guarding(self) -> None:
        if self._guard is not None:
            self._guard.remove()
        self._guard = self.resting = None

    def can_hand_out(self, stored: Tensor) -> bool:
        """Whether the forward pass may use the stored parameter itself, once it is zeroed."""
        mask = own_buffers(self)["mask"]
        if self.keeps_pruned_values or self.editing or mask is not self._own_buffer[0]:
            return False
        return self.guards(stored) and stored.shape == mask.shape

    def stored_for(self, values: Tensor) -> Tensor:
        """Invert `effective`: return what to store so that kept entries read as `values`.

        At pruned entries, `values` has what will be stored there, and the result is ignored.
        """
        return values

    def storing(self, values: Tensor, pruned: Tensor) -> Tensor:
        """Return a stored weight that reads as `values` where kept, and is `pruned` elsewhere."""
        wanted = torch.where(self.mask, values, pruned)
        return torch.where(self.mask, self.stored_for(wanted), wanted)

    def select(self, values: Tensor) -> Tensor:
        """Return `values` where the mask keeps them, and exactly 0 elsewhere."""
        if torch.compiler.is_compiling() or (gate := self._gate_for(values)) is None:
            zero = self._zero_for(values)
            return torch.where(self.mask, values, 0 if zero is None else zero)
        selected: Tensor = _gated(values, gate, 0)
        return selected

    def zero_pruned(self, values: Tensor) -> None:
        """Zero the pruned entries of `values` in place."""
        # `.data` leaves the version alone, so that a graph which saved the tensor can still run.
        values = local_part(values).data
        if values.is_cpu and (gate := self.integer_gate(values)) is not None:
            as_integers(values).mul_(gate)
        elif (zero := self._zero_for(values)) is not None:
            torch.where(self.mask, values, zero, out=values)
        else:
            values.masked_fill_(~local_part(self.mask), 0)

    def integer_gate(self, values: Tensor) -> Tensor | None:
        """Return the mask as integers as wide as `values`, or None if a cached one would not pay.

        Multiplying the bits of `values` by it zeroes the pruned ones, also where they are NaN. On
        the CPU, it is the mask itself until the weight has had a gradient.
        """
        integer = INTEGERS.get(values.dtype)
        if integer is None or self.owner is None or self.is_sharded or is_transforming():
            return None
        if values.is_cpu and not (self._has_trained or self.kernel):
            # Only training repays a gate's memory, which is as much again as the weight's.
            itself: Tensor = own_buffers(self)["mask"]
            return itself
        if values.is_cpu:
            return None if self._gives_way(values) else self._gate_of(integer)
        return self._gate_of(integer) if is_batchable(values) and values.numel() < _LARGE else None

    def write(self, mask: Tensor) -> None:
        # Through `.data`, so that a graph that awaits its backward pass sees the new mask.
        local_part(self.mask).data.copy_(local_part(placed_like(mask, self.mask)))
        self._writes, self.resting = self._writes + 1, None
        torch.clear_autocast_cache()  # It would go on handing out the weight under the old mask.
        if self._gate is not None:
            gate, source, _ = self._gate
            if source is self.mask:
                gate.data.copy_(self.mask)
        self.update_kernel()

    def note_load(self) -> None:
        """Bring what was cached of the mask up to date at once. A graph would not ask for that."""
        torch.clear_autocast_cache()
        self.note_own_buffer()
        if self._gate is not None:
            self._gate_of(self._gate[0].dtype)
        self.update_kernel()

    def shard_like(self, parameter: Tensor) -> None:
        """Follow a weight that FSDP2 has sharded since it was masked."""
        self.register_buffer("mask", placed_like(self.mask, parameter))
        self.is_sharded, self._gate = True, None
        if self.binding is not None:
            self.binding, self.kernel, self.declined = None, None, "FSDP2 has sharded it"

    def revision(self) -> tuple[int, int, int]:
        """Return a value that differs whenever the mask may have changed."""
        mask = own_buffers(self)["mask"]
        return id(mask), 0 if mask.is_inference() else version_of(mask), self._writes

    def _gate_for(self, values: Tensor) -> Tensor | None:
        """Return the mask in the dtype of `values`, for a weight that is computed in every pass."""
        is_wanted = self.keeps_pruned_values and values.is_cpu and self._may_cache(values)
        return self._gate_of(values.dtype) if is_wanted and not self._gives_way(values) else None

    def _gives_way(self, values: Tensor) -> bool:
        """Drop a large gate while the dense gradient is captured, which needs the memory."""
        if self.capture is None or not self.capture.armed or values.numel() < _LARGE:
            return False
        self._gate = self.resting = None
        return True

    def _gate_of(self, dtype: torch.dtype) -> Tensor | None:
        mask = own_buffers(self)["mask"]
        if self._gate is not None:
            gate, source, version = self._gate
            if source is mask and version == version_of(mask) and gate.dtype == dtype:
                return gate
            if source is mask and gate.dtype == dtype:  # In place, since a graph may be reading it.
                gate.data.copy_(mask)
                self._gate = (gate, mask, version_of(mask))
                return gate
        if mask.is_inference():
            return None
        with torch.inference_mode(False):
            fresh: Tensor = mask.to(dtype)
            self._gate = (fresh, mask, version_of(mask))
        return fresh

    def _zero_for(self, values: Tensor) -> Tensor | None:
        """Return a cached 0 on the accelerator, where `torch.where` would make one at each call."""
        if torch.compiler.is_compiling() or not (is_batchable(values) and self._may_cache(values)):
            return None
        zero = self._zero
        if zero is None or zero.dtype != values.dtype or zero.device != values.device:
            with torch.inference_mode(False):
                self._zero = own_buffers(self)["mask"].new_zeros((), dtype=values.dtype)
        return self._zero

    def _may_cache(self, values: Tensor) -> bool:
        is_ours = self.owner is not None and not self.is_sharded
        return is_ours and values.is_floating_point() and not is_transforming()

    def __getstate__(self) -> dict[str, Any]:
        """Leave the links to the Sparsifier and the caches out of a copy, which belongs to none."""
        links = ("owner", "capture", "binding", "kernel", "declined", "on_read")
        caches = ("resting", "_guard", "_gate", "_zero")
        return {**vars(self), **dict.fromkeys(links + caches), "editing": False}


after_conversions(Mask, Mask.note_conversion)
after_loads(Mask, Mask.note_load)
refuse_data_parallel(Mask, reject_data_parallel)


@while_tracing
def _warn_of_stand_in() -> bool:
    warn(
        "This method grows weights by their dense gradient, but a pass through functional_call on "
        "other weights gives only the masked one. If all passes are such, nothing grows. Use a "
        "method that grows at random, such as set."
    )
    return True


def mask_of(slot: Slot) -> Mask | None:
    return slot.mask if isinstance(slot.mask, Mask) else None


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def straight_through(value: Tensor, source: Tensor) -> Tensor:
    """Use `value` in the forward pass, and send its whole gradient to `source`.

    Args:
        value: The tensor to return. It gets no gradient.
        source: A tensor of the same shape, which gets the gradient as if it had been returned.

    Examples:
        >>> source = torch.tensor([0.25, 0.75], requires_grad=True)
        >>> rounded = st.parts.straight_through(source.detach().round(), source)
        >>> rounded.sum().backward()
        >>> rounded.tolist(), source.grad.tolist()
        ([0.0, 1.0], [1.0, 1.0])
    """
    if is_under_torch_func():  # Its transforms take only PyTorch's own operations.
        return value.detach() + (source - source.detach())
    result: Tensor = _StraightThrough.apply(value, source)
    return result
