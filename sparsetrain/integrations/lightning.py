"""Pruning and freezing under Lightning's Trainer. Needs the `lightning` extra."""

import math
from dataclasses import replace
from typing import Any

import torch

from sparsetrain.errors import advice_for_extra
from sparsetrain.integrations.callback import BaseCallback, engines_on, withdraw_added
from sparsetrain.sparsity.engine.options import Framework
from sparsetrain.sparsity.stepping.wrappers import as_optimizers

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import BaseFinetuning, EarlyStopping, ModelCheckpoint
except ModuleNotFoundError as error:
    advice = advice_for_extra("lightning", "lightning", "This callback", error)
    raise ModuleNotFoundError(advice, name=error.name) from None

from sparsetrain.integrations.lightning_averages import AverageKeeper, add_keepers
from sparsetrain.integrations.lightning_progress import Pace, callbacks_of, last_epoch, timer_of

#: The length of a run that only `max_time` limits, until its first step shows its pace.
_LONG_RUN = 1_000_000


class SparsityCallback(BaseCallback, Callback):
    """Prune or freeze a LightningModule while Lightning's Trainer fits it.

    Tensors go by their names in the LightningModule. The masks are made when training starts, and
    the callback's `sparsifier` and `freezer` are set then. It logs `sparsity` and
    `masked_sparsity`. The Trainer's ordinary checkpoints have a stock model's keys and hold the
    masks in the optimizer's state, so a run resumes from them.

    A `ModelCheckpoint` with a `monitor` chooses its best among the checkpoints at the latest
    sparsity, and `EarlyStopping` starts to count afresh whenever the sparsity changes. Under a
    method that learns its sparsity, such as `str`, all checkpoints compete. One that Lightning
    loads by `ckpt_path=` comes with its own masks. The averages of `WeightAveraging`,
    `EMAWeightAveraging` and `StochasticWeightAveraging` have the model's masks and frozen values.

    The schedule is fitted again whenever the run's length changes, unless you give `total_steps` or
    `steps_per_epoch`. It follows accumulation, `max_time`, a raised `max_epochs` and the measured
    pace of manual optimization. A stream without a length needs `max_steps`, `limit_train_batches`,
    `max_time` or `total_steps`.

    If the model is trained again, the masks and the count of steps carry on, also under a new
    callback with the same method. An unfinished schedule then spans both runs, and a finished one
    stays over. Another method starts from the pruned weights. If it starts denser, as `gmp(0.9)`
    does after `gmp(0.8)`, the earlier masks hold until its schedule passes them.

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

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        add_keepers(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for engine in engines_on(pl_module):  # A checkpoint's optimizer lists only the weights.
            if self._method is not None:
                withdraw_added(engine, trainer.optimizers)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_resuming = trainer.ckpt_path is not None and trainer.global_step > 0
        epoch, step = (0, 0) if is_resuming else (trainer.current_epoch, trainer.global_step)
        outlook = Pace(trainer).outlook(epoch, 0, step, step=0)
        can_wait = self._method is not None and not self._method.rule.learns_masks
        if outlook.steps_left is None and timer_of(trainer) is not None and can_wait:
            outlook = replace(outlook, steps_left=_LONG_RUN)
        self._start(
            trainer.strategy.model or pl_module,
            trainer.optimizers,
            _framework(trainer, is_resuming),
            outlook,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            starts_over=trainer.global_step == 0,
        )
        self._batches_done: int | None = None
        for keeper in callbacks_of(trainer, AverageKeeper):
            keeper.start(pl_module)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        engine = self._engine
        if engine is not None and as_optimizers(trainer.optimizers) != engine.followed.optimizers:
            withdraw_added(engine, trainer.optimizers)
            engine.attach(trainer.optimizers, _framework(trainer, is_resuming=False))
        if self._batches_done is None:  # Accumulation and the data may change as an epoch starts.
            self._look_ahead(trainer, batch_idx)
        self._batches_done = batch_idx

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (engine := self._following()) is not None:
            self._pace(trainer).note_batch(engine.step)
        self._look_ahead(trainer, batch_idx + 1, is_over=trainer.is_last_batch)
        self._batches_done = None if trainer.is_last_batch else batch_idx + 1
        if sparsities := self._sparsities():
            pl_module.log_dict(sparsities, on_step=True, on_epoch=False, batch_size=1)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        done, self._batches_done = self._batches_done, None
        if done is not None:  # The epoch was cut short, or the whole run is.
            is_stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
            self._look_ahead(trainer, done, is_over=not is_stopping, is_counted=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checkpoints = callbacks_of(trainer, ModelCheckpoint)
        if any(saver.best_k_models and not saver.best_model_path for saver in checkpoints):
            self._say_there_is_no_best()
        self._say_if_short()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # Counting sharded masks needs every rank, and the others may not have been stopped.
        is_alone = self._engine is not None and not self._engine.mask_set.is_sharded
        if (
            isinstance(exception, KeyboardInterrupt | SystemExit)
            and is_alone
            and trainer.state.fn == "fit"
        ):
            self._say_if_short()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """A finetuning callback builds the groups again, before a method's parameters exist."""

        def is_added(name: str) -> bool:
            return "parametrizations." in name and name not in checkpoint["state_dict"]

        for finetuning in callbacks_of(trainer, BaseFinetuning):
            state = checkpoint.get("callbacks", {}).get(finetuning.state_key, {})
            for groups in state.get("internal_optimizer_metadata", {}).values():
                groups[:] = [group for group in groups if not any(map(is_added, group["params"]))]

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (engine := self._engine) is not None and callbacks_of(trainer, AverageKeeper):
            with engine.in_use():  # The averaged weights have taken the place of the trained ones.
                engine.mask_set.after_step()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            _take_checkpoint(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _take_checkpoint(trainer, pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _take_checkpoint(trainer, pl_module)

    def _pace(self, trainer: Trainer) -> Pace:
        return Pace(trainer, self._progress.setdefault("pace", {}))

    def _look_ahead(
        self, trainer: Trainer, done: int, is_over: bool = False, is_counted: bool = False
    ) -> None:
        """Keep the schedule in line with the run, when `done` batches of the epoch are over.

        `is_over` says that no more will come, and `is_counted` that Lightning has counted it.
        """
        # The fit ends by this count. After a resume, `current_epoch` may lag behind it.
        epochs: Any = trainer.fit_loop.epoch_progress.current
        epoch = epochs.processed - is_counted
        engine = self._following()
        if engine is not None and epoch <= last_epoch(trainer):
            pace, writes = self._pace(trainer), engine.mask_set.writes
            if is_over:
                pace.note_epoch(done)
            self._follow(pace.outlook(epoch, done, trainer.global_step, engine.step, is_over))
            if engine.mask_set.writes != writes:
                for keeper in callbacks_of(trainer, AverageKeeper):
                    keeper.align()
        if self._has_outdated_scores():
            for callback in callbacks_of(trainer, EarlyStopping | ModelCheckpoint):
                _forget_best_score(callback)


def _framework(trainer: Trainer, is_resuming: bool) -> Framework:
    return Framework([config.scheduler for config in trainer.lr_scheduler_configs], is_resuming)


def _take_checkpoint(trainer: Trainer, model: LightningModule) -> None:
    """Give the weights that Lightning has loaded from `ckpt_path` their own masks."""
    if trainer.ckpt_path is not None:
        for engine in engines_on(model):
            with engine.in_use():
                engine.mask_set.take_loaded()
        for keeper in callbacks_of(trainer, AverageKeeper):
            keeper.take_loaded()


def _forget_best_score(callback: EarlyStopping | ModelCheckpoint) -> None:
    if callback.monitor is None:
        return
    worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
    if isinstance(callback, EarlyStopping):
        callback.best_score, callback.wait_count = worst, 0
    else:
        # The earlier checkpoints stay listed, so that Lightning replaces them as it finds better.
        callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
        callback.best_model_path, callback.best_model_score = "", None
