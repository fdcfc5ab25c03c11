"""The tables that look into masks and classes."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, combinations, islice, pairwise

from sparsetrain.analysis.groups import Group, Stat, name_of
from sparsetrain.analysis.masks import Masks, mask_overlap
from sparsetrain.analysis.per_class import class_accuracy_change, dense_references
from sparsetrain.analysis.tables import mean, naming_cells, naming_columns
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError
from sparsetrain.records.saved_run import Run

#: Of each kind, so that the time spent reading masks does not grow with the number of runs.
_MOST_PAIRS = 30
_Side = tuple[Group, Run]
_Pair = tuple[str, _Side, _Side]


def structure_table(groups: Sequence[Group]) -> Table:
    columns = [
        *naming_columns(groups),
        Column("effective_sparsity", "effective sparsity (%)", ".2%"),
        Column("effective_flops_share", "FLOPs after dead channels (× dense)", ".3f"),
        Column("dead_units", "dead units (%)", ".1%"),
        Column("ever_active", "ever active (%)", ".1%"),
        Column("collapsed_layers", "collapsed layers"),
    ]
    rows = [
        {
            **naming_cells(group),
            "effective_sparsity": group.stat("effective_sparsity"),
            "effective_flops_share": _effective_flops_share(group),
            "dead_units": _dead_share(group),
            "ever_active": group.stat("ever_active"),
            "collapsed_layers": _collapsed(group),
        }
        for group in _sparse(groups)
    ]
    caption = (
        "Effective sparsity also counts the weights that lie on no path from input to output. A "
        "dead unit or channel is on no such path. A weight was ever active if any of the stage's "
        "masks kept it."
    )
    return Table("Structure", columns, rows, caption)


def overlap_table(groups: Sequence[Group]) -> Table:
    @lru_cache(maxsize=8)
    def masks(run: Run, stage: str) -> Masks:
        return run.masks(stage)

    sparse, rows, unread = _sparse(groups), [], []
    kinds = (_across_rounds(sparse), _across_seeds(sparse), _across_methods(sparse))
    for kind, *sides in chain.from_iterable(islice(pairs, _MOST_PAIRS) for pairs in kinds):
        try:
            overlap = mask_overlap(*(masks(run, group.stage) for group, run in sides))
        except UsageError as error:
            unread.append(error)
            continue
        first, second = (f"{name_of(group)}, seed {run.seed}" for group, run in sides)
        rows.append({"between": kind, "first": first, "second": second, **overlap._asdict()})
    if unread:
        warnings.warn(f"{len(unread)} pairs of masks were not compared. {unread[0]}", stacklevel=2)
    columns = [
        *(Column(key, key) for key in ("between", "first", "second")),
        *(Column("observed", "overlap (%)", ".1%"), Column("chance", "by chance (%)", ".1%")),
    ]
    caption = (
        "Weights that both masks keep, over weights that either keeps. Chance is for random masks "
        f"with the same counts in each layer. At most {_MOST_PAIRS} pairs of each kind are shown."
    )
    return Table("Mask overlap", columns, rows, caption)


def classes_table(groups: Sequence[Group]) -> Table:
    rows = []
    for group, dense in dense_references(groups).items():
        changes = class_accuracy_change(group, dense)
        worst = sorted(changes, key=changes.__getitem__)[:3]
        names = _class_names(group)
        rows.append(
            {
                **naming_cells(group),
                "dense": name_of(dense),
                "mean_change": Stat.of(list(changes.values())).mean,
                "worst_classes": ", ".join(
                    f"{names.get(i, i)} ({100 * changes[i]:+.1f})" for i in worst
                ),
            }
        )
    columns = [
        *naming_columns(groups),
        *(Column("dense", "against"), Column("mean_change", "mean change (points)", "+.2%")),
        Column("worst_classes", "classes that lose most (points)"),
    ]
    caption = "Test accuracy of each class minus that of the most similar dense stage."
    return Table("Accuracy by class", columns, rows, caption)


def _class_names(group: Group) -> dict[int, str]:
    """The classes' names by index, or nothing if no run has saved them."""
    for run in group.runs:
        try:
            if run.class_names is not None:
                return dict(enumerate(run.class_names))
        except UsageError as error:
            warnings.warn(str(error), stacklevel=1)
    return {}


def _sparse(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if mean(group, "sparsity") and not group.is_preliminary]


def _dead_share(group: Group) -> Stat | None:
    shares = []
    for result in group.results:
        if traced := [each for each in result.get("layers", {}).values() if "dead_units" in each]:
            shares.append(sum(t["dead_units"] for t in traced) / sum(t["units"] for t in traced))
    return Stat.of(shares) if shares else None


def _effective_flops_share(group: Group) -> float | None:
    live, dense = (mean(group, f"{kind}_inference_flops") for kind in ("effective", "dense"))
    return live / dense if live is not None and dense else None


def _collapsed(group: Group) -> str:
    names = [name for result in group.results for name in result.get("empty_layers", ())]
    counted = (f"{n} ({names.count(n)} of {len(group.runs)} seeds)" for n in dict.fromkeys(names))
    return ", ".join(counted) or "none"


def _main_line(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if group.results[0]["control"] is None]


def _across_rounds(groups: Sequence[Group]) -> Iterator[_Pair]:
    for earlier, later in pairwise(_main_line(groups)):
        if (run := later.runs[0]) in earlier.runs:
            yield "rounds", (earlier, run), (later, run)


def _across_seeds(groups: Sequence[Group]) -> Iterator[_Pair]:
    for group in (each for each in _main_line(groups) if len(each.runs) > 1):
        yield "seeds", (group, group.runs[0]), (group, group.runs[1])


def _across_methods(groups: Sequence[Group]) -> Iterator[_Pair]:
    """Stages with one seed, and so one initialisation, and with the same layers and sparsity."""
    alike: dict[object, list[_Side]] = defaultdict(list)
    for group in _main_line(groups):
        run, result = group.runs[0], group.results[0]
        sizes = tuple((name, layer["total"]) for name, layer in result.get("layers", {}).items())
        alike[run.seed, round(result["sparsity"], 3), sizes].append((group, run))
    for sides in alike.values():
        for first, second in combinations(sides, 2):
            if first[1] is not second[1]:
                yield "methods", first, second
