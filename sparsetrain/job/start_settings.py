"""The `start` section of a config."""

from dataclasses import dataclass
from typing import Literal

from sparsetrain.errors import UsageError


@dataclass(frozen=True)
class StartSettings:
    """conf/config.yaml explains each field."""

    run: str | None = None
    stage: str | None = None
    take: Literal["trained", "ticket", "weights", "masks", "shrunk"] = "trained"
    zeros: Literal["keep", "fill"] | None = None

    def __post_init__(self) -> None:
        if self.run is None and (self.stage is not None or self.take != "trained"):
            raise UsageError("start.stage and start.take do nothing without start.run.")
