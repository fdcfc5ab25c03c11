"""Limits on a config, far above what real runs need, so that a slip is refused at once."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sparsetrain.base.bounded_yaml import DEEPEST_NESTING, MOST_VALUES
from sparsetrain.errors import UsageError

#: Arithmetic on a larger number would overflow float32.
LARGEST_NUMBER = 1e30
LARGEST = {
    "lottery.rounds": 1_000,
    "instability.points": 10_000,
    "model.depth": 2_000,
    "model.layers": 2_000,
    "model.width": 10_000,
    "model.features": 100_000,
    "data.length": 10**7,
    "model.widen": 10_000,
    "method.iterations": 100_000,
    "schedule.gamma": 1_000,
    "data.size": 16_384,
    "data.workers": 1_024,
    "threads": 1_024,
    "rank_timeout": 1_000_000,
    "train.batch_size": 10**9,
    "train.eval_batch_size": 10**9,
    "train.bn_batches": 10**6,
    "train.epochs": 10**9,
    "train.steps": 10**12,
    "wandb.timeout": 10**6,
}
_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.\[\]]+)\s*\}")


def check_numbers(config: Mapping[str, Any]) -> None:
    """A user's own target gives its own meaning to a key such as `width`, and so has no limits."""
    for key, value in leaves(config, ""):
        section = config.get(key.partition(".")[0])
        target = section.get("_target_") if isinstance(section, Mapping) else None
        if key == "seed" or not str(target or "sparsetrain.").startswith("sparsetrain."):
            continue
        limit = LARGEST.get(key, LARGEST_NUMBER)
        value = from_text(value) if key in LARGEST else value
        # Infinity has a meaning for some keys, and the others refuse it themselves.
        if isinstance(value, int | float) and limit < abs(value) < math.inf:
            shown = f"{limit:,}" if key in LARGEST else f"{limit:g}"
            raise UsageError(f"{key}={value} is over the limit of {shown}.")


def from_text(value: object) -> object:
    """The number or truth value that a text spells, since `${oc.env:…}` always gives text."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,40}", value):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return float(value)
    return {"true": True, "false": False}.get(value, value) if isinstance(value, str) else value


def check_nesting(override: str) -> None:
    depth = 0
    for bracket in re.findall(r"[\[\]{}()]", override):
        depth += 1 if bracket in "[{(" else -1
        if depth > DEEPEST_NESTING:
            key = override.partition("=")[0][:80]
            raise UsageError(f"{key} is nested over the limit of {DEEPEST_NESTING} levels.")


def check_interpolations(unresolved: Mapping[str, Any]) -> None:
    """Refuse `${…}` references that multiply, as YAML's aliases can."""
    values = dict(leaves(unresolved, ""))
    sizes: dict[str, int] = {}

    def size(key: str) -> int:
        if key not in sizes:
            sizes[key] = 1  # A cycle ends here, and OmegaConf reports it.
            below = [key] if key in values else [k for k in values if k.startswith(f"{key}.")]
            sizes[key] = sum(1 + sum(map(size, _references(k, values[k]))) for k in below)
        return sizes[key]

    for key in values:
        if size(key) > MOST_VALUES:
            raise UsageError(
                f"{key} is over the limit of {MOST_VALUES:,} values, with its ${{…}} expanded."
            )


def _references(key: str, value: object) -> Iterator[str]:
    """The dotted keys that a value refers to. Each leading dot goes one level up from `key`."""
    for dots, path in _REFERENCE.findall(value) if isinstance(value, str) else ():
        above = key.split(".")[: -len(dots)] if dots else []
        yield ".".join([*above, *re.findall(r"\w+", path)])


def leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Each value in nested mappings and lists, with its dotted key."""
    if isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
