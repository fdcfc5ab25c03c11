"""Composing a config with Hydra's compose API, which starts on every supported Python."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sparsetrain import bounded_yaml, files
from sparsetrain.config import limits
from sparsetrain.errors import UsageError, suggest
from sparsetrain.models.zoo import torchvision_names
from sparsetrain.sparsity.parts.patterns import NOfM, as_pattern

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, and beside it in a checkout.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"
PATH_KEYS = (
    *("out", "data.root", "data.cache", "data.labels", "data.url"),
    *("model.weights", "start.run", "method.masks", "hydra.sweep.dir"),
)
_SWEEP_GROUPS = ("sweep", "launcher")


def groups() -> dict[str, list[str]]:
    return {path.name: _options(path) for path in sorted(CONF.iterdir()) if path.is_dir()}


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


def compose_config(overrides: Sequence[str], config_dirs: Sequence[str] = ()) -> dict[str, Any]:
    """The resolved config. Files in `config_dirs` join, or replace, those of the same group."""
    with composer(config_dirs) as configs:
        return configs.compose(overrides)


@dataclass(frozen=True)
class Composer:
    folder: Path

    def compose(self, overrides: Sequence[str]) -> dict[str, Any]:
        for override in overrides:
            if (group := key_of(override).partition(".")[0]) in _SWEEP_GROUPS:
                raise UsageError(f"{group} is for sweeps. Use python -m sparsetrain.sweep, or -m.")
        return self._composed("config", overrides, resolve=True)

    def keys(self, choices: Sequence[str]) -> set[str]:
        """The dotted keys that exist under these choices of groups."""
        return set(_dotted(self._composed("config", choices, resolve=False)))

    def launcher(self, overrides: Sequence[str], default: str) -> dict[str, Any]:
        """The `launcher` section. Its plugin checks the keys, so they need no plus sign."""
        chosen = [each.partition("=")[2] for each in overrides if key_of(each) == "launcher"]
        name = self._option("launcher", chosen[-1] if chosen else default)
        keys = ["++" + each.lstrip("+") for each in overrides if key_of(each) != "launcher"]
        return dict(self._composed(f"launcher/{name}", keys, resolve=True).get("launcher", {}))

    def options(self, group: str) -> list[str]:
        return _options(self.folder / group)

    def text_of(self, group: str, choice: str) -> str:
        return files.read_text(self.folder / group / f"{self._option(group, choice)}.yaml")

    def check_choices(self, overrides: Sequence[str]) -> None:
        for override in overrides:
            key, equals, choice = override.lstrip("+").partition("=")
            if not equals and not override.startswith("~"):
                raise UsageError(
                    f"{override!r} is no KEY=VALUE. Put no spaces around the equals sign."
                )
            if (
                (self.folder / key).is_dir()
                and key.isidentifier()
                and re.fullmatch(r"[^,\[]*", choice)
            ):
                self._option(key, choice)

    def _option(self, group: str, choice: str) -> str:
        choice, options = choice.strip("'\"").removesuffix(".yaml"), self.options(group)
        if choice in options:
            return choice
        if group == "model" and choice in torchvision_names():
            text = f"defaults: [torchvision, _self_]\nname: {choice}\n"
            (self.folder / group / f"{choice}.yaml").write_text(text)
            return choice
        options += torchvision_names() if group == "model" else []
        raise UsageError(f"There is no {group} {choice!r}. {suggest(choice, options)}")

    def _composed(self, name: str, overrides: Sequence[str], resolve: bool) -> dict[str, Any]:
        OmegaConf.register_new_resolver("implied_sparsity", _implied_sparsity, replace=True)
        overrides = [quoted(override) for override in overrides]
        self.check_choices(overrides)
        try:
            with initialize_config_dir(str(self.folder), version_base="1.3"):
                config = compose(name, overrides)
            limits.check_interpolations(cast(dict[str, Any], OmegaConf.to_container(config)))
            plain = OmegaConf.to_container(config, resolve=resolve, throw_on_missing=resolve)
        except RecursionError:
            raise UsageError(_circular_defaults(self.folder)) from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise UsageError(_explained(error, self.folder, overrides)) from None
        return cast(dict[str, Any], plain)


def quoted(override: str) -> str:
    """Quote a path, or text that Hydra's grammar rejects, such as `~` and accents."""
    key, equals, value = override.partition("=")
    limits.check_nesting(override)
    if not equals or value in ("", "null") or value[0] in "'\"":
        return override
    if key.lstrip("+") not in PATH_KEYS and (value[0] in "[{" or _parses(override)):
        return override
    # Hydra reads a backslash as an escape only in front of a quote.
    return key + "='" + re.sub(r"(\\*)('|$)", _escaped, value) + "'"


def _parses(override: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([override])
    except OverrideParseException:
        return False
    return True


def _escaped(found: re.Match[str]) -> str:
    return found[1] * 2 + ("\\'" if found[2] else "")


def _implied_sparsity(pattern: object, otherwise: float) -> float:
    try:
        parsed = as_pattern(str(pattern))
    except UsageError:  # The method reports it.
        return otherwise
    return parsed.sparsity if isinstance(parsed, NOfM) else otherwise


@contextmanager
def composer(config_dirs: Sequence[str] = ()) -> Iterator[Composer]:
    """With our files and the user's in one folder, as plain UTF-8."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "config.yaml").write_text(files.read_text(CONF / "config.yaml"), encoding="utf-8")
        for source in (CONF, *(Path(each).expanduser() for each in config_dirs)):
            paths = [path for group in groups() for path in _yaml_files(source / group)]
            if not paths:
                raise UsageError(
                    f"--config-dir {source} has no files such as exp/NAME.yaml or method/NAME.yaml."
                )
            for path in paths:
                target = (folder / path.relative_to(source)).with_suffix(".yaml")
                target.parent.mkdir(parents=True, exist_ok=True)
                bounded_yaml.check_limits(text := files.read_text(path), path)
                target.write_text(_header_first(text), encoding="utf-8")
        yield Composer(folder)


def _header_first(text: str) -> str:
    """Hydra misses a package header that follows a comment or `---`. Line numbers stay the same."""
    found = re.match(r"((?:(?:[ \t]*|[ \t]*#.*|--- *)\n)*?)(#[ \t]*@package .*\n)", text)
    if found is None:
        return text
    return found[2] + "\n" * found[1].count("\n") + text[found.end() :]


def _yaml_files(group: Path) -> list[Path]:
    named = [path for path in group.rglob("*") if path.suffix.lower() in (".yaml", ".yml")]
    return sorted(path for path in named if not path.name.startswith("."))


def _options(group: Path) -> list[str]:
    return [path.relative_to(group).with_suffix("").as_posix() for path in _yaml_files(group)]


def _dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in config.items():
        yield f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")


def _explained(error: Exception, folder: Path, overrides: Sequence[str]) -> str:
    message = str(error).replace(f"{folder}/", "").partition("\nConfig search path")[0].strip()
    if isinstance(error, OverrideParseException):
        return explained_grammar(error)
    if "Ambiguous value" in message:
        return f"{message.splitlines()[0]}. For several runs add -m; for a list write [a,b]."
    if unknown := re.match(r"Could not override '([^']+)'", message):
        key = unknown[1]
        if key in groups():
            return f"Write +{key}=, with the plus sign."
        return f"There is no key {key!r} here. {_nearest_key(key, folder, overrides)}"
    if message.startswith("Multiple values for"):
        return f"{message.partition('. ')[0]}. Leave out the plus sign, or give it only once."
    cause = f": {error.__cause__}" if message.startswith("In '") and error.__cause__ else ""
    return (message + cause).replace(f"{folder}/", "").partition("\n    full_key")[0]


def explained_grammar(error: OverrideParseException) -> str:
    return (
        f"{error.override} cannot be read ({str(error).strip().splitlines()[0]}). Write a list as "
        "[a,b] and a mapping as {a:1}. Put text with brackets in two pairs of "
        "quotes: \"key='[a]b'\"."
    )


def _circular_defaults(folder: Path) -> str:
    """Name the user's files that have a defaults list. Ours are known to have no circle."""
    suspects = [
        path.relative_to(folder).as_posix()
        for path in _yaml_files(folder)
        if re.search(r"^defaults:", text := files.read_text(path), re.MULTILINE)
        and not (
            (ours := CONF / path.relative_to(folder)).exists() and files.read_text(ours) == text
        )
    ]
    return (
        "The config never ends: a defaults list includes itself, directly or through another file, "
        f"or ${{…}} references go too deep. See {', '.join(suspects) or 'the overrides'}."
    )


def _nearest_key(wrong: str, folder: Path, overrides: Sequence[str]) -> str:
    choices = [each for each in overrides if key_of(each) in groups()]
    with initialize_config_dir(str(folder), version_base="1.3"):
        config = cast(dict[str, Any], OmegaConf.to_container(compose("config", choices)))
    keys = [
        key
        for name, section in config.items()
        for key in ([f"{name}.{k}" for k in section] if isinstance(section, dict) else [name])
        if "_target_" not in key
    ]
    section = wrong.rpartition(".")[0]
    if section not in config and section in _options(folder / "exp"):
        return f"The {section} keys need +exp={section}."
    if same_name := [key for key in keys if key.rpartition(".")[2] == wrong.rpartition(".")[2]]:
        return f"Did you mean {' or '.join(map(repr, same_name))}?"
    if siblings := [key.partition(".")[2] for key in keys if key.startswith(f"{section}.")]:
        owner = str(config[section].get("_target_", section)).rpartition(".")[2]
        close = suggest(wrong.rpartition(".")[2], siblings)
        return close if close.startswith("Did") else f"{owner} takes: {', '.join(siblings)}."
    return suggest(wrong, keys) if section not in config else f"This {section} takes no keys."
