"""Composing with a memory, since many tests make the same choices among the same files."""

import functools
import pickle
import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser

from sparsetrain.config import composing
from sparsetrain.config.consent import ImportPolicy
from sparsetrain.config.group_files import key_of

_composed = {}
_fresh_composer = composing.composer


class SharedFiles:
    """One copy of our config files, for all commands that bring no files of their own."""

    def __init__(self, composer):
        self._composer = composer
        self._shipped = self._writable()
        self._shipped_contents = _contents(composer.folder, composer.folder.rglob("*.yaml"))

    def _writable(self):
        """A composer adds a run's saved config at the top, and torchvision's models in `model`."""
        folder = self._composer.folder
        return {*folder.iterdir(), *(folder / "model").iterdir()}

    @contextmanager
    def composer(self, config_dirs=(), policy=ImportPolicy.ASK):
        if config_dirs:
            with _fresh_composer(config_dirs, policy) as fresh:
                yield fresh
            return
        try:
            yield replace(self._composer, policy=policy)
        finally:
            for path in self._writable() - self._shipped:
                path.unlink()

    def compose(self, name, overrides):
        """Hydra's `compose`, which spends its time on the choice of files and sets keys last."""
        places = GlobalHydra.instance().config_loader().get_search_path().get_path()
        (folder,) = (Path(place.path) for place in places if place.provider == "main")
        of_these_files = _composed.setdefault(self._changes(folder), {})
        keys = [word for word in overrides if _sets_a_key(word, folder)]
        choices = [word for word in overrides if word not in keys]
        if (command := (name, *choices)) not in of_these_files:
            of_these_files[command] = pickle.dumps(hydra.compose(name, choices))
        config = pickle.loads(of_these_files[command])  # It is quicker than a deep copy.
        parsed = _parser().parse_overrides(keys)
        if any(override.is_sweep_override() for override in parsed):
            return hydra.compose(name, overrides)  # It refuses those.
        ConfigLoaderImpl._apply_overrides_to_config(parsed, config)  # noqa: SLF001
        return config

    def _changes(self, folder):
        """The files in which a command's folder differs from what we ship, with their bytes."""
        is_shared = folder == self._composer.folder
        paths = self._writable() - self._shipped if is_shared else folder.rglob("*.yaml")
        return _contents(folder, paths) - self._shipped_contents


def _contents(folder, paths):
    return frozenset((str(path).removeprefix(str(folder)), path.read_bytes()) for path in paths)


_parser = functools.cache(OverridesParser.create)


def _sets_a_key(override, folder):
    key = key_of(override)
    return re.fullmatch(r"(?!hydra)[\w.]+", key) and not (folder / key).is_dir()
