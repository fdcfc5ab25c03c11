"""Going back to the start of a run, for a framework that begins it again with a smaller batch."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.base.torch_internals.tensors import local_part
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.sparsity.stepping.wrappers import as_optimizers


class Restart:
    """All that training changes, as it is now. It waits in an unnamed file in `folder`.

    transformers' Trainer starts its count and its learning rates again when memory runs out, but
    keeps the weights. What was pruned for the short run would then stay pruned in the long one.
    """

    def __init__(
        self, engine: MaskEngine, optimizer: Optimizer, rates: Any, step: int, folder: str
    ) -> None:
        self._step = step
        self._engine, self._optimizer, self._rates = engine, optimizer, rates
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        # The masks, the clock and what the method changes besides are in the optimizer's state.
        torch.save((self._tensors(), optimizer.state_dict(), rates.state_dict()), self._file)
        self._generators = ExitStack()
        self._generators.enter_context(preserved_generators())

    def is_for(self, optimizer: Optimizer, step: int) -> bool:
        """Whether a run that begins with this optimizer, at this step, is the one that we saved."""
        return as_optimizers(optimizer) == as_optimizers(self._optimizer) and step == self._step

    def go_back(self, rates: Any) -> None:
        """`rates` is the learning-rate scheduler now, which may have been made for the new run."""
        self._file.seek(0)
        tensors, optimizer, saved_rates = torch.load(self._file, "cpu", weights_only=False)
        present = [group["lr"] for group in self._optimizer.param_groups]
        self._optimizer.load_state_dict(optimizer)
        if rates is self._rates:
            rates.load_state_dict(saved_rates)
        else:
            for group, rate in zip(self._optimizer.param_groups, present, strict=True):
                group["lr"] = rate
        for tensor, saved in zip(self._tensors(), tensors, strict=True):
            tensor.copy_(saved)
        for capture in self._engine.mask_set.captures:
            capture.take()
        self._generators.close()
        self._generators.enter_context(preserved_generators())

    def close(self) -> None:
        self._generators.pop_all()
        self._file.close()

    def _tensors(self) -> list[Tensor]:
        model: nn.Module = self._engine.model
        changing: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        for module in model.modules():
            if not isinstance(module, Mask):
                changing += module.buffers(recurse=False)
        return [local_part(tensor).detach() for tensor in changing]
