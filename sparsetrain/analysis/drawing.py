"""How figures look, and how they are saved."""

import io
import math
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sparsetrain.analysis.groups import Group, Stat, series_of
from sparsetrain.base.measures import Measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Styles = dict[str, dict[str, Any]]
# Okabe and Ito's six colours, and six darker ones. Colour alone never tells two lines apart.
_COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#332288", "#999933", "#882255", "#8C564B", "#9944DD", "#115522"),
)
_MARKERS = "os^DvPXp<>hd"
_DASHES = ("-", "--", ":", "-.")
_LINES_FOR_EACH_DASH = 6
#: A perplexity can grow a thousandfold when a network is pruned.
_WIDEST_LINEAR_RANGE = 20
DENSE: dict[str, Any] = {"color": "0.3", "marker": "*", "linestyle": "--", "markersize": 8}
MOST_LINES = _LINES_FOR_EACH_DASH * len(_DASHES)


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    draw: Callable[["Figure"], None]

    def figure(self) -> "Figure":
        """Draw a new figure."""
        import matplotlib

        from sparsetrain.analysis.styled_figure import STYLE, StyledFigure

        with matplotlib.rc_context(STYLE):
            figure = StyledFigure(figsize=(8, 4.6), dpi=150, layout="constrained")
            self.draw(figure)
        return figure

    def render(self, *formats: str) -> list[bytes]:
        figure, outputs = self.figure(), [io.BytesIO() for _ in formats]
        for output, format in zip(outputs, formats, strict=True):
            figure.savefig(output, format=format)
        return [output.getvalue() for output in outputs]


def line_style(index: int) -> dict[str, Any]:
    """The first twelve lines differ in both colour and marker."""
    lap, colour = divmod(index, len(_COLOURS))
    return {
        "color": _COLOURS[colour],
        "marker": _MARKERS[(index + lap) % len(_MARKERS)],
        "linestyle": _DASHES[index // _LINES_FOR_EACH_DASH % len(_DASHES)],
    }


def styles(names: Collection[str], dense: str = "dense") -> Styles:
    """A look for each name. The line that is called `dense` is grey."""
    others = [name for name in names if name != dense]
    return {name: DENSE if name == dense else line_style(others.index(name)) for name in names}


def series_styles(groups: Sequence[Group]) -> Styles:
    """A look for each line of a report, which that line has in every figure."""
    lines = series_of(groups)
    dense = [name for name, line in lines.items() if line[0].settings.get("method") == "dense"]
    return styles(lines, dense[0] if len(dense) == 1 else "")


def ordered_styles(names: Sequence[str]) -> Styles:
    """Looks for names that have a natural order. More than six get the shades of a colour map."""
    looks = styles(names)
    if len(shaded := [name for name in names if name != "dense"]) > _LINES_FOR_EACH_DASH:
        from matplotlib import colormaps, colors

        for index, name in enumerate(shaded):
            shade = colormaps["turbo"](0.05 + 0.9 * index / (len(shaded) - 1))
            looks[name] = looks[name] | {"color": colors.to_hex(shade), "linestyle": "-"}
    return looks


def draw_band(
    axes: "Axes", xs: Sequence[float], stats: Sequence[Stat], scale: float, **style: Any
) -> Any:
    """Draw the means times `scale`, in a band of one standard deviation, and return the line."""
    means = [scale * stat.mean for stat in stats]
    spreads = [scale * (stat.std or 0) for stat in stats]
    if any(spreads) and len(xs) == 1:
        axes.errorbar(xs, means, spreads, color=style["color"], capsize=3)
    elif any(spreads):
        low, high = (
            [m + sign * s for m, s in zip(means, spreads, strict=True)] for sign in (-1, 1)
        )
        axes.fill_between(xs, low, high, color=style["color"], alpha=0.15, linewidth=0)
    return axes.plot(xs, means, **style)[0]


def spread_if_wide(axes: "Axes", axis: str, means: Sequence[float], measure: Measure) -> None:
    """Make the `x` or `y` axis logarithmic if one mean would flatten all the others."""
    if means and not measure.is_percent and 0 < _WIDEST_LINEAR_RANGE * min(means) < max(means):
        axes.set(**{f"{axis}scale": "log"})
        axes.minorticks_off()
        ticks = log_ticks(min(means) / 1.3, max(means) * 1.3)
        getattr(axes, f"{axis}axis").set_ticks(ticks, [f"{tick:,.6g}" for tick in ticks])


def scale_of(measure: Measure) -> float:
    return 100 if measure.is_percent else 1


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, it leaves RMSE as it is."""
    return text[:1].upper() + text[1:]


def axis_label(measure: Measure) -> str:
    return capitalised(measure.title) + ("" if measure.higher_is_better else ", lower is better")


def add_legend(figure: "Figure", handles: dict[str, Any]) -> None:
    """Put the legend beside the axes, where it can cover nothing."""
    names = [wrapped(name, 34) for name in handles]
    lines = sum(name.count("\n") + 1.4 for name in names)
    figure.set_figheight(max(figure.get_figheight(), 0.17 * lines + 0.4))
    if any(len(name) > 24 for name in handles):
        figure.set_figwidth(figure.get_figwidth() + 1)
    if handles:
        figure.legend(list(handles.values()), names, loc="outside right upper")


def panels(
    figure: "Figure", titles: Sequence[str], height: float = 2.9, share_scale: bool = True
) -> list["Axes"]:
    """Make a grid of axes, one for each title."""
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = math.ceil(len(titles) / columns)
    figure.set_size_inches(max(3.4 * columns, 7.5), max(height * rows + 0.5, 4))
    grid = figure.subplots(rows, columns, sharey=share_scale, squeeze=False).flatten().tolist()
    for spare in grid[len(titles) :]:
        spare.remove()
    for axes, title in zip(grid, titles, strict=False):
        axes.set_title(wrapped(title, 36 if columns > 1 else 80))
    return list(grid[: len(titles)])


def log_ticks(low: float, high: float) -> list[float]:
    """Round values between two limits, at most about eight."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.5, 2, 3, 4, 5, 7), (1, 2, 5), (1,)):
        ticks = [s * 10.0**p for p in powers for s in steps if low <= s * 10.0**p <= high]
        if len(ticks) <= 8:
            break
    else:
        ticks = ticks[:: math.ceil(len(ticks) / 8)]
    if len(ticks) < 3 and low < high:  # Over so short a range, even steps are nearly logarithmic.
        step = 10.0 ** math.floor(math.log10((high - low) / 2))
        step *= 5 if high - low > 10 * step else 1
        return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return ticks


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=5, placeholder="…")
