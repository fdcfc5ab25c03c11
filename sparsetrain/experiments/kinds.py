"""The kinds of experiment. All that other code needs to know of one is stated here."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from sparsetrain.experiments import lottery, scan
from sparsetrain.experiments.instability import Instability, InstabilitySettings
from sparsetrain.experiments.single_run import SingleRun, SingleRunSettings
from sparsetrain.experiments.stages import Experiment
from sparsetrain.records.identity import Config


class ExperimentSettings(Protocol):
    """An experiment's section of the config, and what follows from it without the data."""

    @property
    def has_tickets(self) -> bool:
        """Whether each stage of the main line is a mask on the saved rewind weights."""

    def stage_names(self) -> Iterator[str]: ...

    def line_name(self, control: str | None) -> str | None:
        """What a figure calls the main line, or the line of a control."""

    def is_preliminary(self, stage: str) -> bool:
        """Whether a stage only prepares others, and so is no result to compare."""


@dataclass(frozen=True)
class Kind:
    name: str
    experiment: Callable[..., Experiment]
    settings: type[Any]
    #: Whether the config has a section of this name, which is what selects the kind.
    has_section: bool = True
    #: Whether each stage of its main line is a round, whose masks come before its training.
    has_rounds: bool = False
    #: If the experiment sets the method's sparsity: from which keys, and which methods it takes.
    sparsity_from: tuple[str, str] | None = None
    #: Whether its stages record more than the task's measures, which its table must show.
    has_own_measures: bool = False


SINGLE_RUN = Kind("train", SingleRun, SingleRunSettings, has_section=False)
KINDS = (
    SINGLE_RUN,
    Kind(
        "lottery",
        lottery.Lottery,
        lottery.LotterySettings,
        has_rounds=True,
        sparsity_from=(
            "lottery.rate, a fraction such as 0.2, and lottery.rounds",
            lottery.NOT_ONE_SHOT,
        ),
    ),
    Kind(
        "scan", scan.Scan, scan.ScanSettings, sparsity_from=("scan.sparsities", scan.NOT_ONE_SHOT)
    ),
    Kind("instability", Instability, InstabilitySettings, has_own_measures=True),
)


def kinds_in(config: Config) -> list[Kind]:
    return [kind for kind in KINDS if kind.has_section and kind.name in config] or [SINGLE_RUN]


def kind_of(config: Config) -> Kind:
    return kinds_in(config)[0]


def experiment_of(config: Config) -> ExperimentSettings:
    """Read the experiment's settings from a saved config."""
    kind = kind_of(config)
    settings: ExperimentSettings = kind.settings(**config[kind.name] if kind.has_section else {})
    return settings
