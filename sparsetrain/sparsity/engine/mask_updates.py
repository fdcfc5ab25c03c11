"""How much a mask update has changed."""

from dataclasses import dataclass

from sparsetrain.sparsity.engine.first_masks import warn_of_empty_layers
from sparsetrain.sparsity.layers import batched
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.layers.questions import Questions, ask


@dataclass(frozen=True)
class MaskUpdate:
    """How much one update changed the masks."""

    step: int
    pruned: int
    grown: int


class Tally:
    """A `MaskUpdate` whose counts may still be on the accelerator."""

    def __init__(self, questions: Questions, step: int, pruned: int = 0, grown: int = 0) -> None:
        self._questions, self.step, self._pruned, self._grown = questions, step, pruned, grown

    def count(self, before: Masks, after: Masks) -> None:
        """Add the differences between two sets of masks, and warn of layers that were emptied."""
        names = list(before)
        old, new = [before[name] for name in names], [after[name] for name in names]

        def read(counts: list[int]) -> None:
            size = len(names)
            was_kept, is_kept, stayed = counts[:size], counts[size : 2 * size], counts[2 * size :]
            self._pruned += sum(was_kept) - sum(stayed)
            self._grown += sum(is_kept) - sum(stayed)
            layers = zip(names, was_kept, is_kept, strict=True)
            warn_of_empty_layers([name for name, earlier, now in layers if earlier and not now])

        ask(batched.kept_counts([*old, *new, *batched.intersections(old, new)]), read)

    def result(self) -> MaskUpdate:
        self._questions.answer()
        return MaskUpdate(self.step, self._pruned, self._grown)
