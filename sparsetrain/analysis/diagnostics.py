"""The tables that look into a network's structure and its classes."""

from collections.abc import Sequence

from sparsetrain.analysis.groups import Group, Stat, name_of
from sparsetrain.analysis.per_class import class_accuracy_change, dense_references
from sparsetrain.analysis.tables import mean, naming_cells, naming_columns
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError, warn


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
        for group in sparse_results(groups)
    ]
    caption = (
        "Effective sparsity also counts the weights that lie on no path from input to output. A "
        "dead unit or channel is on no such path. A weight was ever active if any of the stage's "
        "masks kept it."
    )
    return Table("Structure", columns, rows, caption)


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
            warn(f"{error} The classes go by their numbers.")
    return {}


def sparse_results(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if mean(group, "sparsity") and not group.is_preliminary]


def _dead_share(group: Group) -> Stat | None:
    shares = []
    for result in group.results:
        if traced := [layer for layer in result["layers"].values() if "dead_units" in layer]:
            shares.append(sum(t["dead_units"] for t in traced) / sum(t["units"] for t in traced))
    return Stat.of(shares) if shares else None


def _effective_flops_share(group: Group) -> float | None:
    live, dense = (mean(group, f"{kind}_inference_flops") for kind in ("effective", "dense"))
    return live / dense if live is not None and dense else None


def _collapsed(group: Group) -> str:
    names = [name for result in group.results for name in result["empty_layers"]]
    counted = (f"{n} ({names.count(n)} of {len(group.runs)} seeds)" for n in dict.fromkeys(names))
    return ", ".join(counted) or "none"
