"""What the rules learn from a forward pass: which positions of which axes depend on each other.

Each position along an axis that might shrink is labelled with an *atom*, which is just a number.
The rules *tie* atoms that can only be removed together, and *pin* those that cannot be removed.
`solving` then turns each set of tied atoms into a unit.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sparsetrain.base.torch_internals.operators import Operator
from sparsetrain.sparsity.structure.groups import Cause, Reason, Role
from sparsetrain.sparsity.structure.zeros import Formula, Indices, Zeros


class StoredAxis(NamedTuple):
    """An axis of a parameter or buffer. `blocks` is as in `Member`."""

    tensor: str
    axis: int
    blocks: int = 1


@dataclass(frozen=True, eq=False)
class Axis:
    """An axis that might shrink. None stands for one that cannot, and for one of size 1."""

    atoms: Indices
    #: Says at which positions the whole slice is zero.
    zero: Formula = None
    #: Set while the tensor is a view or a multiple of a stored one, and so has its zeros.
    stored: StoredAxis | None = None
    #: Whether it was made by repeating one slice.
    is_repeat: bool = False

    def computed(self, zero: Formula = None) -> "Axis":
        """The same positions in the result of a computation."""
        return Axis(self.atoms, zero)


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    writes: int = 0


@dataclass(eq=False)
class Value:
    """A tensor of the forward pass."""

    shape: tuple[int, ...]
    #: Its plain name, if it is a parameter or a buffer.
    tensor: str | None = None
    axes: list[Axis | None] = field(init=False)
    #: Whether it is computed from a mean or a variance alone, as a norm's divisor is.
    is_statistic: bool = False
    #: Whether it is a norm's result, before or after the scale and the shift.
    is_normalised: bool = False
    memory: Memory = field(default_factory=Memory)
    #: How many writes to its memory the `zero` of its axes accounts for.
    writes: int = 0

    def __post_init__(self) -> None:
        self.axes = [None] * len(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(frozen=True, eq=False)
class Step:
    """One call of an operator."""

    name: str
    operator: Operator | None
    arguments: dict[str, Any]
    results: list[Value]
    module: str
    module_class: type
    is_used: bool
    #: The modules inside the model whose calls lead to it, from the outermost to `module`.
    callers: tuple[str, ...]

    @property
    def inputs(self) -> list[Value]:
        return list(_values_in(list(self.arguments.values())))

    @property
    def source(self) -> Value:
        return self.inputs[0]

    @property
    def result(self) -> Value:
        return self.results[0]

    def reason(self, cause: Cause) -> Reason:
        return Reason(cause, self.name, self.module)


def _values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from _values_in(item)


@dataclass(frozen=True, eq=False)
class Product:
    """An axis that a reshape turns into several, or makes from several.

    Only one of the factors can shrink, and later steps show which: of (heads, head size), attention
    pins the second.
    """

    #: The atoms of the long axis, with one dimension for each factor.
    atoms: Indices
    factors: Sequence[Axis | None]
    reason: Reason


@dataclass(frozen=True, eq=False)
class Sharing:
    """Row `i` of `copies` are repeats of `originals[i]`, as of a key for its query heads."""

    originals: Indices
    copies: Indices
    reason: Reason


@dataclass(frozen=True, eq=False)
class Balance:
    """Pieces of an axis that must all lose the same share of their positions."""

    pieces: Sequence[Indices]
    reason: Reason
    #: Whether the forward pass states the pieces' sizes, and does not just ask for equal ones.
    has_sizes: bool = False


class Couplings:
    """Collects the findings of the rules, over all the passes of one model."""

    def __init__(self, parameters: Collection[str]) -> None:
        self.parameters = parameters
        self.atom_count = 0
        self.ties: list[tuple[Indices, Indices]] = []
        self.pins: list[tuple[Indices, Reason]] = []
        #: Pins that the trial adds. They have no say in what the units are.
        self.late_pins: list[tuple[Indices, Reason]] = []
        self.heads: list[Indices] = []
        self.products: list[Product] = []
        self.sharings: list[Sharing] = []
        self.balances: list[Balance] = []
        self.zeros = Zeros()
        self.shapes: dict[str, tuple[int, ...]] = {}
        #: In the order of first use.
        self.stored: dict[StoredAxis, Axis] = {}
        #: Each role of a stored axis, and whether it has that role in a norm.
        self.roles: dict[StoredAxis, dict[Role, bool]] = {}

    def new_axis(self, size: int, *, is_repeat: bool = False) -> Axis | None:
        if size <= 1:
            return None
        self.atom_count += size
        return Axis(np.arange(self.atom_count - size, self.atom_count), is_repeat=is_repeat)

    def stored_axis(self, key: StoredAxis) -> Axis | None:
        size = self.shapes[key.tensor][key.axis] * key.blocks
        if key not in self.stored and (axis := self.new_axis(size)):
            zero = self.zeros.stored(key.tensor, key.axis, size) if key.blocks == 1 else None
            self.stored[key] = replace(axis, zero=zero, stored=key)
        return self.stored.get(key)

    def pin(self, reason: Reason, *axes: Axis | None) -> None:
        self.pins += [(axis.atoms, reason) for axis in axes if axis]

    def tie(self, step: Step, *axes: Axis | None) -> Axis | None:
        """Couple axes of one length, position by position, and return one of them."""
        known = [axis for axis in axes if axis]
        if len(known) < len(axes):
            self.pin(step.reason("fixed"), *known)
        self.ties += [(known[0].atoms, a.atoms) for a in known[1:] if a.atoms is not known[0].atoms]
        return known[0] if known else None

    def give_role(self, axis: Axis | None, role: Role, *, in_norm: bool = False) -> bool:
        """Note what a stored axis does. Returns False if `axis` is none, or cannot be masked."""
        if axis is None or axis.stored is None:
            return False
        if role != "statistic" and axis.stored.tensor not in self.parameters:
            return False
        roles = self.roles.setdefault(axis.stored, {})
        roles[role] = roles.get(role, False) or in_norm
        return True

    def read(self, step: Step, inputs: Axis | None, weight: Axis | None) -> None:
        """Note that a layer sums over `inputs`, each multiplied by a slice of its weight."""
        self.tie(step, inputs, weight)
        if not self.give_role(weight, "reader"):
            # A mask need not leave zeros in a weight that is computed, as by weight norm.
            is_computed = weight is not None and weight.stored is None
            computed = Reason("unknown", f"{step.name} with a computed weight", step.module)
            self.pin(computed if is_computed else step.reason("fixed"), inputs, weight)
            return
        assert weight is not None
        assert weight.stored is not None
        indices = weight.atoms - self.stored[weight.stored].atoms[0]
        uses = self.zeros.reads.setdefault((weight.stored.tensor, weight.stored.axis), [])
        uses.append((indices, zero_of(inputs)))

    def taken(self, axis: Axis | None, indices: Indices) -> Axis | None:
        """The axis that has the given positions of `axis`."""
        if axis is None:
            return None
        return Axis(axis.atoms[indices], self.zeros.taken(axis.zero, indices), axis.stored)


def zero_of(axis: Axis | None) -> Formula:
    return axis.zero if axis else None
