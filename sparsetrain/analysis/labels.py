"""The settings that decide which runs are repeats of one experiment."""

from sparsetrain.records.identity import Config, Identity
from sparsetrain.records.settings import Settings, choices_of, numerics_of


def settings_of(config: Config) -> Settings:
    """Everything that must be equal for two runs to be averaged."""
    return choices_of(config) | Identity(config).across_seeds() | numerics_of(config)
