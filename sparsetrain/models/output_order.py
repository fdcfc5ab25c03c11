"""Putting a trained classifier's outputs in the order of the data's classes, by their names."""

import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from sparsetrain.errors import refuse_in_new_runs

_BY_POSITION = (
    "Give the classes the classifier's names, or set model.match_classes=false if they are in its "
    "order already"
)


def placeholders(count: int) -> list[str]:
    """What transformers calls classes that nobody has named."""
    return [f"LABEL_{number}" for number in range(count)]


def class_names_in(config: Mapping[str, Any]) -> list[str] | None:
    """The classes by output in a config of timm or transformers, or None if it tells of none."""
    names = config.get("label_names") or config.get("id2label") or ()
    pairs = names.items() if isinstance(names, Mapping) else enumerate(names)
    by_output = {str(number): str(name) for number, name in pairs}
    unnamed = placeholders(config.get("num_classes") or len(by_output))
    return [by_output.get(str(number), name) for number, name in enumerate(unnamed)] or None


def are_placeholders(names: Sequence[str]) -> bool:
    return [name.upper() for name in names] == placeholders(len(names))


def are_numbers(names: Sequence[str]) -> bool:
    """Whether these are all numbers or WordNet ids."""
    return all(name.removeprefix("n").isdigit() for name in names)


def ordered_outputs(
    head: Mapping[str, Tensor],
    source: str,
    known: Sequence[str],
    wanted: Sequence[str],
    remedy: str = _BY_POSITION,
) -> dict[str, Tensor]:
    """The last layer's tensors, which have a row for each `known` class, in the `wanted` order.

    Other names are refused, unless those of one side say nothing.
    """
    theirs, ours = (
        [unicodedata.normalize("NFC", label).casefold() for label in labels]
        for labels in (known, wanted)
    )
    if theirs == ours:
        return dict(head)
    can_be_ordered = {len(tensor) for tensor in head.values()} == {len(set(ours))} == {len(ours)}
    if sorted(theirs) == sorted(ours) and can_be_ordered:
        order = [theirs.index(label) for label in ours]
        return {name: tensor[order] for name, tensor in head.items()}
    # Placeholders, numbers and WordNet ids say nothing that could contradict a word.
    are_places = ours == [str(number) for number in range(len(ours))]
    if not (
        are_placeholders(known) or are_places or (are_numbers(ours) and not are_numbers(theirs))
    ):
        refuse_in_new_runs(
            f"{source} was trained on other classes ({', '.join(known[:8])}) than this data has "
            f"({', '.join(wanted[:8])}), so its outputs may stand for the wrong labels. {remedy}, "
            "or train with model.new_classifier=true."
        )
    return dict(head)
