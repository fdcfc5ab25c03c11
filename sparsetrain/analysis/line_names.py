"""What a paper's table and figures call each line, and the order in which the lines come."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from sparsetrain.analysis.groups import Group, line_parts
from sparsetrain.cli.table_formats import as_text
from sparsetrain.errors import UsageError, suggest
from sparsetrain.records.settings import PATTERN

#: The methods as their papers spell them.
USUAL_NAMES = {
    "acdc": "AC/DC",
    "dense": "Dense",
    "dpf": "DPF",
    "edge_popup": "Edge-popup",
    "fixed": "Fixed",
    "flap": "FLAP",
    "gmp": "GMP",
    "granet": "GraNet",
    "grasp": "GraSP",
    "lamp": "LAMP",
    "magnitude": "Magnitude",
    "maskllm": "MaskLLM",
    "mest": "MEST",
    "movement": "Movement",
    "obd": "OBD",
    "random": "Random",
    "ria": "RIA",
    "rigl": "RigL",
    "set": "SET",
    "shortgpt": "ShortGPT",
    "slimming": "Slimming",
    "small_dense": "Small dense",
    "snfs": "SNFS",
    "snip": "SNIP",
    "sparsegpt": "SparseGPT",
    "srigl": "SRigL",
    "srste": "SR-STE",
    "sste": "S-STE",
    "static": "Static",
    "str": "STR",
    "synflow": "SynFlow",
    "topkast": "Top-KAST",
    "variational_dropout": "Variational dropout",
    "wanda": "Wanda",
}


def named(groups: Sequence[Group], names: Mapping[str, str], order: Sequence[str]) -> list[Group]:
    """The groups with the names of their lines, and with the lines in `order` first.

    Both go by a line's whole name, such as `rigl, method.budget=erk`, or by one part of it.
    """
    parts = line_parts(groups)
    shown = {group: display_name(own, names) for group, own in parts.items()}
    aliases = {group: [*_aliases(own), shown[group]] for group, own in parts.items()}
    check_names(names, (alias for own in parts.values() for alias in _aliases(own)))
    check_names(order, (alias for own in aliases.values() for alias in own))
    first: dict[str, list[str]] = {}
    for group, own in parts.items():
        if (other := first.setdefault(shown[group], own)) != own:
            raise UsageError(
                f"{', '.join(other)!r} and {', '.join(own)!r} would both be called "
                f"{shown[group]!r}. Give each line a name of its own."
            )

    def place(group: Group) -> list[bool]:
        return [name not in aliases.get(group, ()) for name in order]

    return [replace(group, line=shown.get(group)) for group in sorted(groups, key=place)]


def check_names(names: Collection[str], known: Iterable[str]) -> None:
    choices = dict.fromkeys(known)
    if unknown := [name for name in names if name not in choices]:
        raise UsageError(f"No line is called {unknown[0]!r}. {suggest(unknown[0], choices)}")


def usual_name(part: str) -> str:
    """A method as its paper spells it, and a pattern without its key."""
    return USUAL_NAMES.get(part, part.removeprefix(f"{PATTERN}="))


def _aliases(parts: Sequence[str]) -> list[str]:
    usual = [usual_name(part) for part in parts]
    return [*parts, ", ".join(parts), *usual, ", ".join(usual)]


def display_name(parts: Sequence[str], names: Mapping[str, str]) -> str:
    usual = [usual_name(part) for part in parts]
    for whole in (", ".join(parts), ", ".join(usual)):
        if names.get(whole):
            return as_text(names[whole])
    renamed = [names.get(a, names.get(b, b)) for a, b in zip(parts, usual, strict=True)]
    return as_text(", ".join(filter(None, renamed))) or ", ".join(usual)
