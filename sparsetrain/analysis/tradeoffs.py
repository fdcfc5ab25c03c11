"""Figures of a final measure against what it cost."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from sparsetrain.analysis import drawing
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import Group, Stat, series_of, sparsity_of
from sparsetrain.analysis.profiles import evenly_chosen, sparsity_label
from sparsetrain.analysis.tables import mean
from sparsetrain.base.measures import Measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Annotation
    from matplotlib.transforms import Bbox


class _Point(NamedTuple):
    x: float
    stat: Stat
    sparsity: float


_Points = list[_Point]
_MOST_LABELS = 8
#: Where a point's label may go: its offset in typographic points, and its alignment.
_LABEL_PLACES = (
    (0, 6, "center", "bottom"),
    (0, -7, "center", "top"),
    (7, 0, "left", "center"),
    (-7, 0, "right", "center"),
)
_BANDS = "Bands and bars are one standard deviation over seeds."


def against_sparsity(groups: Sequence[Group], measure: Measure) -> Plot:
    lines, left_out = _lines(groups, measure, lambda group: 1 - sparsity_of(group))
    title = f"{drawing.capitalised(measure.label)} against sparsity"
    return Plot(
        "sparsity",
        title,
        _BANDS + left_out,
        partial(_draw_sparsity, lines, drawing.series_styles(groups), measure),
    )


def against_flops(groups: Sequence[Group], measure: Measure) -> Plot | None:
    lines, left_out = _lines(groups, measure, lambda group: mean(group, "total_training_flops"))
    title = f"{drawing.capitalised(measure.label)} against training FLOPs"
    caption = (
        "Theoretical FLOPs, with the stages that led to each point, which is labelled with its "
        f"sparsity. {_BANDS}{left_out}"
    )
    draw = partial(_draw_flops, lines, drawing.series_styles(groups), measure)
    return Plot("flops", title, caption, draw) if lines else None


def _lines(
    groups: Sequence[Group], measure: Measure, position: Callable[[Group], float | None]
) -> tuple[dict[str, _Points], str]:
    """Each line's points, and a note on lines left out. A logarithmic axis has no place for 0."""
    lines = {}
    for name, line in series_of(groups).items():
        found = ((position(group), group.stat(measure.key), sparsity_of(group)) for group in line)
        if points := [_Point(x, stat, sparsity) for x, stat, sparsity in found if x and stat]:
            lines[name] = points
    most = drawing.MOST_LINES
    note = f" Only the first {most} of {len(lines)} lines are drawn." if len(lines) > most else ""
    return dict(islice(lines.items(), most)), note


def _draw_sparsity(
    lines: dict[str, _Points], styles: drawing.Styles, measure: Measure, figure: "Figure"
) -> None:
    count = sum(map(len, lines.values()))
    levels = {name for name, points in lines.items() if count > 1 and points[-1].x == 1}
    densities = {p.x for name, points in lines.items() if name not in levels for p in points}
    # A single sparsity needs a scale around it.
    if max(densities, default=1) < 1.05 * min(densities, default=1):
        densities |= {1, 0.5}
    low, high = min(densities) / 1.25, max(densities) * 1.15
    axes, handles = _axes(figure, measure, (high, low)), {}
    for name, points in lines.items():
        style, (xs, stats, _) = styles[name], zip(*points, strict=True)
        if name in levels:  # A dense run is a level to compare with.
            handles[name] = _draw_level(axes, stats[0], measure, style["color"])
        else:
            handles[name] = drawing.draw_band(axes, xs, stats, drawing.scale_of(measure), **style)
    starts = [points[0].stat for points in lines.values() if points[0].x == 1]
    if len(starts) == 1 and not levels and count > 1:  # So is a lottery's round 0.
        handles["dense"] = _draw_level(axes, starts[0], measure, drawing.DENSE["color"])
    ticks = drawing.log_ticks(low, min(high, 1))
    axes.set_xticks(ticks, [f"{100 * (1 - tick):.7g}" for tick in ticks])
    axes.set_xlabel("Sparsity (%), spaced by the logarithm of density")
    drawing.add_legend(figure, handles)


def _draw_flops(
    lines: dict[str, _Points], styles: drawing.Styles, measure: Measure, figure: "Figure"
) -> None:
    flops = [point.x for points in lines.values() for point in points]
    low, high = min(flops) / 1.3, max(flops) * 1.3
    axes, handles = _axes(figure, measure, (low, high)), {}
    for name, points in lines.items():
        style, (xs, stats, _) = styles[name], zip(*points, strict=True)
        handles[name] = drawing.draw_band(axes, xs, stats, drawing.scale_of(measure), **style)
    ticks = drawing.log_ticks(low, high)
    axes.set_xticks(ticks, [f"{tick:.2g}".replace("e+0", "e").replace("+", "") for tick in ticks])
    axes.set_xlabel("Training FLOPs")
    axes.margins(y=0.1)
    drawing.add_legend(figure, handles)
    _label_points(axes, lines, styles, drawing.scale_of(measure))


def _label_points(
    axes: "Axes", lines: dict[str, _Points], styles: drawing.Styles, scale: float
) -> None:
    """Write each point's sparsity beside it, on the side where it covers the least."""
    axes.get_ylim()  # It brings the limits up to date, on which the labels' places depend.
    paths = [line.get_transform().transform_path(line.get_path()) for line in axes.lines]
    taken: list[Bbox] = []
    for name, points in lines.items():
        for point in evenly_chosen(points, _MOST_LABELS):
            label = axes.annotate(
                sparsity_label(point.sparsity).removesuffix(" sparse"),
                (point.x, scale * point.stat.mean),
                xytext=(0, 0),
                textcoords="offset points",
                color=styles[name]["color"],
                fontsize=7,
                in_layout=False,
            )
            clashes = {}
            for place in _LABEL_PLACES:
                _move(label, *place)
                box = label.get_window_extent()
                crossings = sum(path.intersects_bbox(box, filled=False) for path in paths)
                clashes[place] = 2 * box.count_overlaps(taken) + crossings
            _move(label, *min(clashes, key=clashes.__getitem__))
            taken.append(label.get_window_extent())


def _move(label: "Annotation", right: int, up: int, horizontal: str, vertical: str) -> None:
    label.set(position=(right, up), horizontalalignment=horizontal, verticalalignment=vertical)


def _axes(figure: "Figure", measure: Measure, limits: tuple[float, float]) -> "Axes":
    axes = figure.subplots()
    axes.set_xscale("log")
    axes.set_xlim(limits)
    axes.minorticks_off()
    axes.set_ylabel(drawing.axis_label(measure))
    return axes


def _draw_level(axes: "Axes", stat: Stat, measure: Measure, colour: str) -> object:
    scale = drawing.scale_of(measure)
    level, spread = scale * stat.mean, scale * (stat.std or 0)
    axes.axhspan(level - spread, level + spread, color=colour, alpha=0.12, linewidth=0)
    return axes.axhline(level, color=colour, linestyle="--", linewidth=1.2)
