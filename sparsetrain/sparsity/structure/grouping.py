"""Sorting a model's units into groups, and working out the constraints of each."""

from collections.abc import Collection, Iterator

import numpy as np
import torch

from sparsetrain.sparsity.structure.couplings import Balance, Couplings, StoredAxis
from sparsetrain.sparsity.structure.groups import Graph, Group, Member, Reason, Role
from sparsetrain.sparsity.structure.solving import Placement, Units, components
from sparsetrain.sparsity.structure.zeros import Flags, Indices


class Grouping:
    """The graph that follows from a model's couplings.

    Args:
        found: What the rules found.
        adapters: The weights of PEFT's adapters. Their rank is no group.
    """

    def __init__(self, found: Couplings, adapters: Collection[str]) -> None:
        self._found, self.units = found, Units(found)
        self._stored = {key: self.units.of[axis.atoms] for key, axis in found.stored.items()}
        self._writers = [key for key in self._with_role("writer") if key.tensor not in adapters]
        self._pin_unusable()
        while not self._classify():
            pass
        self.placements: dict[str, Placement] = {}
        self.graph = Graph({group.name: group for group in self._groups()}, found.zeros)

    def _with_role(self, role: Role) -> list[StoredAxis]:
        return [key for key in self._stored if role in self._found.roles.get(key, ())]

    def _lie_in(self, keys: list[StoredAxis]) -> Flags:
        flags = np.zeros(self.units.count, bool)
        for key in keys:
            flags[self._stored[key]] = True
        return flags

    def _pin(self, flags: Flags, reason: Reason) -> None:
        """Pin those of the flagged units that are still free."""
        self.units.pin(np.flatnonzero((flags & (self.units.rank == 0))[self.units.of]), reason)

    def _pin_unusable(self) -> None:
        units, found = self.units, self._found
        is_written, is_read = self._lie_in(self._writers), self._lie_in(self._with_role("reader"))
        for sharing in units.sharings:
            is_read[units.of[sharing.originals]] = True
        # What no layer reads may be there for a hook, or be stored on a module.
        self._pin(~(is_written & is_read), Reason("fixed", "something other than a layer", ""))
        for key in found.stored:
            uses = [StoredAxis(key.tensor, 1, blocks) for blocks in self._blocks(key)]
            if sum(use in found.roles for use in uses) > 1:
                self._pin(self._lie_in(uses), Reason("fixed", "a shared grouped convolution", ""))

    def _blocks(self, key: StoredAxis) -> list[int]:
        """For a grouped weight's second axis, all the numbers of blocks with which it is used."""
        if key.blocks == 1:
            return []
        return [other.blocks for other in self._stored if other[:2] == key[:2]]

    def _classify(self) -> bool:
        """Give each unit a group, and a cell in it. Returns False if it had to pin more units.

        Units are in one cell if they lie in the same tensors, and in the same piece of each
        balance. Cells are in one group if a balance spans them.
        """
        units = self.units
        balances = [balance for balance in self._found.balances if self._binds(balance)]
        # A sum of random numbers, one for each place in which a unit lies, stands for those places.
        draw = np.random.default_rng(0).integers
        places = units.rank * 2 + units.is_head
        pieces = [units.of[piece] for balance in balances for piece in balance.pieces]
        for inside in self._stored.values():
            np.add.at(places, inside, draw(1 << 62))
        for piece in pieces:
            np.add.at(places, piece[units.rank[piece] == 0], draw(1 << 62))
        _, self._cells = np.unique(places, return_inverse=True)
        spans = [np.concatenate(balance.pieces) for balance in balances]
        spans += [sharing.copies.ravel() for sharing in units.sharings]
        spanned = [self._cells[units.of[atoms[units.are_free(atoms)]]] for atoms in spans]
        pairs = [(cells[1:], cells[:-1]) for cells in spanned]
        self._group_of = components(int(self._cells.max()) + 1, pairs)[self._cells]
        unmet = [balance for balance in balances if not self._can_be_met(balance)]
        for balance in unmet:
            atoms = np.concatenate(balance.pieces)
            units.pin(atoms[units.are_free(atoms)], balance.reason)
        for sharing in units.sharings:
            if not units.are_free(sharing.copies).all():
                for atoms in (sharing.originals, sharing.copies):
                    units.pin(atoms[units.are_free(atoms)], sharing.reason)
        return not unmet

    def _binds(self, balance: Balance) -> bool:
        pieces = [np.sort(self.units.of[piece]) for piece in balance.pieces]
        inside = np.concatenate(pieces)
        if self.units.rank[inside].all() or all(np.array_equal(p, pieces[0]) for p in pieces):
            return False
        # A fused projection is cut where its module's numbers of heads say, which the trial checks.
        return not (balance.has_sizes and self.units.is_head[inside].any())

    def _can_be_met(self, balance: Balance) -> bool:
        """Whether it holds when all the cells of its group lose the same share."""
        units = self.units
        free = [units.are_free(piece) for piece in balance.pieces]
        if any(f.sum() * len(free[0]) != free[0].sum() * len(f) for f in free):
            return False
        inside = units.of[np.concatenate(balance.pieces)][np.concatenate(free)]
        if not len(inside):
            return True
        shared = [units.of[a].ravel() for s in units.sharings for a in (s.originals, s.copies)]
        if shared and np.isin(inside, np.concatenate(shared)).any():
            return False
        group = np.flatnonzero(self._group_of == self._group_of[inside[0]])
        is_of_one_kind = len(set(units.is_head[group])) == 1
        return is_of_one_kind and self._parts(group).shape[1] > 1

    def _parts(self, group: Indices) -> Indices:
        """Cut a group's cells into rows of one length. If those lose equally, so do the cells."""
        cells = self._cells[group]
        width = np.gcd.reduce(np.unique(cells, return_counts=True)[1])
        rows = np.argsort(cells, kind="stable").reshape(-1, width)
        return rows[np.argsort(rows[:, 0])]

    def _groups(self) -> Iterator[Group]:
        units = self.units
        group_of = self._group_of.copy()
        sharings = {}
        for sharing in units.sharings:
            copies, originals = units.of[sharing.copies], units.of[sharing.originals]
            sharings[group_of[copies[0, 0]]] = sharing
            if not units.rank[originals].any() or units.rank[copies].any():
                group_of[originals] = group_of[copies[0, 0]]
            else:
                units.pin(sharing.originals[units.are_free(sharing.originals)], sharing.reason)
        inside: dict[int, list[StoredAxis]] = {}
        for key, held in self._stored.items():
            for number in np.unique(group_of[held]).tolist():
                inside.setdefault(number, []).append(key)
        writers, done = set(self._writers), set()
        for writer in self._writers:
            for number in dict.fromkeys(group_of[self._stored[writer]].tolist()):
                if number in done:
                    continue
                done.add(number)
                held = np.concatenate([self._stored[k] for k in inside[number] if k in writers])
                held = held[group_of[held] == number]
                own = held[np.sort(np.unique(held, return_index=True)[1])]
                placement, parts = Placement(own), self._parts(own)
                if number in sharings:
                    sharing = sharings[number]
                    originals = units.of[sharing.originals]
                    shared = originals if group_of[originals[0]] == number else None
                    placement = Placement(units.of[sharing.copies].ravel(), shared)
                    parts = np.arange(sharing.copies.size).reshape(sharing.copies.shape)
                yield self._group(writer.tensor, placement, parts, inside[number])

    def _group(
        self, writer: str, placement: Placement, parts: Indices, keys: list[StoredAxis]
    ) -> Group:
        name, repeats = writer, 0
        while name in self.placements:
            name = f"{writer}#{(repeats := repeats + 1)}"
        self.placements[name] = placement
        first = int(placement.units[0])
        kept = self.units.reason(first)
        if kept is None and len(placement.units) == 1:
            kept = Reason("fixed", "a layer of one unit", writer.rpartition(".")[0])
        return Group(
            name=name,
            kind="head" if self.units.is_head[first] else "channel",
            size=len(placement.units),
            members=tuple(m for key in keys for m in self._members(key, placement, parts)),
            parts=torch.from_numpy(parts),
            parts_can_go=placement.shared is not None,
            kept=kept,
        )

    def _members(self, key: StoredAxis, placement: Placement, parts: Indices) -> Iterator[Member]:
        indices, owners = _found_in(self._stored[key], placement.units)
        if placement.shared is not None:
            more, rows = _found_in(self._stored[key], placement.shared)
            indices = np.concatenate([indices, more.repeat(parts.shape[1])])
            owners = np.concatenate([owners, parts[rows].ravel()])
        roles: dict[Role, bool] = self._found.roles.get(key) or {"other": False}
        for role, in_norm in roles.items():
            yield Member(
                tensor=key.tensor,
                shape=self._found.shapes[key.tensor],
                axis=key.axis,
                role=role,
                units=torch.from_numpy(owners),
                indices=torch.from_numpy(indices),
                blocks=key.blocks,
                in_norm=in_norm,
            )


def _found_in(held: Indices, wanted: Indices) -> tuple[Indices, Indices]:
    """The places in `held` that hold one of `wanted`, and for each its place in `wanted`."""
    order = np.argsort(wanted)
    nearest = order[np.searchsorted(wanted[order], held).clip(max=len(wanted) - 1)]
    places = np.flatnonzero(wanted[nearest] == held)
    return places, nearest[places]
