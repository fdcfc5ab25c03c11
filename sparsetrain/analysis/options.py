"""What a report is asked to show, and the checks of that which need no results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from sparsetrain.analysis.comparisons import check_confidence
from sparsetrain.analysis.groups import STAGE_KEYS
from sparsetrain.analysis.line_names import check_names, usual_name
from sparsetrain.analysis.lineage import PATH_KEYS, as_key, settings_of
from sparsetrain.analysis.scan_views import check_has_one_scan
from sparsetrain.base.measures import (
    EARLY_STOP,
    Measure,
    by_recorded_key,
    check_selects_fairly,
    split_of,
)
from sparsetrain.errors import UsageError, suggest
from sparsetrain.experiments.controls import CONTROLS
from sparsetrain.experiments.kinds import experiment_of
from sparsetrain.records.filters import Filter, check_key
from sparsetrain.records.identity import Config
from sparsetrain.records.settings import describe, typed_settings

Words = str | Sequence[str]


@dataclass(frozen=True)
class ReportOptions:
    """A report's options, as `load_report` explains them."""

    measure: str | None = None
    where: Words = ()
    select: str | None = None
    over: Words = ()
    baseline: Words = ()
    confidence: float | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    order: Words = ()
    columns: str | None = None

    def __post_init__(self) -> None:
        if self.select is not None and not self.over:
            raise UsageError("--select needs --over with the keys to choose, such as optim.lr.")
        if self.select is not None:
            check_selects_fairly(self.select)
        if self.columns == "seed":
            raise UsageError("Seeds are averaged, and make no columns. seeds.csv has each of them.")
        if self.columns in self.over_keys:
            raise UsageError(f"--over keeps one {self.columns}, which leaves none for --columns.")
        if "seed" in self.over_keys:
            raise UsageError("Seeds are averaged, and never selected. Leave seed out of --over.")
        if self.confidence is not None:
            check_confidence(self.confidence)
            if not self.baseline:
                raise UsageError("--confidence does nothing without --baseline.")

    @property
    def filters(self) -> list[Filter]:
        return [Filter.parse(word) for word in _listed(self.where)]

    @property
    def baseline_filters(self) -> list[Filter]:
        """A bare word stands for that method."""
        words = _listed(self.baseline)
        return [Filter.parse(f"method={word}" if word.isidentifier() else word) for word in words]

    @property
    def over_keys(self) -> list[str]:
        return [key.strip() for word in _listed(self.over) for key in word.split(",")]

    @property
    def first_lines(self) -> list[str]:
        return _listed(self.order)

    def selecting_key(self, leading: Measure) -> str:
        """The key of the measure that selects: by default the leading one, on validation."""
        return self.select or leading.on("validation").key

    def check_before_training(
        self, configs: Sequence[Config], tasks: Sequence[Sequence[Measure]], has_validation: bool
    ) -> None:
        """Refuse what could name nothing in a report on these runs, once they have finished."""
        if self == ReportOptions():
            return
        known = [key for measures in tasks for key in by_recorded_key(measures)]
        stops_early = any(config["train"]["validate_every"] is not None for config in configs)
        for key in (self.measure, self.selecting_key(tasks[0][0]) if self.over else None):
            if key is not None and key not in known:
                raise UsageError(
                    f"There is no measure {key!r}. {suggest(key, dict.fromkeys(known))}"
                )
            if key is not None and split_of(key) == "validation" and not has_validation:
                raise UsageError(f"{key} needs a validation split. Set data.validation=0.1.")
            if key is not None and key.startswith(EARLY_STOP) and not stops_early:
                raise UsageError(f"{key} needs train.validate_every, such as 100it.")
        if self.over or self.baseline:
            scans = {as_key(settings_of(config)) for config in configs if "scan" in config}
            check_has_one_scan(len(scans), bool(self.over))
        typed = [typed_settings(config) for config in configs]
        for condition in (*self.filters, *self.baseline_filters):
            if condition.key not in STAGE_KEYS:
                condition.check(typed)
        if self.columns is not None:
            check_key(self.columns, [dict.fromkeys(STAGE_KEYS), *typed])
        experiments = [settings_of(config) for config in configs]
        for key in self.over_keys:
            check_key(key, [dict.fromkeys(("stage", *PATH_KEYS)), *experiments])
        parts = [describe({k: v}) for settings in experiments for k, v in settings.items()]
        for config in configs:
            roles = map(experiment_of(config).line_name, (None, *CONTROLS))
            parts += filter(None, roles)
        parts += [usual_name(part) for part in parts]
        old = [*self.names, *(n for n in self.first_lines if not self._has_new_name(n))]
        check_names([part for name in old for part in name.split(", ") if "=" not in name], parts)

    def _has_new_name(self, line: str) -> bool:
        return any(new in line for new in self.names.values())


def _listed(words: Words) -> list[str]:
    return [words] if isinstance(words, str) else list(words)
