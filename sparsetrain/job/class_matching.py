"""Giving data the classes of the trained classifier that a run starts from.

A small test file may lack some of them, and would by itself number the rest in another way.
"""

from collections.abc import Sequence
from dataclasses import replace

from sparsetrain.data.dataset import Dataset
from sparsetrain.data.renumbering import composed, renumbered
from sparsetrain.errors import UsageError
from sparsetrain.models import hf_models
from sparsetrain.records.identity import Config


def in_classes_of_run(data: Dataset, known: Sequence[str] | None, trains: bool) -> Dataset:
    """Renumber `data` into a run's classes, if it has no others. Otherwise leave it as it is."""
    if not known or (trains and len(known) <= data.classes):
        return data
    return _by_name(data, known) or data


def in_classes_of_hf(data: Dataset, model: Config, trains: bool) -> Dataset:
    """Renumber `data` into the classes of a classifier of transformers, if it lacks some.

    Training on fewer classes gets a new head instead. With as many, `models.hf` orders the outputs.
    """
    if trains or data.task != "classification":
        return data
    name, own = model["name"], data.class_names or [str(n) for n in range(data.classes)]
    known = hf_models.classifier_classes(name, model["options"])
    if known is None or len(known) < data.classes:
        return data
    is_numbered = all(label.isdecimal() for label in own)
    if len(known) == data.classes:
        if is_numbered or not hf_models.are_placeholders(known):
            return data
        return _noting(
            data, f"{name} does not name its classes. They are taken to be in that order."
        )
    if (found := _by_name(data, known)) is not None:
        return found
    # The numbers in a table are those of the outputs, unless names such as "1 star" say otherwise.
    if data.test.input_kind == "sentences" and not any(label[:1].isdigit() for label in known):
        numbers = [str(number) for number in range(len(known))]
        if (found := _by_name(replace(data, class_names=own), numbers)) is not None:
            return found
    raise UsageError(
        f"{name} has {len(known):,} classes ({', '.join(known[:8])}), and those of this data "
        f"({', '.join(own[:8])}) are not all among them. Give the labels the classifier's names, "
        "or train, which makes a new last layer."
    )


def _by_name(data: Dataset, known: Sequence[str]) -> Dataset | None:
    """Renumber the data if each of its classes is one of `known`, in any case."""
    if data.class_names is None or list(data.class_names) == list(known):
        return None
    keys = [composed(name).casefold() for name in known]
    own = [composed(name).casefold() for name in data.class_names]
    if len(set(own)) < len(own) or any(keys.count(key) != 1 for key in own):
        return None
    found = renumbered(replace(data, class_names=[known[keys.index(key)] for key in own]), known)
    if lacking := len(known) - len(own):
        return _noting(
            found, f"The data has no example of {lacking:,} of the classifier's classes."
        )
    return found


def _noting(data: Dataset, note: str) -> Dataset:
    return replace(data, note="\n".join(filter(None, (data.note, note))))
