"""Hydra's `compose` with a memory, since many tests make the same choices among the same files."""

import copy
import re
from pathlib import Path

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser

from sparsetrain.config.group_files import key_of

_composed = {}


def compose(name, overrides):
    """Each command has a temporary config folder of its own, so the key holds the files' bytes."""
    places = GlobalHydra.instance().config_loader().get_search_path().get_path()
    (folder,) = (Path(place.path) for place in places if place.provider == "main")
    contents = frozenset(
        (str(path.relative_to(folder)), path.read_bytes()) for path in folder.rglob("*.yaml")
    )
    of_these_files = _composed.setdefault(contents, {})
    # Hydra spends its time on the choice of files, and sets single keys last.
    keys = [word for word in overrides if _sets_a_key(word, folder)]
    choices = [word for word in overrides if word not in keys]
    if (command := (name, *choices)) not in of_these_files:
        of_these_files[command] = hydra.compose(name, choices)
    config = copy.deepcopy(of_these_files[command])
    parsed = OverridesParser.create().parse_overrides(keys)
    if any(override.is_sweep_override() for override in parsed):
        return hydra.compose(name, overrides)  # It refuses those.
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)  # noqa: SLF001
    return config


def _sets_a_key(override, folder):
    key = key_of(override)
    return re.fullmatch(r"(?!hydra)[\w.]+", key) and not (folder / key).is_dir()
