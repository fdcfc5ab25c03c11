"""Figures of a final measure against what it cost."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from sparsetrain.analysis import drawing, lineage
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import Group, Stat, series_of, sparsity_of
from sparsetrain.analysis.profiles import evenly_chosen, sparsity_label
from sparsetrain.analysis.tables import seeds_note, training_flops
from sparsetrain.base.measures import Measure
from sparsetrain.records.settings import describe

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Annotation
    from matplotlib.transforms import Bbox


class _Point(NamedTuple):
    x: float
    stat: Stat
    group: Group


_Points = list[_Point]
_MOST_LABELS, _MOST_PANELS = 8, 12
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
    label, styles = drawing.capitalised(measure.label), drawing.series_styles(groups)
    levels = {sparsity_label(1 - p.x) for points in lines.values() for p in points} - {"dense"}
    if len(lines) > 1 and len(levels) <= 1 and all(len(points) == 1 for points in lines.values()):
        # With one sparsity there is no curve, and its points would lie on top of each other.
        title = f"{label}, {levels.pop()}" if levels else label
        caption = f"Small dots are seeds, and bars one standard deviation.{left_out}"
        return Plot("sparsity", title, caption, partial(_draw_rows, lines, styles, measure, title))
    draw = partial(_draw_sparsity, lines, styles, measure)
    return Plot("sparsity", f"{label} against sparsity", _BANDS + left_out, draw)


def against_flops(groups: Sequence[Group], measure: Measure) -> Plot | None:
    """There is no such figure if nothing was trained, since all would have cost the same."""
    if not any(result["steps"] for group in groups for result in group.results):
        return None
    lines, left_out = _lines(groups, measure, training_flops)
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
        found = ((position(group), group.stat(measure.key), group) for group in line)
        if points := [_Point(x, stat, group) for x, stat, group in found if x and stat]:
            lines[name] = points
    most = drawing.MOST_LINES
    note = f" Only the first {most} of {len(lines)} lines are drawn." if len(lines) > most else ""
    return dict(islice(lines.items(), most)), note


def _draw_rows(
    lines: dict[str, _Points],
    styles: drawing.Styles,
    measure: Measure,
    title: str,
    figure: "Figure",
) -> None:
    """A row for each line, with its seeds around its mean."""
    scale, panels = drawing.scale_of(measure), _by_data(lines)
    heights = [len(own) + 0.6 for own in panels.values()]
    figure.set_figheight(max(0.42 * sum(heights) + 0.6 * len(panels) + 0.3, 2.2))
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (data, own) in zip(grid, panels.items(), strict=True):
        names = []
        for row, (name, [(_, stat, group)]) in enumerate(own.items()):
            style, middle = styles[name] | {"linestyle": "", "markersize": 8}, scale * stat.mean
            axes.plot([middle], [row], **style)
            if stat.std is not None:
                seeds = [scale * value for value in group.by_seed(measure.key).values()]
                axes.scatter(seeds, [row + 0.22] * len(seeds), s=7, color=style["color"], alpha=0.6)
                axes.hlines(
                    row, middle - scale * stat.std, middle + scale * stat.std, style["color"]
                )
            note = f" ({seeds_note(group, measure.key)})" if group.gaps(measure.key) else ""
            note += " (leak)" if group.leaks else ""
            names.append(drawing.wrapped(name + note, 40))
        axes.set_yticks(range(len(own)), names)
        axes.set_ylim(len(own) - 0.4, -0.6)
        axes.set_title(", ".join(filter(None, [title, data])))
        drawing.spread_if_wide(axes, "x", [line[0].stat.mean for line in own.values()], measure)
    grid[-1].set_xlabel(drawing.axis_label(measure))


def _by_data(lines: dict[str, _Points]) -> dict[str, dict[str, _Points]]:
    """The lines of each panel, by its title. Scores on different data share no axis."""
    panels: dict[str, dict[str, _Points]] = {}
    titles: dict[str, str] = {}
    for name, points in lines.items():
        group = points[0].group
        labels = {k: v for k, v in group.settings.items() if lineage.DATA.is_shown_by(k)}
        data = lineage.as_key(group.aspects[lineage.DATA])
        panels.setdefault(titles.setdefault(data, describe(labels) or name), {})[name] = points
    return panels if 1 < len(panels) <= _MOST_PANELS else {"": lines}


def _draw_sparsity(
    lines: dict[str, _Points], styles: drawing.Styles, measure: Measure, figure: "Figure"
) -> None:
    panels, handles = _by_data(lines), dict[str, object]()
    if len(panels) == 1:
        grid = [figure.subplots()]
    else:
        grid = drawing.panels(figure, list(panels), share_scale=False)
        figure.set_figwidth(figure.get_figwidth() + 2)
    for axes, own in zip(grid, panels.values(), strict=True):
        handles |= _draw_curves(axes, own, styles, measure)
    drawing.add_legend(figure, handles)


def _draw_curves(
    axes: "Axes", lines: dict[str, _Points], styles: drawing.Styles, measure: Measure
) -> dict[str, object]:
    """Draw one panel against sparsity, and return what the legend shows for each line."""
    count = sum(map(len, lines.values()))
    levels = {name for name, points in lines.items() if count > 1 and points[-1].x == 1}
    densities = {p.x for name, points in lines.items() if name not in levels for p in points}
    # A single sparsity needs a scale around it.
    if max(densities, default=1) < 1.05 * min(densities, default=1):
        densities |= {1, 0.5}
    low, high = min(densities) / 1.25, max(densities) * 1.15
    handles = {}
    _set_up(axes, measure, (high, low))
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
    means = [point.stat.mean for points in lines.values() for point in points]
    drawing.spread_if_wide(axes, "y", means, measure)
    _mark_gaps(axes, lines, measure)
    return handles


def _draw_flops(
    lines: dict[str, _Points], styles: drawing.Styles, measure: Measure, figure: "Figure"
) -> None:
    flops = [point.x for points in lines.values() for point in points]
    low, high = min(flops) / 1.3, max(flops) * 1.3
    axes, handles = figure.subplots(), {}
    _set_up(axes, measure, (low, high))
    for name, points in lines.items():
        style, (xs, stats, _) = styles[name], zip(*points, strict=True)
        handles[name] = drawing.draw_band(axes, xs, stats, drawing.scale_of(measure), **style)
    ticks = drawing.log_ticks(low, high)
    axes.set_xticks(ticks, [f"{tick:.2g}".replace("e+0", "e").replace("+", "") for tick in ticks])
    axes.set_xlabel("Training FLOPs")
    axes.margins(y=0.1)
    _mark_gaps(axes, lines, measure)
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
                sparsity_label(sparsity_of(point.group)).removesuffix(" sparse"),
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


def _set_up(axes: "Axes", measure: Measure, limits: tuple[float, float]) -> None:
    axes.set_xscale("log")
    axes.set_xlim(limits)
    axes.minorticks_off()
    axes.set_ylabel(drawing.axis_label(measure))


def _mark_gaps(axes: "Axes", lines: dict[str, _Points], measure: Measure) -> None:
    """Cross out each point that may not be ranked."""
    points = [p for line in lines.values() for p in line if p.group.why_unranked(measure.key)]
    if points:
        places = [p.x for p in points], [drawing.scale_of(measure) * p.stat.mean for p in points]
        axes.scatter(*places, s=130, marker="x", color="black", linewidths=0.8, zorder=3)
        axes.set_title("× lacks a seed or has a leak", loc="right", fontsize=8)


def _draw_level(axes: "Axes", stat: Stat, measure: Measure, colour: str) -> object:
    scale = drawing.scale_of(measure)
    level, spread = scale * stat.mean, scale * (stat.std or 0)
    axes.axhspan(level - spread, level + spread, color=colour, alpha=0.12, linewidth=0)
    return axes.axhline(level, color=colour, linestyle="--", linewidth=1.2)
