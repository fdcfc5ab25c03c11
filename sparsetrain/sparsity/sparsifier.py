"""The one line that makes a model sparse, and the handle that it returns."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from sparsetrain import ranks
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.attachment import Framework
from sparsetrain.sparsity.calibration.passes import Calibration
from sparsetrain.sparsity.first_masks import set_up
from sparsetrain.sparsity.inspection.layer_report import Report
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.mask_engine import MaskEngine
from sparsetrain.sparsity.mask_updates import MaskUpdate
from sparsetrain.sparsity.options import Options
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Loss
from sparsetrain.sparsity.stepping.wrappers import Optimizers

#: The first release showed these on Sparsifier without meaning to. Programs may still use them.
_RELEASED_INTERNALS = (
    *("tensors", "targets", "revision", "rewound_afterwards", "priority", "edits_gradients"),
    *("begin", "edit_gradients", "restrict_gradients", "update_early", "project", "finish"),
)


class Sparsifier:
    """Made by `sparsify`. With several ranks, all of them must make the same calls."""

    def __init__(self, engine: MaskEngine) -> None:
        self._engine = engine

    @property
    def step(self) -> int:
        """The number of optimizer steps that have been applied."""
        return self._engine.step

    @step.setter
    def step(self, step: int) -> None:
        self._engine.scheduling.step = step

    @property
    def last_update(self) -> MaskUpdate | None:
        """When the masks were last updated, and how many weights that pruned and grew."""
        return self._engine.last_update

    @property
    def masks(self) -> Masks:
        """Copies of the masks by plain name, True where kept."""
        return self._engine.mask_set.copies()

    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        """Replace the masks of the named tensors, at once. Revived entries start from zero."""
        self._engine.set_masks(masks)

    def attach(self, optimizer: Optimizers) -> None:
        """Leave the present optimizers and follow these. The clock runs on."""
        self._engine.attach(optimizer)

    def remove(self) -> None:
        """Leave a stock model with the same parameter objects, zero where they were pruned."""
        self._engine.remove()

    def report(self, example: Any = None) -> Report:
        """Kept counts by layer. With an example, here or in `sparsify`, FLOPs and connectivity."""
        return self._engine.report(example)

    def state_dict(self) -> dict[str, Any]:
        """With the model's and the optimizer's state, all that an exact resume needs."""
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the clock, the masks and the schedulers' state from a `state_dict()`."""
        self._engine.load_state_dict(state)

    if not TYPE_CHECKING:  # A type checker would otherwise accept any misspelt name.

        def __getattr__(self, name):
            if name in _RELEASED_INTERNALS:
                return getattr(self._engine, name)
            raise AttributeError(f"'Sparsifier' object has no attribute {name!r}")


def engine_of(sparsifier: Sparsifier) -> MaskEngine:
    """For sparsetrain's own code, which needs more than users may call."""
    return sparsifier._engine  # noqa: SLF001


def sparsify(
    model: nn.Module,
    optimizer: Optimizers,
    method: Method,
    *,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    include: Globs | None = None,
    exclude: Globs = (),
    seed: int | None = None,
    scaler: GradScaler | None = None,
    loss: Loss | None = None,
    example: Any = None,
    backend: str = "masked",
    process_group: Any = None,
    calibration: Any = None,
    training_examples: int | None = None,
) -> Sparsifier:
    """Mask `model` by `method`, and keep it so through every step of `optimizer`.

    Args:
        optimizer: One, several or None. It may be wrapped, as Accelerate, Lightning, Lookahead or
            SAM wrap one.
        total_steps: The run's length, for schedules given as shares of it.
        steps_per_epoch: For schedules given in epochs.
        include: Globs of the tensors to mask. By default, all conv and linear weights.
        exclude: Globs of tensors to leave dense. `"first"` and `"last"` name those layers.
        seed: For random masks. By default, rank 0's `torch.initial_seed()`.
        scaler: Your GradScaler, so that captured gradients are unscaled.
        loss: `loss(model)` gives a scalar to score by, for SNIP and GraSP. For OBD it gives one
            for each example.
        example: An input batch, a tuple of arguments or a mapping of keywords, for SynFlow,
            channel pruning, FLOPs and finding the output layer.
        backend: `"sparse"` runs each layer on the sparse CPU kernels where they win.
        process_group: The ranks that train this model together. By default, all of them.
        calibration: Batches of the model's inputs, each in a form that `example` takes, for Wanda,
            SparseGPT and the `owl` budget.
        training_examples: The size of the training set, for variational dropout.
    """
    options = Options(
        total_steps=total_steps,
        steps_per_epoch=steps_per_epoch,
        include=include,
        exclude=exclude,
        seed=seed,
        scaler=scaler,
        loss=loss,
        example=example,
        backend=backend,
        process_group=process_group,
        calibration=calibration,
        training_examples=training_examples,
    )
    return Sparsifier(start_engine(model, optimizer, method, options))


def check_is_method(method: object) -> None:
    if not isinstance(method, Method):
        raise UsageError(f"method must be a Method, such as st.methods.rigl(0.9), not {method!r}.")


def start_engine(
    model: nn.Module,
    optimizer: Optimizers,
    method: Method,
    options: Options,
    framework: Framework | None = None,
) -> MaskEngine:
    check_is_method(method)
    calibration = None if options.calibration is None else Calibration.of(options.calibration)
    options = replace(options, calibration=None)  # The engine would keep the batches in memory.
    # Calibrated pruning changes each block before it goes on to the next.
    undoing = nullcontext() if calibration is None else calibration.undo.on_error()
    with ranks.using(options.process_group), torch.no_grad(), undoing:
        setup = set_up(
            model,
            method,
            timeline=Timeline(options.total_steps, options.steps_per_epoch),
            include=options.include,
            exclude=options.exclude,
            seed=ranks.from_main(torch.initial_seed()) if options.seed is None else options.seed,
            loss=options.loss,
            example=options.example,
            calibration=calibration,
            training_examples=options.training_examples,
        )
        if options.backend == "sparse" and setup.network.is_sharded:
            raise UsageError('The sparse kernels do not run under FSDP2. Use backend="masked".')
        engine = MaskEngine(model, optimizer, method, setup, options, framework)
    layers = [layer for tensor in engine.targets.values() if (layer := tensor.plain_layer())]
    if options.backend == "sparse" and layers:
        from sparsetrain.sparsity import sparse_backend  # Loads Numba.

        sparse_backend.enable(setup.network.model, layers)
    return engine
