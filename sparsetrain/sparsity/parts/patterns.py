"""Patterns say what shape a mask may have.

A pattern views a weight as a matrix of units. A unit is kept or pruned whole, and every row of
that matrix keeps the same number of units.
"""

import functools
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.errors import UsageError, instance_at
from sparsetrain.sparsity.layers.batched import are_batchable
from sparsetrain.sparsity.layers.names import Masks, Slot
from sparsetrain.sparsity.parts.budgets import Budget, Global, Uniform, ranks_layers_together
from sparsetrain.sparsity.parts.selection import top_count, top_per_row


@dataclass(frozen=True)
class Pattern:
    """The unstructured pattern, in which every weight is a unit, and the base of the others.

    A pattern says what shape a mask may have. A unit is a set of weights that are kept or pruned
    together. In a subclass, override `select`. For methods that regrow, also override `to_units`
    and `from_units`.

    Examples:
        >>> scores = {"a": torch.tensor([1.0, 5.0]), "b": torch.tensor([4.0, 3.0])}
        >>> st.parts.Pattern().select(scores, 2)
        {'a': tensor([False,  True]), 'b': tensor([ True, False])}
    """

    def to_units(self, values: Tensor) -> Tensor:
        """View a weight as a matrix of units, each with the mean of `values` over it.

        Every row of that matrix keeps the same number of units.
        """
        return values.reshape(1, -1)

    def from_units(self, units: Tensor, size: torch.Size) -> Tensor:
        """Undo `to_units`, giving each weight of a tensor of `size` the value of its unit."""
        return units.reshape(size)

    def kept_units(self, mask: Tensor) -> Tensor:
        """Mark the units in which `mask` keeps any weight."""
        return self.to_units(mask.float()) > 0

    def check(self, sparsity: float, budget: Budget) -> None:
        """Refuse a target that this pattern cannot meet."""

    def obstacle(self, slot: Slot, is_output: bool) -> str | None:
        """Say why a tensor cannot take this pattern and stays dense, or return None if it can."""
        return None

    def select(self, scores: Mapping[str, Tensor], count: int | Tensor) -> Masks:
        """Masks that keep the best `count` weights, as nearly as the pattern allows.

        A score of -inf marks an entry that must not be kept. A subclass of your own is always given
        `count` as an int.
        """
        return dict(zip(scores, top_count(list(scores.values()), count), strict=True))


@dataclass(frozen=True)
class _Pooled(Pattern):
    """Units of several weights, ranked by their mean score."""

    def select(self, scores: Mapping[str, Tensor], count: int | Tensor) -> Masks:
        units = [self.prioritised(self.to_units(score)) for score in scores.values()]
        ranked = torch.cat(units, dim=1)[0]
        with ranked.device:
            weights = torch.cat([self.unit_sizes(score.shape) for score in scores.values()])
        # Units differ in size, so take the prefix of the ranking that comes nearest to `count`:
        # a unit is taken if at least half of it fits.
        order = ranked.argsort(descending=True, stable=True)
        taken = (2 * weights[order].cumsum(0) - weights[order] <= 2 * count).sum()
        taken = torch.maximum(taken, ranked.isposinf().sum())
        return {
            name: self.from_units(chosen, score.shape)
            for (name, score), chosen in zip(scores.items(), top_count(units, taken), strict=True)
        }

    def prioritised(self, units: Tensor) -> Tensor:
        """Give the units that must be kept a score of inf."""
        return units

    def unit_sizes(self, size: torch.Size) -> Tensor:
        """Count the weights in each unit of a tensor of `size`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Block(_Pooled):
    """Tiles of the `(out, in × kernel)` matrix. Tiles at the edges may be smaller."""

    rows: int
    columns: int

    def obstacle(self, slot: Slot, is_output: bool) -> str | None:
        return "it is no matrix" if slot.parameter.dim() < 2 else None

    def to_units(self, values: Tensor) -> Tensor:
        totals = self._tile_sums(values.flatten(1))
        with values.device:
            return (totals / self.unit_sizes(values.shape))[None]

    def from_units(self, units: Tensor, size: torch.Size) -> Tensor:
        tiles = units.reshape(math.ceil(size[0] / self.rows), -1)
        matrix = tiles.repeat_interleave(self.rows, 0).repeat_interleave(self.columns, 1)
        return matrix[: size[0], : size[1:].numel()].reshape(size)

    def unit_sizes(self, size: torch.Size) -> Tensor:
        heights = torch.arange(size[0], 0, -self.rows).clamp(max=self.rows)
        widths = torch.arange(size[1:].numel(), 0, -self.columns).clamp(max=self.columns)
        return heights.outer(widths).flatten()

    def _tile_sums(self, matrix: Tensor) -> Tensor:
        height, width = matrix.shape
        padded = functional.pad(matrix, (0, -width % self.columns, 0, -height % self.rows))
        tiles = padded.reshape(len(padded) // self.rows, self.rows, -1, self.columns)
        return tiles.sum((1, 3)).flatten()


@dataclass(frozen=True)
class Rows(_Pooled):
    """Each layer's whole output rows, with their biases and their entries in the next norm.

    No other layer loses anything. Each keeps at least one row, and the output layer keeps all.
    """

    def obstacle(self, slot: Slot, is_output: bool) -> str | None:
        if is_output:
            return "its channels are the model's outputs"
        if slot.kind.layout.is_stacked:
            return "its experts share their channels"
        if not slot.is_layer_weight:
            return "it is no conv or linear weight"
        return slot.kind.channelless or _row_obstacle(slot)

    def to_units(self, values: Tensor) -> Tensor:
        return values.flatten(1).mean(1)[None]

    def from_units(self, units: Tensor, size: torch.Size) -> Tensor:
        return units.reshape(-1, 1).repeat(1, size[1:].numel()).view(size)

    def prioritised(self, units: Tensor) -> Tensor:
        return units.masked_fill(top_per_row(units, 1), math.inf)

    def unit_sizes(self, size: torch.Size) -> Tensor:
        return torch.full((size[0],), size[1:].numel())


@dataclass(frozen=True)
class Units(Pattern):
    """Whole channels or heads, in every tensor that writes or reads them.

    A scheduler with this pattern sees groups of units in place of weights: see `unit_view`.
    """

    kinds: tuple[str, ...] = ("channel",)
    #: What the number of channels that a group keeps is rounded to a multiple of.
    multiple: int = 1

    def select(self, scores: Mapping[str, Tensor], count: int | Tensor) -> Masks:
        raise UsageError(
            "Channels and heads are chosen for whole groups of layers, and not from the scores of "
            'single weights. Use st.parts.Prune, or pattern="rows".'
        )


@dataclass(frozen=True)
class FanIn(Pattern):
    """The same number of weights into every output unit. The count is rounded down."""

    def check(self, sparsity: float, budget: Budget) -> None:
        if ranks_layers_together(budget):
            raise UsageError("Constant fan-in needs a budget for each layer: uniform, er or erk.")

    def obstacle(self, slot: Slot, is_output: bool) -> str | None:
        return _row_obstacle(slot)

    def to_units(self, values: Tensor) -> Tensor:
        return values.flatten(1)

    def select(self, scores: Mapping[str, Tensor], count: int | Tensor) -> Masks:
        if len(scores) > 1:
            raise UsageError("Constant fan-in cannot be chosen across layers.")
        ((name, score),) = scores.items()
        if not isinstance(count, Tensor) and count < len(score):
            raise UsageError(
                f"{name!r} may keep {count} weights, too few for a constant fan-in of 1 over its "
                f"{len(score)} outputs. Lower the sparsity, or exclude the layer."
            )
        return {name: top_per_row(self.to_units(score), count // len(score)).reshape(score.shape)}


@dataclass(frozen=True)
class NOfM(Pattern):
    """`n` of every `m` consecutive input channels, which is what sparse tensor cores need.

    On the way to that sparsity, the best `n` of each group are safe and the rest compete.
    """

    n: int
    m: int

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def check(self, sparsity: float, budget: Budget) -> None:
        if not math.isclose(sparsity, self.sparsity, abs_tol=1e-9):
            raise UsageError(
                f"The pattern {self.n}:{self.m} means sparsity={self.sparsity}, not {sparsity}."
            )
        if not isinstance(budget, Global | Uniform):
            raise UsageError(
                f"The pattern {self.n}:{self.m} fixes every layer's sparsity. Use budget=uniform."
            )

    def obstacle(self, slot: Slot, is_output: bool) -> str | None:
        if (obstacle := _row_obstacle(slot)) is not None:
            return obstacle
        stand_in = torch.empty(slot.parameter.shape, device="meta")
        inputs = slot.kind.layout.to_rows(stand_in)[0].shape[1]
        return f"its {inputs} inputs are no multiple of {self.m}" if inputs % self.m else None

    def to_units(self, values: Tensor) -> Tensor:
        return values.movedim(1, -1).reshape(-1, self.m)

    def from_units(self, units: Tensor, size: torch.Size) -> Tensor:
        return units.reshape(size[0], *size[2:], size[1]).movedim(-1, 1)

    def best(self, scores: Tensor) -> Tensor:
        """Mark the `n` highest scores of every group."""
        return self.from_units(top_per_row(self.to_units(scores), self.n), scores.shape)

    def select(self, scores: Mapping[str, Tensor], count: int | Tensor) -> Masks:
        safe = dict(zip(scores, self._best_of_each(list(scores.values())), strict=True))
        fewest = sum(score.numel() for score in scores.values()) // self.m * self.n
        if isinstance(count, Tensor):
            count = count.clamp(min=fewest)
        elif count <= fewest:
            return safe
        raised = {name: score.masked_fill(safe[name], math.inf) for name, score in scores.items()}
        return super().select(raised, count)

    def _best_of_each(self, scores: list[Tensor]) -> list[Tensor]:
        """Apply `best` to each layer. An accelerator sorts all their groups in one operation."""
        if type(self).best is not NOfM.best or not are_batchable(scores):
            return list(map(self.best, scores))
        units = list(map(self.to_units, scores))
        kept = top_per_row(torch.cat(units), self.n).split([len(groups) for groups in units])
        return [self.from_units(k, score.shape) for k, score in zip(kept, scores, strict=True)]


@dataclass(frozen=True)
class Transposable(NOfM):
    """2:4 along the inputs and along the outputs, so that the backward pass is sparse too.

    Each 4×4 tile takes the best of the 90 masks that have two entries in every row and column.
    """

    n: int = 2
    m: int = 4

    def obstacle(self, slot: Slot, is_output: bool) -> str | None:
        if (obstacle := super().obstacle(slot, is_output)) is not None:
            return obstacle
        outputs = len(slot.kind.layout.to_rows(torch.empty(slot.parameter.shape, device="meta"))[0])
        return f"its {outputs} outputs are no multiple of 4" if outputs % 4 else None

    def best(self, scores: Tensor) -> Tensor:
        matrix = scores.movedim(1, -1).flatten(1)
        # A score of -inf times a 0 of a tile would be NaN.
        lowest = -16 * matrix.nan_to_num(neginf=0).abs().max() - 1
        tiles = matrix.clamp(min=lowest).unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).transpose(1, 2)
        choices = _tiles(scores.device)
        chosen = choices[(tiles.flatten(2) @ choices.flatten(1).T.to(scores.dtype)).argmax(2)]
        return self.from_units(chosen.transpose(1, 2), scores.shape)


@functools.cache
def _tiles(device: torch.device) -> Tensor:
    rows = [row for row in itertools.product((False, True), repeat=4) if sum(row) == 2]
    tiles = torch.tensor(list(itertools.product(rows, repeat=4)))
    return tiles[(tiles.sum(1) == 2).all(1)].to(device)


def _row_obstacle(slot: Slot) -> str | None:
    if slot.parameter.dim() < 2:
        return "it is no matrix"
    return slot.kind.rowless


_LONGEST_BLOCK_SIDE = 8_192
_NAMED = {
    "unstructured": Pattern(),
    "fan_in": FanIn(),
    "rows": Rows(),
    "head": Units(("head",)),
    "transposable": Transposable(),
}


def implied_sparsity(pattern: object, otherwise: float) -> float:
    """The sparsity that a config's pattern fixes, if it is N:M."""
    try:
        parsed = as_pattern(str(pattern))
    except UsageError:  # The method reports it.
        return otherwise
    return parsed.sparsity if isinstance(parsed, NOfM) else otherwise


def usual_budget(pattern: object) -> str:
    """The budget of a one-shot method that is given none.

    Groups of units each lose the same share, since their scores have no common scale, and since a
    stock config can describe only blocks of equal width.
    """
    is_named = isinstance(pattern, str) and (pattern == "head" or _channels_in(pattern))
    return "uniform" if is_named or isinstance(pattern, Units) else "global"


def _channels_in(text: str) -> Units | None:
    """Read a name such as `channel`, `channel8` or `channel8+head`."""
    rest = text.removeprefix("head+") if text.startswith("head+") else text.removesuffix("+head")
    if (found := re.fullmatch(r"channel([1-9]\d{0,5})?", rest)) is None:
        return None
    return Units(("channel",) if rest == text else ("channel", "head"), int(found[1] or 1))


def as_pattern(pattern: str | Pattern) -> Pattern:
    """Make a pattern from a name such as `2:4` or `block4x4`, or from an import path."""
    if isinstance(pattern, str) and re.fullmatch(r"[^\W\d]\w*(\.\w+)+", pattern):
        pattern = instance_at(pattern, "pattern")
    if isinstance(pattern, Pattern):
        return pattern
    text = str(pattern)
    if text in _NAMED:
        return _NAMED[text]
    if (channels := _channels_in(text)) is not None:
        return channels
    if (ratio := re.fullmatch(r"([1-9]\d*):(\d+)", text)) and int(ratio[1]) <= int(ratio[2]):
        return NOfM(int(ratio[1]), int(ratio[2]))
    if tile := re.fullmatch(r"block([1-9]\d*)x([1-9]\d*)", text):
        if max(int(tile[1]), int(tile[2])) > _LONGEST_BLOCK_SIDE:
            raise UsageError(f"{text} is over the limit of {_LONGEST_BLOCK_SIDE:,} for a side.")
        return Block(int(tile[1]), int(tile[2]))
    raise UsageError(
        f"There is no pattern {pattern!r}. Choose unstructured, N:M (such as '2:4', in quotes in "
        "a YAML file), blockRxC (such as block4x4), fan_in, transposable, rows, channel, "
        "channelN (such as channel8), head or channel+head."
    )
