"""A tiny LightningModule, and a quiet Trainer for it."""

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn

from sparsetrain.integrations.lightning import SparsityCallback

_DRAWS = torch.Generator().manual_seed(0)
BATCHES = [torch.randn(6, 10, generator=_DRAWS) for _ in range(10)]


class Small(lightning.LightningModule):
    def __init__(self, seed=0, norm=False):
        super().__init__()
        torch.manual_seed(seed)
        middle = nn.BatchNorm1d(20) if norm else nn.Tanh()
        self.net = nn.Sequential(nn.Linear(10, 20), middle, nn.Linear(20, 10))

    def loss(self, batch):
        return (self.net(batch) - batch.flip(1)).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)

    def zeros(self):
        return sum(int((self.net[n].weight == 0).sum()) for n in (0, 2)) / 400


def loader(count=10):
    return torch.utils.data.DataLoader(BATCHES[:count], batch_size=None)


def trainer_with(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    quiet["enable_checkpointing"] = any(isinstance(c, ModelCheckpoint) for c in callbacks)
    quiet["limit_val_batches"] = 0
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet | options)


def every_epoch(**options):
    return ModelCheckpoint("saved", "{epoch}", save_top_k=-1, **options)


def zeros_by_batch(module, method, *others, data=None, given=None, **options):
    """Fit the module, and list its share of zeros after each batch."""
    seen = []
    watch = LambdaCallback(on_train_batch_end=lambda *_: seen.append(module.zeros()))
    callback = SparsityCallback(method, **given or {})
    trainer_with(callback, *others, watch, **options).fit(module, data or loader())
    return seen
