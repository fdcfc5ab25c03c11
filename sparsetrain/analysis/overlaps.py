"""The table of how far two stages' masks agree, beside what their common origin alone explains."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, combinations, islice, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from sparsetrain.analysis import lineage
from sparsetrain.analysis.diagnostics import sparse_results
from sparsetrain.analysis.groups import Group, differences, name_of, sparsity_of
from sparsetrain.analysis.masks import Masks, mask_overlap, overlap_within
from sparsetrain.base.seeds import derive_seed, seeded_generator
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError, warn
from sparsetrain.records.saved_run import Run
from sparsetrain.sparsity.parts.selection import top_count

#: Of each kind, so that the time spent reading masks does not grow with the number of runs.
_MOST_PAIRS = 30
_DRAW_BINS = 16


class _Side(NamedTuple):
    group: Group
    run: Run


_Pair = tuple[str, _Side, _Side]


def overlap_table(groups: Sequence[Group]) -> Table:
    @lru_cache(maxsize=8)
    def masks_of(side: _Side) -> Masks:
        return side.run.masks(side.group.stage)

    main_line = [group for group in sparse_results(groups) if group.control is None]
    kinds = (_across_rounds(main_line), _across_seeds(main_line), _across_methods(main_line))
    rows, unread = [], []
    for kind, *sides in chain.from_iterable(islice(pairs, _MOST_PAIRS) for pairs in kinds):
        try:
            found = _overlap(kind, sides, *map(masks_of, sides))
        except UsageError as error:
            unread.append(error)
            continue
        first, second = (f"{name_of(group)}, seed {run.seed}" for group, run in sides)
        rows.append({"between": kind, "first": first, "second": second, **found})
    if unread:
        warn(f"{len(unread)} pairs of masks were not compared. {unread[0]}")
    columns = [
        *(Column(key, key) for key in ("between", "first", "second")),
        *(Column("observed", "overlap (%)", ".1%"), Column("chance", "by chance (%)", ".1%")),
    ]
    caption = (
        "Weights that both masks keep, over weights that either keeps. Chance is for masks that "
        "moved as far at random, with the same counts in each layer, from where these began: the "
        "earlier round's mask, or the random one that all methods draw for a seed. It is blank "
        f"where a shared start is not known. At most {_MOST_PAIRS} pairs of each kind are shown."
    )
    return Table("Mask overlap", columns, rows, caption)


def _overlap(kind: str, sides: Sequence[_Side], first: Masks, second: Masks) -> dict[str, float]:
    if kind == "rounds":
        return mask_overlap(first, second, start=first)._asdict()
    results = [run.stages[group.stage] for group, run in sides]
    shares_draws = kind == "methods" and not any("calibration" in result for result in results)
    has_patterns = all(group.aspects[lineage.MASK_PATTERN] for group, _ in sides)
    # A pattern makes its own mask of the draws, and given masks lie in another run or in a file.
    is_drawn_alike = shares_draws and has_patterns and all(result["steps"] for result in results)
    if is_drawn_alike or _share_given_masks(sides[0].run, sides[1].run):
        return {"observed": mask_overlap(first, second).observed}
    if not shares_draws:
        return mask_overlap(first, second)._asdict()
    strata_of = partial(_strata_of_draws, sides[0].run.seed, first, second)
    return overlap_within(first, second, strata_of)._asdict()


def _share_given_masks(first: Run, second: Run) -> bool:
    inputs = first.config["inputs"]
    if "masks" in inputs or "start" not in inputs:
        return "masks" in inputs and inputs["masks"] == second.config["inputs"].get("masks")
    checksums = {run.config["inputs"]["start"]["checksum"] for run in (first, second)}
    return bool(inputs["start"]["masked"]) and len(checksums) == 1


def _strata_of_draws(seed: int, first: Masks, second: Masks, name: str) -> Tensor:
    """Part a tensor's entries by the draws from which a run with this seed makes a random mask.

    Such a mask keeps the highest draws. Most methods end with the count that they began with, which
    gives their first mask exactly, and the bins come close for the rest. For a method that uses no
    draws, these strata are as good as none.
    """
    generator = seeded_generator(derive_seed(seed, "round", 0), "masks", 0, name)
    draws = torch.rand(first[name].shape, generator=generator)
    strata = (draws * _DRAW_BINS).to(torch.uint8)
    for masks in (first, second):
        strata += top_count([draws], int(masks[name].count_nonzero()))[0]
    return strata


def _across_rounds(groups: Sequence[Group]) -> Iterator[_Pair]:
    for earlier, later in pairwise(groups):
        if (run := later.runs[0]) in earlier.runs and later.round > earlier.round:
            yield "rounds", _Side(earlier, run), _Side(later, run)


def _across_seeds(groups: Sequence[Group]) -> Iterator[_Pair]:
    for group in groups:
        if len(group.runs) > 1:
            yield "seeds", _Side(group, group.runs[0]), _Side(group, group.runs[1])


def _across_methods(groups: Sequence[Group]) -> Iterator[_Pair]:
    """Stages with one sparsity and one seed, that began with the same weights on the same data."""
    alike: dict[float, list[Group]] = {}
    for group in groups:
        alike.setdefault(round(sparsity_of(group), 3), []).append(group)
    for first, second in chain.from_iterable(combinations(own, 2) for own in alike.values()):
        if set(differences(first, second)) <= {lineage.MASK_PATTERN, lineage.GIVEN_MASKS}:
            pairs = ((a, b) for a in first.runs for b in second.runs if a.seed == b.seed)
            if (runs := next(pairs, None)) and runs[0] is not runs[1]:
                yield "methods", _Side(first, runs[0]), _Side(second, runs[1])
