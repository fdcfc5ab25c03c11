"""Our config files, the groups and choices that they make, and handing them to Hydra."""

import functools
from collections.abc import Sequence
from pathlib import Path

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig

_PACKAGE = Path(__file__).resolve().parents[1]


# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


@functools.cache
def groups() -> dict[str, list[str]]:
    return {path.name: options_in(path) for path in sorted(CONF.iterdir()) if path.is_dir()}


def listed_choices(*names: str) -> str:
    """A line for each of these groups, for a command's help."""
    return "\n".join(f"{name}: {', '.join(groups()[name])}" for name in names)


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def yaml_files(group: Path) -> list[Path]:
    named = [path for path in group.rglob("*") if path.suffix.lower() in (".yaml", ".yml")]
    return sorted(path for path in named if not path.name.startswith("."))


def options_in(group: Path) -> list[str]:
    return [path.relative_to(group).with_suffix("").as_posix() for path in yaml_files(group)]


def composed_in(folder: Path, name: str, overrides: Sequence[str]) -> DictConfig:
    """Hydra keeps its state in a global, which a user's own Hydra program may be using."""
    hydra = GlobalHydra.instance()
    theirs, hydra.hydra = hydra.hydra, None
    try:
        with initialize_config_dir(str(folder), version_base="1.3"):
            return compose(name, list(overrides))
    finally:
        GlobalHydra.instance().hydra = theirs
