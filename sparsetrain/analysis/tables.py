"""The tables of results."""

from collections.abc import Sequence
from typing import Any

from sparsetrain.analysis.groups import Group, Stat, describe_gaps, has_number, name_of, sparsity_of
from sparsetrain.base.measures import CLASSIFICATION_MEASURES, Measure, by_recorded_key, split_of
from sparsetrain.cli.table_formats import Column, Noted, Table, as_text
from sparsetrain.experiments.single_run import narrowed_sparsity
from sparsetrain.records.run_folder import Result
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import TARGET, describe, run_labels, typed_settings

_MOST_LISTED = 4


def shown_measures(runs: Sequence[Run], chosen: Measure) -> list[Measure]:
    """The chosen measure, and each task's other ones on the same split, except a classifier's."""
    split = split_of(chosen.key)
    shown = {chosen.key: chosen}
    for measures in dict.fromkeys(tuple(run.measures) for run in runs):
        if measures == CLASSIFICATION_MEASURES:
            measures = (
                () if chosen.key in by_recorded_key(CLASSIFICATION_MEASURES) else measures[:1]
            )
        for measure in measures:
            shown.setdefault(measure.on(split).key, measure.on(split))
    return list(shown.values())


def results_table(
    groups: Sequence[Group], measure: Measure, selecting: Measure | None = None
) -> Table:
    """The long form. Before `measure` it has the one that selected, or else that on validation."""
    firsts = [(group.runs or group.absent)[0] for group in groups]
    measures = shown_measures(firsts, measure)
    beside = [selecting] if selecting else [run.measures[0].on("validation") for run in firsts]
    recorded = [m for m in dict.fromkeys(beside) if any(group.stat(m.key) for group in groups)]
    measures = [*(m for m in recorded if m not in measures), *measures]
    leading = next((g.runs[0].measures[0] for g in groups if g.stat("test_instability")), measure)
    unit = "points" if leading.is_percent else leading.label
    statistics = [
        Column("early_stop_step", "early stop (step)", ",.0f"),
        Column("test_instability", f"test instability ({unit})", leading.format),
        Column("train_instability", f"train instability ({unit})", leading.format),
    ]
    finished = [group for group in groups if group.runs]
    lengths = {mean(group, "steps") for group in finished}
    columns = [
        *naming_columns(groups),
        *(Column(m.key, m.title, m.format) for m in measures),
        *statistics,
        Column("seeds", "seeds", "d"),
        Column("left_out", "left out"),
        Column("leak", "leak"),
        Column("candidates", "best of", "d"),
        *([Column("steps", "steps", ",.0f")] if len(lengths) > 1 else []),
        Column("inference_flops_share", "inference FLOPs (× dense)", ".3f"),
        Column("total_training_flops", "training FLOPs", ".2e"),
    ]
    rows = [
        {
            **naming_cells(group),
            **_measure_cells(group, measure, measures),
            **{column.key: group.stat(column.key) for column in statistics},
            "leak": "yes" if group.leaks else None,
            "candidates": group.candidates,
            "steps": mean(group, "steps"),
            "inference_flops_share": _inference_share(group),
            "total_training_flops": training_flops(group),
        }
        for group in groups
    ]
    caption = (
        "Mean ± standard deviation over seeds. FLOPs are theoretical, and those of training "
        "include the stages and runs that led to this one, but not what made a weights file."
    )
    calibrated = [group for group in finished if "calibration" in group.results[0]]
    caption = " ".join([caption, *dict.fromkeys(map(_protocol_of, calibrated))])
    if lower := [m.label for m in measures if not m.higher_is_better]:
        caption += f" Lower is better for: {', '.join(lower)}."
    notes = []
    if any(training_flops(group) is None for group in finished):
        notes.append("Training FLOPs are blank where a run did not record those of its start.run.")
    if any(narrowed_sparsity(g.config) and _inference_share(g) is None for g in finished):
        notes.append(
            "A narrowed network's inference FLOPs are blank without a full-width run to go by."
        )
    return Table("Results", columns, rows, caption, notes=notes)


def _measure_cells(group: Group, main: Measure, measures: Sequence[Measure]) -> dict[str, Any]:
    """The row's seeds are those of the main measure. Another says so if its own are others."""
    seeds, gaps = set(group.by_seed(main.key)), group.gaps(main.key)
    if not seeds and "not finite" not in gaps.values():  # It is no measure of this group's task.
        seeds = {run.seed for run in group.runs}
    cells: dict[str, Any] = {"seeds": len(seeds), "left_out": describe_gaps(gaps) or None}
    for measure in measures:
        stat, own = group.stat(measure.key), group.gaps(measure.key)
        is_recorded = stat is not None or "not finite" in own.values()
        differs = is_recorded and group.by_seed(measure.key).keys() != seeds
        is_noted = differs or (is_recorded and measure == main and group.has_identical_seeds)
        cells[measure.key] = Noted(stat, seeds_note(group, measure.key)) if is_noted else stat
    return cells


def seeds_note(group: Group, key: str) -> str:
    """The true count of a cell, and what became of its other seeds."""
    stat, identical = group.stat(key), [run.seed for run in group.runs] * group.has_identical_seeds
    others = describe_gaps(dict.fromkeys(identical, "identical") | group.gaps(key))
    return "; ".join(filter(None, [f"n={stat.count if stat else 0}", others]))


def leak_notes(groups: Sequence[Group]) -> list[str]:
    """Name the results that have a leak, and say what the first few leaks are."""
    if not (leaking := [group for group in groups if group.leaks]):
        return []
    names = listed([name_of(group) for group in leaking])
    causes = list(dict.fromkeys(group.leaks[0] for group in leaking))[:_MOST_LISTED]
    return [f"Not ranked or selected, since a leak may flatter the scores: {names}.", *causes]


def training_flops(group: Group) -> float | None:
    """The mean of the seeds' totals, or None unless each of those is complete."""
    stat = group.stat("total_training_flops")
    return stat.mean if stat is not None and stat.count == len(group.runs) else None


def rounds_table(run: Run) -> Table:
    """One row for each round, with its controls' leading measure beside it."""
    leading, *others = shown_measures([run], run.measures[0].on("test"))
    rows: dict[int, dict[str, Any]] = {}
    for result in run.stages.values():
        row = rows.setdefault(result["round"], {"round": result["round"]})
        row[result["control"] or leading.key] = result.get(leading.key)
        if result["control"] is None:
            dense = _dense_flops(run, result)
            row |= {
                "sparsity": result["sparsity"],
                "density": 1 - result["sparsity"],
                "flops": result["inference_flops"] / dense if dense else None,
                **{other.key: result.get(other.key) for other in others},
            }
    controls = sorted({result["control"] for result in run.stages.values()} - {None})
    columns = [
        Column("round", "round", "d"),
        *(Column(key, key, ".2%", "%") for key in ("sparsity", "density")),
        Column("flops", "FLOPs", ".3f", "×"),
        _with_unit(leading.key, leading.label, leading),
        *(_with_unit(control, control, leading) for control in controls),
        *(_with_unit(other.key, other.label, other) for other in others),
    ]
    return Table("Rounds", columns, list(rows.values()), notes=run.config["leaks"])


def seeds_table(groups: Sequence[Group]) -> Table:
    """Every number of every finished stage."""
    rows = [
        {
            **naming_cells(group),
            "seed": run.seed,
            **{key: value for key, value in result.items() if has_number(result, key)},
            "run": run.path.absolute().name,
            "leak": "yes" if group.leaks else None,
        }
        for group in groups
        for run, result in zip(group.runs, group.results, strict=True)
    ]
    keys = dict.fromkeys(key for row in rows for key in row)
    return Table("Seeds", [Column(key, key) for key in keys], rows)


def runs_table(runs: Sequence[Run]) -> Table:
    labels = run_labels([run.config for run in runs])
    titles = ("run", "settings", "state", "finished stages", "hardware", "commit")
    columns = [
        Column(title, title, "d" if title == "finished stages" else None) for title in titles
    ]
    rows = [
        {
            **run.config["environment"],
            "run": run.path.absolute().name,
            "settings": describe(label),
            "state": _state(run),
            "finished stages": len(run.stages),
        }
        for run, label in zip(runs, labels, strict=True)
    ]
    return Table("Runs", columns, rows, "With the settings that tell them apart.")


def shared_settings_table(runs: Sequence[Run]) -> Table:
    settings = [typed_settings(run.config) for run in runs]
    rows = [
        {"key": key, "value": as_text(value)}
        for key, value in (settings[0].items() if len(runs) > 1 else ())
        if all(key in others and others[key] == value for others in settings)
    ]
    return Table("Shared settings", [Column("key", "key"), Column("value", "value")], rows)


def naming_columns(groups: Sequence[Group]) -> list[Column]:
    """The settings that tell the groups apart, and the target unless the sparsity repeats it."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    targets = {group: group.all_settings.get(TARGET) for group in groups}
    aimed = {group: target for group, target in targets.items() if target is not None}
    if any(target != sparsity_of(group) for group, target in aimed.items()):
        keys[TARGET] = None
    elif all(abs(target - (mean(g, "sparsity") or 0)) < 5e-5 for g, target in aimed.items()):
        keys.pop(TARGET, None)
    chosen = dict.fromkeys(key for group in groups for key in group.chosen if key not in keys)
    return [
        *(Column(key, key) for key in (*keys, "stage")),
        Column("sparsity", "sparsity (%)", ".2%"),
        *(Column(key, f"chosen {key}") for key in chosen),
    ]


def naming_cells(group: Group) -> dict[str, Any]:
    labels = group.settings | group.chosen
    return {
        TARGET: group.all_settings.get(TARGET),
        **{key: "null" if value is None else value for key, value in labels.items()},
        "stage": None if group.is_only_stage else group.stage,
        "sparsity": mean(group, "sparsity"),
    }


def listed(names: Sequence[str], last: str = "and") -> str:
    """Join the distinct names as in a sentence, and count those beyond the first few."""
    distinct = [as_text(name) for name in dict.fromkeys(names)]
    if len(distinct) > _MOST_LISTED + 1:
        distinct[_MOST_LISTED:] = [f"{len(distinct) - _MOST_LISTED} more"]
    return f" {last} ".join(filter(None, [", ".join(distinct[:-1]), *distinct[-1:]]))


def mean(group: Group, key: str) -> float | None:
    stat = group.stat(key)
    return None if stat is None else stat.mean


def _protocol_of(group: Group) -> str:
    result = group.results[0]
    used, shape = result["calibration"], "×".join(map(str, result["calibration"]["input_shape"]))
    chosen = "the first" if used["order"] == "first" else "a random"
    return (
        f"Calibration is on {chosen} {used['examples']:,} training examples of {used['data']}, of "
        f"size {shape}, and scoring on {result['test_examples']:,} test examples."
    )


def _with_unit(key: str, title: str, measure: Measure) -> Column:
    return Column(key, title, measure.format, "%" if measure.is_percent else "")


def _dense_flops(run: Run, result: Result) -> float | None:
    """What inference FLOPs are a share of. A narrowed network's own count would always give 1."""
    is_narrowed = narrowed_sparsity(run.config) is not None
    return result.get("full_width_inference_flops" if is_narrowed else "dense_inference_flops")


def _inference_share(group: Group) -> float | None:
    shares = [
        result["inference_flops"] / dense
        for run, result in zip(group.runs, group.results, strict=True)
        if (dense := _dense_flops(run, result) or group.full_width_flops)
    ]
    return Stat.of(shares).mean if shares else None


def _state(run: Run) -> str:
    if run.finished:
        return "finished"
    if run.failure is not None and not run.folder.is_held():
        return f"{'diverged' if run.diverged else 'failed'}: {run.failure}"
    state = "running" if run.folder.is_held() else "stopped"
    rows = run.readable_rows()
    return (
        f"{state}, last logged {rows[-1]['stage']} at step {rows[-1]['step']:,}" if rows else state
    )
