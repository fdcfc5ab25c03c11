"""Composing a config with Hydra's compose API, which starts on every supported Python.

A misspelt name or key is found before PyTorch is loaded, so this module imports it late.
"""

import functools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from sparsetrain.base import bounded_yaml, files, secrets
from sparsetrain.config import limits
from sparsetrain.config.consent import ImportPolicy
from sparsetrain.config.group_files import CONF, composed_in, groups, key_of, options_in, yaml_files
from sparsetrain.config.hydra_errors import circular_defaults, explained
from sparsetrain.config.saved_configs import SavedConfig, is_saved_config
from sparsetrain.errors import UsageError, suggest
from sparsetrain.records.identity import is_ours

PATH_KEYS = (
    *("out", "data.root", "data.cache", "data.labels", "data.url"),
    *("model.weights", "start.run", "method.masks", "benchmarks.include_path", "hydra.sweep.dir"),
)
_SWEEP_GROUPS = ("sweep", "launcher", "search")
_TARGET_SECTIONS = ("data", "model", "task", "method", "optim", "schedule")
_NEVER_PASSED_ON = {
    *("_target_", "validation", "hold_out_by", "penalty"),
    *("weights", "new_classifier", "match_classes", "match_inputs", "probe"),
}
_NUMBERS = ("seed", "threads", "rank_timeout")
_ANY_OF_TORCH = "sparsetrain.training.torch_optimizer"
_MARK = "<from our files>"


def compose_config(
    overrides: Sequence[str],
    config_dirs: Sequence[str] = (),
    policy: ImportPolicy = ImportPolicy.ASK,
) -> dict[str, Any]:
    """The resolved config. Files in `config_dirs` join, or replace, those of the same group."""
    with composer(config_dirs, policy) as configs:
        return configs.compose(overrides)


@dataclass(frozen=True)
class Composer:
    folder: Path
    our_files: Sequence[Path]
    """The files in the folder that ship with sparsetrain, and that the user has not replaced."""
    has_users_files: bool
    """Whether a file of the user's can set a job's keys, as one of a sweep or launcher cannot."""
    policy: ImportPolicy

    def compose(self, overrides: Sequence[str]) -> dict[str, Any]:
        """A run's `config.yaml` among the overrides takes the place of our files.

        `typed` in the result lists the keys that the user set, here or in files of their own.
        Secrets are concealed, so all of the result may be stored.
        """
        for override in overrides:
            if (group := key_of(override).partition(".")[0]) in _SWEEP_GROUPS:
                raise UsageError(f"{group} is for sweeps. Use python -m sparsetrain.sweep, or -m.")
        refuse_expanded_braces(overrides)
        if saved := list(dict.fromkeys(filter(is_saved_config, overrides))):
            if len(saved) > 1:
                raise UsageError(f"Give one run's config.yaml, not {' and '.join(saved)}.")
            return self._repeated(saved[0], [word for word in overrides if word != saved[0]])
        self.check_choices([quoted(override) for override in overrides])
        try:
            config = self._composed("config", overrides, resolve=True)
        except UsageError:
            if (opened := self._opened(overrides)) == list(overrides):
                raise
            config, overrides = self._composed("config", opened, resolve=True), opened
        foreign = [
            name
            for name in _TARGET_SECTIONS
            if _has_foreign_target(config.get(name)) and config[name].keys() - _NEVER_PASSED_ON
        ]
        typed = _typed_keys(config, overrides)
        if self.has_users_files:
            typed |= self._keys_of_the_user(overrides)
        config["typed"] = sorted(typed)
        if foreign:
            keys = [
                f"{name}.{key}" for name in foreign for key in config[name] if key != "_target_"
            ]
            config["untyped"] = [key for key in keys if key not in typed]
        return config

    def _opened(self, overrides: Sequence[str]) -> list[str]:
        """No file lists the keys of someone else's target, so they need no plus sign."""
        choices = [o for o in overrides if key_of(o) in groups() or key_of(o).endswith("._target_")]
        chosen = self._composed("config", choices, resolve=False)
        opened = [
            name
            for name in _TARGET_SECTIONS
            if _has_foreign_target(section := chosen.get(name))
            or (isinstance(section, dict) and section.get("_target_") == _ANY_OF_TORCH)
        ]
        return [f"++{o}" if o.partition(".")[0] in opened else o for o in overrides]

    def _keys_of_the_user(self, overrides: Sequence[str]) -> set[str]:
        """The keys whose values come from none of our files. To see which, those get marks."""
        with tempfile.TemporaryDirectory() as temporary:
            marked = Path(shutil.copytree(self.folder, temporary, dirs_exist_ok=True))
            for path in self.our_files:
                (marked / path.relative_to(self.folder)).write_text(_marked(files.read_text(path)))
            config: Any = OmegaConf.to_container(
                composed_in(marked, "config", [*map(quoted, overrides)])
            )
        values = _by_key(config)
        return {key for key in values if values[key] != _MARK and not key.endswith("._target_")}

    def _repeated(self, saved: str, overrides: Sequence[str]) -> dict[str, Any]:
        for override in overrides:
            if key_of(override) in groups():
                raise UsageError(
                    f"{saved} has made its choices already, so {override} cannot apply. Single "
                    "keys, such as seed= or out=, can."
                )
        stored = SavedConfig(Path(saved), set(map(key_of, overrides)), self.policy)
        files.write_text(self.folder / "saved.yaml", stored.as_yaml())
        config = self._composed("saved", overrides, resolve=True)
        stored.check_consent(config)
        typed = _typed_keys(config, overrides)
        untyped = [key for key in config.get("untyped", ()) if key not in typed]
        return config | {"untyped": untyped, "typed": sorted(typed)}

    def keys(self, choices: Sequence[str]) -> set[str]:
        """The dotted keys that exist under these choices of groups."""
        return set(_dotted(self._composed("config", choices, resolve=False)))

    def launcher(self, overrides: Sequence[str], default: str) -> dict[str, Any]:
        """The `launcher` section. Its plugin checks the keys, so they need no plus sign."""
        chosen = [word.partition("=")[2] for word in overrides if key_of(word) == "launcher"]
        name = self._option("launcher", chosen[-1] if chosen else default)
        keys = ["++" + word.lstrip("+") for word in overrides if key_of(word) != "launcher"]
        section = self._composed(f"launcher/{name}", keys, resolve=True).get("launcher", {})
        # Slurm's `setup` lines are stored in a script, where the shell finds the variable.
        return dict(secrets.map_leaves(section, "launcher", _for_the_shell))

    def options(self, group: str) -> list[str]:
        return options_in(self.folder / group)

    def text_of(self, group: str, choice: str) -> str:
        return files.read_text(self.folder / group / f"{self._option(group, choice)}.yaml")

    def check_choices(self, overrides: Sequence[str]) -> None:
        for override in overrides:
            key, equals, choice = override.lstrip("+").partition("=")
            if not equals and override.endswith(".yaml"):
                raise UsageError(f"{override} is missing. It should be the config.yaml of a run.")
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
        if group == "model":
            from sparsetrain.models.zoo import torchvision_names

            if choice in torchvision_names():
                text = f"defaults: [torchvision, _self_]\nname: {choice}\n"
                (self.folder / group / f"{choice}.yaml").write_text(text)
                return choice
            options += torchvision_names()
        raise UsageError(f"There is no {group} {choice!r}. {suggest(choice, options)}")

    def _composed(self, name: str, overrides: Sequence[str], resolve: bool) -> dict[str, Any]:
        implied = functools.partial(_implied_sparsity, self.policy is not ImportPolicy.SHOW_ONLY)
        OmegaConf.register_new_resolver("implied_sparsity", implied, replace=True)
        OmegaConf.register_new_resolver("usual_budget", _usual_budget, replace=True)
        OmegaConf.register_new_resolver("needed_decay", _needed_decay, replace=True)
        OmegaConf.register_new_resolver("finetuning_rate", _finetuning_rate, replace=True)
        overrides = [quoted(override) for override in overrides]
        self.check_choices(overrides)
        try:
            config = composed_in(self.folder, name, overrides)
            unresolved = cast(dict[str, Any], OmegaConf.to_container(config))
            limits.check_interpolations(unresolved)
            if not resolve:
                return unresolved
            plain: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except RecursionError:
            raise UsageError(circular_defaults(self.folder)) from None
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise UsageError(explained(error, self.folder, overrides)) from None
        numbers = {key: limits.from_text(plain[key]) for key in _NUMBERS if key in plain}
        return _without_secrets(plain | numbers, unresolved)


def _without_secrets(resolved: dict[str, Any], unresolved: dict[str, Any]) -> dict[str, Any]:
    leaves = limits.leaves(unresolved, "")
    written = {key: text for key, text in leaves if isinstance(text, str) and "${" in text}
    config: dict[str, Any] = secrets.concealed(resolved, written)
    if secrets.REFERENCE.search(str(config.get("out"))):
        raise UsageError("out= holds a secret, and a folder's name is for all to see.")
    if "wandb" in config:  # These are sent as they are, so their secrets are never put back.
        config["wandb"] = secrets.map_leaves(config["wandb"], "wandb", _masked)
    return config


def _masked(_key: str, value: object) -> object:
    return secrets.masked(value) if isinstance(value, str) else value


def _for_the_shell(_key: str, value: object) -> object:
    return secrets.REFERENCE.sub(r"${\1}", value) if isinstance(value, str) else value


def refuse_expanded_braces(overrides: Sequence[str]) -> None:
    """A shell makes ten words of `data.test=val-{0..9}.tar`, and only the last would count."""
    for first, second in pairwise(word for word in overrides if word.endswith(".tar")):
        if first != second and (key := key_of(first)) == key_of(second) and key.startswith("data."):
            raise UsageError(
                f"{key} is given several times, as when a shell expands braces, and only the last "
                f"shard would be read. Put the pattern in quotes: '{key}=shard-{{00..63}}.tar'."
            )


def quoted(override: str) -> str:
    """Quote a path, or text that Hydra's grammar rejects, such as `~` and accents."""
    key, equals, value = override.partition("=")
    limits.check_nesting(override)
    if not equals or value in ("", "null") or value[0] in "'\"":
        return override
    is_container = value[0] in "[{" and not value.endswith(".tar")  # As {0..9}.tar is not.
    if key.lstrip("+") not in PATH_KEYS and (is_container or _parses(override)):
        return override
    # Hydra reads a backslash as an escape only in front of a quote.
    return key + "='" + re.sub(r"(\\*)('|$)", _escaped, value) + "'"


@functools.lru_cache(maxsize=1024)
def _parses(override: str) -> bool:
    """It is remembered, since the parser is slow and a sweep's jobs share most of their words."""
    try:
        OverridesParser.create().parse_overrides([override])
    except OverrideParseException:
        return False
    return True


def _escaped(found: re.Match[str]) -> str:
    return found[1] * 2 + ("\\'" if found[2] else "")


def _needed_decay(explores: object) -> float:
    """The weight decay where no recipe gives one. Top-KAST explores only through it."""
    return 1e-4 if explores is True else 0.0


def _finetuning_rate(lora_rank: object) -> float:
    """At one rate, adapters move the weights far less than full training does."""
    return 5e-5 if lora_rank is None else 2e-4


def _usual_budget(pattern: object) -> str:
    from sparsetrain.sparsity.parts.patterns import usual_budget

    return usual_budget(pattern)


def _implied_sparsity(may_import: bool, pattern: object, otherwise: float) -> float | str:
    """The sparsity that an N:M pattern fixes, for `${implied_sparsity:…}` in conf/method."""
    from sparsetrain.sparsity.parts.patterns import implied_sparsity

    if not may_import and "." in str(pattern):
        return f"{otherwise}, unless {pattern} fixes it"
    return implied_sparsity(pattern, otherwise)


@contextmanager
def composer(
    config_dirs: Sequence[str] = (), policy: ImportPolicy = ImportPolicy.ASK
) -> Iterator[Composer]:
    """Copy our config files and the user's into one folder as UTF-8, and compose from there."""
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "config.yaml").write_text(files.read_text(CONF / "config.yaml"), encoding="utf-8")
        ours, has_users_files = {folder / "config.yaml"}, False
        for source in (CONF, *(Path(name).expanduser() for name in config_dirs)):
            paths = [path for group in groups() for path in yaml_files(source / group)]
            if not paths:
                raise UsageError(
                    f"--config-dir {source} has no files such as exp/NAME.yaml or method/NAME.yaml."
                )
            for path in paths:
                target = (folder / path.relative_to(source)).with_suffix(".yaml")
                target.parent.mkdir(parents=True, exist_ok=True)
                text = files.read_text(path)
                if source is not CONF:
                    bounded_yaml.check_limits(text, path)
                    has_users_files |= path.relative_to(source).parts[0] not in _SWEEP_GROUPS
                target.write_text(_header_first(text), encoding="utf-8")
                (ours.add if source is CONF else ours.discard)(target)
        yield Composer(folder, list(ours), has_users_files, policy)


def _has_foreign_target(section: object) -> bool:
    target = section.get("_target_") if isinstance(section, Mapping) else None
    return target is not None and not is_ours(target)


def _header_first(text: str) -> str:
    """Hydra misses a package header that follows a comment or `---`. Line numbers stay the same."""
    found = re.match(r"((?:(?:[ \t]*|[ \t]*#.*|--- *)\n)*?)(#[ \t]*@package .*\n)", text)
    if found is None:
        return text
    return found[2] + "\n" * found[1].count("\n") + text[found.end() :]


def _dotted(config: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in config.items():
        yield f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{name}.")


def _by_key(config: Mapping[str, Any]) -> dict[str, Any]:
    """The values at the top and in each section, by keys such as `seed` and `optim.lr`."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            values |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            values[name] = value
    return values


def _typed_keys(config: Mapping[str, Any], overrides: Sequence[str]) -> set[str]:
    """The keys that the overrides set. `model.options.depth=2` sets `model.options`."""
    typed = set()
    for override in overrides:
        key = key_of(override)
        typed.add(".".join(key.split(".")[:2]))
        if (
            quoted(override).partition("=")[2].startswith("{")
        ):  # A section's keys, as in `optim={lr:1}`.
            inner: Any = OverridesParser.create().parse_override(override).value()
            typed |= {f"{key}.{name}" for name in inner}
    return typed & _by_key(config).keys()


@functools.cache
def _marked(text: str) -> str:
    """One of our files with `_MARK` in place of each value."""
    content = yaml.safe_load(text) or {}
    for key, value in content.items():
        if key not in ("defaults", "_target_"):
            content[key] = dict.fromkeys(value, _MARK) if isinstance(value, dict) else _MARK
    header = text.partition("\n")[0] if text.startswith("# @package") else ""
    return f"{header}\n{json.dumps(content)}"
