"""Masking a stored parameter's gradient, and recording the dense one when a method needs it."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import graphs, ranks
from sparsetrain.base.torch_internals.tensors import (
    hook_token,
    hooks_after_accumulation,
    is_bound_for_grad,
    is_plain_backward,
    local_part,
    reconnect_hooks,
    version_of,
)
from sparsetrain.sparsity.layers.sharding import is_sharded, wait_for_offloaded


@contextmanager
def accepting_hooks(parameter: Tensor) -> Iterator[None]:
    """Inside the block, hooks can be put on a parameter even if it needs no gradient yet."""
    required = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        reconnect_hooks(parameter)
        yield
    finally:
        parameter.requires_grad_(required)


class GradientCapture:
    """While armed, sums a parameter's unmasked gradient.

    The sum lives as long as `.grad` does: it covers every micro-batch, and `zero_grad` starts it
    afresh, which also discards the gradient of a step that a GradScaler skipped.
    """

    def __init__(self) -> None:
        self.armed = False
        self.is_wanted_later: Callable[[], bool] = bool
        """Says whether a later step may be armed, which a graph made now would not know of."""
        self.was_skipped = False
        """Whether someone's graph has recorded a backward pass, whose replays skip the hooks."""
        self.is_stuck_in_graph = False
        """Whether that graph also adds the gradient to `.grad`, so that no hook will see it."""
        self.scale = 1.0
        self.total: Tensor | None = None
        self._arriving: Tensor | None = None
        #: How the latest micro-batch left `.grad`: the tensor, its version, and whether any entry
        #: was non-zero. From these, `_was_cleared` can tell if `zero_grad` has run since.
        self._left: tuple[weakref.ref[Tensor], int, Tensor] | None = None

    def take(self) -> Tensor | None:
        total, self.total, self._arriving = self.total, None, None
        return total

    def is_in_foreign_graph(self, tensor: Tensor) -> bool:
        return not tensor.is_cpu and graphs.is_capturing(tensor.device) and self.is_wanted_later()

    def before_accumulation(self, gradient: Tensor, so_far: Tensor | None) -> None:
        if self.armed and self.scale != 0:
            if self.total is not None and self._was_cleared(so_far):
                self.total = None
            self._arriving = gradient.detach().float() * self.scale

    def after_accumulation(self, parameter: Tensor) -> None:
        self.is_stuck_in_graph |= self.is_in_foreign_graph(parameter)
        accumulated = parameter.grad
        # torch.autograd.grad fires the first hook but not this one, and so adds nothing.
        if self._arriving is not None and self.scale != 0 and accumulated is not None:
            self.total = self._arriving if self.total is None else self.total + self._arriving
            self._left = weakref.ref(accumulated), version_of(accumulated), accumulated.any()
        self._arriving = None

    def see_shard(self, accumulated: Tensor, mask: Tensor) -> None:
        """Update the sum from a shard's `.grad`, which is all that FSDP2 lets a hook see.

        Its kept entries hold the sum over all micro-batches. Its pruned entries are zeroed after
        each, and so hold only the latest, to which the earlier total is added here.
        """
        if not self.armed or self.scale == 0:
            return
        latest = accumulated.detach().to(torch.float32, copy=True)
        if self.total is not None and self._left is not None and self._left[0]() is accumulated:
            earlier = local_part(self.total)
            # What is not finite is from a step that was skipped.
            local_part(latest).add_(earlier.masked_fill(local_part(mask), 0).nan_to_num(0, 0, 0))
        self.total, self._left = latest, (weakref.ref(accumulated), 0, mask)

    def _was_cleared(self, so_far: Tensor | None) -> bool:
        """Whether `zero_grad` has run since the latest micro-batch, so that the sum is stale.

        A `.grad` of zeros does not prove that, since a gradient can be zero on every kept entry.
        """
        if so_far is None or self._left is None or self.total is None:
            return True
        tensor, version, had_values = self._left
        if (tensor() is so_far and version == version_of(so_far)) or so_far.any():
            return False
        # DDP writes to `.grad` too, so with several ranks a write over zeros proves nothing.
        return bool(had_values) or ranks.world_size() == 1 or not self.total.isfinite().all()


class GradientGuard:
    """The hooks that mask one stored parameter's gradient, and show it to a capture first."""

    #: PyTorch warns when it pickles a tensor with hooks, unless they say that they know.
    __torch_unserializable__ = True

    def __init__(
        self,
        parameter: Tensor,
        select: Callable[[Tensor], Tensor],
        capture: GradientCapture | None,
        mask: Tensor,
        zero_pruned: Callable[[Tensor], None] | None = None,
        is_masked: Callable[[Tensor], bool] | None = None,
    ) -> None:
        """With `zero_pruned`, `.grad` is masked in place where that is safe, which saves a copy.

        A gradient that `is_masked` is left as it is.
        """
        self._is_masked = is_masked
        self._select, self._capture, self._zero_pruned = select, capture, zero_pruned
        self._owed: list[Callable[[Tensor], None]] = []
        # The parameter is held only for a capture, since that keeps an offloaded weight in memory.
        self.captured = None if capture is None else parameter
        # The garbage collector cannot see into the hooks that run after accumulation. So those
        # must not refer to this guard, which leads back to the model.
        after_accumulation: Any = parameter.register_post_accumulate_grad_hook
        with accepting_hooks(parameter):
            if is_sharded(parameter):  # FSDP2 fires only this kind of hook on a shard.
                self._handles = [after_accumulation(partial(_on_shard, capture, mask))]
            else:
                self._handles = [parameter.register_hook(self)]
                if zero_pruned is not None:
                    self._handles.append(after_accumulation(partial(_pay, self._owed)))
                if capture is not None:
                    self._handles.append(after_accumulation(capture.after_accumulation))
        self._hooks, self._address = hook_token(parameter)
        self._later_hooks = hooks_after_accumulation(parameter)

    @staticmethod
    def is_on(parameter: Tensor) -> bool:
        hooks = hook_token(parameter)[0]
        return any(isinstance(hook, GradientGuard) for hook in (hooks or {}).values())

    def covers(self, tensor: Tensor) -> bool:
        """Whether the hooks are on `tensor`. They are not on a stand-in from `functional_call`."""
        hooks, address = hook_token(tensor)
        return hooks is self._hooks and address == self._address

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        if self._capture is not None and self.captured is not None:
            if self._capture.is_in_foreign_graph(gradient):
                # make_graphed_callables hands the graph's gradient to autograd again at each
                # replay, and this hook sees and masks it then. Any other graph is refused.
                self._capture.was_skipped = True
                return gradient
            self._capture.before_accumulation(gradient, self.captured.grad)
        if self._is_masked is not None and self._is_masked(gradient):
            return gradient
        if self._zero_pruned is not None and self._is_unseen(gradient):
            self._owed[:] = [self._zero_pruned]
            return None
        return self._select(gradient)

    def _is_unseen(self, gradient: Tensor) -> bool:
        """Whether nobody else would see the gradient before it is masked in `.grad`."""
        is_alone = len(self._hooks) + len(self._later_hooks) == len(self._handles)
        is_plain = is_alone and gradient.is_cpu and is_plain_backward(gradient)
        return is_plain and is_bound_for_grad(gradient)


def _pay(owed: list[Callable[[Tensor], None]], parameter: Tensor) -> None:
    if owed and parameter.grad is not None:
        owed.pop()(parameter.grad)


def _on_shard(capture: GradientCapture | None, mask: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None:
        wait_for_offloaded(parameter.grad)
        if capture is not None:
            capture.see_shard(parameter.grad, mask)
        local_part(parameter.grad).masked_fill_(~local_part(mask), 0)
