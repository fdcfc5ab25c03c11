"""From a sweep file and a command line to the overrides of each job."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override
from hydra.errors import HydraException, OverrideParseException

from sparsetrain.config.composing import Composer, quoted, refuse_expanded_braces
from sparsetrain.config.group_files import groups, key_of
from sparsetrain.config.hydra_errors import explained_grammar
from sparsetrain.config.saved_configs import is_saved_config
from sparsetrain.errors import UsageError, suggest
from sparsetrain.sweeps import random_search
from sparsetrain.sweeps.random_search import Search

MOST_JOBS = 10_000
_FILE_KEYS = ("params", "cases", "paper")
_HYDRAS_NAMES = {"hydra/launcher": "launcher", "hydra.launcher.": "launcher."}


@dataclass(frozen=True)
class Grid:
    name: str | None
    """The name of the sweep file, if there is one."""
    jobs: list[list[str]]
    launcher: list[str]
    """The overrides that choose and set up the launcher."""


@dataclass(frozen=True)
class _Case:
    overrides: list[Override]
    intervals: list[Override]
    search: Search

    def size(self) -> float:
        axes = [override for override in self.overrides if override.is_sweep_override()]
        lengths = [_axis_length(axis) for axis in axes if not axis.is_interval_sweep()]
        if 0 in lengths:
            raise UsageError("The grid is empty: one of its axes has no values.")
        return math.prod(lengths) * self.search.count_for(self.intervals)

    def jobs(self) -> Iterator[list[str]]:
        """Sample by sample, so that a search that is cut short has tried every method alike."""
        parser = OverridesParser.create()
        for sample in range(self.search.count_for(self.intervals)):
            overrides = [
                parser.parse_override(self.search.drawn(override, sample))
                if override.is_interval_sweep()
                else override
                for override in self.overrides
            ]
            yield from BasicSweeper.split_arguments(overrides, None)[0]


def make_grid(overrides: Sequence[str], composer: Composer) -> Grid:
    refuse_expanded_braces(overrides)
    overrides = [_in_our_names(override) for override in overrides]
    names = [word.partition("=")[2] for word in overrides if key_of(word) == "sweep"]
    if len(names) > 1:
        raise UsageError("Give +sweep= only once.")
    name = names[0].removesuffix(".yaml") if names else None
    saved = list(filter(is_saved_config, overrides))
    typed = [word for word in overrides if key_of(word) != "sweep" and word not in saved]
    params, cases = _read_cases(name, composer) if name is not None else ([], [[]])
    lines = [_replacing(_replacing(params, case), typed) for case in cases]
    launchers = [_in_section(line, "launcher") for line in lines]
    if any(keys != launchers[0] for keys in launchers):
        raise UsageError("A sweep has one launcher. Move its keys from cases to params.")
    try:
        jobs = _jobs_of(lines, composer)
    except OverrideParseException as error:
        raise UsageError(explained_grammar(error)) from None
    except HydraException as error:
        raise UsageError(str(error)) from None
    if saved:  # It has made the choices of groups, so all jobs have the same keys.
        return Grid(name, [[*saved, *job] for job in jobs], launchers[0])
    return Grid(name, _without_foreign_keys(jobs, composer), launchers[0])


def read_sweep_file(name: str, composer: Composer) -> dict[str, Any]:
    """Read a sweep file with its values as text for Hydra. YAML would take `2:4` for 124."""
    try:
        content = yaml.load(composer.text_of("sweep", name), _TextLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"sweep/{name}.yaml is not valid: {error}") from None
    if not isinstance(content, dict):
        raise UsageError(f"sweep/{name}.yaml needs a mapping with params, or cases, or both.")
    if unknown := [key for key in content if key not in _FILE_KEYS]:
        advice = suggest(unknown[0], _FILE_KEYS)
        raise UsageError(f"sweep/{name}.yaml has the key {unknown[0]!r}. {advice}")
    return content


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]!r} is given twice, and only one would count.")
        return super().construct_mapping(node, deep)


def _read_cases(name: str, composer: Composer) -> tuple[list[str], list[list[str]]]:
    content = read_sweep_file(name, composer)
    cases = content.get("cases", [{}])
    if not isinstance(cases, list) or not cases:
        raise UsageError(f"In sweep/{name}.yaml, cases must be a list of mappings.")
    params, *others = (_overrides(part, name) for part in (content.get("params", {}), *cases))
    return params, others


def _overrides(mapping: object, name: str) -> list[str]:
    if not isinstance(mapping, dict):
        raise UsageError(f"In sweep/{name}.yaml, params and each case must map keys to values.")
    for key, value in mapping.items():
        if not isinstance(value, str) or not value:
            raise UsageError(
                f"In sweep/{name}.yaml, write {key} as on the command line: a dotted key, with "
                "a,b,c for an axis, or with '[a,b]' in quotes for one value that is a list."
            )
    return [_in_our_names(f"{key}={value}") for key, value in mapping.items()]


def _in_our_names(override: str) -> str:
    for theirs, ours in _HYDRAS_NAMES.items():
        if override.lstrip("+").startswith(theirs):
            return override.replace(theirs, ours, 1)
    return override


def _in_section(line: list[str], *sections: str) -> list[str]:
    return [override for override in line if key_of(override).partition(".")[0] in sections]


def _jobs_of(lines: list[list[str]], composer: Composer) -> list[list[str]]:
    """Every combination of each line's axes, for each sample of its intervals."""
    cases = []
    for line in lines:
        of_the_sweep = _in_section(line, "launcher", random_search.SECTION)
        overrides = _parsed([word for word in line if word not in of_the_sweep], composer)
        search = Search.from_overrides(_in_section(line, random_search.SECTION))
        intervals = [override for override in overrides if override.is_interval_sweep()]
        cases.append(_Case(overrides, intervals, search))
    is_set = any(_in_section(line, random_search.SECTION) for line in lines)
    if is_set and not any(case.intervals for case in cases):
        raise UsageError(
            "The search keys do nothing without an interval, such as "
            "'optim.lr=tag(log,interval(0.01,0.5))'."
        )
    if sum(case.size() for case in cases) > MOST_JOBS:
        raise UsageError(f"That is more than the limit of {MOST_JOBS:,} jobs.")
    return [job for case in cases for job in case.jobs()]


def _replacing(earlier: list[str], later: list[str]) -> list[str]:
    """A later override takes the place, in the order of axes, of an earlier one of its key."""
    keys = [key_of(override) for override in earlier]
    new = {key_of(override): override for override in later}
    replaced = [new.get(key, override) for key, override in zip(keys, earlier, strict=True)]
    return replaced + [override for override in later if key_of(override) not in keys]


def _parsed(line: list[str], composer: Composer) -> list[Override]:
    composer.check_choices([word for word in line if "=" not in word])
    parser, overrides = OverridesParser.create(), []
    for text in line:
        override = parser.parse_overrides([quoted(text)])[0]
        if isinstance(pattern := override.value(), Glob):
            if not (options := pattern.filter(composer.options(key_of(text)))):
                raise UsageError(f"{text} matches nothing.")
            override = parser.parse_override(f"{text.partition('=')[0]}={','.join(options)}")
        overrides.append(override)
    return overrides


def _axis_length(axis: Override) -> float:
    """A range is measured and not walked, since Hydra lists a shuffled one in full."""
    values: Any = axis.value()
    if isinstance(values, ChoiceSweep):
        return len(values.list)
    if values.step == 0:
        raise UsageError(f"{axis.input_line} has a step of 0, so it never ends.")
    try:
        return max(math.ceil(float((values.stop - values.start) / values.step)), 0)
    except (OverflowError, ValueError):  # An end that is infinite, or no number.
        return math.inf


def _without_foreign_keys(jobs: list[list[str]], composer: Composer) -> list[list[str]]:
    """Drop a key from the jobs that lack it, if another has it. If none has, it is a mistake."""
    group_names = groups().keys()
    choices = [tuple(word for word in job if key_of(word) in group_names) for job in jobs]
    known = {chosen: composer.keys(chosen) for chosen in dict.fromkeys(choices)}
    somewhere = set().union(*known.values())
    return [
        [o for o in job if o[0] == "+" or key_of(o) in known[own] or key_of(o) not in somewhere]
        for job, own in zip(jobs, choices, strict=True)
    ]
