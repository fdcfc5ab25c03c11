"""A record's files: its values, and the page about them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pydantic

from sparsetrain.analysis.drawing import Plot
from sparsetrain.base import files
from sparsetrain.base.measures import by_recorded_key
from sparsetrain.cli.table_formats import Column, Table, as_markdown, markdown_text
from sparsetrain.config.group_files import CONF
from sparsetrain.errors import UsageError
from sparsetrain.papers.claims import Paper, Verdict
from sparsetrain.papers.record import Record, counted, listed
from sparsetrain.records import migrations
from sparsetrain.records.own_files import OwnFiles

FORMAT = 2
_FILES = ("figure.png", "README.md", "values.json")
_SHIPPED = CONF.with_name("results")
#: These are fractions of 1, and are shown in percent.
_SHARES = ("sparsity", "effective_sparsity", "ever_active")
_INSTABILITIES = ("test_instability", "train_instability")
_BOUNDS = {"within": "±{}", "at_least": "−{}, no upper limit", "at_most": "+{}, no lower limit"}


def read_record(name: str, results: Path) -> Record | None:
    """Read the paper's record in `results`, or else the one that ships with sparsetrain."""
    return record_in(results / name) or record_in(_SHIPPED / name)


def record_in(folder: Path) -> Record | None:
    if not (path := folder / "values.json").exists():
        return None
    try:
        content = json.loads(files.read_text(path))
        if (version := content.pop("format")) <= FORMAT:
            return _checked(migrations.paper_record(content))
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise files.DamagedFileError(f"{path} is damaged: {place}: {first['msg']}.") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise files.DamagedFileError(f"{path} is damaged: {error}") from None
    raise UsageError(f"A newer sparsetrain wrote {path} (format {version}). Upgrade.")


def _checked(content: dict[str, Any]) -> Record:
    """A record may have been through a merge in git, which can part the rows from their runs."""
    record = pydantic.TypeAdapter(Record).validate_python(content)
    runs = dict(enumerate(record.runs))
    for row in record.values if runs else ():
        run = runs.get(row["run"])
        if run is None or not run.job.items() <= row.items() or row["stage"] in run.remaining:
            raise ValueError(f"a row of seed {row['seed']} does not agree with its run.")
    if any(latency.run not in runs for latency in record.latencies):
        raise ValueError("a latency is of a run that is not there.")
    places = range(len(record.environments))
    if any(place not in places for run in record.runs for place in run.environments):
        raise ValueError("a run names an environment that is not there.")
    return record


def check_is_free(folder: Path) -> None:
    """Refuse a folder in which a record would replace a file of the user's."""
    OwnFiles(folder).refuse_foreign(_FILES, "Move them, or choose another folder with --results.")


def write_record(folder: Path, record: Record, paper: Paper, table: Table, plot: Plot) -> None:
    check_is_free(folder)
    content = {"format": FORMAT, **asdict(record)}
    long = {key: content.pop(key) for key in ("runs", "values")}
    values = json.dumps(content, indent=2).removesuffix("\n}")
    for key, items in long.items():  # One line for each item.
        lines = ",".join(f"\n    {json.dumps(item)}" for item in items)
        values += f',\n  "{key}": [{lines}\n  ]'
    values += "\n}\n"
    contents = plot.render("png")[0], _page(record, paper, table, plot).encode(), values.encode()
    OwnFiles(folder).write(dict(zip(_FILES, contents, strict=True)))


def remove_record(folder: Path) -> None:
    """Remove those files of a record that are still as they were written."""
    if folder.is_dir():
        OwnFiles(folder).write({}, outdated=_FILES)


def verdict_text(verdict: Verdict, record: Record) -> str:
    if diverged := record.diverged_seeds(verdict.claim):
        return f"not judged: {listed('seed', diverged)} diverged"
    words = []
    if record.changes or not (verdict.is_judged or verdict.open_seeds):
        words.append("not judged")
    if verdict.lacking_seeds and (verdict.ours is not None or verdict.open_seeds):
        words.append(f"no value for seed {', '.join(map(str, verdict.lacking_seeds))}")
    if verdict.open_seeds:
        words.append(f"open until {listed('seed', verdict.open_seeds)}")
    return ": ".join(words) or ("held" if verdict.held else "MISSED")


def remaining_table(record: Record) -> Table:
    """The stages that have yet to run. Seeds that lack the same ones share a row."""
    seeds: dict[tuple[str, str], list[str]] = {}
    for run in record.still_to_run:
        key = record.label(run, with_seed=False), ", ".join(run.remaining)
        seeds.setdefault(key, []).append(str(run.seed))
    rows = [
        {"job": job or None, "seeds": ", ".join(own), "stages": stages}
        for (job, stages), own in seeds.items()
    ]
    return Table("What remains", [Column(key, key) for key in ("job", "seeds", "stages")], rows)


def claims_table(record: Record, paper: Paper) -> Table:
    sources = list(dict.fromkeys(claim.source for claim in paper.claims))
    rows, known = [], by_recorded_key(record.task_measures)
    for verdict in record.verdicts(paper):
        claim = verdict.claim
        measure = known.get(claim.measure or "") if claim.over is None else None
        if claim.measure in _INSTABILITIES and claim.over is None:  # It has the leading one's unit.
            measure = record.task_measures[0]
        if measure is not None:
            style = measure.format.lstrip("+")
        else:
            style = ".2%" if claim.measure in _SHARES and claim.over is None else ".3g"
        number = Column("", "", style if claim.minus is None else f"+{style}")
        mark = f" [{sources.index(claim.source) + 1}]" if len(sources) > 1 else ""
        text = f"{claim.text}, at {verdict.chosen}" if verdict.chosen else claim.text
        seeds: int | str | None = verdict.ours.count if verdict.ours else None
        if verdict.open_seeds:
            missing = len(verdict.open_seeds) + len(verdict.lacking_seeds)
            seeds = f"{seeds or 0} of {int(seeds or 0) + missing}"
        rows.append(
            {
                "claim": f"{text} (%)" if style.endswith("%") else text,
                "published": number.show(claim.published) + mark,
                "ours": number.show(verdict.ours),
                "seeds": seeds,
                "tolerance": _BOUNDS[claim.bound].format(number.show(claim.tolerance).lstrip("+")),
                "verdict": verdict_text(verdict, record),
            }
        )
    columns = [
        Column("claim", "claim"),
        *(Column(key, key, "d") for key in ("published", "ours", "seeds", "tolerance")),
        Column("verdict", "verdict"),
    ]
    numbered = [f"[{n}] {source}" for n, source in enumerate(sources, 1)]
    caption = f"Source: {sources[0]}." if len(sources) == 1 else f"Sources: {'; '.join(numbered)}."
    return Table("Claims", columns, rows, caption if sources else "")


def findings(record: Record, paper: Paper) -> list[str]:
    """What was found about the missed claims, each text once."""
    missed = (
        []
        if record.changes
        else [v.claim for v in record.verdicts(paper) if v.is_judged and not v.held]
    )
    return list(dict.fromkeys(claim.finding for claim in missed if claim.finding))


def _page(record: Record, paper: Paper, table: Table, plot: Plot) -> str:
    outcome, claims = record.outcome(paper), claims_table(record, paper)
    parts = [f"# {markdown_text(paper.title)}"]
    if paper.claims or record.changes or record.unfinished:
        parts.append(f"**{markdown_text(outcome)}.**")
    if paper.notes:
        parts.append(markdown_text(paper.notes))
    if claims.rows:
        parts += [as_markdown(claims), markdown_text(claims.caption)]
    parts += map(markdown_text, record.caveats())
    if record.still_to_run:
        parts += [
            *("## What remains", as_markdown(remaining_table(record))),
            "The results below are of the finished stages alone. The command at the end of this "
            "page runs the rest, or some of it with `--claims` and `--seeds`.",
        ]
    if found := findings(record, paper):
        parts += ["## The misses", *map(markdown_text, found)]
    parts += [
        *("## Results", f"![{plot.title}](figure.png)", as_markdown(table)),
        f"{markdown_text(table.caption)} [values.json](values.json) has each seed's values.",
        *(_latency_section(record, paper) if record.latencies else ()),
        *("## How it was made", f"```sh\n{record.command}\n```", as_markdown(_made_with(record))),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _latency_section(record: Record, paper: Paper) -> list[str]:
    first = record.latencies[0]
    rows = [
        asdict(own)
        | {"job": record.label(record.runs[own.run]), "milliseconds": 1e3 * own.seconds}
        | {"flops_ratio": own.flops / first.flops, "time_ratio": own.seconds / first.seconds}
        for own in record.latencies
    ]
    columns = [
        *(Column("job", "job"), Column("parameters", "parameters", ",d")),
        Column("flops_ratio", "FLOPs (× first)", ".3f"),
        Column("milliseconds", "latency (ms)", ".1f"),
        Column("time_ratio", "latency (× first)", ".2f"),
    ]
    caption = (
        f"The median for a batch of {paper.latency_batch_size}, in PyTorch on "
        f"{counted(first.threads, 'CPU thread')}. The networks were timed in turn."
    )
    return ["## Measured latency", as_markdown(Table("", columns, rows)), caption]


def _made_with(record: Record) -> Table:
    rows = [dict(environment) for environment in record.environments]
    for place, row in enumerate(rows if len(rows) > 1 and record.runs else ()):
        row["runs"] = "; ".join(record.label(r) for r in record.runs if place in r.environments)
    keys = dict.fromkeys(key for row in rows for key in row if row[key] != [])
    return Table("", [Column(key, key) for key in keys], rows)
