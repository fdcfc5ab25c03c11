"""Starting from the weights of a pretrained model."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from sparsetrain.errors import UsageError, warn
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.models.weights import classifier_names
from sparsetrain.records.identity import Config


def loaded(bench: Workbench) -> tuple[nn.Module, set[str]]:
    """The pretrained model, and the names of the tensors that its weights lack."""
    loading = replace(bench, architecture=partial(bench.architecture, pretrained=True))
    first, second = (loading.drawn_model("pretrained", draw) for draw in range(2))
    # Neither library says in one way what it has left out, but that is what differs between draws.
    state, again = first.state_dict(), second.state_dict()
    return first, {name for name in state if not torch.equal(state[name], again[name])}


def with_pretrained_weights(bench: Workbench, model: Config) -> Workbench:
    """Layers that the weights lack, such as a head for other classes, are drawn from the seed."""
    architecture = bench.architecture
    is_by_name = model["match_classes"] and not model["new_classifier"]
    if not is_by_name and "class_names" in getattr(architecture, "keywords", ()):
        architecture = partial(architecture, class_names=None)  # The old head need not match them.
    first, drawn = loaded(replace(bench, architecture=architecture))
    state = first.state_dict()
    if model["new_classifier"]:
        drawn |= classifier_names(first) & state.keys()
    layers = list(dict.fromkeys(name.rpartition(".")[0] for name in state if name in drawn))
    # A new head is a few tensors. If half of the layers are new, these are another model's weights.
    matrices = sum(parameter.dim() > 1 for parameter in first.parameters())
    if len(drawn) > matrices / 2 + 1:
        raise UsageError(
            f"The weights of {model['name']} do not fit it: they lack {layers[0]}, and more."
        )
    if layers and not model["new_classifier"]:
        fact = f"{model['name']} has no weights for {', '.join(layers)} that fit this data"
        if bench.timeline.total_steps == 0:
            raise UsageError(f"{fact}, so without training its outputs would be random.")
        warn(f"{fact}. Those layers start untrained.")
    return replace(bench, given_weights={n: each for n, each in state.items() if n not in drawn})
