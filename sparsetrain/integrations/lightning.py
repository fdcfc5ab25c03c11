"""Pruning and freezing under Lightning's Trainer. Needs the `lightning` extra."""

import math
from typing import Any

import torch

from sparsetrain.errors import UsageError, advice_for_extra
from sparsetrain.integrations.callback import BaseCallback
from sparsetrain.sparsity.engine.options import Framework

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
except ModuleNotFoundError as error:
    advice = advice_for_extra("lightning", "lightning", "This callback", error)
    raise ModuleNotFoundError(advice, name=error.name) from None

_AVERAGING = ("WeightAveraging", "StochasticWeightAveraging")


class SparsityCallback(BaseCallback, Callback):
    """Prune or freeze a LightningModule while Lightning's Trainer fits it.

    Tensors go by their names in the LightningModule. The masks are made when training starts, and
    the callback's `sparsifier` and `freezer` are set then. It logs `sparsity` and
    `masked_sparsity`. The Trainer's ordinary checkpoints have a stock model's keys and hold the
    masks in the optimizer's state, so a run resumes from them.

    A `ModelCheckpoint` with a `monitor` chooses its best among the checkpoints at the latest
    sparsity, and `EarlyStopping` starts to count afresh whenever the sparsity changes.

    Args:
        method: The method to prune by, if any.
        frozen: The entries to hold still, as for `st.freeze`, if any.
        **options: The keywords of `st.sparsify`. The run's length and the GradScaler are taken from
            the Trainer unless you give them.

    Raises:
        UsageError: If there is neither a method nor `frozen`, or an option is unknown or needs a
            method.

    Examples:
        >>> from sparsetrain.integrations.lightning import SparsityCallback
        >>> callback = SparsityCallback(st.methods.gmp(0.9), exclude="last")

        Then pass it to the Trainer.

        ```python
        lightning.Trainer(max_epochs=2, callbacks=[callback]).fit(module, loader)
        ```
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        kinds = [
            kind.__name__
            for callback in vars(trainer)["callbacks"]
            for kind in type(callback).__mro__
        ]
        if self._method is not None and (averaging := set(kinds) & set(_AVERAGING)):
            raise UsageError(
                f"{averaging.pop()} copies the model before it is masked, so its average would be "
                "dense. Make a torch.optim.swa_utils.AveragedModel in on_train_start instead."
            )
        total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
        steps_per_epoch = None
        if batches < math.inf:  # A stream has no length.
            steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._start(
            trainer.strategy.model or pl_module,
            trainer.optimizers,
            Framework(schedulers, is_resuming=trainer.global_step > 0),
            total_steps=int(total) if 0 < total < math.inf else None,
            steps_per_epoch=steps_per_epoch,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if sparsities := self._sparsities():
            pl_module.log_dict(sparsities, on_step=True, on_epoch=False, batch_size=1)
        if self._has_outdated_scores():
            for callback in vars(trainer)["callbacks"]:
                _forget_best_score(callback)


def _forget_best_score(callback: Callback) -> None:
    if not isinstance(callback, EarlyStopping | ModelCheckpoint) or callback.monitor is None:
        return
    worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
    if isinstance(callback, EarlyStopping):
        callback.best_score, callback.wait_count = worst, 0
    else:
        # The earlier checkpoints stay listed, so that Lightning replaces them as it finds better.
        callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
        callback.best_model_path, callback.best_model_score = "", None
