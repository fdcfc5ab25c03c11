"""Pruning and freezing under transformers' Trainer. Needs the `transformers` extra."""

import math
import traceback
from typing import Any

from sparsetrain.errors import UsageError, advice_for_extra, warn
from sparsetrain.integrations.callback import BaseCallback
from sparsetrain.sparsity.engine.options import Framework
from sparsetrain.sparsity.sparsifier import engine_of

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    advice = advice_for_extra("transformers", "transformers", "This callback", error)
    raise ModuleNotFoundError(advice, name=error.name) from None


class SparsityCallback(BaseCallback, TrainerCallback):
    """Prune or freeze a model while the Trainer of transformers trains it.

    The masks are made when training starts, and the callback's `sparsifier` and `freezer` are set
    then. It logs `sparsity` and `masked_sparsity`. The Trainer's ordinary checkpoints have a stock
    model's keys and hold the masks in the optimizer's state, so a run resumes from them.

    Under `metric_for_best_model`, the best checkpoint is chosen among those at the sparsity that
    the schedule ends on, and early stopping starts to count afresh whenever the sparsity changes.

    Args:
        method: The method to prune by, if any.
        frozen: The entries to hold still, as for `st.freeze`, if any.
        **options: The keywords of `st.sparsify`. The run's length and the GradScaler are taken from
            the Trainer unless you give them.

    Raises:
        UsageError: If there is neither a method nor `frozen`, or an option is unknown or needs a
            method.

    Examples:
        >>> from sparsetrain.integrations.transformers import SparsityCallback
        >>> callback = SparsityCallback(st.methods.gmp(0.9), exclude="last")

        Then pass it to the Trainer.

        ```python
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        ```
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, loader = _calling_trainer(), kwargs["train_dataloader"]
        try:
            steps_per_epoch = math.ceil(len(loader) / args.gradient_accumulation_steps)
        except TypeError:  # The data is a stream.
            steps_per_epoch = None
        self._start(
            trainer.model_wrapped,
            [kwargs["optimizer"]],
            Framework([kwargs["lr_scheduler"]], is_resuming=state.global_step > 0),
            total_steps=state.max_steps,
            steps_per_epoch=steps_per_epoch,
        )
        # Loggers are callbacks too, and see only what those before them have added to the logs.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.metric_for_best_model is not None and self._has_outdated_scores():
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["logs"].update(self._sparsities())
        if state.log_history:
            state.log_history[-1].update(self._sparsities())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.sparsifier is None:
            return
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            engine_of(self.sparsifier).mask_set.take_loaded()
        sparsity = self._sparsities()["sparsity"]
        if args.load_best_model_at_end and sparsity < self._trained_to - 1e-3:
            warn(
                f"The best checkpoint, which is now loaded, is {sparsity:.1%} sparse. Training "
                f"reached {self._trained_to:.1%}."
            )


def _calling_trainer() -> Trainer:
    """Find the Trainer on the call stack.

    A callback is not handed its Trainer, which alone has the wrapped model and the loggers.
    """
    for frame, _ in traceback.walk_stack(None):
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer
    raise UsageError("SparsityCallback works inside Trainer.train(). Elsewhere, use st.sparsify.")
