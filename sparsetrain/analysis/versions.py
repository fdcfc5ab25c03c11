"""Telling apart the runs of one config that other code, or other files, made."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

from sparsetrain.records.saved_run import Run
from sparsetrain.records.settings import Settings
from sparsetrain.records.sources import Sources

_UNRECORDED = "unrecorded"
_DATA = "data.contents"


def version_settings(experiments: Mapping[Run, str]) -> dict[Run, Settings]:
    """For each run, a setting for each file that the runs have in more than one version.

    `experiments` has the same text for runs that are otherwise repeats of each other.
    """
    versions = {run: _versions(run) for run in experiments}
    known: dict[str, list[dict[str, str]]] = defaultdict(list)
    for run, own in versions.items():
        if own is not None and own not in known[experiments[run]]:
            known[experiments[run]].append(own)
    filled = {
        run: _assumed(run, known[experiments[run]]) if own is None else own
        for run, own in versions.items()
    }
    digests = defaultdict(set)
    for run, own in filled.items():
        for key, digest in own.items():
            digests[_scope(key, run)].add(digest)
    settings = {
        run: {key: digest for key, digest in own.items() if len(digests[_scope(key, run)]) > 1}
        for run, own in filled.items()
    }
    if differing := sorted({key for own in settings.values() for key in own}):
        names = ("the data's files" if k == _DATA else k.partition(".")[2] for k in differing)
        warnings.warn(
            f"These runs were made with different versions of {', '.join(dict.fromkeys(names))}, "
            "and are not averaged across them.",
            stacklevel=1,
        )
    return dict(settings)


def _versions(run: Run) -> dict[str, str] | None:
    if (sources := Sources.of(run.config)) is None:
        return None
    return {
        **{f"code.{name}": digest[:8] for name, digest in sources.code.items()},
        **{f"start_code.{name}": digest[:8] for name, digest in sources.inherited_code.items()},
        **({} if sources.data is None else {_DATA: sources.data}),
    }


def _assumed(run: Run, of_its_repeats: list[dict[str, str]]) -> dict[str, str]:
    """A run of the first release joins its repeats if they agree, and stands alone if not."""
    if len(of_its_repeats) != 1:
        return {key: _UNRECORDED for versions in of_its_repeats for key in versions}
    if of_its_repeats[0]:
        warnings.warn(
            f"{run.path} did not record its code and files. They are taken to be those of its "
            "other seeds.",
            stacklevel=1,
        )
    return of_its_repeats[0]


def _scope(key: str, run: Run) -> tuple[str, str]:
    """Two datasets differ in their contents anyway, so only those of one dataset are compared."""
    return key, run.config["inputs"]["data"] if key == _DATA else ""
