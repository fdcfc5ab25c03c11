"""Making a test split for data that has none."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from torch import Tensor

from sparsetrain.data.dataset import Split, divided

HoldOutBy = Literal["content", "position"]
"""The values of `data.hold_out_by`. By `content`, an example's input decides its side, which it
keeps as the data grows or is reordered. By `position`, an exact share of the places is drawn."""
_rule: ContextVar[HoldOutBy] = ContextVar("hold_out_by", default="content")


@contextmanager
def holding_out_by(rule: HoldOutBy) -> Iterator[None]:
    """Apply `rule` to the data that is loaded in this block, also inside a user's function."""
    token = _rule.set(rule)
    try:
        yield
    finally:
        _rule.reset(token)


def hold_out_test(
    split: Split, share: float, count: int, digests: Tensor | None = None
) -> tuple[Split, Split]:
    """Return the examples to train on, and then about `share` of them all to test on.

    Args:
        split: All the examples.
        share: The chance that an input is held out. Identical inputs fall on one side.
        count: How many are held out under `data.hold_out_by=position`, or if all inputs are one.
        digests: What decides each example's side. By default, `split.example_digests()`.
    """
    digests = split.example_digests() if digests is None else digests
    places = digests.double() / 2.0**64 + 0.5  # Evenly spread from 0 to 1.
    if _rule.get() == "position" or places.min() == places.max():
        return divided(split, count, "test")
    # However few the examples are, each side gets one.
    is_held = ((places < share) | (places == places.min())) & (places != places.max())
    return split.subset((~is_held).nonzero().flatten()), split.subset(is_held.nonzero().flatten())


def serves_as_test(validation_set: str) -> str:
    """The note for data whose only held-out set is meant for validation."""
    return (
        f"There is no test set, so the validation set {validation_set} is scored as the test "
        "split. To choose settings on other examples, add data.validation=0.1."
    )
