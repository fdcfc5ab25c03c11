"""Starting from a pretrained model, as its own library loads it."""

from dataclasses import replace
from functools import partial

from torch import nn

from sparsetrain.base import files
from sparsetrain.errors import UsageError
from sparsetrain.experiments.starting_weights import StartingWeights
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.job.starting_point import Ordering
from sparsetrain.models import hf_models
from sparsetrain.models.weights import Weights, classifier_names, load_weights
from sparsetrain.records.identity import Config


def loaded(bench: Workbench) -> tuple[nn.Module, set[str]]:
    """The pretrained model, and the names of the tensors that its weights lack."""
    if hasattr(model := _load(bench), "save_pretrained"):
        return model, hf_models.untrained_tensors(model)
    # timm does not say what it has left out, but that is what differs between two draws.
    first = _checksums(model)
    del model
    second = _checksums(model := _load(bench, draw=1))
    return model, {name for name in first if first[name] != second[name]}


def with_pretrained_weights(
    bench: Workbench, section: Config, ordered: Ordering | None
) -> Workbench:
    """Layers that the weights lack, such as a head for other classes, are drawn from the seed."""
    source = bench
    is_by_name = section["match_classes"] and not section["new_classifier"]
    if not is_by_name and "class_names" in getattr(bench.architecture, "keywords", ()):
        # The old head need not match them.
        source = replace(bench, architecture=partial(bench.architecture, class_names=None))
    model, drawn = loaded(source)
    if section["new_classifier"]:
        drawn |= classifier_names(model) & model.state_dict().keys()
    warning = _checked_lack(model, drawn, section, trains=bench.timeline.total_steps != 0)
    fresh: Weights = {}
    labels = {}
    if drawn or source is not bench:
        untrained = bench.drawn_model()
        fresh = {name: own for name, own in untrained.state_dict().items() if name in drawn}
        if hasattr(untrained, "save_pretrained"):
            labels = {key: getattr(untrained.config, key) for key in ("id2label", "label2id")}
        del untrained

    def completed(model: nn.Module) -> nn.Module:
        for key, value in labels.items():
            setattr(model.config, key, value)
        if fresh or ordered is not None:
            in_order = ordered(given(model), model) if ordered else {}
            load_weights(model, dict(model.state_dict()) | fresh | in_order)
        return model

    def given(model: nn.Module) -> Weights:
        return {name: own for name, own in model.state_dict().items() if name not in drawn}

    def again() -> nn.Module:
        if files.tensors_checksum(given(model := completed(_load(source)))) != start.checksum:
            raise UsageError(
                f"The weights of {section['name']} have changed since this run began. Put the "
                "earlier ones back, and run the command again to go on."
            )
        return model

    start = StartingWeights.of(model, given(completed(model)), again, is_pretrained=True)
    return bench.starting_from(replace(start, warning=warning), model)


def _load(bench: Workbench, draw: int = 0) -> nn.Module:
    loading = replace(bench, architecture=partial(bench.architecture, pretrained=True))
    return loading.drawn_model("pretrained", draw)


def _checksums(model: nn.Module) -> dict[str, str]:
    return {name: files.checksum([tensor]) for name, tensor in model.state_dict().items()}


def _checked_lack(model: nn.Module, drawn: set[str], section: Config, trains: bool) -> str | None:
    """Refuse weights that lack too much, and return a warning of what they lack, if anything."""
    names = (name.rpartition(".")[0] for name in model.state_dict() if name in drawn)
    layers = list(dict.fromkeys(names))
    # A new head is a few tensors. If half of the layers are new, these are another model's weights.
    matrices = sum(parameter.dim() > 1 for parameter in model.parameters())
    if len(drawn) > matrices / 2 + 1:
        raise UsageError(
            f"The weights of {section['name']} do not fit it: they lack {layers[0]}, and more."
        )
    if layers and not section["new_classifier"]:
        fact = f"{section['name']} has no weights for {', '.join(layers)} that fit this data"
        if not trains:
            raise UsageError(f"{fact}, so without training its outputs would be random.")
        return f"{fact}. Those layers start untrained."
    return None
