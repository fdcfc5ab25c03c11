"""Pruning and freezing under Lightning's Trainer. Needs the `lightning` extra."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from sparsetrain.errors import UsageError
from sparsetrain.integrations.callback import BaseCallback
from sparsetrain.sparsity.attachment import Framework

_AVERAGING = ("WeightAveraging", "StochasticWeightAveraging")


class SparsityCallback(BaseCallback, Callback):
    """`Trainer(callbacks=[SparsityCallback(st.methods.gmp(0.9), exclude="last")])`

    It takes a method, or `frozen=`, or both, and the options of `st.sparsify`. It logs `sparsity`
    and `masked_sparsity`, and resumes from the Trainer's ordinary checkpoints. Names are those in
    the LightningModule.
    """

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        kinds = [
            kind.__name__ for each in vars(trainer)["callbacks"] for kind in type(each).__mro__
        ]
        if self._method is not None and (averaging := set(kinds) & set(_AVERAGING)):
            raise UsageError(
                f"{averaging.pop()} copies the model before it is masked, so its average would be "
                "dense. Make a torch.optim.swa_utils.AveragedModel in on_train_start instead."
            )
        total, batches = trainer.estimated_stepping_batches, trainer.num_training_batches
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._start(
            trainer.strategy.model or pl_module,
            trainer.optimizers,
            Framework(schedulers, is_resuming=trainer.global_step > 0),
            total_steps=int(total) if 0 < total < math.inf else None,
            steps_per_epoch=math.ceil(batches / trainer.accumulate_grad_batches)
            if batches < math.inf
            else None,
            scaler=getattr(trainer.precision_plugin, "scaler", None),
        )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if sparsities := self._sparsities():
            pl_module.log_dict(sparsities, on_step=True, on_epoch=False, batch_size=1)
