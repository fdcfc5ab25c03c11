"""The few sentences with which a report's page opens."""

from collections.abc import Sequence

from sparsetrain.base.measures import Measure
from sparsetrain.cli.table_formats import Table, as_text
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import choices_of

_MOST_NAMED = 4


def summary(runs: Sequence[Run], by_sparsity: Table, measure: Measure) -> list[str]:
    """What was trained, and which line of the paper's table leads at each sparsity."""
    choices = [choices_of(run.config) for run in runs]
    models, data = (_listed([each[key] for each in choices]) for key in ("model", "data"))
    seeds = sorted({run.seed for run in runs})
    sentences = [f"Trained: {models} on {data}, with {_seeds(seeds)}."]
    name, *columns = by_sparsity.columns
    for column in columns if len(by_sparsity.rows) > 1 else columns[-1:]:
        numbers = [n for n, row in enumerate(by_sparsity.rows) if column.key in row]
        best = [n for n in numbers if (n, column.key) in by_sparsity.bold] or numbers
        leaders = _listed([by_sparsity.rows[number][name.key] for number in best])
        value = column.show(by_sparsity.rows[best[0]][column.key])
        lead = f"{leaders}, the best of {len(numbers)}" if len(numbers) > 1 else leaders
        unit = "%" if measure.is_percent else ""
        sentences.append(f"At {column.title} sparsity: {measure.label} {value}{unit} ({lead}).")
    if len(sentences) > 1 + _MOST_NAMED:
        sentences[_MOST_NAMED:-1] = []
    return sentences


def _seeds(seeds: Sequence[int]) -> str:
    return f"seed {seeds[0]}" if len(seeds) == 1 else f"{len(seeds)} seeds"


def _listed(names: Sequence[str]) -> str:
    distinct = [as_text(name) for name in dict.fromkeys(names)]
    if len(distinct) > _MOST_NAMED:
        return f"{', '.join(distinct[:_MOST_NAMED])} and {len(distinct) - _MOST_NAMED} more"
    return " and ".join(distinct) if len(distinct) == 2 else ", ".join(distinct)
