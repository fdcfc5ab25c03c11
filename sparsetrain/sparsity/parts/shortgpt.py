"""ShortGPT: dropping the blocks that change their input least."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from glob import escape
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.base import ranks
from sparsetrain.base.accelerators import widest_float
from sparsetrain.errors import UsageError, check_fraction
from sparsetrain.sparsity.calibration.batches import Batch
from sparsetrain.sparsity.calibration.passes import CalibratedBlock
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.sparsity.layers.names import Masks, find_slots
from sparsetrain.sparsity.parts.block_targets import WholeBlocks
from sparsetrain.sparsity.parts.bounds import NothingToPruneError
from sparsetrain.sparsity.parts.budgets import kept_count
from sparsetrain.sparsity.parts.calibrating import passes_over
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Once
from sparsetrain.sparsity.parts.unit_targets import listed_with_reasons
from sparsetrain.sparsity.structure.dropped_blocks import (
    emptied,
    list_of,
    listed_blocks,
    noting_identities,
)

_NAME = "ShortGPT"
_Blocks = Mapping[str, list[str]]


class ShortGPT(PruningScheduler):
    """Masks every parameter of the blocks with the least influence, once."""

    pattern = WholeBlocks()
    may_use_loss = False
    sparsity: float

    def __init__(self, sparsity: float) -> None:
        super().__init__(Once())
        check_fraction("sparsity", sparsity)
        self.sparsity = sparsity

    @property
    def needs_calibration(self) -> bool:
        return True

    def description(self) -> list[object]:
        return [*super().description(), float(self.sparsity)]

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        blocks = _targeted(network)
        if self.sparsity and not self._count(blocks):
            raise NothingToPruneError(
                f"At sparsity={self.sparsity:g} none of the {len(blocks)} blocks would go. One "
                f"block is {1 / len(blocks):.2g}."
            )

    def updates(self, network: Network, amount: float) -> Iterator[Masks]:
        blocks = _targeted(network)
        obstacles = _tables_of_others(network.model, blocks)
        obstacles |= _not_identities(network, blocks, blocks.keys() - obstacles.keys())
        free = {name: own for name, own in blocks.items() if name not in obstacles}
        self._chosen(network, blocks, dict.fromkeys(free, 0.0), obstacles)  # It may be too few.
        assert network.calibration is not None
        if network.calibration.is_rehearsal or not self.sparsity:
            return
        scores = influences(network, free)
        scores |= dict.fromkeys(emptied(free, network.masks), -1.0)  # A starting mask dropped them.
        dropped = self._chosen(network, blocks, scores, obstacles)
        # In the first check, a block after one that failed did not get its true input.
        if obstacles and (failed := _not_identities(network, blocks, dropped)):
            raise UsageError(f"{_NAME} cannot drop {listed_with_reasons(failed)}. Exclude them.")
        for block in dropped:
            yield {name: torch.zeros_like(network.masks[name]) for name in blocks[block]}

    def _count(self, blocks: _Blocks) -> int:
        return len(blocks) - kept_count(len(blocks), self.sparsity)

    def _chosen(
        self,
        network: Network,
        blocks: _Blocks,
        scores: Mapping[str, float],
        obstacles: Mapping[str, str],
    ) -> list[str]:
        """Take the blocks with the lowest scores, but leave one in each list."""
        left, count = Counter(map(list_of, listed_blocks(network.model))), self._count(blocks)
        chosen = []
        for name in sorted(scores, key=scores.__getitem__):
            left[list_of(name)] -= 1
            chosen += [name] if left[list_of(name)] else []
        if len(chosen) < count:
            why = listed_with_reasons({n: obstacles.get(n) for n in blocks})
            raise UsageError(
                f"{_NAME} would drop {count} of {len(blocks)} blocks, but only {len(chosen)} can "
                f"go. {f'These cannot: {why}' if why else 'Each list of blocks keeps one'}. Lower "
                "the sparsity, or prune channels or heads with flap."
            )
        return chosen[:count]


def influences(network: Network, blocks: _Blocks) -> dict[str, float]:
    """For each block, 1 minus the mean over tokens of the cosine between its input and output."""
    totals: dict[str, Any] = dict.fromkeys(blocks, 0.0)
    counts = dict.fromkeys(blocks, 0)
    shapes: dict[str, torch.Size] = {}

    def note_shape(name: str, _block: nn.Module, args: Any, kwargs: Any) -> None:
        shapes[name] = next(tensors_in([args, kwargs])).shape

    def see(block: CalibratedBlock, before: Tensor, after: Tensor) -> None:
        ends = [end.to(widest_float(end.device)) for end in (before, after)]
        if len(shape := shapes.get(block.name, ())) > 3:  # A feature map's tokens are its pixels.
            ends = [end.reshape(shape) for end in ends]
        cosines = functional.cosine_similarity(ends[0], ends[1], dim=1)
        totals[block.name] += (1 - cosines).sum()
        counts[block.name] += cosines.numel()

    with ExitStack() as stack:
        for name in blocks:
            block = network.model.get_submodule(name)
            if any(isinstance(module, nn.Conv2d | nn.Conv3d) for module in block.modules()):
                hook = partial(note_shape, name)
                stack.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
        passes = stack.enter_context(_passes(network, blocks))
        for _ in passes.block_by_block(lambda _: _Ignoring(), see):
            pass
    gathered = ranks.gathered({name: (float(totals[name]), counts[name]) for name in blocks})
    scores = {}
    for name in blocks:
        total, count = map(sum, zip(*(own[name] for own in gathered), strict=True))
        if not count or not torch.tensor(total).isfinite():
            raise UsageError(f"The calibration batches give {name} no finite outputs.")
        scores[name] = total / count
    return scores


class _Ignoring:
    """The passes feed a gatherer with each layer's inputs, which play no part here."""

    def add(self, rows: Tensor, first_group: int) -> None: ...

    def finish(self) -> None: ...


def _targeted(network: Network) -> dict[str, list[str]]:
    return {n: own for n, own in listed_blocks(network.model).items() if own[0] in network.masks}


def _passes(network: Network, blocks: _Blocks) -> Any:
    """Prepare passes that watch one small tensor of each block, since they need one to know it."""
    sizes = network.sizes
    watched = [min(own, key=lambda name: sizes[name].numel()) for own in blocks.values()]
    return passes_over(network.only(watched), [*map(escape, blocks)], _NAME)


def _tables_of_others(model: nn.Module, blocks: _Blocks) -> dict[str, str]:
    """Find the blocks that hold an embedding on behalf of their list, as T5's first one does."""
    slots, every = find_slots(model), listed_blocks(model)
    tables = {b: [name for name in own if slots[name].is_embedding] for b, own in every.items()}
    lacking = {list_of(block) for block, own in tables.items() if not own}
    return {
        block: f"later blocks use its {tables[block][0].removeprefix(f'{block}.')}"
        for block in blocks
        if tables[block] and list_of(block) in lacking
    }


def _not_identities(network: Network, blocks: _Blocks, tried: Collection[str]) -> dict[str, str]:
    """Find the blocks that masks cannot drop, by running one batch with their parameters zeroed."""
    with _passes(network, blocks), noting_identities(network.model, tried) as found:
        assert network.calibration is not None
        Batch(0, network.calibration.batches[0]).run(network.model, lambda _: None)
    why = "with zero weights it does not return its input, as under a norm after the residual sum"
    own = {n: why if n in found else "it is never called" for n in tried if not found.get(n)}
    return {name: why for each in ranks.gathered(own) for name, why in sorted(each.items())}
