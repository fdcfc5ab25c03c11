"""What callbacks have logged, as a table of last values and as curves."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from sparsetrain.analysis import drawing, profiles
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import Group, Stat, name_of, series_of
from sparsetrain.analysis.tables import naming_cells, naming_columns
from sparsetrain.cli.table_formats import Column, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_Panels = dict[str, dict[str, dict[float, Stat]]]
_MOST_PANELS, _MOST_CURVES = 12, 6


def callbacks_table(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        for key, first in group.results[0].get("callbacks", {}).items():
            values = [result.get("callbacks", {}).get(key) for result in group.results]
            numbers = [value for value in values if isinstance(value, int | float)]
            value = (
                {"last": Stat.of(numbers), "seeds": len(numbers)} if numbers else {"text": first}
            )
            rows.append({**naming_cells(group), "logged": key, **value})
    columns = [
        *naming_columns(groups),
        *(Column("logged", "logged"), Column("last", "last value", ".6g")),
        Column("seeds", "seeds", "d"),
        Column("text", "last value, first seed"),
    ]
    return Table("Callbacks", columns, rows, "The last value of each stage under each name.")


def callback_curves(groups: Sequence[Group]) -> Plot | None:
    """A panel for each family of names, such as `norm/…`, in the sparsest stage of each line."""
    panels: _Panels = {}
    for group in (line[-1] for line in series_of(groups).values()):
        families: dict[str, list[str]] = {}
        for key in group.results[0].get("callbacks", {}):
            families.setdefault(key.partition("/")[0], []).append(key)
        for family, keys in islice(families.items(), max(_MOST_PANELS - len(panels), 0)):
            curves = {
                key.partition("/")[2] or family: profiles.logged_curve(group.runs, group.stage, key)
                for key in profiles.evenly_chosen(keys, _MOST_CURVES)
            }
            if curves := {name: curve for name, curve in curves.items() if curve}:
                panels[f"{family}: {name_of(group)}"] = curves
    caption = (
        "In the sparsest stage of each line, as the mean over seeds. At most "
        f"{_MOST_PANELS} panels are drawn, with {_MOST_CURVES} curves each."
    )
    return (
        Plot("callbacks", "Logged by callbacks", caption, partial(_draw, panels))
        if panels
        else None
    )


def _draw(panels: _Panels, figure: "Figure") -> None:
    grid = drawing.panels(figure, list(panels), height=3.6, share_scale=False)
    styles = drawing.styles(dict.fromkeys(name for curves in panels.values() for name in curves))
    for axes, curves in zip(grid, panels.values(), strict=True):
        for name, curve in curves.items():
            style = styles[name] | {"markevery": max(len(curve) // 8, 1)}
            label = drawing.wrapped(name, 26).lstrip("_")  # A legend hides a leading underscore.
            drawing.draw_band(axes, list(curve), list(curve.values()), 1, label=label, **style)
        profiles.step_axis(axes)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncols=2, fontsize=7)
    figure.supxlabel("Step", fontsize=10)
