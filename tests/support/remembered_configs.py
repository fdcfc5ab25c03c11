"""Hydra's `compose` with a memory, since many tests give the same command for the same files."""

import copy
from pathlib import Path

import hydra
from hydra.core.global_hydra import GlobalHydra

_composed = {}


def compose(name, overrides):
    """Each command has a temporary config folder of its own, so the key holds the files' bytes."""
    places = GlobalHydra.instance().config_loader().get_search_path().get_path()
    (folder,) = (Path(place.path) for place in places if place.provider == "main")
    contents = frozenset(
        (str(path.relative_to(folder)), path.read_bytes()) for path in folder.rglob("*.yaml")
    )
    of_these_files = _composed.setdefault(contents, {})
    if (command := (name, *overrides)) not in of_these_files:
        of_these_files[command] = hydra.compose(name, overrides)
    return copy.deepcopy(of_these_files[command])
