"""Finding the runs that were scored on examples which they, or their sources, had learnt from."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from sparsetrain.errors import UsageError
from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.learnt_examples import read_learnt_examples
from sparsetrain.records.run_folder import places_of, run_folders
from sparsetrain.records.saved_run import Run, load_run

_PATHS = {"start": ("start", "run"), "teacher": ("distill", "teacher")}
#: Two `data` sections that differ only in these name the same examples.
_NOT_THE_EXAMPLES = ("validation", "hold_out_by", "download", "url", "workers", "cache")


def leaks_of(runs: Collection[Run]) -> dict[Run, list[str]]:
    """A sentence for each leak that a run has recorded, or that its sources' configs show."""
    sources = _Sources(runs)
    return {run: run.config["leaks"] or _unrecorded(run, sources) for run in runs}


class _Sources:
    """Looks for starting points and teachers in the report first, and then where they were."""

    def __init__(self, runs: Collection[Run]) -> None:
        self._unread, self._searched = list(runs), set[Path]()
        self._by_experiment: dict[str, list[Run]] = defaultdict(list)

    def of(self, run: Run, later: tuple[Run, ...] = ()) -> Iterator[Run]:
        """The runs that it started or learnt from, and theirs in turn."""
        for role in _PATHS:
            if (source := self._find(run, role)) is not None and source not in later:
                yield source
                yield from self.of(source, (*later, source))

    def _find(self, run: Run, role: str) -> Run | None:
        if "experiment" not in (origin := run.config["inputs"].get(role, {})):
            return None
        section, name = _PATHS[role]
        places = places_of(str(run.config[section][name]), run.folder, run.config)
        while not (found := self._known(origin["experiment"])) and places:
            if (place := places.pop(0)) not in self._searched:
                self._searched.add(place)
                with suppress(UsageError, OSError):
                    self._unread += map(load_run, run_folders(place))
        seed = run.seed if origin["seed"] is None else origin["seed"]
        return min(found, key=lambda source: source.seed != seed, default=None)

    def _known(self, experiment: str) -> list[Run]:
        while self._unread:
            run = self._unread.pop()
            self._by_experiment[Identity(run.config).experiment].append(run)
        return self._by_experiment[experiment]


def _unrecorded(run: Run, sources: _Sources) -> list[str]:
    ours = run.config["data"]
    leaks = [
        f"The run {source.path}, which this one comes from, has data.validation="
        f"{source.config['data']['validation']}, and so has learnt from its validation examples."
        for source in (sources.of(run) if ours["validation"] else ())
        if _holds_out_less(source.config["data"], ours)
        and any(result["steps"] for result in source.stages.values())
    ]
    # A run that has a record of its examples was checked by those, which is exact.
    return leaks if leaks and read_learnt_examples(run.folder) is None else []


def _holds_out_less(theirs: Config, ours: Config) -> bool:
    shared = (theirs.keys() & ours.keys()).difference(_NOT_THE_EXAMPLES)
    if any(theirs[key] != ours[key] for key in shared):
        return False
    fewer, more = theirs["validation"], ours["validation"]
    # A count cannot be set against a fraction without loading the data.
    return not fewer or bool(fewer < more and (fewer < 1) == (more < 1))
