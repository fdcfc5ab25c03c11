"""The usual forms of a batch, and which part of each goes to the model."""

from collections.abc import Mapping
from typing import Any

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def inputs_and_targets(batch: Any) -> tuple[Any, Any]:
    """Split a batch into the model's inputs and the targets, which are None if it has none.

    The targets are a sequence's last item, or a mapping's entry under a key such as `labels`.
    Several inputs are returned as a tuple of arguments, or as a dict of keywords.
    """
    if isinstance(batch, tuple | list):
        if len(batch) == 2:
            return batch[0], batch[1]
        if len(batch) > 2:
            return tuple(batch[:-1]), batch[-1]
        return batch[0], None
    if not isinstance(batch, Mapping):
        return batch, None
    inputs = dict(batch)
    targets = next((inputs.pop(key) for key in TARGET_KEYS if key in inputs), None)
    if len(inputs) == 1:
        (only_input,) = inputs.values()
        return only_input, targets
    return inputs, targets


def with_targets(batch: Any, targets: Any) -> Any:
    """Return a copy of a batch, or of one example, with other targets in place of its own."""
    if isinstance(batch, Mapping):
        return {**batch, next(key for key in TARGET_KEYS if key in batch): targets}
    return (*batch[:-1], targets)
