"""Making the data and the trained classifier that a run starts from agree on their classes.

With as many classes on both sides, the classifier's outputs are put in the data's order. A small
test file may lack some classes, and is then renumbered as the classifier has them.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from sparsetrain.base import files
from sparsetrain.data.dataset import Dataset
from sparsetrain.data.images.class_names import imagenet_classes
from sparsetrain.data.renumbering import composed, renumbered
from sparsetrain.errors import UsageError
from sparsetrain.models.output_order import (
    are_numbers,
    are_placeholders,
    class_names_in,
    ordered_outputs,
    placeholders,
)
from sparsetrain.models.weights import Weights, classifier_names, read_weights
from sparsetrain.models.zoo import torchvision_weights
from sparsetrain.records.identity import Config

#: The names under which timm and transformers save weights beside a config.json.
_DESCRIBED_FILES = ("model.safetensors", "pytorch_model.bin")


def in_classes_of_run(data: Dataset, known: Sequence[str] | None, trains: bool) -> Dataset:
    """Renumber `data` into a run's classes, if it has no others. Otherwise leave it as it is."""
    if not known or (trains and len(known) <= data.classes):
        return data
    return _by_name(data, known) or data


def classes_of_weights(source: str, model: Config) -> list[str] | None:
    """The classes of torchvision's weights, or of a file that has its config.json beside it."""
    scheme, _, version = source.partition(":")
    if scheme == "torchvision":
        return list(torchvision_weights(model.get("name"), version).meta["categories"])
    path = Path(source).expanduser()
    if path.name not in _DESCRIBED_FILES or not path.with_name("config.json").is_file():
        return None
    config = files.read_json(path.with_name("config.json"))
    return class_names_in(config) if isinstance(config, dict) else None


def imagenet_classes_of_file(source: str | None, data: Dataset) -> list[str] | None:
    """ImageNet's unnamed classes, if the data has some of them and the weights 1,000 outputs."""
    everything = imagenet_classes()
    if source is None or not data.class_names or not set(data.class_names) < set(everything):
        return None
    shapes = [tensor.shape for tensor in read_weights(source).values() if tensor.dim() > 1]
    # With outputs for just these classes, the 1,000 are a hidden layer or a head that is not used.
    is_for_data = any(len(shape) == 2 and shape[0] == data.classes for shape in shapes)
    if is_for_data or all(shape[0] != len(everything) for shape in shapes):
        return None
    return placeholders(len(everything))


def in_order_of_data(
    weights: Weights, network: nn.Module, source: str, known: Sequence[str] | None, data: Dataset
) -> Weights:
    """`weights`, whose outputs are for the `known` classes, with those in the data's order."""
    if not (known and data.class_names and len(known) == data.classes):
        return weights
    head = {name: weights[name] for name in _head_names(network) & weights.keys()}
    return weights | ordered_outputs(head, source, known, data.class_names)


def _head_names(network: nn.Module) -> set[str]:
    """timm says which layers give the outputs. A distilled DeiT has two."""
    if not (layers := getattr(network, "pretrained_cfg", {}).get("classifier")):
        return classifier_names(network)
    layers = [layers] if isinstance(layers, str) else layers
    return {f"{layer}.{part}" for layer in layers for part in ("weight", "bias")}


def in_classes_of_pretrained(data: Dataset, name: str, known: Sequence[str] | None) -> Dataset:
    """Renumber `data`, which is only scored, into a classifier's classes if it lacks some."""
    own = data.class_names or [str(number) for number in range(data.classes)]
    if known is None or len(known) < data.classes:
        return data
    if len(known) == data.classes:
        if are_numbers(own) or not are_placeholders(known):
            return data
        return _noting(
            data, f"{name} does not name its classes. They are taken to be in that order."
        )
    if (found := _by_name(data, known)) is not None:
        return found
    if _are_imagenets(known) and (found := _by_name(data, imagenet_classes())) is not None:
        return found
    # The numbers in a table are those of the outputs, unless names such as "1 star" say otherwise.
    if data.test.input_kind == "sentences" and not any(label[:1].isdigit() for label in known):
        numbers = [str(number) for number in range(len(known))]
        if (found := _by_name(replace(data, class_names=own), numbers)) is not None:
            return found
    has_numbers = data.test.input_kind == "images" and all(label.isdecimal() for label in own)
    hint = f" If shards have its own numbers as labels, set data.classes={len(known)}."
    raise UsageError(
        f"{name} has {len(known):,} classes ({', '.join(known[:8])}), and those of this data "
        f"({', '.join(own[:8])}) are not all among them. Give the labels the classifier's names, "
        f"or train with model.new_classifier=true.{hint if has_numbers else ''}"
    )


def _are_imagenets(known: Sequence[str]) -> bool:
    """Whether these are ImageNet's 1,000 classes, in words or unnamed, and not as WordNet ids."""
    is_in_words = known[0].startswith("tench") and known[-1].startswith("toilet")
    return len(known) == len(imagenet_classes()) and (is_in_words or are_placeholders(known))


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
