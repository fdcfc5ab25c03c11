"""A run's own config.yaml as the starting point of a command. It may be another person's."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from sparsetrain.base import bounded_yaml, files, secrets
from sparsetrain.config.consent import ImportPolicy, needing_consent
from sparsetrain.config.limits import leaves
from sparsetrain.errors import UsageError
from sparsetrain.records import wandb_mirror
from sparsetrain.records.identity import RECORDED_KEYS
from sparsetrain.records.run_folder import read_config

logger = logging.getLogger(__name__)
#: Hydra acts on these as it composes: `hydra.searchpath` imports packages. No run stores them.
_HYDRAS_KEYS = ("defaults", "hydra")


def is_saved_config(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) and Path(word).expanduser().is_file()


@dataclass(frozen=True)
class SavedConfig:
    path: Path
    overridden: set[str]
    """The keys that the command sets after it."""
    policy: ImportPolicy

    def as_yaml(self) -> str:
        """A file to compose from."""
        return OmegaConf.to_yaml(secrets.map_leaves(self._config, "", _as_text))

    def check_consent(self, composed: Mapping[str, Any]) -> None:
        """Refuse what the file, and not the command, would have imported, called or read."""
        if self.policy is not ImportPolicy.ASK:
            return
        stored = dict(leaves(self._config, ""))
        theirs = {
            key: f"  {key}={value!s:.200}\n"
            for key, value in needing_consent(composed)
            if key in stored and not self._is_replaced(key)
        }
        if "data.url" in theirs and self._spells_out_its_mirror():
            del theirs["data.url"]
        if theirs:
            raise UsageError(
                f"{self.path} would run code that is not sparsetrain's, or read your environment "
                f"variables:\n{''.join(theirs.values())}If you trust it, add --allow-import (in "
                "Python, allow_import=True)."
                + (" To do without its mirror, add data.url=null." if "data.url" in theirs else "")
            )

    def _spells_out_its_mirror(self) -> bool:
        """Whether any password in `data.url` is in the file itself, and so is not the user's."""
        data = bounded_yaml.load(files.read_text(self.path.expanduser()), "it")["data"]
        return not secrets.REFERENCE.search(str(data.get("url")))

    def _is_replaced(self, key: str) -> bool:
        """An override replaces a value or the callbacks. A mapping is only merged."""
        return ("callbacks" if key.startswith("callbacks.") else key) in self.overridden

    @cached_property
    def _config(self) -> dict[str, Any]:
        saved = read_config(self.path.expanduser())
        if unknown := [key for key in _HYDRAS_KEYS if key in saved]:
            raise UsageError(f"{self.path} has the key {unknown[0]!r}, which no run writes.")
        config = {key: value for key, value in saved.items() if key not in RECORDED_KEYS}
        if isinstance(section := config.get("wandb"), dict):
            if section.get("entity") and "wandb.entity" not in self.overridden:
                logger.info(
                    "To upload to the stored entity, add wandb.entity=%s", section["entity"]
                )
            config["wandb"] = wandb_mirror.for_repeat(section, self.overridden <= {"out"})
        return config | {"out": None}


def _as_text(_key: str, value: Any) -> Any:
    """The saved values are resolved, so a `${` in one is nothing for OmegaConf to resolve."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
