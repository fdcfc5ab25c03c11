"""Which examples each step, rank and micro-batch gets. The batch size is global."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from sparsetrain.base import ranks
from sparsetrain.base.seeds import derive_seed, seeded_generator
from sparsetrain.data.dataset import Batch, Split
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.training.settings import TrainSettings


@dataclass(frozen=True)
class StepData:
    pieces: list[Batch]
    """This rank's micro-batches."""
    examples: int
    """The size of the whole batch, over all ranks."""
    are_plans: bool = False
    """Whether the pieces have yet to go through the split's `assembled`."""


def batch_sizes(examples: int, settings: TrainSettings) -> list[int]:
    """List the sizes of an epoch's batches. A last one of 1 is dropped, for BatchNorm's sake."""
    full, rest = divmod(examples, settings.batch_size)
    sizes = [settings.batch_size] * full
    if rest > 1 and not settings.drop_last:
        sizes.append(rest)
    return sizes


def timeline_of(split: Split | None, settings: TrainSettings) -> Timeline:
    """Work out a run's length in steps, and check that every rank can share in every batch."""
    evaluates_only = (settings.epochs if settings.steps is None else settings.steps) == 0
    sizes = [] if split is None else batch_sizes(len(split), settings)
    if evaluates_only:
        return Timeline(0, max(len(sizes), 1))
    if split is None:
        raise UsageError(
            "The data has no train folder or file. Add one, or set train.epochs=0 to evaluate."
        )
    if not sizes:
        raise UsageError(
            f"{len(split)} training examples make no batch of {settings.batch_size}. Lower "
            "train.batch_size."
        )
    if sizes[0] < ranks.world_size() * settings.accumulate:
        raise UsageError(
            f"A batch of {sizes[0]} cannot be split into {settings.accumulate} micro-batches on "
            f"each of {ranks.world_size()} ranks. train.batch_size is the size over all of them."
        )
    if sizes[-1] < min(2 * ranks.world_size(), sizes[0]):
        raise UsageError(
            f"An epoch's last batch has {sizes[-1]} examples, too few for {ranks.world_size()} "
            "ranks. Set train.drop_last=true."
        )
    total = round(settings.epochs * len(sizes)) if settings.steps is None else settings.steps
    return Timeline(max(total, 1), len(sizes))


def training_data(
    split: Split, settings: TrainSettings, seed: int, start: int, stop: int, as_plans: bool = False
) -> Iterator[StepData]:
    """Yield the data of steps `start` to `stop`, which depends only on the seed and the step."""
    sizes = batch_sizes(len(split), settings)
    while start < stop:
        epoch, first = divmod(start, len(sizes))
        order = torch.randperm(len(split), generator=seeded_generator(seed, "order", epoch))
        own_sizes = sizes[first : first + stop - start]  # An epoch may have millions of batches.
        batches = order.narrow(0, sum(sizes[:first]), sum(own_sizes)).split(own_sizes)
        pieces = [_own_pieces(batch, settings) for batch in batches]
        flat = [piece for group in pieces for piece in group]
        read = split.plans if as_plans else split.batches
        loaded = read(flat, derive_seed(seed, "augmentation", epoch))
        for batch, own in zip(batches, pieces, strict=True):
            yield StepData(list(islice(loaded, len(own))), len(batch), as_plans)
        start += len(batches)


def evaluation_data(split: Split, batch_size: int) -> Iterator[Batch]:
    """This rank's share of `split`, with no padding, so that each example counts once."""
    share = split.evaluation_order().tensor_split(ranks.world_size())[ranks.rank()]
    return split.batches(share.split(batch_size) if len(share) else [])


def _own_pieces(batch: Tensor, settings: TrainSettings) -> list[Tensor]:
    """Cut this rank's share of a batch's indices into micro-batches."""
    world = ranks.world_size()
    if world == 1 and settings.accumulate == 1:
        return [batch]
    count = settings.accumulate
    if len(batch) < settings.batch_size:
        # An epoch's short last batch gets fewer pieces, so that each has two examples or more.
        count = max(1, min(count, len(batch) // (2 * world)))
    return list(batch.tensor_split(world)[ranks.rank()].tensor_split(count))
