"""How much a mask update changed, counted on the device and read when it is wanted."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from sparsetrain.sparsity.engine.first_masks import warn_of_empty_layers
from sparsetrain.sparsity.layers import batched
from sparsetrain.sparsity.layers.deferred_reads import DeferredReads, Reader, read_later
from sparsetrain.sparsity.layers.names import Masks


@dataclass(frozen=True)
class MaskUpdate:
    """How much one update changed the masks."""

    step: int
    pruned: int
    grown: int


class UpdateCounts:
    """A `MaskUpdate` whose counts may still be on the accelerator."""

    def __init__(self, reads: DeferredReads, step: int, pruned: int = 0, grown: int = 0) -> None:
        self._reads, self.step, self._pruned, self._grown = reads, step, pruned, grown

    def count(self, before: Masks, after: Masks) -> None:
        """Add the differences between two sets of masks, and warn of layers that were emptied."""
        names = list(before)
        old, new = [before[name] for name in names], [after[name] for name in names]

        def read(counts: list[int]) -> None:
            size = len(names)
            was_kept, is_kept, stayed = counts[:size], counts[size : 2 * size], counts[2 * size :]
            self.add(sum(was_kept) - sum(stayed), sum(is_kept) - sum(stayed))
            layers = zip(names, was_kept, is_kept, strict=True)
            warn_of_empty_layers([name for name, earlier, now in layers if earlier and not now])

        read_later(batched.kept_counts([*old, *new, *batched.intersections(old, new)]), read)

    def result(self) -> MaskUpdate:
        self._reads.flush()
        return MaskUpdate(self.step, self._pruned, self._grown)

    def take(self) -> tuple[int, int]:
        """Return the counts of pruned and grown weights that were read so far, and start again."""
        counts, self._pruned, self._grown = (self._pruned, self._grown), 0, 0
        return counts

    def add(self, pruned: int, grown: int) -> None:
        self._pruned += pruned
        self._grown += grown


@dataclass
class UncountedStep:
    """What the device's work in a step leaves for the host. One serves all replays of a graph."""

    writes: int = 0
    """How often the masks were written."""
    update: UpdateCounts | None = None
    """The counts of its mask update, if it made one. Its readers add to them."""
    values: Tensor | None = None
    """All that the update wants to read from the device, joined."""
    readers: Sequence[tuple[int, Reader]] = ()
    """For each piece of `values`, its length and the function that wants it."""

    def read_into(self, counts: UpdateCounts, values: list[int]) -> None:
        remaining = iter(values)
        for length, read in self.readers:
            read(list(islice(remaining, length)))
        assert self.update is not None
        counts.add(*self.update.take())
