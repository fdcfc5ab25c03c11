"""`model.dtype`: the dtype in which a model of transformers holds its weights."""

from collections.abc import Callable
from dataclasses import dataclass

from sparsetrain.errors import UsageError
from sparsetrain.training.settings import TrainSettings

HALF = ("bfloat16", "float16")


@dataclass(frozen=True)
class DtypeChoice:
    """What a run does with its weights, from which follows the precision that they need."""

    settings: TrainSettings
    trains_weights: bool
    """Whether a step would change the model's own weights, and not only masks or adapters."""
    scores_by_gradient: bool

    @property
    def changes_weights(self) -> bool:
        return self._takes_steps and self.trains_weights

    def check(self, asked: str) -> None:
        if (obstacle := self._obstacle(asked)) is not None:
            raise UsageError(f"model.dtype={asked} {obstacle}")

    def settled(self, asked: str, stored: Callable[[], str]) -> str:
        """Turn `auto` into the dtype that the weights are `stored` in, if that is safe."""
        if asked != "auto":
            return asked
        if self._obstacle("bfloat16") is not None:
            return "float32"
        own = stored()
        return own if own in HALF and self._obstacle(own) is None else "float32"

    def _obstacle(self, dtype: str) -> str | None:
        if dtype not in HALF:
            return None
        if self.changes_weights:
            return (
                "cannot be trained, since most of an optimizer's updates would be rounded away. "
                "Leave model.dtype at auto, and set train.precision=bf16 for speed."
            )
        is_unscaled = self._takes_steps and self.settings.precision != "fp16"
        if dtype == "float16" and (is_unscaled or self.scores_by_gradient):
            return "would round small gradients to zero. Use bfloat16 or float32."
        return None

    @property
    def _takes_steps(self) -> bool:
        settings = self.settings
        return bool(
            settings.flops or (settings.epochs if settings.steps is None else settings.steps)
        )
