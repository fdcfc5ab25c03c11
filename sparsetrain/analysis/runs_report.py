"""Putting tables and figures together: report.html, and files for a paper."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2
import yaml
from rich.console import Console

from sparsetrain import files
from sparsetrain.analysis import diagnostics, profiles, table_formats, tables, tradeoffs
from sparsetrain.analysis.drawing import Plot
from sparsetrain.analysis.groups import group_runs
from sparsetrain.analysis.runs import Run, load_run
from sparsetrain.errors import UsageError
from sparsetrain.records.run_folder import RunFolder

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


class RunsReport:
    def __init__(self, runs: Sequence[Run], title: str, measure: str = "test_accuracy") -> None:
        self._runs, self._title, self._measure = runs, title, measure
        self.groups = group_runs(runs)
        if self.groups and not any(group.stat(measure) for group in self.groups):
            raise UsageError(f"None of these runs has recorded {measure}.")
        self.results = tables.results_table(self.groups, measure)
        self.curve = tradeoffs.against_sparsity(self.groups, measure)

    def print(self, console: Console) -> None:
        if self.groups:
            table_formats.print_table(self.results, console)
        if note := self._unfinished():
            console.print(note)

    def write(self, folder: Path, for_papers: bool, notes: Sequence[str] = ()) -> None:
        """report.html and, `for_papers`, each table and figure as files in report/."""
        groups, beside = self.groups, folder / "report"
        details = {
            "structure": diagnostics.structure_table(groups),
            "overlap": diagnostics.overlap_table(groups),
            "classes": diagnostics.classes_table(groups),
        }
        written: dict[str, bytes] = {}
        figures = []
        for plot in self._plots():
            formats = ("svg", "png", "pdf") if for_papers else ("svg",)
            svg, *others = plot.render(*formats)
            figures.append((plot, base64.b64encode(svg).decode()))
            written |= {
                f"{plot.name}.{f}": data for f, data in zip(formats[1:], others, strict=True)
            }
        page = jinja2.Environment(autoescape=True).from_string(files.read_text(_TEMPLATE))
        html = page.render(
            title=self._title,
            runs=self._runs,
            notes=[*filter(None, [self._unfinished()]), *notes],
            results=self.results,
            figures=figures,
            details=[*details.values(), tables.runs_table(self._runs)],
            config=self._config_text(),
        )
        if for_papers and groups:
            written["results.md"] = table_formats.as_markdown(self.results).encode()
            written["results.tex"] = table_formats.as_latex(self.results).encode()
            sheets = {"results": self.results, "seeds": tables.seeds_table(groups), **details}
            for name, table in sheets.items():
                if table.rows:
                    written[f"{name}.csv"] = table_formats.as_csv(table).encode()
        if for_papers:
            _replace_files(beside, written)
        files.write_bytes(folder / "report.html", html.encode(errors="replace"))

    def _plots(self) -> list[Plot]:
        groups = self.groups
        compares = len({(repr(group.settings), group.results[0]["round"]) for group in groups}) > 1
        plots = [
            *([self.curve, tradeoffs.against_flops(groups, self._measure)] if compares else []),
            profiles.interpolations(groups),
            profiles.training_curves(groups, self._runs),
            profiles.layer_densities(groups),
        ]
        return [plot for plot in plots if plot is not None]

    def _unfinished(self) -> str | None:
        count = sum(not run.finished for run in self._runs)
        if not count:
            return None
        return f"{count} of {len(self._runs)} runs are not finished. Only finished stages count."

    def _config_text(self) -> str | None:
        if len(self._runs) != 1:
            return None
        return yaml.safe_dump(self._runs[0].config, sort_keys=False, allow_unicode=True)


def conclude_run(folder: RunFolder, console: Console) -> None:
    run = load_run(folder)
    report = RunsReport([run], folder.path.absolute().name)
    report.write(folder.path, for_papers=False)
    files.write_bytes(folder.path / "curve.png", report.curve.render("png")[0])
    table = report.results if run.kind.has_own_measures else tables.rounds_table(run)
    table_formats.print_table(table, console)
    console.print(f"The results, curve.png and report.html are in {folder.path}")


def _replace_files(folder: Path, contents: dict[str, bytes]) -> None:
    """An earlier report's file that this one lacks would pass for current, so it goes."""
    figures = ("sparsity", "flops", "interpolation", "training", "layers")
    sheets = ("results", "seeds", "structure", "overlap", "classes")
    ours = [f"{name}.{suffix}" for name in figures for suffix in ("png", "pdf")]
    for name in (*ours, *(f"{name}.csv" for name in sheets), "results.md", "results.tex"):
        if name in contents:
            files.write_bytes(folder / name, contents[name])
        else:
            (folder / name).unlink(missing_ok=True)
