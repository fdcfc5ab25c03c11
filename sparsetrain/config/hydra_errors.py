"""Hydra's errors in the user's terms."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from hydra.errors import OverrideParseException
from omegaconf import OmegaConf

from sparsetrain.base import files
from sparsetrain.config.group_files import CONF, composed_in, groups, key_of, options_in, yaml_files
from sparsetrain.errors import suggest


def explained(error: Exception, folder: Path, overrides: Sequence[str]) -> str:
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
        "[a,b] and a mapping as {a:1}. Put text with brackets or accents in two pairs of "
        "quotes: \"key='[a]b'\", or in a list \"key=['é',b]\"."
    )


def circular_defaults(folder: Path) -> str:
    """Name the user's files that have a defaults list. Ours are known to have no circle."""
    suspects = [
        path.relative_to(folder).as_posix()
        for path in yaml_files(folder)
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
    choices = [word for word in overrides if key_of(word) in groups()]
    config = cast(dict[str, Any], OmegaConf.to_container(composed_in(folder, "config", choices)))
    keys = [
        key
        for name, section in config.items()
        for key in ([f"{name}.{k}" for k in section] if isinstance(section, dict) else [name])
        if "_target_" not in key
    ]
    section = wrong.rpartition(".")[0]
    if section not in config and section in options_in(folder / "exp"):
        return f"The {section} keys need +exp={section}."
    if same_name := [key for key in keys if key.rpartition(".")[2] == wrong.rpartition(".")[2]]:
        return f"Did you mean {' or '.join(map(repr, same_name))}?"
    if siblings := [key.partition(".")[2] for key in keys if key.startswith(f"{section}.")]:
        owner = str(config[section].get("_target_", section)).rpartition(".")[2]
        close = suggest(wrong.rpartition(".")[2], siblings)
        return close if close.startswith("Did") else f"{owner} takes: {', '.join(siblings)}."
    return suggest(wrong, keys) if section not in config else f"This {section} takes no keys."
