"""What a backend is given, and what it gives back: a masked layer, and a kernel that runs it."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import (
    function_modes,
    is_intercepted,
    is_under_forward_ad,
    is_under_torch_func,
    while_tracing,
)
from sparsetrain.base.torch_internals.modules import own_parameters
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.stepping.hooks import Step

INTERCEPTED = "a tracer, a transform or a mode must see PyTorch's own operations"
#: How well a pass stands for what a layer runs on. The report shows the latest of the best kind.
ASIDE, EVALUATION, TRAINING = range(3)


@dataclass(frozen=True, eq=False)
class MaskedLayer:
    """A layer that is offered to a backend. Its weight is untied, and its `forward` is stock.

    Examples:
        >>> def bind(layer):
        ...     return f"{layer.name} keeps only {int(layer.mask.sum())} weights"
        >>> st.register_backend("choosy", bind)
        >>> method = st.methods.magnitude(0.5)
        >>> sparsifier = st.sparsify(nn.Linear(4, 1), None, method, backend="choosy")
        >>> sparsifier.report().layers[0].reason
        'weight keeps only 2 weights'
    """

    name: str
    """The weight's plain name."""
    module: Any
    stock_class: type
    """`nn.Linear`, `nn.Conv2d` or transformers' `Conv1D`."""
    parametrization: Mask
    pattern: Pattern
    """The method's pattern. `set_masks` and loads may bring masks that do not follow it."""
    model: nn.Module
    is_automatic: bool
    """Whether the backend was chosen by `auto`, and so should decline wherever it is not faster."""

    @property
    def mask(self) -> Tensor:
        """The bool mask, True where kept. It is written in place."""
        return self.parametrization.mask

    @property
    def stored(self) -> Tensor:
        """The stored parameter. Unlike `module.weight`, it may be non-zero where it is pruned."""
        stored: Tensor = own_parameters(self.module)["weight"]
        return stored

    @property
    def is_transposed(self) -> bool:
        """Whether the weight and the mask are stored as (inputs, outputs), as in `Conv1D`."""
        return self.stock_class not in (nn.Linear, nn.Conv2d)

    def needs_dense_gradient(self) -> bool:
        """Whether a pass that starts now must give the weight's gradient at pruned entries too."""
        return torch.is_grad_enabled() and self.parametrization.needs_dense_gradient()


class Outcome:
    """Why a layer ran dense, or None if it ran on its kernel."""

    def __init__(self) -> None:
        self.reason: str | None = "its forward method has not been called"
        self.rank, self.key = ASIDE, f"outcome {next(_numbers)}"
        _outcomes[self.key] = self

    def note(self, reason: str | None, rank: int) -> None:
        if rank >= self.rank:
            self.reason, self.rank = reason, rank


#: Traced code finds an outcome by its key, since `while_tracing` takes only constants.
_outcomes: WeakValueDictionary[str, Outcome] = WeakValueDictionary()
_numbers = itertools.count()


class Kernel:
    """What runs one masked layer. A subclass implements `forward`, and any index in `refresh`.

    Args:
        layer: The layer that the backend was offered.

    Examples:
        >>> class KeptRows(st.parts.Kernel):
        ...     def refresh(self):
        ...         self.rows = self.layer.mask.any(1).nonzero().flatten()
        ...
        ...     def forward(self, inputs, weight, bias):
        ...         outputs = bias.expand(*inputs.shape[:-1], -1)
        ...         return outputs.index_add(-1, self.rows, inputs @ weight[self.rows].T)
        >>> st.register_backend("kept_rows", KeptRows)
        >>> model, inputs = nn.Linear(4, 8), torch.randn(3, 4)
        >>> sparsifier = st.sparsify(model, None, st.methods.magnitude(0.9), backend="kept_rows")
        >>> torch.allclose(model(inputs), st.bake(model)(inputs), atol=1e-6)
        True
        >>> sparsifier.report().layers[0].backend
        'kept_rows'
    """

    gives_dense_gradient = False
    """Whether `forward` gives the weight's gradient at pruned entries too, whenever
    `layer.needs_dense_gradient()`. Otherwise such passes run dense."""
    applies_mask = False
    """Whether `forward` ignores the weight's pruned entries, which then need no zeroing first."""
    shares_graphs = False
    """Whether a graph that was compiled with one such kernel serves another on a layer of the same
    shape. The runner then compiles once for all stages."""

    def __init__(self, layer: MaskedLayer) -> None:
        self.layer = layer
        self.outcome = self.traced = Outcome()
        """What passes ran on, and what compiled ones do. Kernels that share graphs share that."""
        #: The backend's name, and the revision of the mask that `refresh` last saw.
        self.backend = ""
        self._refreshed_at: object = None

    def refresh(self) -> None:
        """Bring any index up to date. It is called before the first pass and whenever masks change.

        A compiled graph may need compiling again unless you write to the same tensors each time.
        """

    def follow_capture(self, is_armed: bool) -> None:
        """Called with True before a step that needs the dense gradient, and with False after it."""

    def kind_of_pass(self) -> Hashable:
        """Return a value that changes whenever a replayed graph of `forward` would be stale.

        By default that is after each `refresh`. A kernel that writes its index in place can return
        a constant, so that one graph serves all its masks.
        """
        return self._refreshed_at

    def obstacle(self, inputs: Tensor) -> str | None:
        """Say why this call should run dense, or return None if `forward` should take it."""
        return None

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Compute the layer's output, differentiably. `weight` is zero where it is pruned."""
        raise NotImplementedError(f"{type(self).__name__} must implement forward.")

    def run(self, inputs: Tensor) -> Tensor | None:
        """Return the layer's output, or None if it should run dense, and note which it was."""
        layer, mask = self.layer, self.layer.parametrization
        if is_pass_intercepted():
            self.note(INTERCEPTED, ASIDE)
            return None
        reason = mask.kernel_obstacle()
        if reason is None and mask.may_lag:
            reason = "its weight may be non-zero outside its mask until the next step"
        if reason is None and not self.gives_dense_gradient and layer.needs_dense_gradient():
            reason = "the pass needs the dense gradient, which this backend does not give"
        if reason is None:
            if not torch.compiler.is_compiling() and self._refreshed_at != mask.revision():
                self.follow_mask()  # Someone else has written to the buffer.
            reason = self.obstacle(inputs)
        self.note(reason, TRAINING if torch.is_grad_enabled() else EVALUATION)
        if reason is not None:
            return None
        weight = layer.stored
        # A stand-in from `functional_call` has no hook that would mask its gradient.
        if torch.compiler.is_compiling():
            is_guarded = mask.capture is None or mask.captures(weight)
        else:
            is_guarded = mask.guards(weight)
        if mask.keeps_pruned_values or not (self.applies_mask and is_guarded):
            weight = layer.module.weight
        elif mask.on_read is not None and not torch.compiler.is_compiling():
            mask.on_read(weight)
        return self.forward(inputs, weight, layer.module.bias)

    def follow_mask(self) -> None:
        # A later training pass may save what `refresh` makes, so it must be no inference tensor.
        with torch.inference_mode(False), torch.no_grad():
            self.refresh()
        self._refreshed_at = self.layer.parametrization.revision()

    def note(self, reason: str | None, rank: int) -> None:
        """Record why a pass ran dense, or None if it did not."""
        if torch.compiler.is_compiling():
            _note_traced(self.traced.key, reason, rank)
        else:
            self.outcome.note(reason, rank)

    def reason(self) -> str | None:
        return (self.traced if self.traced.rank > self.outcome.rank else self.outcome).reason

    def choice(self) -> str:
        return "sparse" if self.reason() is None else "dense"

    def has_masked(self, gradient: Tensor) -> bool:
        return False

    def update(self, step: Step, weight: Tensor) -> bool:
        return False


Backend = Callable[[MaskedLayer], Kernel | str]
"""Binds a layer to a kernel, or says why it declines."""


@while_tracing
def _note_traced(key: str, reason: str | None, rank: int) -> bool:
    """As a side effect of the graph, this would be refused inside activation checkpointing."""
    _outcomes[key].note(reason, rank)
    return True


@while_tracing
def _is_exporting() -> bool:
    return bool(getattr(torch.compiler, "is_exporting", bool)())


def is_pass_intercepted() -> bool:
    """Whether something is at work that must see PyTorch's own operations."""
    if torch.compiler.is_compiling():
        return _is_exporting() or is_under_torch_func() or bool(function_modes())
    return is_intercepted() or is_under_forward_ad() or bool(function_modes())
