"""A measure is a number that a task reports, with how to show it and which way is better."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sparsetrain.errors import UsageError


@dataclass(frozen=True)
class Measure:
    """A number that a task reports, with how to show it and which way is better.

    Tables, figures, wandb and claims go by a task's measures. The first of them is the run's main
    result.

    Args:
        key: Its name in the evaluator's scores. Runs record it as `test_KEY` and `validation_KEY`.
        label: What tables and figures call it. By default, the key with spaces for underscores.
        format: A format specification. With one such as `.2%`, fractions are shown in percent.
        higher_is_better: False for an error or a loss.

    Raises:
        UsageError: If the key is no Python identifier, or the format does not suit a float.

    Examples:
        >>> from sparsetrain.tasks import Measure
        >>> error = Measure("word_error", format=".1%", higher_is_better=False)
        >>> error.title, error.on("test").key
        ('word error (%)', 'test_word_error')
        >>> error.is_better(0.1, than=0.2)
        True
    """

    key: str
    label: str = ""
    format: str = ".4g"
    higher_is_better: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.key, str) and self.key.isidentifier()):
            raise UsageError(f"A measure's key is made of letters, digits and _, not {self.key!r}.")
        try:
            f"{0.5:{self.format}}"
        except (ValueError, TypeError):
            raise UsageError(
                f"The measure {self.key} cannot have the format {self.format!r}. Write one such "
                "as .3f or .2%."
            ) from None
        object.__setattr__(self, "label", self.label or self.key.replace("_", " "))

    @property
    def is_percent(self) -> bool:
        return self.format.endswith("%")

    @property
    def title(self) -> str:
        """The heading of a column or an axis that shows this measure."""
        return f"{self.label} (%)" if self.is_percent else self.label

    def on(self, split: str) -> "Measure":
        """Return this measure as it is recorded for a split, with a key such as `test_accuracy`."""
        return replace(self, key=f"{split}_{self.key}", label=f"{split} {self.label}")

    def is_better(self, value: float, than: float) -> bool:
        return value > than if self.higher_is_better else value < than

    def error(self, value: float) -> float:
        """The value in a form in which lower is better: 1 − accuracy, or a loss as it is."""
        if not self.higher_is_better:
            return value
        return 1 - value if self.is_percent else -value


#: What leads the key of a score at the step where early stopping would have ended a stage.
EARLY_STOP = "early_stop_"
LOSS = Measure("loss", format=".4f", higher_is_better=False)
CLASSIFICATION_MEASURES = (
    Measure("accuracy", format=".2%"),
    Measure("top5_accuracy", "top-5 accuracy", ".2%"),
    LOSS,
)


def by_recorded_key(measures: Sequence[Measure]) -> dict[str, Measure]:
    """Each form in which a stage's result may hold them. The first is the one that leads."""
    forms = [measure.on(split) for split in ("test", "validation") for measure in measures]
    stopped = [measures[0].on("test"), measures[0].on("validation")]
    stopped += [measure.on("validation") for measure in measures if measure.key == LOSS.key]
    for form in stopped:
        forms.append(replace(form, key=EARLY_STOP + form.key, label=f"{form.label} at early stop"))
    return {form.key: form for form in forms}


def split_of(key: str) -> str:
    """The split that a recorded key, such as `early_stop_validation_loss`, was scored on."""
    return key.removeprefix(EARLY_STOP).partition("_")[0]


def check_selects_fairly(key: str) -> None:
    if split_of(key) == "test":
        raise UsageError(
            f"Selecting on {key} would tune on the test split, and so report results that are too "
            f"good. Train with data.validation=0.1, and select on "
            f"{key.replace('test_', 'validation_', 1)}."
        )
