"""The tables of results."""

from collections.abc import Sequence
from typing import Any

from sparsetrain.analysis.groups import Group, Stat
from sparsetrain.base.measures import CLASSIFICATION_MEASURES, Measure, by_recorded_key
from sparsetrain.cli.table_formats import Column, Table, as_text
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import TARGET, describe, run_labels, typed_settings


def shown_measures(runs: Sequence[Run], chosen: Measure) -> list[Measure]:
    """The chosen measure, and each task's other ones on the same split, except a classifier's."""
    split = "validation" if chosen.key.startswith("validation_") else "test"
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
    groups: Sequence[Group], measure: Measure, selecting: Measure | None = None, note: str = ""
) -> Table:
    """The long form. Before `measure` it has the one that selected, or else that on validation."""
    measures = shown_measures([group.runs[0] for group in groups], measure)
    on_validation = [group.runs[0].measures[0].on("validation") for group in groups]
    beside = [selecting] if selecting else on_validation
    recorded = [each for each in dict.fromkeys(beside) if any(g.stat(each.key) for g in groups)]
    measures = [*(each for each in recorded if each not in measures), *measures]
    leading = next((g.runs[0].measures[0] for g in groups if g.stat("test_instability")), measure)
    unit = "points" if leading.is_percent else leading.label
    statistics = [
        *(Column(each.key, each.title, each.format) for each in measures),
        Column("early_stop_step", "early stop (step)", ",.0f"),
        Column("test_instability", f"test instability ({unit})", leading.format),
        Column("train_instability", f"train instability ({unit})", leading.format),
    ]
    columns = [
        *naming_columns(groups),
        *statistics,
        Column("seeds", "seeds", "d"),
        Column("candidates", "best of", "d"),
        Column("inference_flops_share", "inference FLOPs (× dense)", ".3f"),
        Column("total_training_flops", "training FLOPs", ".2e"),
    ]
    rows = [
        {
            **naming_cells(group),
            **{column.key: group.stat(column.key) for column in statistics},
            "seeds": len(group.runs),
            "candidates": group.candidates,
            "inference_flops_share": _inference_share(group),
            "total_training_flops": mean(group, "total_training_flops"),
        }
        for group in groups
    ]
    caption = (
        "Mean ± standard deviation over seeds. FLOPs are theoretical, and those of training "
        "include the stages and runs that led to this one, but not what made a weights file."
    )
    for protocol in dict.fromkeys(
        _protocol_of(group) for group in groups if "calibration" in group.results[0]
    ):
        caption += f" {protocol}"
    if lower := [each.label for each in measures if not each.higher_is_better]:
        caption += f" Lower is better for: {', '.join(lower)}."
    return Table("Results", columns, rows, f"{caption} {note}".strip())


def rounds_table(run: Run) -> Table:
    """One row for each round, with its controls' leading measure beside it."""
    leading, *others = shown_measures([run], run.measures[0].on("test"))
    rows: dict[int, dict[str, Any]] = {}
    for result in run.stages.values():
        row = rows.setdefault(result["round"], {"round": result["round"]})
        row[result["control"] or leading.key] = result.get(leading.key)
        if result["control"] is None:
            share = result["inference_flops"] / max(result["dense_inference_flops"], 1)
            row |= {
                "sparsity": result["sparsity"],
                "density": 1 - result["sparsity"],
                "flops": share,
                **{each.key: result.get(each.key) for each in others},
            }
    controls = sorted({result["control"] for result in run.stages.values()} - {None})
    columns = [
        Column("round", "round", "d"),
        *(Column(key, key, ".2%", "%") for key in ("sparsity", "density")),
        Column("flops", "FLOPs", ".3f", "×"),
        _with_unit(leading.key, leading.label, leading),
        *(_with_unit(control, control, leading) for control in controls),
        *(_with_unit(each.key, each.label, each) for each in others),
    ]
    return Table("Rounds", columns, list(rows.values()))


def seeds_table(groups: Sequence[Group]) -> Table:
    """Every number of every finished stage."""
    rows = [
        {
            **naming_cells(group),
            "seed": run.seed,
            **{key: value for key, value in result.items() if isinstance(value, int | float)},
            "run": run.path.absolute().name,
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
            **run.config.get("environment", {}),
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
    """The settings that tell the groups apart. A target that the sparsity repeats is left out."""
    keys = dict.fromkeys(key for group in groups for key in group.settings)
    targets = [(g.settings.get(TARGET), mean(g, "sparsity") or 0) for g in groups]
    if all(target is None or abs(target - reached) < 5e-5 for target, reached in targets):
        keys.pop(TARGET, None)
    chosen = dict.fromkeys(key for group in groups for key in group.chosen if key not in keys)
    return [
        *(Column(key, key) for key in (*keys, "stage")),
        Column("sparsity", "sparsity (%)", ".2%"),
        *(Column(key, f"chosen {key}") for key in chosen),
    ]


def naming_cells(group: Group) -> dict[str, Any]:
    return {
        **{
            key: "null" if value is None else value
            for key, value in (group.settings | group.chosen).items()
        },
        "stage": None if group.is_only_stage else group.stage,
        "sparsity": mean(group, "sparsity"),
    }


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


def _inference_share(group: Group) -> float | None:
    shares = [
        result["inference_flops"] / result["dense_inference_flops"]
        for result in group.results
        if result.get("dense_inference_flops")
    ]
    return Stat.of(shares).mean if shares else None


def _state(run: Run) -> str:
    if run.finished:
        return "finished"
    state = "running" if RunFolder(run.path).is_held() else "stopped"
    rows = run.readable_rows()
    return (
        f"{state}, last logged {rows[-1]['stage']} at step {rows[-1]['step']:,}" if rows else state
    )
