"""Telling whether a record is of a paper's sweep as its files now have it. It needs no data."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sparsetrain.config.composing import Composer
from sparsetrain.config.group_files import key_of
from sparsetrain.errors import UsageError
from sparsetrain.papers.claims import FOLDER
from sparsetrain.papers.record import Record
from sparsetrain.papers.record_files import read_record
from sparsetrain.records.identity import Identity, digest_of
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.planning import distinct_jobs

#: A run's identity has checksums in place of these, and those need the data and the weights.
_STARTING_POINT = (
    *(("model", "weights"), ("start", "run"), ("start", "stage"), ("start", "zeros")),
    *(("distill", "teacher"), ("distill", "stage")),
)


def recipe_digest(name: str, composer: Composer) -> str | None:
    """A digest of every job's settings and stages. None if the sweep needs more from the user."""
    try:
        jobs = distinct_jobs(make_grid([f"+sweep={FOLDER}{name}"], composer), composer)
    except UsageError:
        return None
    digests = [
        digest_of(_settings_of(job.config) | {"stages": sorted(job.settings.stage_names())})
        for _, job in jobs
    ]
    return digest_of({"jobs": sorted(digests)})


def record_to_judge(name: str, results: Path, composer: Composer) -> Record | None:
    """Read the paper's record. If the sweep has changed since, that is among its changes."""
    if (record := read_record(name, results)) is None:
        return None
    if _has_other_seeds(record, name, composer):
        change = "the paper's seeds have changed since this record was made"
    elif record.recipe is not None and record.recipe != recipe_digest(name, composer):
        change = "the paper's recipe has changed since this record was made"
    else:
        return record
    return replace(record, changes=[*record.changes, change])


def _settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    start = {f"{section}.{key}": config[section].get(key) for section, key in _STARTING_POINT}
    return start | {"run": Identity(config).digest, "preprocessing": config["preprocessing"]}


def _has_other_seeds(record: Record, name: str, composer: Composer) -> bool:
    jobs = make_grid([f"+sweep={FOLDER}{name}"], composer).jobs
    seeds = {word.partition("=")[2] for job in jobs for word in job if key_of(word) == "seed"}
    if unseeded := [job for job in jobs if "seed" not in map(key_of, job)]:
        # Composing is slow, so one job stands for all that take the config's seed.
        try:
            seeds.add(str(composer.compose(unseeded[0])["seed"]))
        except UsageError:  # It needs more from the user.
            return False
    recorded = [run.job for run in record.runs] or record.values
    return seeds != {str(job["seed"]) for job in recorded}
