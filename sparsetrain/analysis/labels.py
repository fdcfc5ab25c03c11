"""The settings that decide which runs are repeats of one experiment."""

from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.settings import Settings, choices_of

#: A run may resume with other values of these, but they change rounding or BatchNorm's batches.
_NUMERICS = ("backend", "accumulate", "tf32", "ranks")


def settings_of(config: Config) -> Settings:
    """Everything that must be equal for two runs to be averaged."""
    identity = Identity(config)
    settings = choices_of(config) | identity.across_seeds()
    return settings | {f"environment.{key}": config["environment"].get(key) for key in _NUMERICS}
