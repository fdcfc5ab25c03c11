"""Giving a shrunk model of transformers a config from which `from_pretrained` can rebuild it.

Families name their sizes differently, so changes to the config are guessed from the shapes. A guess
counts only if the stock model that it builds, on the meta device, has the shrunk model's shapes.
"""

import copy
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NoReturn

import torch
from torch import nn

from sparsetrain.errors import UsageError, described
from sparsetrain.models.hf_tensors import is_of_transformers
from sparsetrain.sparsity.structure.resizing import replace_tensors
from sparsetrain.sparsity.structure.size_attributes import sizes_of

_WIDTH_KEY = re.compile(
    r"inner|intermediate|ffn|mlp|d_ff|dff|hidden_dims?$|hidden_sizes|embedding_size|channels"
    r"|conv_dim|expan(d|sion)|multiplier|coefficient"
)
_QUERY_HEADS_KEY = re.compile(r"(n|num|encoder|decoder)_(attention_)?heads?")
_KEY_HEADS_KEY = re.compile(r"(n|num)_(key_value|kv)_heads?")
_BIAS_KEY = re.compile(r"bias$")
_MOST_BUILDS = 60

_Changes = dict[tuple[str, str], Any]
"""New values, by the name of a part of the config and a key in it. The whole is named ""."""
_Faults = dict[tuple[str, int], tuple[int, int]]
"""A stock model's size and the wanted one, by tensor and axis. A missing tensor has the size 0."""


@dataclass(frozen=True)
class _Refusal:
    """Takes the place of `save_pretrained` on a model that `from_pretrained` could not load."""

    reason: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"from_pretrained could not load this shrunk model: {self.reason} Save it with "
            "sparsetrain.deploy.save_shrunk, and load it with sparsetrain.deploy.load_shrunk."
        )


def update_configs(model: nn.Module) -> None:
    """Mend the config of each model of transformers in `model`, or make it refuse to be saved."""
    if not is_of_transformers(model):
        for child in model.children():
            update_configs(child)
        return
    inner = [module for module in model.modules() if is_of_transformers(module)]
    for module in inner:
        if isinstance(vars(module).get("save_pretrained"), _Refusal):
            del module.save_pretrained
    if (reason := _describe(model)) is not None:
        for module in inner:
            vars(module)["save_pretrained"] = _Refusal(reason)


def why_undescribed(model: nn.Module) -> str | None:
    """Say why no stock config describes a shrunk model, or return None if its config does."""
    refusal = vars(model).get("save_pretrained")
    return refusal.reason if isinstance(refusal, _Refusal) else None


def _describe(model: Any) -> str | None:
    """Change the model's config to one that builds its shapes, or say why none was found."""
    kind = type(model.config).__name__
    try:
        first = best = _built(model, {})
    except Exception as error:  # The model's class may be the user's own.
        return f"its class cannot be built from a {kind} alone ({described(error)})."
    changes: _Changes = {}
    faults, tried, objection = _faults(first, model), [changes], ""
    while faults:
        for guess in _guesses(model, best, faults):
            if changes | guess in tried or len(tried) > _MOST_BUILDS:
                continue
            tried.append(changes | guess)
            try:
                stock = _built(model, changes | guess)
            except Exception as error:  # Configs and modules raise many kinds for a bad size.
                objection = (
                    objection or f" transformers says: {described(error.__cause__ or error)}"
                )
                continue
            if len(left := _faults(stock, model)) < len(faults):
                best, faults, changes, objection = stock, left, changes | guess, ""
                break
        else:
            name, _ = next(iter(faults))
            return f"no {kind} gives the size of its {name}.{objection}"
    return _adopt(model, first, best)


def _parts(config: Any) -> dict[str, Any]:
    parts = {name: getattr(config, name, None) for name in getattr(config, "sub_configs", ())}
    return {"": config} | {name: part for name, part in parts.items() if part is not None}


def _built(model: Any, changes: _Changes) -> Any:
    config = copy.deepcopy(model.config)
    for (part, key), value in changes.items():
        setattr(_parts(config)[part], key, value)
    # This is how `from_pretrained` gets its config, so the same checks and defaults apply.
    config = type(config).from_dict(config.to_dict())
    with torch.device("meta"):
        return type(model)(config)


def _faults(stock: nn.Module, model: nn.Module) -> _Faults:
    theirs, ours = ({k: t.shape for k, t in m.state_dict().items()} for m in (stock, model))
    return {
        (name, axis): sizes
        for name in theirs | ours
        if name in ours or not name.endswith(".bias")  # A bias can be added, as zeros.
        for axis, sizes in enumerate(
            itertools.zip_longest(theirs.get(name, ()), ours.get(name, ()), fillvalue=0)
        )
        if sizes[0] != sizes[1]
    }


def _guesses(model: Any, stock: Any, faults: _Faults) -> Iterator[_Changes]:
    """Yield changes to the stock model's config that may mend some of its faults."""
    by_layer: dict[tuple[str, int], list[tuple[int, int]]] = {}
    for (name, axis), sizes in faults.items():
        by_layer.setdefault((re.sub(r"\d+", "", name), axis), []).append(sizes)
    pairs = list(dict.fromkeys(sizes for sizes in faults.values() if all(sizes)))
    theirs, ours = sizes_of(stock), sizes_of(model)
    # Fused projections do not show how many of their rows are keys, but their attributes do.
    pairs += {
        (value, ours[name][key]): None
        for name in theirs.keys() & ours.keys()
        for key, value in theirs[name].items()
        if _KEY_HEADS_KEY.fullmatch(key) and ours[name].get(key, value) != value
    }
    is_uneven = any(len(set(sizes)) > len(dict(sizes)) for sizes in by_layer.values())
    for part, config in _parts(stock.config).items():
        options = {key: value for key, value in vars(config).items() if key[0] != "_"}
        singles: list[dict[str, Any]] = []
        for key, value in options.items():
            if value is False and _BIAS_KEY.search(key) and any(not n for n, _ in faults.values()):
                singles.append({key: True})
            elif _WIDTH_KEY.search(key) and isinstance(value, list | tuple):
                singles += [{key: each} for each in _new_lists(value, by_layer, pairs)]
            elif _WIDTH_KEY.search(key) and not is_uneven:
                singles += [{key: each} for each in _new_values(value, pairs)]
        # Widths that depend on each other, as a stem's and the first stage's do, change together.
        together = {key: value for single in reversed(singles) for key, value in single.items()}
        heads = [] if is_uneven else _head_guesses(config, options, pairs)
        for guess in (*singles, *heads, together):
            yield {(part, key): value for key, value in guess.items()}


def _new_values(value: Any, pairs: list[tuple[int, int]]) -> list[Any]:
    """The values that a size may have become. None stands for a size that is derived."""
    if value is None:
        return [new for _, new in pairs]
    if type(value) is float:
        return [value * new / old for old, new in pairs]
    if type(value) is not int or value < 1:
        return []
    # A tensor's size is a multiple of the config's, if it holds several projections or heads.
    nearest_first = sorted(pairs, key=lambda pair: pair[0] != value)
    scaled = (Fraction(value * new, old) for old, new in nearest_first if old % value == 0)
    return list(dict.fromkeys(int(each) for each in scaled if each.denominator == 1))


def _new_lists(
    values: Any, by_layer: Mapping[Any, list[tuple[int, int]]], pairs: list[tuple[int, int]]
) -> Iterator[list[Any]]:
    """Guess a list with one size for each block, or with one for each stage."""
    for sizes in by_layer.values():
        if [old for old, _ in sizes] == list(values):
            yield [new for _, new in sizes]
    if all(type(value) is int for value in values):
        yield [next(iter(_new_values(value, pairs)), value) for value in values]


def _head_guesses(
    config: Any, options: Mapping[str, Any], pairs: list[tuple[int, int]]
) -> Iterator[dict[str, Any]]:
    counts = {key: value for key, value in options.items() if type(value) is int and value > 0}
    for key, heads in counts.items():
        if not _QUERY_HEADS_KEY.fullmatch(key):
            continue
        guess = {}
        # Where the head size is derived from the width, some families let the config state it.
        if options.get("head_dim") is None and type(getattr(config, "hidden_size", None)) is int:
            guess["head_dim"] = config.hidden_size // heads
        for fewer in (*_new_values(heads, pairs), heads):
            guess[key] = fewer
            if (shared := next(filter(_KEY_HEADS_KEY.fullmatch, counts), None)) is None:
                yield dict(guess)
                continue
            for count in (*_new_values(counts[shared], pairs), counts[shared]):
                if fewer % count == 0:
                    yield guess | {shared: count}


def _adopt(model: nn.Module, first: Any, stock: Any) -> str | None:
    """Give the model what the new config has changed in the stock one, or say why it cannot be."""
    originals, own = dict(first.named_modules()), dict(model.named_modules())
    modules = [
        (name, own[name], originals[name], module)
        for name, module in stock.named_modules()
        if name in own and name in originals
    ]
    for name, ours, old, new in modules:
        # GPT-2 can scale its attention by the block's place, which changes if blocks are dropped.
        for key in {*_changed(old, new), "scaling"} & vars(new).keys():
            if type(value := vars(new)[key]) is float and getattr(ours, key, value) != value:
                return f"a config with its sizes would also change {name}.{key}."
    for _, ours, old, new in modules:
        vars(ours).update(_changed(old, new))
        if vars(new).get("config") is stock.config and vars(model).get("config") is not None:
            ours.config = model.config  # Resizing gives some modules a config of their own.
        if "config" in vars(ours) and hasattr(vars(new).get("config"), "to_dict"):
            for part, config in _parts(ours.config).items():
                vars(config).update(_changed(_parts(old.config)[part], _parts(new.config)[part]))
    lacking = stock.state_dict().keys() - model.state_dict().keys()
    like = {name: model.get_parameter(f"{name.removesuffix('bias')}weight") for name in lacking}
    zeros = ((k, weight.new_zeros(stock.get_parameter(k).shape)) for k, weight in like.items())
    replace_tensors(model, zeros)
    return None


def _changed(old: Any, new: Any) -> dict[str, Any]:
    """The numbers, and the lists of numbers, in which an object differs from another."""

    def is_plain(value: Any) -> bool:
        items = value if isinstance(value, list | tuple) else [value]
        return all(isinstance(item, int | float) for item in items)

    return {k: v for k, v in vars(new).items() if is_plain(v) and v != vars(old).get(k)}
