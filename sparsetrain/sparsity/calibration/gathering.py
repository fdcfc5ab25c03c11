"""Feeding one block's inputs to gatherers, one for all the layers that read the same tensor."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from torch import Tensor

from sparsetrain.base.torch_internals.tensors import version_of
from sparsetrain.sparsity.calibration.layer_inputs import input_rows
from sparsetrain.sparsity.calibration.statistics import Gatherer
from sparsetrain.sparsity.calibration.watching import Use

_Gatherer = TypeVar("_Gatherer", bound=Gatherer)


class Gathering(Generic[_Gatherer]):
    """A layer whose first input is the one that another has just had follows that other layer.

    Queries, keys and values thus need one Hessian. If a follower ever gets another input than its
    leader, `is_sound` says so, and the block must be gathered again without sharing.
    """

    def __init__(self, gatherer_for: Callable[[str], _Gatherer], may_share: bool) -> None:
        self._gatherer_for, self._may_share = gatherer_for, may_share
        self._gatherers: dict[str, _Gatherer] = {}
        self._leaders: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        #: The latest input that was gathered, with its version and its layer.
        self._latest: tuple[Tensor, int, str] | None = None
        self._has_diverged = False

    def add(self, use: Use, real: Tensor | None) -> None:
        name, inputs = use.name, use.inputs
        is_plain = use.window is None and use.group is None and not inputs.is_inference()
        self._uses[name] += 1
        leader = None
        if is_plain and self._latest is not None:
            latest, version, reader = self._latest
            is_same = latest is inputs and version == version_of(inputs)
            if is_same and reader != name and self._uses[reader] == self._uses[name]:
                leader = reader
        if leader is not None and self._may_share and self._uses[name] == 1:
            self._leaders[name] = leader
        if name in self._leaders:
            self._has_diverged |= self._leaders[name] != leader
            return
        if name not in self._gatherers:
            self._gatherers[name] = self._gatherer_for(name)
        for rows in input_rows(inputs, use.window, real):
            self._gatherers[name].add(rows, use.group or 0)
        self._latest = (inputs, version_of(inputs), name) if is_plain else None

    def is_sound(self) -> bool:
        counts = (self._uses[name] == self._uses[leader] for name, leader in self._leaders.items())
        return not self._has_diverged and all(counts)

    def finished(self, names: Sequence[str]) -> dict[str, _Gatherer]:
        """Return each weight's gatherer. One that no input has reached is empty."""
        for name in names:
            if name not in self._leaders:
                if name not in self._gatherers:
                    self._gatherers[name] = self._gatherer_for(name)
                self._gatherers[name].finish()
        return {name: self._gatherers[self._leaders.get(name, name)] for name in names}
