"""Finding what a config would import, call or read, beyond what is ours and harmless.

It goes by the config's text alone. What it does not know counts as needing consent.
"""

import enum
import importlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sparsetrain.base import secrets
from sparsetrain.config.limits import leaves

#: The module whose public names each section's `_target_` may be.
_MODULE_OF = {
    "data": "data",
    "model": "models",
    "task": "tasks",
    "method": "methods",
    "optim": "training",
    "schedule": "training",
}
#: The modules of what is given as an argument, a callback or a penalty.
_OF_PARTS = ("parts", "callbacks", "tasks")
#: Our code takes text under these keys for a path, a name or a glob, and never imports it.
_ONLY_TEXT = (
    *("data", "model", "masks", "start", "distill", "wandb", "method.masks", "benchmarks.tasks"),
    *("out", "inputs", "typed", "untyped"),
)
#: Here even the name of a module, without a dot, is imported.
_ALWAYS_IMPORTED = re.compile(r"callbacks(\.\d+)?|task\.penalty")
_PERMISSION = re.compile(r"allow_import|trust_remote_code|trust_repo|allow_pickle")


class ImportPolicy(enum.Enum):
    """What a run's config.yaml may do. The command line and `--config-dir` are the user's own."""

    ASK = enum.auto()
    ALLOW = enum.auto()
    SHOW_ONLY = enum.auto()
    """The config is only to be shown."""


def needing_consent(config: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The dotted keys, with their values, that would run others' code or read the environment."""
    return [
        (key, value) for key, value in leaves(config, "") if not _is_harmless(key, value, config)
    ]


def _is_harmless(key: str, value: Any, config: Mapping[str, Any]) -> bool:
    section, *below = key.split(".")
    if _PERMISSION.search(key) or key == "benchmarks.include_path":  # Its files may name code.
        return not value
    if key.endswith("_target_"):
        if below != ["_target_"]:
            return _is_public(value, _OF_PARTS)
        return value is None or _is_public(value, [_MODULE_OF.get(section)], section == "optim")
    if not isinstance(value, str):
        return True
    if secrets.REFERENCE.search(value):
        return False
    if key.startswith("model.options.") and not re.fullmatch(r"[\w-]*", value):
        return False  # transformers takes a repository there, and runs its attention kernel.
    is_text = any(f"{key}.".startswith(f"{place}.") for place in _ONLY_TEXT)
    if is_text and not any(_parts_around(key, config)):
        return True
    may_be_imported = _ALWAYS_IMPORTED.fullmatch(key) or (
        "." in value and re.match(r"\s*[^\W\d]", value)
    )
    return not may_be_imported or _is_public(value, _OF_PARTS, section == "optim")


def _parts_around(key: str, config: Mapping[str, Any]) -> Iterator[str]:
    """The `_target_`s inside a section that are given this key. A part imports what it is named."""
    section = key.partition(".")[0]
    for other, _ in leaves(config.get(section), section):
        place = other.removesuffix("_target_")
        if other.endswith("._target_") and place != f"{section}." and key.startswith(place):
            yield other


def _is_public(path: object, modules: Any, or_optimizer: bool = False) -> bool:
    """Whether it is a name that one of these modules of ours offers.

    A prefix proves nothing: `sparsetrain.run.os.system` has ours.
    """
    module, _, name = str(path).rpartition(".")
    if or_optimizer and module == "torch.optim":
        return name[:1].isupper() and name.isidentifier()
    if module not in [f"sparsetrain.{allowed}" for allowed in modules]:
        return False
    # `__all__` leaves out `methods.str`, so that a star import does not replace Python's own.
    return name in importlib.import_module(module).__all__ or path == "sparsetrain.methods.str"
