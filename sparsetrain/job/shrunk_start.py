"""Starting a run from a shrunk model: one that is shrunk now, or that an earlier run trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from sparsetrain import models
from sparsetrain.deploy.shrinking import Shrunk, shrunk_view
from sparsetrain.deploy.shrunk_files import narrow, shorten, undrawn
from sparsetrain.errors import UsageError
from sparsetrain.experiments.full_size import SHRUNK_SIZES, FullSize, mark_as_shrunk
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.models.weights import Weights, classifier_names
from sparsetrain.records.run_folder import Result, RunFolder
from sparsetrain.sparsity.structure.size_attributes import Sizes, sizes_of


@dataclass(frozen=True, eq=False)
class Narrowing:
    """Cuts a newly built model down to a shrunk one's shapes. It keeps its own first entries."""

    shapes: Mapping[str, torch.Size]
    sizes: Sizes
    full: FullSize
    has_new_classifier: bool

    def __call__(self, model: nn.Module) -> None:
        before = sizes_of(model)
        shorten(model, self.sizes)
        state, classifier = model.state_dict(), classifier_names(model)
        tensors = {}
        for name, shape in self.shapes.items():
            if name not in state:  # Pruning has added this bias, or narrowed an unsaved buffer.
                tensors[name] = torch.zeros(shape)
                continue
            if name in classifier and self.has_new_classifier:
                shape = torch.Size([len(state[name]), *shape[1:]])
            if len(shape) != state[name].dim() or any(map(int.__gt__, shape, state[name].shape)):
                raise UsageError(f"start.run is for another architecture: see {name!r}.")
            own = state[name][tuple(map(slice, shape))]
            tensors[name] = own if own.shape == state[name].shape else own.clone()
        try:
            narrow(model, tensors, self.sizes)
        except UsageError as error:
            raise UsageError(f"start.run is for another architecture: {error}") from None
        mark_as_shrunk(model, self.full, _changed(before, sizes_of(model)))


def with_sizes_of(
    bench: Workbench, folder: RunFolder, stage: Result, new_classifier: bool
) -> Workbench:
    """If that stage's model is a shrunk one, make the workbench build models of its sizes."""
    if SHRUNK_SIZES not in stage:
        return bench
    shapes = {name: t.shape for name, t in folder.load_tensors(stage["name"], "weights").items()}
    full = FullSize.of(bench.drawn_model(), bench.task.example())
    return replace(bench, narrowing=Narrowing(shapes, stage[SHRUNK_SIZES], full, new_classifier))


def shrinking(bench: Workbench, source: str) -> tuple[Workbench, Callable[[nn.Module], Weights]]:
    """Delete the starting model's pruned units.

    Returns a workbench for the sizes that are left, and what gives the weights of those sizes.
    """
    start, example = bench.start, bench.task.example()
    assert start is not None

    def shrunk_from(model: nn.Module) -> Shrunk:
        with bench.seeded("shrinking"):
            if (shrunk := shrunk_view(model, example)) is None:
                raise UsageError(
                    f"start.take=shrunk would do nothing, since {source} has no whole channel or "
                    "head to delete. Prune with method.pattern=channel, or leave start.take out."
                )
        return shrunk

    def weights_of(model: nn.Module) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in model.state_dict().items() if name not in drawn}

    model = bench.inspected_model()
    drawn, shrunk = model.state_dict().keys() - start.names, shrunk_from(model)
    earlier = bench.narrowing if isinstance(bench.narrowing, Narrowing) else None
    full = earlier.full if earlier else FullSize.of(model, example)
    sizes = _changed(sizes_of(model), sizes_of(shrunk.model))
    for name, own in earlier.sizes.items() if earlier else ():
        sizes[name] = own | sizes.get(name, {})
    shapes = {name: tensor.shape for name, tensor in shrunk.model.state_dict().items()}
    masks, unread = shrunk.masks_left(bench.given_masks or {}), [weights_of(shrunk.model)]

    def read(_: nn.Module) -> Weights:
        # A large model's weights are not held, and are made again when they are needed again.
        return unread.pop() if unread else weights_of(shrunk_from(start.load()).model)

    count = sum(parameter.numel() for parameter in shrunk.model.parameters())
    note = f"Shrunk to {count:,} of {full.parameters:,} parameters."
    smaller = replace(bench, narrowing=Narrowing(shapes, sizes, full, False), given_masks=masks)
    return smaller.noting(note), read


def narrowed_to(build: "partial[nn.Module]", weights: Weights, sizes: Sizes) -> nn.Module:
    """Build the shrunk model of a finished stage, from its weights and its recorded sizes."""
    model = undrawn(build) if build.func is models.hf else build()
    narrow(model, weights, sizes)
    return model


def _changed(old: Sizes, new: Sizes) -> Sizes:
    changes = {
        name: {key: value for key, value in own.items() if value != old.get(name, {}).get(key)}
        for name, own in new.items()
    }
    return {name: own for name, own in changes.items() if own}
