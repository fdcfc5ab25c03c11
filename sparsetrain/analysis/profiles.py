"""Figures along training, along the layers and along an interpolation, in a panel for each line."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from sparsetrain.analysis import drawing
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import Group, Stat, name_of, series_of, sparsity_of
from sparsetrain.base.measures import Measure
from sparsetrain.records.saved_run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

T = TypeVar("T")
_Curve = dict[float, Stat]
_Panels = dict[str, dict[str, _Curve]]
_MOST_PANELS, _MOST_CURVES, _MOST_POINTS, _MOST_NAMED_LAYERS = 12, 6, 200, 8
_DENSITY = Measure("density", format=".0%")
_UNFINISHED = {"color": "0.6", "marker": "x", "linestyle": ":"}
_CHOSEN = f"At most {_MOST_PANELS} panels are drawn, with {_MOST_CURVES} sparsities each."


def training_curves(
    groups: Sequence[Group], runs: Sequence[Run], measure: Measure | None = None
) -> Plot | None:
    """Plot `measure` against the step. By default that is the first run's leading measure."""
    measure = measure or runs[0].measures[0].on("test")
    # A stage that is only scored has logged one row, which makes no curve.
    trained = [group for group in groups if group.results[0]["steps"]]
    panels = _panels(
        groups,
        lambda group: (
            logged_curve(group.runs, group.stage, measure.key) if group in trained else {}
        ),
    )
    for run in evenly_chosen([run for run in runs if not run.finished], 3):
        rows = [row for row in run.readable_rows() if row["stage"] not in run.stages]
        if rows and (curve := logged_curve([run], rows[-1]["stage"], measure.key)):
            panels[f"{rows[-1]['stage']} of {run.path.absolute().name}"] = {"unfinished": curve}
    caption = f"The mean over seeds, within one standard deviation. {_CHOSEN}"
    draw = partial(_draw, panels, _sparsity_styles(groups), "Step", measure, step_axis)
    return Plot("training", "Training curves", caption, draw) if panels else None


def layer_densities(groups: Sequence[Group]) -> Plot | None:
    sparse = [group for group in groups if group.results[0]["sparsity"] > 0]
    panels = _panels(groups, lambda group: _density_curve(group) if group in sparse else {})
    layers = {tuple(group.results[0]["layers"]) for group in sparse}
    names = layers.pop() if len(layers) == 1 else ()
    caption = f"The mean over seeds. A line breaks at a layer that is empty. {_CHOSEN}"
    draw = partial(
        _draw, panels, _sparsity_styles(groups), "Layer", _DENSITY, partial(_layer_axes, names)
    )
    return Plot("layers", "Density of each layer", caption, draw) if panels else None


def interpolations(groups: Sequence[Group]) -> Plot | None:
    panels: _Panels = {}
    for group in islice((g for g in groups if "interpolation" in g.results[0]), _MOST_PANELS):
        paths = [result["interpolation"] for result in group.results]
        panels[name_of(group).removesuffix(f", {group.stage}")] = {
            split: {
                index / (len(paths[0]["test_error"]) - 1): Stat.of(errors)
                for index, errors in enumerate(
                    zip(*(p[f"{split}_error"] for p in paths), strict=True)
                )
            }
            for split in ("test", "train")
        }
    caption = "The error on the straight line between the two trained copies."
    draw = partial(
        _draw,
        panels,
        drawing.styles(("test", "train")),
        "From the first copy to the second",
        _error_of(groups),
        lambda _: None,
    )
    return Plot("interpolation", "Linear mode connectivity", caption, draw) if panels else None


def _error_of(groups: Sequence[Group]) -> Measure:
    """What `Measure.error` makes of the leading measure of the groups that were interpolated."""
    found = (g.runs[0].measures[0] for g in groups if "interpolation" in g.results[0])
    if (leading := next(found, _DENSITY)).higher_is_better:
        label = "error" if leading.is_percent else f"negative {leading.label}"
        return replace(leading, label=label)
    return leading


def _panels(groups: Sequence[Group], curve_of: Callable[[Group], _Curve]) -> _Panels:
    panels = {}
    for title, line in islice(series_of(groups).items(), _MOST_PANELS):
        curves = {sparsity_label(sparsity_of(group)): curve_of(group) for group in _drawn_of(line)}
        if curves := {name: curve for name, curve in curves.items() if curve}:
            panels[title] = curves
    return panels


def _sparsity_styles(groups: Sequence[Group]) -> drawing.Styles:
    """One look for each sparsity, which it has in every panel and in every figure."""
    lines = islice(series_of(groups).values(), _MOST_PANELS)
    drawn = {sparsity_label(sparsity_of(group)) for line in lines for group in _drawn_of(line)}
    return drawing.ordered_styles(sorted(drawn, key=_by_sparsity)) | {"unfinished": _UNFINISHED}


def _drawn_of(line: Sequence[Group]) -> list[Group]:
    return evenly_chosen(line, _MOST_CURVES)


def sparsity_label(sparsity: float) -> str:
    digits = max(1, math.ceil(-math.log10(max(1 - sparsity, 1e-9))) - 1)
    return f"{round(100 * sparsity, digits):g}% sparse" if sparsity else "dense"


def evenly_chosen(items: Sequence[T], most: int) -> list[T]:
    """Up to `most` evenly spaced items, with the first and the last among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(index * (len(items) - 1) / (most - 1))] for index in range(most)]


def logged_curve(runs: Sequence[Run], stage: str, key: str) -> _Curve:
    """The number under `key` over the seeds, at the steps where every run has logged one."""
    by_step = defaultdict(list)
    logs = [rows for run in runs if (rows := run.readable_rows(stage))]
    for row in (row for rows in logs for row in rows if isinstance(row.get(key), int | float)):
        by_step[row["step"]].append(row[key])
    steps = sorted(step for step, values in by_step.items() if len(values) == len(logs))
    return {step: Stat.of(by_step[step]) for step in evenly_chosen(steps, _MOST_POINTS)}


def _density_curve(group: Group) -> _Curve:
    seeds = [result["layers"].values() for result in group.results]
    return {
        number: Stat(Stat.of([own["kept"] / own["total"] for own in layer]).mean or math.nan, 0, 1)
        for number, layer in enumerate(zip(*seeds, strict=True), 1)
    }


def _draw(
    panels: _Panels,
    styles: drawing.Styles,
    x_label: str,
    measure: Measure,
    finish: Callable[["Axes"], None],
    figure: "Figure",
) -> None:
    names = sorted({name for curves in panels.values() for name in curves}, key=_by_sparsity)
    shared = len(names) <= _MOST_CURVES + 1  # Otherwise each panel needs its own legend.
    handles = {}
    for axes, curves in zip(drawing.panels(figure, list(panels)), panels.values(), strict=True):
        for name, curve in curves.items():
            style = styles[name] | {"markevery": max(len(curve) // 8, 1), "label": name}
            handles[name] = drawing.draw_band(
                axes, list(curve), list(curve.values()), drawing.scale_of(measure), **style
            )
        finish(axes)
        if not shared:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, fontsize=8)
    figure.supxlabel(x_label, fontsize=10)
    figure.supylabel(drawing.axis_label(measure), fontsize=10)
    if shared:
        drawing.add_legend(figure, {name: handles[name] for name in names})
    else:
        figure.set_figheight(figure.get_figheight() * 1.2)


def _by_sparsity(name: str) -> tuple[float, str]:
    number, percent, _ = name.partition("%")
    return float(number) if percent else 0.0, name


def step_axis(axes: "Axes") -> None:
    axes.set_xlim(0, 1.04 * max(axes.dataLim.x1, 1))
    axes.locator_params(axis="x", nbins=4, integer=True)
    axes.xaxis.set_major_formatter("{x:,.0f}")


def _layer_axes(names: Sequence[str], axes: "Axes") -> None:
    axes.set_yscale("log")
    axes.minorticks_off()
    lowest = min(panel.dataLim.y0 for panel in axes.figure.axes if panel.has_data())
    ticks = drawing.log_ticks(min(lowest, 50) / 1.3, 100)
    axes.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_ylim(min(lowest, 50) / 1.3, 120)
    if 0 < len(names) <= _MOST_NAMED_LAYERS:
        short = [name.removesuffix(".weight") for name in names]
        axes.set_xticks(range(1, len(names) + 1), short, rotation=0 if len(names) < 5 else 60)
    else:
        axes.locator_params(axis="x", integer=True)
