"""The keyword arguments of `sparsify`, and what a framework's callback adds to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.amp.grad_scaler import GradScaler

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.backends.registry import MASKED, check_backend
from sparsetrain.sparsity.layers.targets import Globs
from sparsetrain.sparsity.parts.network import Loss


@dataclass(frozen=True)
class Options:
    """The options of one call of `sparsify`, whose docstring explains each of them."""

    total_steps: int | None = None
    steps_per_epoch: int | None = None
    include: Globs | None = None
    exclude: Globs = ()
    seed: int | None = None
    scaler: GradScaler | None = None
    loss: Loss | None = None
    example: Any = None
    backend: str = MASKED
    process_group: Any = None
    calibration: Any = None
    calibration_device: Any = None
    training_examples: int | None = None

    def __post_init__(self) -> None:
        check_backend(self.backend)
        for name, count, least in (
            ("total_steps", self.total_steps, 0),
            ("steps_per_epoch", self.steps_per_epoch, 1),
            ("training_examples", self.training_examples, 1),
        ):
            if count is not None and not _is_whole(count, least):
                raise UsageError(
                    f"{name} must be a whole number of at least {least}, not {count!r}."
                )
        if self.calibration_device is not None and self.calibration is None:
            raise UsageError("calibration_device= does nothing without calibration=.")
        if self.loss is not None and not callable(self.loss):
            raise UsageError(
                f"loss must be a function that takes the model, not {type(self.loss).__name__}."
            )
        if self.scaler is not None and not hasattr(self.scaler, "get_scale"):
            raise UsageError(f"scaler must be a GradScaler, not {type(self.scaler).__name__}.")


def _is_whole(count: Any, least: int) -> bool:
    try:
        return not isinstance(count, bool) and bool(count >= least and count == int(count))
    except (TypeError, OverflowError):
        return False


@dataclass(frozen=True)
class Framework:
    """What a callback knows of the framework that it runs in."""

    lr_schedulers: Sequence[Any]
    is_resuming: bool
    epoch_ends: tuple[int, ...] = ()
    """As in a `Timeline`."""
    inherited: dict[str, Any] | None = None
    """The packed state of an earlier callback's Sparsifier on this model, to go on from."""
