"""What a stage's result holds of benchmarks.

A score is a measure like any other, under a key such as `test_piqa_acc`. Beside them, `benchmarks`
has the protocol under which each task was scored. They are no part of a run's identity, so that a
finished run can gain them.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sparsetrain.records.run_folder import FREED, Result, RunFolder

Protocol = Mapping[str, Any]
"""A task's `version`, `limit`, `examples`, `lm_eval` version, `digest` and `measures`."""


def unscored(result: Result, protocols: Mapping[str, Protocol]) -> list[str]:
    """The tasks that a stage has not been scored on, or only under another protocol."""
    recorded = result.get("benchmarks", {})
    return [name for name, protocol in protocols.items() if recorded.get(name) != protocol]


def has_weights(folder: RunFolder, stage: str) -> bool:
    return not (folder.stage(stage) / FREED).exists()


def owes_scores(folder: RunFolder, protocols: Mapping[str, Protocol]) -> bool:
    results = folder.results() if protocols else []
    return any(unscored(one, protocols) and has_weights(folder, one["name"]) for one in results)


def keys_of(result: Result, names: Iterable[str] | None = None) -> list[str]:
    """The keys of a result's scores on these tasks, or on all."""
    recorded = result.get("benchmarks", {})
    chosen = recorded if names is None else [name for name in names if name in recorded]
    return [f"test_{key}" for name in chosen for key in recorded[name]["measures"]]


def with_scores(
    result: Result, name: str, protocol: Protocol, scores: Mapping[str, float]
) -> Result:
    """A result with these scores on a task, in place of any that it had."""
    outdated = keys_of(result, [name])
    measures = [key for key in result["measures"] if f"test_{key}" not in outdated]
    return {
        **{key: value for key, value in result.items() if key not in outdated},
        "measures": measures + list(protocol["measures"]),
        **scores,
        "benchmarks": {**result.get("benchmarks", {}), name: dict(protocol)},
    }


def with_earlier_measures(
    measures: Sequence[Mapping[str, Any]], folder: RunFolder
) -> list[Mapping[str, Any]]:
    """`measures`, and those of the benchmarks that earlier commands have scored this run on."""
    scored = {key for result in folder.results() for key in keys_of(result)}
    scored -= {f"test_{measure['key']}" for measure in measures}
    saved = folder.config()["measures"] if scored else []
    return [*measures, *(measure for measure in saved if f"test_{measure['key']}" in scored)]


def protocol_labels(results: Iterable[Result]) -> dict[str, str]:
    """For each task that a run was scored on, a label that differs whenever its protocol does."""
    labels: dict[str, set[str]] = {}
    for result in results:
        for name, protocol in result.get("benchmarks", {}).items():
            labels.setdefault(name, set()).add(described_protocol(protocol))
    return {name: " + ".join(sorted(own)) for name, own in labels.items()}


def described_protocol(protocol: Protocol) -> str:
    limit = "" if protocol["limit"] is None else f" under a limit of {protocol['limit']:g}"
    return (
        f"{protocol['examples']:,} examples{limit}, version {protocol['version']}, "
        f"lm-eval {protocol['lm_eval']}, digest {protocol['digest']}"
    )
