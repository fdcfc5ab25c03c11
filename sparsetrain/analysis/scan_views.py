"""The table and the figure of a scan over sparsities or over layers."""

from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Any

from sparsetrain.analysis import drawing
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import Group, Stat, describe_gaps
from sparsetrain.analysis.tables import leak_notes
from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.errors import UsageError
from sparsetrain.records.settings import describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Lines = dict[str, dict[float, Stat]]
_MOST_NAMED_LAYERS = 40


def scans_in(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if "scan" in group.results[0]]


def without_scans(groups: Sequence[Group]) -> list[Group]:
    """A scan's results are its points, which have a table of their own."""
    return [g for g in groups if "scan" not in (g.results[0] if g.runs else g.config)]


def check_has_one_scan(count: int, selects: bool) -> None:
    """A scan's own score is that of its dense network, which says nothing of how it prunes."""
    if count > (1 if selects else 0):
        option = "--over" if selects else "--baseline"
        raise UsageError(
            f"{option} would compare these scans by their dense networks, and not by their points. "
            "Leave it out, or report on the other runs alone."
        )


def scan_table(groups: Sequence[Group], measure: Measure) -> Table:
    rows = [
        {**group.settings, **point}
        for group in scans_in(groups)
        for point in _points(group, measure.key)
    ]
    columns = [
        *(
            Column(key, key)
            for key in dict.fromkeys(k for g in scans_in(groups) for k in g.settings)
        ),
        Column("layer", "layer"),
        Column("target", "pruned (%)", ".1%"),
        Column("sparsity", "sparsity of the model (%)", ".2%"),
        Column("flops_share", "inference FLOPs (× dense)", ".3f"),
        Column(measure.key, measure.title, measure.format),
        *(Column("seeds", "seeds", "d"), Column("left_out", "left out")),
    ]
    caption = "Each point is pruned in one shot from the dense network."
    return Table("Scan", columns, rows, caption, notes=leak_notes(scans_in(groups)))


def scan_plot(groups: Sequence[Group], measure: Measure) -> Plot | None:
    """The first scan decides whether the figure goes by layer. Other kinds are left out of it."""
    if not (scans := scans_in(groups)):
        return None
    first = _points(scans[0], measure.key)
    layers = list(dict.fromkeys(point["layer"] for point in first if point["layer"]))
    lines: _Lines = {}
    for group in scans:
        name = group.line or describe(group.settings)
        for point in (point for point in _points(group, measure.key) if point[measure.key]):
            if not layers and not point["layer"]:
                start = {0.0: dense} if (dense := group.stat(measure.key)) else {}
                lines.setdefault(name, start)[100 * point["target"]] = point[measure.key]
            elif point["layer"] in layers:
                label = f"{100 * point['target']:g}% sparse" + (
                    f", {name}" if len(scans) > 1 else ""
                )
                lines.setdefault(label, {})[layers.index(point["layer"]) + 1] = point[measure.key]
    lines = dict(list(lines.items())[: drawing.MOST_LINES])
    title = (
        "Sensitivity of each layer"
        if layers
        else f"{drawing.capitalised(measure.label)} after pruning"
    )
    styles = drawing.styles(lines) | ({} if layers else drawing.series_styles(groups))
    # Scans of different networks each have a dense level of their own.
    levels = {stat.mean: group for group in scans if (stat := group.stat(measure.key))}
    names = {
        "dense" if len(levels) == 1 else f"dense, {group.line or describe(group.settings)}": level
        for level, group in levels.items()
    }
    draw = partial(
        _draw, lines, styles, layers, names if layers or len(names) == 1 else {}, measure
    )
    return Plot("scan", title, "Pruned in one shot, with no training.", draw)


def _points(group: Group, key: str) -> list[dict[str, Any]]:
    """The points of a scan, with the number under `key` summarised over the seeds."""
    points = []
    for seeds in zip(*(result["scan"] for result in group.results), strict=False):
        values = [point[key] for point in seeds if isinstance(point.get(key), int | float)]
        share = seeds[0]["inference_flops"] / max(group.results[0]["dense_inference_flops"], 1)
        pairs = zip(group.runs, seeds, strict=True)
        gaps = {run.seed: "not finite" for run, point in pairs if key not in point}
        gaps = (gaps if group.stat(key) else {}) | group.gaps(key)
        if group.has_identical_seeds:
            values, gaps = values[:1], {run.seed: "identical" for run in group.runs[1:]} | gaps
        counted = {"seeds": len(values), "left_out": describe_gaps(gaps) or None}
        stat = Stat.of(values) if values else None
        points.append(seeds[0] | counted | {"flops_share": share, key: stat})
    return points


def _draw(
    lines: _Lines,
    styles: drawing.Styles,
    layers: Sequence[str],
    dense: dict[str, float],
    measure: Measure,
    figure: "Figure",
) -> None:
    axes, scale = figure.subplots(), drawing.scale_of(measure)
    handles = {
        name: drawing.draw_band(axes, list(line), list(line.values()), scale, **styles[name])
        for name, line in lines.items()
    }
    for (name, level), dashes in zip(dense.items(), cycle(("--", ":", "-.")), strict=False):
        handles[name] = axes.axhline(scale * level, color="0.3", linestyle=dashes, linewidth=1.2)
    means = [stat.mean for line in lines.values() for stat in line.values()]
    drawing.spread_if_wide(axes, "y", means, measure)
    if 0 < len(layers) <= _MOST_NAMED_LAYERS:
        names = [name.removesuffix(".weight") for name in layers]
        is_crowded = len(layers) > 6
        axes.set_xticks(
            range(1, len(names) + 1), names, rotation=90 if is_crowded else 0, fontsize=8
        )
        if is_crowded:
            figure.set_figheight(figure.get_figheight() + 1.2)
    axes.set_xlabel(
        "The one layer that is pruned" if layers else "Sparsity of the pruned layers (%)"
    )
    axes.set_ylabel(drawing.axis_label(measure))
    drawing.add_legend(figure, handles)
