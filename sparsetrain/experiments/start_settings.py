"""The `start` section of a config."""

from dataclasses import dataclass
from typing import Annotated, Literal

from sparsetrain.errors import UsageError
from sparsetrain.key_roles import CIRCUMSTANCE, added


@dataclass(frozen=True)
class StartSettings:
    """conf/config.yaml explains each field."""

    run: Annotated[str | None, CIRCUMSTANCE] = None
    stage: Annotated[str | None, CIRCUMSTANCE] = None
    take: Annotated[Literal["trained", "ticket", "weights", "masks"], added(older="trained")] = (
        "trained"
    )

    def __post_init__(self) -> None:
        if self.run is None and (self.stage is not None or self.take != "trained"):
            raise UsageError("start.stage and start.take do nothing without start.run.")
