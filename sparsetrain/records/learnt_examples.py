"""The digests of the examples that a run and its ancestors have learnt from."""

import os
from contextlib import suppress

from torch import Tensor

from sparsetrain.base import files
from sparsetrain.records.migrations import RUN_FORMAT
from sparsetrain.records.run_folder import RunFolder

_NAME = "learnt_examples.safetensors"


def read_learnt_examples(folder: RunFolder) -> Tensor | None:
    """Read them, or return None if the run has no sound record of them."""
    with suppress(files.DamagedFileError, KeyError):
        return files.load_tensors(folder.path / _NAME)[0]["digests"]
    return None


def write_learnt_examples(folder: RunFolder, digests: Tensor) -> None:
    path = folder.path / _NAME
    if not os.path.lexists(path) or files.header_of(path) is not None:  # Else it is the user's.
        files.save_tensors(path, {"digests": digests}, {"format": RUN_FORMAT})
