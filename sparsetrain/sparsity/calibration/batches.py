"""The calibration batches, and running one of them through a model."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.calibration.padding import Placement, Tokens
from sparsetrain.sparsity.calibration.undoing import Undo
from sparsetrain.sparsity.layers.examples import run_example, tensors_in


@dataclass(frozen=True)
class Calibration:
    """The calibration batches, with the options for running them."""

    batches: Sequence[Any]
    """Inputs of the model, or functions that call the model that they are given."""
    undo: Undo = field(default_factory=Undo)
    is_quiet: bool = False
    is_rehearsal: bool = False
    """Whether only to check the setup, with one pass and no pruning."""
    how_to_shrink: str = "Give calibration= smaller batches, or fewer"
    """What to advise if memory runs out, in the words of whoever chose the batches."""
    device: str | torch.device | None = None
    """Where to run one block at a time. By default, the model runs where it is."""

    @classmethod
    def of(cls, given: Any, device: str | torch.device | None = None) -> "Calibration":
        if isinstance(given, Calibration):
            return given if device is None else replace(given, device=device)
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise UsageError(
                f"calibration= must hold batches, and {type(given).__name__} does not."
            )
        batches = [given] if isinstance(given, Tensor | Mapping) else list(given)
        if not batches:
            raise UsageError("calibration= is empty. If it is a generator, it may be used up.")
        return cls(batches, device=device)


class _PassEnded(Exception):
    pass


def end_pass(*_: object) -> NoReturn:
    """Stop the running batch. It serves as a hook."""
    raise _PassEnded


@dataclass(frozen=True)
class Batch:
    """One of the calibration batches, or one of its examples without the padding."""

    number: int
    given: Any
    placement: Placement = field(default_factory=Placement)
    example: int | None = None

    def run(self, model: nn.Module, see: Callable[[Tokens], Any]) -> None:
        """Call the model. `see` gets each call's tokens, and may return other arguments."""
        if not callable(self.given) and not any(t.numel() for t in tensors_in(self.given)):
            raise UsageError(f"Calibration batch {self.number} is empty, or holds no tensor.")

        def prepare(_model: nn.Module, args: Any, kwargs: Any) -> Any:
            if self.example is not None:
                args, kwargs = Tokens(model, args, kwargs).alone(self.example)
            # A cache for generation would hold the keys and values of every block.
            if "use_cache" in list(inspect.signature(model.forward).parameters)[len(args) :]:
                kwargs = {"use_cache": False, **kwargs}
            return see(Tokens(model, args, kwargs)) or (args, kwargs)

        try:
            with ExitStack() as stack, suppress(_PassEnded):
                stack.enter_context(model.register_forward_pre_hook(prepare, with_kwargs=True))
                if self.example is not None:  # The caller expects the output of a whole batch.
                    stack.enter_context(model.register_forward_hook(end_pass))
                if callable(self.given):
                    self.given(model)
                else:
                    run_example(model, self.given)
        except Exception as error:  # It is the user's model on the user's data.
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
            raise UsageError(self._refusal(error)) from None

    def _refusal(self, error: Exception) -> str:
        if self.example is None:
            return (
                f"The model cannot take calibration batch {self.number}: {described(error)}. A "
                "batch is a tensor, a tuple of arguments or a mapping of keywords, without the "
                "labels."
            )
        return (
            f"To leave padding out of the inputs of {self.placement.unplaced}, each example of "
            f"calibration batch {self.number} runs alone, and the model cannot take that: "
            f"{described(error)}. Give batches without padding, or exclude the layer."
        )
