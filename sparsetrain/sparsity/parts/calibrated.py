"""Schedulers that prune a trained network once, by the inputs that its layers see."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparsetrain.base import ranks
from sparsetrain.base.precision import without_autocast
from sparsetrain.errors import UsageError, check_at_least, check_fraction, resolved, suggest, warn
from sparsetrain.sparsity.calibration import input_scores, layer_inputs, offloading, sparsegpt
from sparsetrain.sparsity.calibration.input_scores import InputScore
from sparsetrain.sparsity.calibration.passes import Passes
from sparsetrain.sparsity.calibration.statistics import InputStatistics
from sparsetrain.sparsity.layers.names import Masks, Slot, find_slots
from sparsetrain.sparsity.parts import bounds, rows
from sparsetrain.sparsity.parts.budgets import (
    Budget,
    BudgetLike,
    as_budget,
    quotas_of,
    ranks_layers_together,
)
from sparsetrain.sparsity.parts.calibrating import (
    Blocks,
    listed,
    passes_over,
    statistics_by_block,
    warn_of_few_rows,
)
from sparsetrain.sparsity.parts.network import Network, OnDemand
from sparsetrain.sparsity.parts.patterns import NOfM, Pattern, as_pattern
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Once
from sparsetrain.sparsity.parts.selection import apportion, top_count, top_per_row

_MOST_BITS = 16
#: Sorting takes 12 bytes an entry, so rows are ranked in pieces of about this many entries.
_MOST_SORTED = 1 << 20


class Calibrated(PruningScheduler):
    """Prunes block by block, so that each block is fitted to the outputs of the pruned ones."""

    may_use_loss = False
    reads_offloaded = True
    sparsity: float
    budget: Budget
    #: Whether it needs the products of all pairs of inputs, and not only their squares.
    needs_pairs: bool

    def __init__(
        self, name: str, sparsity: float, budget: BudgetLike, pattern: str | Pattern, blocks: Blocks
    ) -> None:
        super().__init__(Once())
        check_fraction("sparsity", sparsity)
        self.sparsity, self.budget, self.blocks = sparsity, as_budget(budget), blocks
        self.pattern, self.name = as_pattern(pattern), name
        if type(self.pattern) not in (Pattern, NOfM):
            raise UsageError(f"{self.name} takes the unstructured pattern, or N:M such as 2:4.")
        if ranks_layers_together(self.budget):
            raise UsageError(
                f"{self.name}'s scores have no common scale across layers, so it cannot take a "
                "global budget. Use uniform, erk or owl."
            )
        self.pattern.check(sparsity, self.budget)

    @property
    def needs_calibration(self) -> bool:
        return True

    def obstacles(self, network: Network) -> Mapping[str, str | None]:
        slots = find_slots(network.model)
        return {name: layer_inputs.calibration_obstacle(slots[name]) for name in network.weights}

    def description(self) -> list[object]:
        return [*super().description(), float(self.sparsity), type(self.budget).__name__]

    def updates(self, network: Network, amount: float) -> Iterator[Masks]:
        slots, masks, unseen = find_slots(network.model), {}, []
        counts = self._counts(network, slots)
        with passes_over(network, self.blocks, self.name) as passes:
            assert network.calibration is not None
            if network.calibration.is_rehearsal:
                return
            warns = not network.calibration.is_quiet
            products = torch.float32 if self.needs_pairs else None
            sizes: dict[str, tuple[int, int]] = {}
            for block, statistics in statistics_by_block(passes, products, warns):
                unseen += [name for name in block.weights if name not in statistics]
                sizes |= {n: (min(s.counts), s.mean.shape[1]) for n, s in statistics.items()}
                for name in list(statistics):
                    # The mask is written at once, so that it is in memory only once.
                    masks[name] = network.parametrizations[name].mask.copy_(
                        self._prune(name, passes, network, statistics.pop(name), counts[name])
                    )
        if self.refits_weights and warns:
            warn_of_few_rows(sizes)
        if not masks:
            raise UsageError(f"{self.name} cannot see the inputs of {listed(unseen)}.")
        if unseen:
            warn(
                f"These stay dense, since the model uses them in a function that hides their "
                f"inputs: {listed(unseen)}. Exclude them to say so."
            )
        yield masks

    def _counts(self, network: Network, slots: Mapping[str, Slot]) -> dict[str, list[int]]:
        """Work out how many entries each weight keeps or, if it holds experts, each of those."""

        def values(name: str) -> Tensor:
            is_offloaded = offloading.is_offloaded(slot := slots[name])
            return offloading.read(slot) if is_offloaded else network.weights[name]

        view = rows.by_rows(replace(network, weights=OnDemand(network.sizes, values)))
        quotas = quotas_of(self.budget, view, self.sparsity)
        if any(len(names) > 1 for names in quotas):
            raise UsageError(
                f"{self.name} needs a budget that gives each layer a count of its own."
            )
        bounds.check_quotas(quotas, self.pattern, view)
        counts = {}
        for name, size in network.sizes.items():
            slot = slots[name]
            if slot.kind.layout.is_stacked:
                counts[name] = [quotas[f"{name}.{expert}",] for expert in range(size[0])]
            else:
                joined = slot.kind.joined_experts
                parts = 1 if joined is None else getattr(slot.module, joined)
                counts[name] = apportion([quotas[name,] / parts] * parts, quotas[name,])
        return counts

    def solve(
        self, name: str, weight: Tensor, statistics: InputStatistics, forced: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Prune one layer, and return its new values and a mask that keeps `count` of them.

        The weight, the results and `forced`, which marks what must be pruned, have the form of
        `as_matrices`. Other layers may share the `statistics`, so they must not be changed.
        """
        raise NotImplementedError

    def _prune(
        self,
        name: str,
        passes: Passes,
        network: Network,
        statistics: InputStatistics,
        counts: list[int],
    ) -> Tensor:
        """Give one weight its new values, and return its mask."""
        slot = passes.slots[name]
        weight = layer_inputs.as_matrices(passes.weight(name), slot)
        if not weight.isfinite().all():
            raise UsageError(f"{name} has weights that are not finite (NaN or inf).")
        forced = ~layer_inputs.as_matrices(network.masks[name].to(weight.device), slot)
        values, mask = torch.empty_like(weight), torch.empty_like(forced)
        for expert, count in enumerate(counts):
            own = slice(expert, expert + 1) if len(counts) > 1 else slice(None)
            with without_autocast(weight.device):
                solved = self.solve(
                    name, weight[own], statistics.of_groups(own), forced[own], count
                )
            values[own].copy_(solved[0])
            mask[own].copy_(solved[1])
        values = ranks.tensors_from_main([values.masked_fill_(~mask, 0)])[0]
        if not values.isfinite().all():
            raise UsageError(f"{self.name}'s new weights for {name} overflow {weight.dtype}.")
        passes.overwrite(name, layer_inputs.as_stored(values, slot))
        return layer_inputs.as_stored(mask, slot)


class Wanda(Calibrated):
    """Keeps the weights with the highest calibrated score, of each output or of the whole layer."""

    def __init__(
        self,
        sparsity: float,
        budget: BudgetLike,
        pattern: str | Pattern,
        blocks: Blocks,
        score: str | InputScore,
        compare: str,
    ) -> None:
        self.score, self.compare = _as_input_score(score), compare
        name = "Wanda" if self.score is input_scores.wanda else input_scores.name_of(self.score)
        super().__init__(name, sparsity, budget, pattern, blocks)
        if compare not in ("output", "layer"):
            raise UsageError(f"compare must be 'output' or 'layer', not {compare!r}.")
        self.needs_pairs = input_scores.needs_products(self.score)

    def description(self) -> list[object]:
        is_usual = self.score is input_scores.wanda and self.compare == "output"
        return [*super().description(), *([] if is_usual else [self.name, self.compare])]

    def solve(
        self, name: str, weight: Tensor, statistics: InputStatistics, forced: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        scores = input_scores.evaluate(self.score, name, weight, statistics)
        scores = scores.masked_fill_(forced, -math.inf).flatten(0, 1)
        select = _evenly_by_row if self.compare == "output" else _over_all_rows
        if not isinstance(self.pattern, NOfM):
            mask = select(scores, count)
        else:
            mask = _top_per_row(scores.reshape(-1, self.pattern.m), self.pattern.n).view_as(scores)
            if count > scores.numel() // self.pattern.m * self.pattern.n:
                # In a lottery's early rounds, the best N of each group are safe and others compete.
                mask = select(scores.masked_fill(mask & ~scores.isneginf(), math.inf), count)
        return weight, mask.view(weight.shape) & ~forced


class SparseGPT(Calibrated):
    """Prunes column by column, and makes up for it in the columns that are still to come."""

    needs_pairs = refits_weights = True

    def __init__(
        self,
        sparsity: float,
        budget: BudgetLike,
        pattern: str | Pattern,
        blocks: Blocks,
        damping: float,
        block_size: int,
        bits: int | None,
    ) -> None:
        super().__init__("SparseGPT", sparsity, budget, pattern, blocks)
        check_at_least("damping", damping, 0)
        check_at_least("block_size", block_size, 1)
        if bits is not None and (type(bits) is not int or not 1 <= bits <= _MOST_BITS):
            raise UsageError(f"bits must be a whole number from 1 to {_MOST_BITS}, not {bits!r}.")
        self.damping, self.block_size, self.bits = damping, block_size, bits
        self.quantises_weights = bits is not None
        if isinstance(self.pattern, NOfM):  # A group must not straddle two blocks.
            self.block_size = self.pattern.m * math.ceil(block_size / self.pattern.m)

    def description(self) -> list[object]:
        return [*super().description(), *([] if self.bits is None else [f"{self.bits} bits"])]

    def solve(
        self, name: str, weight: Tensor, statistics: InputStatistics, forced: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        to_remove = weight.numel() - count
        # The updates would refill the zeros of weights that were pruned before.
        if self.pattern == Pattern() and (zeros := forced | (weight == 0)).sum() <= to_remove:
            forced = zeros
        removals = self._removals(forced, to_remove)
        moments, solved = statistics.mean_products, []
        assert moments is not None
        for own, hessian, must_go, counts in zip(weight, moments, forced, removals, strict=True):
            upper = sparsegpt.factor(hessian, self.damping, name)
            grid = None if self.bits is None else sparsegpt.Grid(own.to(upper.dtype), self.bits)
            own = own.masked_fill(hessian.diagonal() == 0, 0)  # These inputs are always zero.
            is_n_of_m = isinstance(self.pattern, NOfM)
            solved.append(
                sparsegpt.solve(own, upper, must_go, counts, self.block_size, is_n_of_m, grid)
            )
        values, masks = zip(*solved, strict=True)
        return torch.stack(values), torch.stack(masks)

    def _removals(self, forced: Tensor, total: int) -> list[Sequence[int]]:
        """Share `total` removals out among the blocks of columns, for each group of a layer.

        A block loses its forced entries, and the same share of its others as every block does.
        """
        if isinstance(self.pattern, NOfM):
            return [(self.pattern.n, self.pattern.m)] * len(forced)
        blocks = forced.split(self.block_size, dim=2)
        gone = torch.stack([block.sum((1, 2)) for block in blocks], 1)
        free = torch.tensor([block[0].numel() for block in blocks]) - gone.cpu()
        more, room = max(total - int(gone.sum()), 0), max(int(free.sum()), 1)
        shares = apportion([more * entries / room for entries in free.flatten().tolist()], more)
        return list((gone.cpu() + torch.tensor(shares).view_as(gone)).tolist())


def _as_input_score(score: str | InputScore) -> InputScore:
    """Find a calibrated score by its name or by an import path such as `my_package.my_score`."""
    if isinstance(score, str):
        score = resolved(score, "score") if "." in score else input_scores.NAMED.get(score, score)
    if not callable(score):
        raise UsageError(
            f"There is no calibrated score {score!r}. {suggest(str(score), input_scores.NAMED)}"
        )
    input_scores.check_signature(score)
    return score


def _top_per_row(scores: Tensor, count: int) -> Tensor:
    pieces = scores.split(max(_MOST_SORTED // scores.shape[1], 1))
    return torch.cat([top_per_row(piece, count) for piece in pieces])


def _over_all_rows(scores: Tensor, count: int) -> Tensor:
    return top_count([scores], count)[0]


def _evenly_by_row(scores: Tensor, count: int) -> Tensor:
    """Keep exactly `count` entries, as nearly as possible the same number in each row.

    A row cannot keep an entry with a score of -inf. The remainder goes to the rows whose best
    unkept score is highest.
    """
    room = (~scores.isneginf()).sum(1)
    per_row = count // len(scores)
    while per_row < scores.shape[1] and room.clamp(max=per_row + 1).sum() <= count:
        per_row += 1
    mask = _top_per_row(scores, per_row) & ~scores.isneginf()
    if spare := count - int(mask.sum()):
        best, places = scores.masked_fill(mask, -math.inf).max(1)
        rows = top_count([best], spare)[0]
        mask[rows, places[rows]] = True
    return mask
