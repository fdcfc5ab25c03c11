"""The run folder that a job will use: checking that the run there is the job's, and holding it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field

from sparsetrain.base.measures import Measure
from sparsetrain.errors import warn
from sparsetrain.records.benchmark_scores import Protocol
from sparsetrain.records.history import History
from sparsetrain.records.identity import Identity
from sparsetrain.records.run_folder import RunFolder
from sparsetrain.records.sources import OnCodeChange, Sources, check_sources


@dataclass(frozen=True)
class Reservation:
    folder: RunFolder
    identity: Identity
    sources: Sources
    on_code_change: OnCodeChange
    history: History
    class_names: Sequence[str] | None
    measures: Sequence[Measure]
    benchmarks: Mapping[str, Protocol] = field(default_factory=dict)

    def check_sources(self) -> str | None:
        return check_sources(self.folder, self.sources, self.on_code_change)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Hold the folder. A run that is there gets what its record lacks."""
        with self.folder.claimed(self.identity):
            if note := self.check_sources():
                warn(note)
            if self.is_behind():
                for result in filter(self.history.is_missing_from, self.folder.results()):
                    self.folder.write_result(self.history.added_to(result))
                self.folder.write_config(self.folder.config() | {"sources": asdict(self.sources)})
            yield

    def is_behind(self) -> bool:
        """Whether the folder holds a run whose record `held` would change."""
        if not self.folder.is_run():
            return False
        if Sources.of(self.folder.config()) != self.sources:
            return True
        return any(map(self.history.is_missing_from, self.folder.results()))
