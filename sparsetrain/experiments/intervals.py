"""The steps at which a stage evaluates, logs and saves."""

from collections.abc import Callable

from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import UsageError
from sparsetrain.training.checkpoints import CheckpointSettings
from sparsetrain.training.settings import TrainSettings


class Intervals:
    def __init__(
        self, settings: TrainSettings, checkpoint: CheckpointSettings, timeline: Timeline
    ) -> None:
        self.evaluates = _every(settings.eval_every, "train.eval_every", timeline)
        self.validates = _every(settings.validate_every, "train.validate_every", timeline)
        self.logs = _every(settings.log_every, "train.log_every", timeline)
        self.saves = _every(checkpoint.every, "checkpoint.every", timeline)


def _every(interval: Duration | None, name: str, timeline: Timeline) -> Callable[[int], bool]:
    if interval is None:
        return lambda step: False
    steps = timeline.steps(interval, name)
    if steps < 1 and interval in (0, "0", "0it", "0ep", "0%"):
        raise UsageError(f"{name} must be at least one step.")
    return lambda step: step % max(steps, 1) == 0
