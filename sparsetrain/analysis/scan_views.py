"""The table and the figure of a scan over sparsities or over layers."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from sparsetrain.analysis import drawing
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import Group, Stat
from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Column, Table
from sparsetrain.records.settings import describe

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Lines = dict[str, dict[float, Stat]]
_MOST_NAMED_LAYERS = 40
#: A perplexity can grow a thousandfold, which would flatten every other point.
_WIDEST_LINEAR_RANGE = 20


def scans_in(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if group.results[0].get("scan")]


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
    ]
    return Table("Scan", columns, rows, "Each point is pruned in one shot from the dense network.")


def scan_plot(groups: Sequence[Group], measure: Measure) -> Plot | None:
    """The first scan decides whether the figure goes by layer. Other kinds are left out of it."""
    if not (scans := scans_in(groups)):
        return None
    first = _points(scans[0], measure.key)
    layers = list(dict.fromkeys(point["layer"] for point in first if point["layer"]))
    lines: _Lines = {}
    for group in scans:
        name = group.line or describe(group.settings)
        for point in (each for each in _points(group, measure.key) if each[measure.key]):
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
    draw = partial(_draw, lines, styles, layers, scans[0].stat(measure.key), measure)
    return Plot("scan", title, "Pruned in one shot, with no training.", draw)


def _points(group: Group, key: str) -> list[dict[str, Any]]:
    """The points of a scan, with the number under `key` summarised over the seeds."""
    points = []
    for seeds in zip(*(result["scan"] for result in group.results), strict=False):
        values = [point[key] for point in seeds if isinstance(point.get(key), int | float)]
        share = seeds[0]["inference_flops"] / max(group.results[0]["dense_inference_flops"], 1)
        points.append(seeds[0] | {"flops_share": share, key: Stat.of(values) if values else None})
    return points


def _draw(
    lines: _Lines,
    styles: drawing.Styles,
    layers: Sequence[str],
    dense: Stat | None,
    measure: Measure,
    figure: "Figure",
) -> None:
    axes, scale = figure.subplots(), drawing.scale_of(measure)
    handles = {
        name: drawing.draw_band(axes, list(line), list(line.values()), scale, **styles[name])
        for name, line in lines.items()
    }
    if dense is not None:
        handles["dense"] = axes.axhline(
            scale * dense.mean, color="0.3", linestyle="--", linewidth=1.2
        )
    means = [stat.mean for line in lines.values() for stat in line.values()] or [1.0]
    if not measure.is_percent and 0 < _WIDEST_LINEAR_RANGE * min(means) < max(means):
        axes.set_yscale("log")
        axes.minorticks_off()
        ticks = drawing.log_ticks(min(means) / 1.3, max(means) * 1.3)
        axes.set_yticks(ticks, [f"{tick:,.10g}" for tick in ticks])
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
