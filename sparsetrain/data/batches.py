"""The usual forms of a batch, and which part of each goes to the model."""

from collections.abc import Mapping
from typing import Any

from sparsetrain.data.dataset import Batch

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def inputs_and_targets(batch: Batch) -> tuple[Any, Any]:
    """The targets are a sequence's last item, or a mapping's `labels`. They may be absent.

    Several inputs come as a tuple of arguments, or as a dict of keywords.
    """
    if isinstance(batch, tuple | list):
        if len(batch) == 2:
            return batch[0], batch[1]
        return (tuple(batch[:-1]), batch[-1]) if len(batch) > 2 else (batch[0], None)
    if not isinstance(batch, Mapping):
        return batch, None
    inputs = dict(batch)
    targets = next((inputs.pop(key) for key in _TARGET_KEYS if key in inputs), None)
    return (next(iter(inputs.values())) if len(inputs) == 1 else inputs), targets
