"""What scores and schedulers see of a model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from sparsetrain.base.seeds import seeded_generator
from sparsetrain.durations import Timeline
from sparsetrain.sparsity.calibration.batches import Calibration
from sparsetrain.sparsity.layers.batched import grouped, is_batchable
from sparsetrain.sparsity.layers.names import named_tensors, present_names
from sparsetrain.sparsity.layers.sharding import is_sharded, whole
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.masking.baking import bake
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.unit_groups import UnitGroups

Loss = Callable[[nn.Module], Tensor]


@runtime_checkable
class LossByExample(Protocol):
    """A loss that can also give each example's own, as the runner's does for OBD."""

    def by_example(self, model: nn.Module) -> Iterator[Tensor]: ...


class OnDemand(Mapping[str, Tensor]):
    """Tensors that are made as they are read, so that only one need exist at a time."""

    def __init__(self, shapes: Mapping[str, torch.Size], make: Callable[[str], Tensor]) -> None:
        self.shapes, self._make = dict(shapes), make

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        return self._make(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def shapes_of(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    if isinstance(tensors, OnDemand):
        return dict(tensors.shapes)
    return {name: tensor.shape for name, tensor in tensors.items()}


def gathering(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Return a mapping that gathers each sharded tensor when it is read, as scores need."""
    if not any(map(is_sharded, tensors.values())):
        return tensors
    return OnDemand(shapes_of(tensors), lambda name: whole(tensors[name]))


@dataclass(frozen=True)
class Network:
    """A read-only view of the masked tensors at one step, which scores and schedulers get.

    Its mappings go by plain name. Most scores need only `weights`, `masks` and `gradients`, and
    `generator()` for random draws.

    Examples:
        >>> def score(network):
        ...     print(network.step, network.sizes)
        ...     return {name: weight.abs() for name, weight in network.weights.items()}
        >>> sparsifier = st.sparsify(nn.Linear(4, 2), None, st.methods.magnitude(0.5, score=score))
        0 {'weight': torch.Size([2, 4])}
    """

    model: nn.Module
    weights: Mapping[str, Tensor]
    """Stored values. Pruned entries are 0, unless the gradient rule keeps them."""
    masks: Mapping[str, Tensor]
    """The present masks, True where kept."""
    seed: int = 0
    step: int = 0
    """The number of optimizer steps that were applied when this update fell due."""
    timeline: Timeline = field(default_factory=Timeline)
    gradients: Mapping[str, Tensor] = field(default_factory=dict)
    """This step's dense gradient, unscaled and averaged over ranks, if it was asked for."""
    parametrizations: Mapping[str, Mask] = field(default_factory=dict)
    loss: Loss | None = None
    example: Any = None
    output_layer: str | None = None
    """The name of the weight of the model's output layer."""
    input_layer: str | None = None
    is_sharded: bool = False
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """The layouts of the weights that are not stored as (outputs, inputs, *kernel)."""
    as_stored: "Network | None" = None
    """If this is a view by rows or by units, the network that it is a view of."""
    allowed: Mapping[str, Tensor] = field(default_factory=dict)
    """The masks that the method started under, if any. No entry outside them is ever kept."""
    initial_weights: Mapping[str, Tensor] = field(default_factory=dict)
    """The weights at the start or at a lottery's rewind step, if a score is marked to use them."""
    kept_gradients: Mapping[str, Tensor] = field(default_factory=dict)
    """The latest step's gradient, which is 0 where pruned. Unlike the dense one, it is free."""
    followers: Mapping[str, str] = field(default_factory=dict)
    """Each bias or norm tensor that is pruned along, with the weight or group that it follows."""
    units: UnitGroups | None = None
    """Under the channel and head patterns, the groups of units to prune."""
    calibration: Calibration | None = None
    """The calibration batches. They are there only while the first masks are made."""
    training_examples: int | None = None

    @property
    def sizes(self) -> dict[str, torch.Size]:
        return shapes_of(self.weights)

    @property
    def is_by_units(self) -> bool:
        """Whether its weights and masks go by group, with an entry for each unit."""
        return self.units is not None and self.as_stored is not None

    def only(self, names: Sequence[str]) -> "Network":
        """Return the same network with only these tensors. Sharded ones are gathered now."""
        return replace(
            self,
            weights={name: self.weights[name] for name in names},
            masks={name: self.masks[name] for name in names},
            gradients={name: self.gradients[name] for name in names if name in self.gradients},
        )

    def together(self, groups: Iterable[tuple[str, ...]]) -> Iterator[list[tuple[str, ...]]]:
        """Batch groups of layers for an update: many at once on an accelerator, or else one."""
        if self.is_sharded or not any(map(is_batchable, self.masks.values())):
            return ([names] for names in groups)
        return grouped(groups, lambda names: (self.masks[name] for name in names))

    def generator(self, *stream: object) -> torch.Generator:
        """Make a CPU generator that is the same on every rank and after every resume.

        It depends on the seed, the step and `stream`. Pass a tensor's name for draws of its own.
        """
        return seeded_generator(self.seed, "masks", self.step, *stream)

    def plain_copy(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return a pruned stock copy that is safe to run, and the copy's masked weights by name."""
        plain = bake(self.model).requires_grad_(False)
        tensors = named_tensors(plain)
        # A wrapper may have renamed a layer since it was masked.
        now = present_names(self.model, self.parametrizations)
        weights = {name: tensors[now.get(name, name)] for name in self.weights}
        for name, weight in weights.items():
            weight.masked_fill_(~self.masks[name], 0).requires_grad_(True)
        return plain, weights
