"""Formulas that tell, from the zeros of a model's tensors, which slices of a pass are all zero.

A formula gives one flag for each position along an axis. It is known by its number, and None stands
for one that is never true.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Formula = int | None
Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]


@dataclass(eq=False)
class Zeros:
    #: For each formula: its operation, the earlier formulas that it takes, and its settings.
    _formulas: list[tuple[str, Sequence[Formula], Any]] = field(default_factory=list)
    #: For a reader's tensor and axis, each use: the indices, and when their inputs are zero.
    reads: dict[tuple[str, int], list[tuple[Indices, Formula]]] = field(default_factory=dict)

    def _add(self, operation: str, operands: Sequence[Formula], settings: Any = None) -> int:
        self._formulas.append((operation, operands, settings))
        return len(self._formulas) - 1

    def stored(self, tensor: str, axis: int, length: int) -> Formula:
        return self._add("stored", (), (tensor, axis, length))

    def all_of(self, operands: Sequence[Formula]) -> Formula:
        if None in operands or not operands:
            return None
        return operands[0] if len(operands) == 1 else self._add("all", operands)

    def any_of(self, operands: Iterable[Formula]) -> Formula:
        known = [operand for operand in operands if operand is not None]
        return self._add("any", known) if len(known) > 1 else next(iter(known), None)

    def taken(self, operand: Formula, indices: Indices) -> Formula:
        """Pick positions. A row of `indices` gives one flag, which is true if all of its are."""
        return None if operand is None else self._add("take", [operand], indices)

    def joined(self, operands: Sequence[Formula], lengths: Sequence[int]) -> Formula:
        return self._add("join", operands, lengths)

    def evaluate(
        self, formula: int, tensors: Mapping[str, Tensor], known: dict[int, Flags]
    ) -> Flags:
        """Work out a formula. `known` keeps the results, for further calls on the same tensors."""
        # A deep network's formulas nest too deeply for recursion.
        pending = [formula]
        while pending:
            operation, operands, settings = self._formulas[number := pending.pop()]
            if number in known:
                continue
            if missing := [n for n in operands if n is not None and n not in known]:
                pending += [number, *missing]
            else:
                flags = [None if n is None else known[n] for n in operands]
                known[number] = _apply(operation, flags, settings, tensors)
        return known[formula]


def _apply(operation: str, flags: list[Any], settings: Any, tensors: Mapping[str, Tensor]) -> Any:
    if operation == "stored":
        name, axis, length = settings
        if name not in tensors:
            return np.zeros(length, bool)
        rows = (tensors[name].detach() != 0).movedim(axis, 0).reshape(length, -1)
        return ~rows.any(1).cpu().numpy()
    if operation == "take":
        return flags[0][settings].reshape(len(settings), -1).all(1)
    if operation == "join":
        pieces = zip(flags, settings, strict=True)
        return np.concatenate([np.zeros(n, bool) if f is None else f for f, n in pieces])
    return np.all(flags, 0) if operation == "all" else np.any(flags, 0)
