"""The record of a reproduction: each seed's values, how they were made, and the page about them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from sparsetrain.analysis.drawing import Plot
from sparsetrain.base import files
from sparsetrain.base.measures import Measure, by_recorded_key
from sparsetrain.cli.table_formats import Column, Table, as_markdown, markdown_text
from sparsetrain.config.group_files import CONF
from sparsetrain.errors import UsageError
from sparsetrain.papers.claims import Paper, Verdict, judge
from sparsetrain.records import migrations
from sparsetrain.records.own_files import OwnFiles

FORMAT = 1
_FILES = ("figure.png", "README.md", "values.json")
_SHIPPED = CONF.with_name("results")
#: These are fractions of 1, and are shown in percent.
_SHARES = ("sparsity", "effective_sparsity", "ever_active")
_INSTABILITIES = ("test_instability", "train_instability")
_BOUNDS = {"within": "±{}", "at_least": "−{}, no upper limit", "at_most": "+{}, no lower limit"}


@dataclass(frozen=True)
class Record:
    command: str
    changes: list[str]
    """How the run departs from the paper's sweep. With any, it is no reproduction."""
    environments: list[dict[str, Any]]
    values: list[dict[str, Any]]
    measures: list[dict[str, Any]]
    """The measures of the runs' task."""

    @property
    def task_measures(self) -> Sequence[Measure]:
        return tuple(Measure(**measure) for measure in self.measures)

    def verdicts(self, paper: Paper) -> list[Verdict]:
        return [judge(claim, self.values) for claim in paper.for_task(self.task_measures).claims]

    def outcome(self, paper: Paper) -> str:
        if self.changes:
            return f"SHORTENED OR CHANGED, so no reproduction: {', '.join(self.changes)}"
        held = sum(verdict.held for verdict in self.verdicts(paper))
        return f"{held} of {len(paper.claims)} claims held" if paper.claims else "run; no claims"


def read_record(name: str, results: Path) -> Record | None:
    """Read the paper's record in `results`, or else the one that ships with sparsetrain."""
    paths = (folder / name / "values.json" for folder in (results, _SHIPPED))
    if (path := next(filter(Path.exists, paths), None)) is None:
        return None
    try:
        content = json.loads(files.read_text(path))
        if (version := content.pop("format")) <= FORMAT:
            return Record(**migrations.paper_record(content))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise files.DamagedFileError(f"{path} is damaged: {error}") from None
    raise UsageError(f"A newer sparsetrain wrote {path} (format {version}). Upgrade.")


def check_is_free(folder: Path) -> None:
    """Refuse a folder in which a record would replace a file of the user's."""
    OwnFiles(folder).refuse_foreign(_FILES, "Move them, or choose another folder with --results.")


def write_record(folder: Path, record: Record, paper: Paper, table: Table, plot: Plot) -> None:
    check_is_free(folder)
    others = {k: v for k, v in asdict(record).items() if k != "values"}
    content = {"format": FORMAT, **others, "values": []}
    rows = ",\n".join(f"    {json.dumps(row)}" for row in record.values)  # One line each.
    text = json.dumps(content, indent=2).removesuffix("[]\n}")
    values = f"{text}[\n{rows}\n  ]\n}}\n"
    contents = plot.render("png")[0], _page(record, paper, table, plot).encode(), values.encode()
    OwnFiles(folder).write(dict(zip(_FILES, contents, strict=True)))


def claims_table(record: Record, paper: Paper) -> Table:
    sources = list(dict.fromkeys(claim.source for claim in paper.claims))
    rows, known = [], by_recorded_key(record.task_measures)
    for verdict in record.verdicts(paper):
        claim, word = verdict.claim, "held" if verdict.held else "MISSED"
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
        if record.changes or not verdict.is_judged:
            word = "not judged"
        if verdict.ours is not None and verdict.lacking_seeds:
            word += f": no value for seed {', '.join(map(str, verdict.lacking_seeds))}"
        rows.append(
            {
                "claim": f"{text} (%)" if style.endswith("%") else text,
                "published": number.show(claim.published) + mark,
                "ours": number.show(verdict.ours),
                "seeds": verdict.ours and verdict.ours.count,
                "tolerance": _BOUNDS[claim.bound].format(number.show(claim.tolerance).lstrip("+")),
                "verdict": word,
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
    keys = dict.fromkeys(key for own in record.environments for key in own)
    made_with = Table("", [Column(key, key) for key in keys], record.environments)
    parts = [f"# {markdown_text(paper.title)}"]
    if paper.claims or record.changes:
        parts.append(f"**{markdown_text(outcome)}.**")
    if paper.notes:
        parts.append(markdown_text(paper.notes))
    if claims.rows:
        parts += [as_markdown(claims), markdown_text(claims.caption)]
    if found := findings(record, paper):
        parts += ["## The misses", *map(markdown_text, found)]
    parts += [
        *("## Results", f"![{plot.title}](figure.png)", as_markdown(table)),
        f"{markdown_text(table.caption)} [values.json](values.json) has each seed's values.",
        *("## How it was made", f"```sh\n{record.command}\n```", as_markdown(made_with)),
    ]
    return "\n\n".join(part.strip() for part in parts) + "\n"
