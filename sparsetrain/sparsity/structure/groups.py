"""Groups of units, and the slices of a model's tensors that belong to each unit.

A *unit* is what can be removed as one: a channel, an MLP's neuron or an attention head. A *group*
holds the units that lie in the same tensors, such as the channels of one residual stream. A
*member* is one axis of one of those tensors.

A set of units is a bool tensor on the CPU, with one entry for each unit of its group.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from sparsetrain.sparsity.structure.zeros import Zeros

Kind = Literal["channel", "head"]

#: What a member does with its units.
#:
#: - `writer`: a layer's weight that produces them. A depthwise filter and an embedding count.
#: - `reader`: a layer's weight that sums over them.
#: - `scale`: a parameter that multiplies them: a norm's scale, or a layer scale.
#: - `shift`: a parameter that is added to them: a bias, a norm's shift, or a class token.
#: - `statistic`: a norm's running mean or variance. It is narrowed, but never masked.
#: - `other`: any other parameter or buffer with entries for each, such as PReLU's slopes. It too is
#:   narrowed, but never masked.
Role = Literal["writer", "reader", "scale", "shift", "statistic", "other"]
MASKED_ROLES: tuple[Role, ...] = ("writer", "reader", "scale", "shift")

#: Why units must stay.
#:
#: - `output`: they are outputs of the model.
#: - `fixed`: they are tied to something of a fixed size, such as an input or a constant.
#: - `statistics`: a norm or a mean counts them, so that zeroing one differs from deleting it.
#: - `unknown`: they enter an operation for which there is no rule.
#: - `size`: the forward pass does not follow when their number changes.
#: - `idle`: a layer that the example does not run may use them, for other inputs.
Cause = Literal["output", "fixed", "statistics", "unknown", "size", "idle"]

#: For each group's name, the units that go. A group that loses none may be missing.
Removed = Mapping[str, Tensor]


@dataclass(frozen=True)
class Reason:
    """Why a group keeps all its units."""

    cause: Cause
    #: Such as `layer_norm`, or the name of an idle layer.
    operation: str
    #: The plain name of the module whose forward pass runs it. The model's own is empty.
    module: str

    def __str__(self) -> str:
        where = f"{self.operation} in {repr(self.module) if self.module else 'the model'}"
        return {
            "output": "they are outputs of the model",
            "fixed": f"{where} needs their number as it is",
            "statistics": f"{where} counts them in its statistics",
            "unknown": f"they enter {where}, an operation that sparsetrain cannot follow",
            "size": f"{where} has a size that does not follow their number",
            "idle": f"{self.operation}, which the example does not run, may use them",
        }[self.cause]


@dataclass(frozen=True, eq=False)
class Member:
    """The slices of one tensor, along one axis, that belong to a group's units.

    Index `indices[i]` belongs to unit `units[i]`. A unit may own many indices, as a head does, or
    none. An index may belong to several units, as a key's rows belong to all the query heads that
    share it, and then it goes only when they all do. Other indices may belong to other groups.
    """

    #: The plain name of a parameter or buffer. A tied one goes by its first name.
    tensor: str
    shape: tuple[int, ...]
    axis: int
    role: Role
    units: Tensor
    indices: Tensor
    #: Above 1 only for the second axis of a grouped convolution's weight. Its first axis then has
    #: this many blocks, and the indices run through the second axis of one block after another, so
    #: that they are the layer's channel numbers.
    blocks: int = 1
    #: For a scale or a shift, whether it is applied to what a norm has just normalised.
    in_norm: bool = False

    @property
    def length(self) -> int:
        """How many indices there are, those of other groups included."""
        return self.shape[self.axis] * self.blocks

    def by_index(self, values: Tensor) -> Tensor:
        """Rearrange a tensor of the member's shape into a matrix with one row for each index."""
        if self.blocks > 1:
            blocks = torch.unflatten(values, 0, (self.blocks, -1))
            return blocks.transpose(1, 2).reshape(self.length, -1)
        return values.movedim(self.axis, 0).reshape(self.length, -1)

    def unit_sums(self, values: Tensor, size: int) -> Tensor:
        """Sum a float tensor of the member's shape over each of `size` units, onto the CPU."""
        sums = self.by_index(values).sum(1, dtype=torch.float32).cpu()
        return sums.new_zeros(size).index_add_(0, self.units, sums[self.indices])

    def kept_indices(self, removed: Tensor) -> Tensor:
        """Say for each index whether it stays when the units `removed` go."""
        kept = torch.ones(self.length, dtype=torch.bool)
        kept[self.indices] = False
        kept[self.indices[~removed[self.units]]] = True
        return kept

    def spread(self, flags: Tensor) -> Tensor:
        """Turn one value for each index into a tensor that broadcasts to the member's shape."""
        if self.blocks > 1:
            rows = flags.view(self.blocks, -1).repeat_interleave(self.shape[0] // self.blocks, 0)
            return rows.view(*rows.shape, *[1] * (len(self.shape) - 2))
        return flags.view([-1 if axis == self.axis else 1 for axis in range(len(self.shape))])


@dataclass(frozen=True, eq=False)
class Group:
    """Units that lie in the same tensors, and compete with each other to stay."""

    #: The name of its first writer. Further groups with that first writer add `#1`, `#2` and so on.
    name: str
    kind: Kind
    #: The number of units. They are numbered in the order of the first writer's outputs.
    size: int
    #: In the order in which the forward pass first uses them.
    members: tuple[Member, ...]
    #: The units, in rows that must each lose equally many and keep at least one. There are several
    #: rows under a grouped convolution, an equal split, or attention with grouped queries.
    parts: Tensor
    #: Whether a row of `parts` may also go whole, as a key-value group does with its query heads.
    #: The rows that stay must still be equally long.
    parts_can_go: bool = False
    #: Why no unit can be removed, if none can. The members are listed all the same.
    kept: Reason | None = None

    def with_role(self, *roles: Role) -> list[Member]:
        return [member for member in self.members if member.role in roles]


@dataclass(frozen=True, eq=False)
class Graph:
    """All the groups of a model. It holds names and indices, and no reference to the model."""

    #: By name, in the order of the forward pass.
    groups: dict[str, Group] = field(default_factory=dict)
    #: Tells which inputs of the readers are zero, given the zeros of the tensors before them.
    zeros: Zeros = field(default_factory=Zeros, repr=False)

    def removable(self, kind: Kind | None = None) -> list[Group]:
        """The groups that can lose units, of one kind or of both."""
        return [g for g in self.groups.values() if g.kept is None and kind in (None, g.kind)]

    def cuts(self, removed: Removed) -> Iterator[tuple[Member, Tensor]]:
        """Yield each member of the groups that lose units, and which of its indices stay."""
        for name, units in removed.items():
            if units.any():
                for member in self.groups[name].members:
                    yield member, member.kept_indices(units)
