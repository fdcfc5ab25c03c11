"""Reading and replacing the weights that Accelerate keeps offloaded, in memory or on disk.

Such a weight is a meta tensor between calls. Its module's hook fetches the values from a mapping,
which `save_pretrained` reads too.
"""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.calibration.undoing import Undo
from sparsetrain.sparsity.layers.names import Slot
from sparsetrain.sparsity.layers.sharding import offloading_hook


def is_offloaded(slot: Slot) -> bool:
    """Whether Accelerate fetches the weight for each call. A failed call leaves it loaded."""
    return offloading_hook(slot.module) is not None


def stored_or_stand_in(name: str, slot: Slot, may_be_offloaded: bool) -> Tensor:
    """Return a weight or, for an offloaded one, a CPU tensor of its shape that takes no memory.

    A mask is made on the device of this tensor. Its values are NaN, so that none is used unnoticed.
    """
    weight = slot.parameter.detach()
    if not is_offloaded(slot):
        return weight
    if not may_be_offloaded:
        raise UsageError(
            f"Accelerate has offloaded {name!r}. Only wanda, ria and sparsegpt prune such a model, "
            "and without starting masks. For this method, load the model without offloading."
        )
    return torch.full((), torch.nan, dtype=weight.dtype, device="cpu").expand(weight.shape)


def execution_device(slot: Slot) -> torch.device:
    return torch.device(offloading_hook(slot.module).execution_device or "cpu")


def read(slot: Slot) -> Tensor:
    module, key = slot.owners[0]
    values: Tensor = offloading_hook(module).weights_map[key]
    return values.detach().to(slot.parameter.dtype)


def overwrite(slot: Slot, values: Tensor, undo: Undo) -> None:
    """Give an offloaded weight new values. The files that it was read from are left alone."""
    for module, key in slot.owners:
        hook = offloading_hook(module)
        before = hook.weights_map
        if (held := before[key]) is before[key]:  # A file would give a new tensor each time.
            undo.overwrite(held, values)
        else:
            hook.weights_map = _WithReplacement(before, key, _TensorFile(values))
            undo.after_error(partial(setattr, hook, "weights_map", before))


class _TensorFile:
    """A tensor in a temporary file, which is deleted when no model needs it any more."""

    def __init__(self, values: Tensor) -> None:
        descriptor, name = tempfile.mkstemp(prefix="sparsetrain-", suffix=".pt")
        self._path = Path(name)
        weakref.finalize(self, self._path.unlink, missing_ok=True)
        with os.fdopen(descriptor, "wb") as file:
            torch.save(values.cpu().clone(memory_format=torch.contiguous_format), file)

    def read(self) -> Tensor:
        values: Tensor = torch.load(self._path, weights_only=True)
        return values

    def __deepcopy__(self, memo: object) -> "_TensorFile":
        return self  # The file never changes, and must outlive every copy of the model.


class _WithReplacement(Mapping[str, Any]):
    def __init__(self, others: Mapping[str, Any], key: str, file: _TensorFile) -> None:
        self._others, self._key, self._file = others, key, file

    def __getitem__(self, key: str) -> Any:
        return self._file.read() if key == self._key else self._others[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._others)

    def __len__(self) -> int:
        return len(self._others)
