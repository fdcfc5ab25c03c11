"""Putting tables and figures together: report.html, and files for a paper."""

import base64
import functools
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import yaml
from rich.console import Console

from sparsetrain.analysis import (
    callback_views,
    diagnostics,
    profiles,
    scan_views,
    tables,
    tradeoffs,
)
from sparsetrain.analysis.comparisons import USUAL_CONFIDENCE, differences_table
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.filtering import filtered_groups
from sparsetrain.analysis.line_names import named
from sparsetrain.analysis.options import ReportOptions, Words
from sparsetrain.analysis.overlaps import overlap_table
from sparsetrain.analysis.paper_table import PaperTable
from sparsetrain.analysis.selection import Selection
from sparsetrain.analysis.selection import select as select_groups
from sparsetrain.base import files
from sparsetrain.base.measures import EARLY_STOP, Measure, by_recorded_key, split_of
from sparsetrain.cli import table_formats
from sparsetrain.cli.table_formats import Table, as_text
from sparsetrain.errors import UsageError, import_extra, suggest
from sparsetrain.experiments.kinds import kind_of
from sparsetrain.records.own_files import OwnFiles
from sparsetrain.records.run_folder import RunFolder, find_runs
from sparsetrain.records.saved_run import Run, load_run, load_sound_runs
from sparsetrain.records.settings import choices_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FIGURES = ("sparsity", "flops", "interpolation", "training", "layers", "callbacks", "scan")
#: These tables are also written as Markdown and LaTeX.
_TYPESET = ("results", "by_sparsity", "differences")
_SHEETS = (*_TYPESET, "candidates", "seeds", "structure", "overlap", "classes", "callbacks", "scan")
#: One of these that an earlier report wrote, and this one lacks, would pass for current.
_PAPER_FILES = (
    *(f"report/{name}.{suffix}" for name in _FIGURES for suffix in ("png", "pdf")),
    *(f"report/{name}.csv" for name in _SHEETS),
    *(f"report/{name}.{suffix}" for name in _TYPESET for suffix in ("md", "tex")),
)
_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_MOST_LEADS = 4
_NO_TABLE = Table("", [], [])


def load_report(
    *folders: str | os.PathLike[str],
    measure: str | None = None,
    where: Words = (),
    select: str | None = None,
    over: Words = (),
    baseline: Words = (),
    confidence: float | None = None,
    names: Mapping[str, str] | None = None,
    order: Words = (),
    columns: str | None = None,
) -> "RunsReport":
    """Make the `report` command's tables and figures, without writing any file.

    Runs are filtered, averaged over seeds, selected, named and compared, in that order. Where an
    argument takes several strings, one string will do too.

    Args:
        folders: Runs, or folders of runs.
        measure: What tables and figures show. By default the task's leading measure on test.
        where: Filters that must all hold, such as `"method=rigl,set"` or `"optim.lr<0.1"`.
        select: The measure whose best mean chooses among the values of `over`. By default the
            task's leading measure on validation. A test measure is refused.
        over: The keys to choose, such as `"optim.lr"`, once for each other setting. Candidates
            are compared on the seeds that they share. Under `"method"`, methods compete if they
            reach one sparsity, or have one target and keep within 10% of its number of weights.
            Settings that a method brings, such as Top-KAST's weight decay, count as part of it.
        baseline: Filters that name the result to subtract, such as `"method=static"`. Settings
            that `over` chose need not agree. If several results fit, add a filter to narrow them.
        confidence: The level of the differences' intervals. By default 0.95.
        names: New names for lines, or for parts of their names, by the old ones. A whole name
            looks like `"rigl, optim.lr=0.1"`. An empty new name drops a part.
        order: The lines that come first. A figure draws at most 24 lines.
        columns: The key that goes across the paper's table in place of sparsity, such as `data`.

    Raises:
        UsageError: For an unknown measure, key, value or line. The message offers the choices.

    Examples:
        >>> from sparsetrain.run import run
        >>> quick = ("+exp=train", "train.steps=5", "data.validation=0.1", "wandb.mode=disabled")
        >>> runs = [run(*quick, f"optim.lr={lr}", f"out=tried/{lr}") for lr in (0, 0.05)]
        Data: ...
        >>> from sparsetrain.analysis import load_report
        >>> report = load_report("tried", select="validation_accuracy", over="optim.lr")
        >>> report.groups[0].chosen
        {'optim.lr': 0.05}
    """
    options = ReportOptions(
        measure, where, select, over, baseline, confidence, names or {}, order, columns
    )
    titles = [Path(folder).expanduser().resolve().name for folder in folders]
    title = ", ".join(titles if len(titles) <= 3 else [*titles[:3], "…"])
    if not folders:
        raise UsageError("A report needs at least one folder of runs.")
    runs, left_out = load_sound_runs(find_runs(folders))
    return RunsReport(runs, title, options=options, notes=left_out)


class RunsReport:
    """The tables and figures of some runs. `load_report` makes one.

    Attributes:
        groups: The stages that it shows, after filtering and selection, each over its seeds.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        title: str,
        measure: str | None = None,
        options: ReportOptions | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        options = options or ReportOptions()
        self._title, self._notes = title, notes
        self._runs, found = filtered_groups(runs, options.filters)
        self.groups = [group for group in found if group.runs]
        self._leaks = tables.leak_notes(found)
        self._measure = measured = self._recorded(measure or options.measure)
        if options.over or options.baseline:
            scan_views.check_has_one_scan(len(scan_views.scans_in(self.groups)), bool(options.over))
        selecting, self._selection = None, Selection(found)
        if options.over and self.groups:
            selecting = self._recorded(options.selecting_key(self._runs[0].measures[0]))
            self._selection = select_groups(found, selecting, options.over_keys)
        #: Tables also have the groups that no seed has finished.
        self._shown = self._selection.groups
        if self._shown:
            self._shown = named(self._shown, options.names, options.first_lines)
        self.groups = [group for group in self._shown if group.runs]
        self._differences = _NO_TABLE
        if self.groups and options.baseline:
            level = options.confidence or USUAL_CONFIDENCE
            self._differences = self._as_selected(
                differences_table(self._shown, options.baseline_filters, measured, level)
            )
        self.results = self._as_selected(tables.results_table(self._shown, measured, selecting))
        compared = scan_views.without_scans(self._shown)
        paper = PaperTable(compared, measured, options.columns, options.names)
        self.by_sparsity, self._leads = self._as_selected(paper.table), paper.leads
        self._has_columns = options.columns is not None
        self.scan = scan_views.scan_table(self.groups, self._measure)
        self._scan_plot = scan_views.scan_plot(self.groups, self._measure)
        self._against_sparsity = tradeoffs.against_sparsity(self.groups, self._measure)
        self.curve = self._scan_plot or self._against_sparsity

    @property
    def main_plot(self) -> Plot:
        return self._plot(None)

    def figure(self, name: str | None = None) -> "Figure":
        """Draw one of the report's figures, for changing or saving it yourself.

        Args:
            name: `sparsity`, `flops`, `training`, `layers`, `interpolation`, `callbacks` or
                `scan`. By default the main one.
        """
        return self._plot(name).figure()

    def frame(self, name: str = "results") -> Any:
        """Give one of the report's tables as a `pandas.DataFrame`, with the columns of its CSV.

        Args:
            name: That of the CSV file, such as `results`, `seeds`, `by_sparsity` or `differences`.
        """
        pandas = import_extra("pandas", "pandas", "A data frame")
        sheets = self._sheets()
        if name not in sheets or not (table := sheets[name]()).rows:
            filled = [key for key, make in sheets.items() if make().rows]
            raise UsageError(f"These runs have no table {name!r}. {suggest(name, filled)}")
        return pandas.DataFrame(table.by_field())

    def print(self, console: Console) -> None:
        paper, printed = self.by_sparsity if self._compares() else _NO_TABLE, set[str]()
        for table in (self.results, self.scan, self._differences, paper):
            if not table.rows:
                continue
            if table is self._differences or table is paper:
                console.print(f"{table.title}. {table.caption}")
            notes = [note for note in table.notes if note not in printed]
            table_formats.print_table(replace(table, notes=notes), console)
            printed.update(notes)
        if note := self._unfinished():
            console.print(note)

    def write(
        self, folder: Path, for_papers: bool, notes: Sequence[str] = (), remedy: str | None = None
    ) -> None:
        """Write report.html and, `for_papers`, each table and figure as files in report/.

        A file of the user's that is in the way is kept. With a `remedy`, nothing is written then.
        """
        contents, own = self.contents(for_papers, notes), OwnFiles(folder)
        if remedy is not None:
            own.refuse_foreign(contents, remedy)
        own.write(contents, outdated=_PAPER_FILES if for_papers else ())

    def contents(self, for_papers: bool, notes: Sequence[str] = ()) -> dict[str, bytes]:
        """The report's files, by their paths in its folder."""
        sheets = {name: make() for name, make in self._sheets().items()}
        written, figures = dict[str, bytes](), []
        for plot in self._plots():
            formats = ("svg", "png", "pdf") if for_papers else ("svg",)
            rendered = dict(zip(formats, plot.render(*formats), strict=True))
            figures.append((plot, base64.b64encode(rendered.pop("svg")).decode()))
            written |= {f"{plot.name}.{suffix}": data for suffix, data in rendered.items()}
        for name, table in sheets.items():
            if for_papers and table.rows:
                written[f"{name}.csv"] = table_formats.as_csv(table).encode()
            if for_papers and table.rows and name in _TYPESET:
                written[f"{name}.md"] = table_formats.as_markdown(table).encode()
                written[f"{name}.tex"] = table_formats.as_latex(table).encode()
        leading = [self.by_sparsity] if self._compares() else []
        details = [table for name, table in sheets.items() if name not in (*_TYPESET, "seeds")]
        html = _page().render(
            title=self._title,
            runs=self._runs,
            notes=[*filter(None, [self._unfinished()]), *self._notes, *notes],
            summary=self._summary(),
            figures=figures,
            results=[*leading, self._differences, self.results],
            details=[*details, tables.runs_table(self._runs)],
            shared=tables.shared_settings_table(self._runs),
            config=self._config_text(),
        )
        beside = {f"report/{name}": data for name, data in written.items()}
        return {**beside, "report.html": html.encode(errors="replace")}

    def _as_selected(self, table: Table) -> Table:
        """Each table may go into a paper alone, so each says how its results were selected."""
        caption = f"{table.caption} {self._selection.caption}".strip()
        notes = [*table.notes, *self._selection.notes, *self._leaks]
        return replace(table, caption=caption, notes=notes)

    def _sheets(self) -> dict[str, Callable[[], Table]]:
        """What makes each table. Some read masks, so they are made only when they are wanted."""
        return {
            "results": lambda: self.results,
            "by_sparsity": lambda: self.by_sparsity,
            "differences": lambda: self._differences,
            "candidates": lambda: self._selection.candidates,
            "seeds": lambda: tables.seeds_table(self.groups),
            "scan": lambda: self.scan,
            "structure": lambda: diagnostics.structure_table(self.groups),
            "overlap": lambda: overlap_table(self.groups),
            "classes": lambda: diagnostics.classes_table(self.groups),
            "callbacks": lambda: callback_views.callbacks_table(self.groups),
        }

    def _recorded(self, key: str | None) -> Measure:
        """The measure with this key, or else the leading one of the task that most runs have."""
        known: dict[str, Measure] = {}
        for measures, _ in Counter(tuple(run.measures) for run in self._runs).most_common():
            known |= {k: form for k, form in by_recorded_key(measures).items() if k not in known}
        if key is None:
            return next(iter(known.values()))
        recorded = [k for k in known if any(group.stat(k) for group in self.groups)]
        if key not in (recorded if self.groups else known):
            advice = suggest(key, recorded)
            if key in known:
                needs = ["data.validation=0.1"] * (split_of(key) == "validation")
                needs += ["train.validate_every=100it"] * key.startswith(EARLY_STOP)
                remedy = f"Train with {' '.join(needs)}. " if needs else ""
                advice = f"{remedy}They have: {', '.join(recorded)}."
            raise UsageError(f"None of these runs has recorded {key}. {advice}")
        return known[key]

    def _plot(self, name: str | None) -> Plot:
        plots = {plot.name: plot for plot in (*self._plots(), self._against_sparsity)}
        if name is not None and name not in plots:
            raise UsageError(f"These runs have no figure {name!r}. {suggest(name, plots)}")
        return plots[name or next(iter(plots))]

    def _compares(self) -> bool:
        """Whether there are several experiments or rounds to set against each other."""
        others = scan_views.without_scans(self._shown)
        return self._has_columns or len({(repr(g.settings), g.round) for g in others}) > 1

    def _plots(self) -> list[Plot]:
        """The main figure comes first."""
        groups, plots = self.groups, list[Plot | None]()
        if self._compares() and groups:
            plots += [self._against_sparsity, tradeoffs.against_flops(groups, self._measure)]
        is_logged = not self._measure.key.startswith(EARLY_STOP)
        plots += [
            self._scan_plot,
            profiles.interpolations(groups),
            profiles.training_curves(groups, self._runs, self._measure if is_logged else None),
            profiles.layer_densities(groups),
            callback_views.callback_curves(groups),
        ]
        return [plot for plot in plots if plot is not None]

    def _unfinished(self) -> str | None:
        if not (unfinished := [run for run in self._runs if not run.finished]):
            return None
        failed = sum(run.failure is not None for run in unfinished)
        return (
            f"{len(unfinished)} of {len(self._runs)} runs are not finished"
            f"{f', and {failed} of those failed' if failed else ''}. Only finished stages count."
        )

    def _summary(self) -> list[str]:
        """The few sentences with which the page opens: what was run, and what leads."""
        choices = [choices_of(run.config) for run in self._runs]
        models, data = (tables.listed([own[key] for own in choices]) for key in ("model", "data"))
        seeds = {run.seed for run in self._runs}
        with_seeds = f"seed {min(seeds)}" if len(seeds) == 1 else f"{len(seeds)} seeds"
        trained = {bool(result["steps"]) for group in self.groups for result in group.results}
        done = "Trained" if False not in trained else "Trained, or only scored"
        done = "Scored without training" if trained == {False} else done
        leads = list(self._leads)
        leads[_MOST_LEADS - 1 : -1] = []
        return [f"{done}: {models} on {data}, with {with_seeds}.", *leads, self._selection.caption]

    def _config_text(self) -> str | None:
        if len(self._runs) != 1:
            return None
        return yaml.safe_dump(self._runs[0].config, sort_keys=False, allow_unicode=True)


@functools.cache
def _page() -> jinja2.Template:
    return jinja2.Environment(autoescape=True).from_string(files.read_text(_TEMPLATE))


def conclude_run(folder: RunFolder, console: Console) -> None:
    """Print a finished run's table, and write its page and its figure."""
    run = load_run(folder)
    report = RunsReport([run], as_text(folder.path.absolute().name))
    contents = report.contents(for_papers=False) | {"curve.png": report.curve.render("png")[0]}
    written = OwnFiles(folder.path).write(contents)
    table = report.results if kind_of(run.config).has_own_measures else tables.rounds_table(run)
    table_formats.print_table(table, console)
    if report.scan.rows:
        table_formats.print_table(report.scan, console)
    pages = f", {' and '.join(sorted(written))}" if written else ""
    console.print(f"The results{pages} are in {folder.path}")
