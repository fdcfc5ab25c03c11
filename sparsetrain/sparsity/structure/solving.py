"""Settling which atoms make up one unit, and which units are pinned."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from sparsetrain.sparsity.structure.couplings import Couplings, Product, Sharing
from sparsetrain.sparsity.structure.groups import Reason
from sparsetrain.sparsity.structure.zeros import Flags, Indices

#: Of several reasons to keep a unit, the one that comes last here is given.
_CAUSES = ("idle", "statistics", "size", "fixed", "unknown", "output")


def components(count: int, pairs: list[tuple[Indices, Indices]]) -> Indices:
    """Number the sets into which `pairs` join `count` things."""
    if not pairs:
        return np.arange(count)
    first, second = (np.concatenate([pair[side].ravel() for pair in pairs]) for side in (0, 1))
    edges = coo_array((np.ones(len(first), bool), (first, second)), shape=(count, count))
    return np.asarray(connected_components(edges, directed=False)[1], np.int64)


class Units:
    """The sets of tied atoms. Arrays here have an entry for each such unit."""

    def __init__(self, found: Couplings) -> None:
        self._found = found
        self._pins = list(found.pins)
        #: For each atom, its unit.
        self.of = np.arange(found.atom_count)
        self._join(found.ties)
        self._choose_factors()
        #: The repeats whose copies are query heads, which can go one by one.
        self.sharings = self._settle_sharings()
        for atoms, reason in found.late_pins:
            self.pin(atoms, reason)

    def _join(self, ties: list[tuple[Indices, Indices]]) -> None:
        pairs = [(self.of[first], self.of[second]) for first, second in ties]
        self.of = components(int(self.of.max(initial=0)) + 1, pairs)[self.of]
        self.count = int(self.of.max(initial=0)) + 1
        self.is_head = np.zeros(self.count, bool)
        for atoms in self._found.heads:
            self.is_head[self.of[atoms]] = True
        #: 0 for a unit that can go, and otherwise 1 more than its cause's place in `_CAUSES`.
        self.rank = np.zeros(self.count, np.int64)
        self._reason_numbers = np.zeros(self.count, np.int64)
        for number in range(len(self._pins)):
            self._apply_pin(number)

    def _apply_pin(self, number: int) -> None:
        atoms, reason = self._pins[number]
        units, rank = self.of[atoms.ravel()], _CAUSES.index(reason.cause) + 1
        units = units[self.rank[units] < rank]
        self.rank[units], self._reason_numbers[units] = rank, number

    def pin(self, atoms: Indices, reason: Reason) -> None:
        self._pins.append((atoms, reason))
        self._apply_pin(len(self._pins) - 1)

    def reason(self, unit: int) -> Reason | None:
        return self._pins[self._reason_numbers[unit]][1] if self.rank[unit] else None

    def are_free(self, atoms: Indices) -> Flags:
        return np.asarray(self.rank[self.of[atoms]] == 0)

    def _choose_factors(self) -> None:
        """Decide for each reshape which factor shrinks, beginning where there is no choice."""
        pending = list(self._found.products)
        while pending:
            options = {product: self._open_factors(product) for product in pending}
            ready = [product for product in pending if len(options[product]) < 2] or pending[:1]
            ties = []
            for product in ready:
                chosen = next(iter(options[product]), None)
                for dim, factor in enumerate(product.factors):
                    if factor and dim == chosen:
                        rows = np.moveaxis(product.atoms, dim, 0).reshape(len(factor.atoms), -1)
                        ties.append((rows, factor.atoms.repeat(rows.shape[1])))
                    elif factor:
                        self.pin(factor.atoms, product.reason)
                if chosen is None:
                    self.pin(product.atoms, self._why_closed(product))
            self._join(ties)
            settled = set(ready)
            pending = [product for product in pending if product not in settled]

    def _open_factors(self, product: Product) -> list[int]:
        """The factors that might shrink, best first.

        One that only a norm's statistics hold counts too, so that its group has all its members.
        """
        ranked, whole = [], self.of[product.atoms]
        for dim, factor in enumerate(product.factors):
            if factor and (rank := self.rank[units := self.of[factor.atoms]].min()) <= 1:
                if (whole == whole.take([0], dim)).all():
                    continue  # It runs within the units, as an image's rows do within a channel.
                is_head = self.is_head[units].any()
                ranked.append((rank, not is_head, 0 if is_head else -len(units), dim))
        return [dim for *_, dim in sorted(ranked)]

    def _why_closed(self, product: Product) -> Reason:
        units = [self.of[factor.atoms[0]] for factor in product.factors if factor]
        telling = max(units, key=lambda unit: (self.is_head[unit], self.rank[unit]))
        return self.reason(telling) or product.reason

    def _settle_sharings(self) -> list[Sharing]:
        """Keep the sharings of keys and values among query heads. In others, copies go together."""
        sharings = list(self._found.sharings)
        while sharings:
            # Keys and values that serve the same query heads go together.
            first: dict[bytes, Sharing] = {}
            pairs = [(first.setdefault(self.of[s.copies].tobytes(), s), s) for s in sharings]
            self._join([(one.originals, other.originals) for one, other in pairs])
            sharings = list(first.values())
            atoms = [atoms.ravel() for s in sharings for atoms in (s.originals, s.copies)]
            uses = np.bincount(self.of[np.concatenate(atoms)], minlength=self.count)
            others = [sharing for sharing in sharings if not self._is_regular(sharing, uses)]
            if not others:
                break
            self._join([(s.copies, s.originals.repeat(s.copies.shape[1])) for s in others])
            sharings = [sharing for sharing in sharings if sharing not in others]
        return sharings

    def _is_regular(self, sharing: Sharing, uses: Indices) -> bool:
        copies, originals = self.of[sharing.copies], self.of[sharing.originals]
        are_distinct = (uses[copies] == 1).all() and (uses[originals] == 1).all()
        are_heads = self.is_head[copies].all() and not self.is_head[originals].any()
        return bool(are_distinct and are_heads and not self.rank[copies].any())


@dataclass(frozen=True, eq=False)
class Placement:
    """Where a group's units are among all the `Units`."""

    units: Indices
    #: For each row of the group's parts, the unit of the keys and values that go with it.
    shared: Indices | None = None
