"""Limits on a YAML document, checked on the parser's events before anything is built from them."""

from contextlib import suppress
from typing import Any

import yaml

from sparsetrain.errors import UsageError

DEEPEST_NESTING = 32
MOST_VALUES = 50_000
# libyaml, where PyYAML has it, reads a thousand configs several times as fast.
_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load(text: str, name: object) -> Any:
    check_limits(text, name)
    return yaml.load(text, _loader_for(text))


def check_limits(text: str, name: object) -> None:
    """An alias counts as all that it stands for. Bad syntax is left for the reader to report."""
    values = 0
    # For each anchor, the number of values under it and their depth.
    anchored: dict[str | None, tuple[int, int]] = {}
    # For each open list or mapping, its anchor, the count at its start and the depth below it.
    opened: list[tuple[str | None, int, int]] = []
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, _loader_for(text)):
            depth = 0
            if isinstance(event, yaml.AliasEvent):
                if any(anchor == event.anchor for anchor, _, _ in opened):
                    raise UsageError(f"In {name}, the alias *{event.anchor} contains itself.")
                count, depth = anchored.get(event.anchor, (1, 0))
                values += count
            elif isinstance(event, yaml.CollectionStartEvent):
                opened.append((event.anchor, values, 0))
                values += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before, below = opened.pop()
                depth = below + 1
                anchored[anchor] = values - before, depth
            elif isinstance(event, yaml.ScalarEvent):
                values += 1
            if opened:
                anchor, before, below = opened[-1]
                opened[-1] = anchor, before, max(below, depth)
            if len(opened) + depth > DEEPEST_NESTING:
                raise UsageError(f"{name} is nested over the limit of {DEEPEST_NESTING} levels.")
            if values > MOST_VALUES:
                raise UsageError(
                    f"{name} is over the limit of {MOST_VALUES:,} values, with aliases expanded."
                )


def _loader_for(text: str) -> Any:
    # A path that is not UTF-8 is saved with escapes from \uDC80 on, which libyaml refuses.
    return yaml.SafeLoader if "\\uDC" in text else _FAST_LOADER
