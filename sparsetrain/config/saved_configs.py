"""A run's own config.yaml as the starting point of a command."""

import re
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from sparsetrain.records.identity import RECORDED_KEYS
from sparsetrain.records.run_folder import read_config


def saved_config_as_yaml(path: Path) -> str:
    """Turn a run's config.yaml into a file to compose from, without what the run recorded."""
    saved = read_config(path.expanduser())
    config = {key: value for key, value in saved.items() if key not in RECORDED_KEYS}
    return OmegaConf.to_yaml(_as_text(config | {"out": None}))


def _as_text(value: Any) -> Any:
    """The saved values are resolved, so a `${` in one is no reference."""
    if isinstance(value, dict):
        return {key: _as_text(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_text(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
