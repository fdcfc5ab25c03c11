"""Which overrides change a paper's sweep, and how a record writes them down."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser

from sparsetrain.base.secrets import scrubbed
from sparsetrain.config.composing import PATH_KEYS, Composer
from sparsetrain.config.group_files import key_of
from sparsetrain.experiments.kinds import KINDS
from sparsetrain.papers.claims import FOLDER
from sparsetrain.records.identity import CIRCUMSTANCES, choice
from sparsetrain.sweeps.grid import make_grid

#: Keys under these, such as lottery.rounds, change what is run even if its identity stays.
_OF_THE_EXPERIMENT = (
    *("start.", "model.", "distill.", "preprocessing"),
    *(f"{kind.name}." for kind in KINDS if kind.has_section),
)
#: Keys that say where and how fast a paper runs, and not what is run.
_HARMLESS = (
    *(key for key in CIRCUMSTANCES if not key.startswith(_OF_THE_EXPERIMENT)),
    *("data.train", "data.test", "launcher", "hydra/launcher", "hydra.launcher"),
)
#: These may be several in one sweep, so the command line does not take them as paths outright.
_OTHER_PATH_KEYS = ("distill.teacher", "data.train", "data.test")
#: For a paper on ImageNet, these are the same images in other files.
_SHARDS = "data=shards"


@dataclass(frozen=True)
class Command:
    """A paper's whole sweep, as the user has asked for it."""

    name: str
    overrides: Sequence[str]
    changes: list[str]
    """The overrides that change what is run, and so make it no reproduction."""
    config_dirs: Sequence[str]

    @classmethod
    def of(
        cls,
        name: str,
        overrides: Sequence[str],
        composer: Composer,
        config_dirs: Sequence[str] = (),
    ) -> "Command":
        changes = _changes_in(overrides)
        if _SHARDS in changes:
            jobs = make_grid([f"+sweep={FOLDER}{name}"], composer).jobs
            if all(choice(composer.compose(job), "data") == "imagenet" for job in jobs):
                changes.remove(_SHARDS)
        return cls(name, overrides, changes, config_dirs)

    @property
    def of_sweep(self) -> list[str]:
        return [f"+sweep={FOLDER}{self.name}", *self.overrides]

    @property
    def line(self) -> str:
        """The command as a record has it."""
        words = [_without_path(word) for word in self.overrides if key_of(word) != "out"]
        options = [w for folder in self.config_dirs for w in ("--config-dir", _portable(folder))]
        return shlex.join(["python", "-m", "sparsetrain.reproduce", *options, self.name, *words])


def describe_job(overrides: Sequence[str], seed: int) -> dict[str, Any]:
    """A job's seed, and by key those of its overrides that say what is run."""
    parsed = OverridesParser.create().parse_overrides(_changes_in(overrides))
    return {**{word.key_or_group: word.value() for word in parsed}, "seed": seed}


def _changes_in(overrides: Sequence[str]) -> list[str]:
    return [_without_path(word) for word in overrides if not _is_harmless(word)]


def _is_harmless(override: str) -> bool:
    key = key_of(override)
    return any(key == free or key.startswith(f"{free}.") for free in _HARMLESS)


def _without_path(override: str) -> str:
    """A record is for publishing, and one machine's paths mean nothing on another."""
    key, _, value = override.partition("=")
    is_path = key_of(key) in PATH_KEYS or (key_of(key) in _OTHER_PATH_KEYS and "/" in value)
    return f"{key}=PATH" if is_path else scrubbed(override)


def _portable(folder: str) -> str:
    """A folder below the working directory travels with the record, and any other does not."""
    path = Path(folder).expanduser()
    for whole in (Path(os.path.normpath(Path.cwd() / path)), path.resolve()):
        if whole.is_relative_to(Path.cwd()):
            return whole.relative_to(Path.cwd()).as_posix()
    return "PATH"
