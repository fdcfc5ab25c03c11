"""Keeping attributes such as `out_channels` and `num_heads` true when tensors change their size.

Those of PyTorch's layers follow from the tensors. Those of other modules are known by their names,
and change only if their value was a size that has changed. A forward pass may hold a size in a way
that is not known here, so whoever resizes a model must also try it.
"""

import copy
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import nn

from sparsetrain.base.torch_internals.attention import NarrowAttention
from sparsetrain.base.torch_internals.modules import own_buffers, own_parameters
from sparsetrain.sparsity.layers.weight_kinds import stock_class_of
from sparsetrain.sparsity.structure.depth import KEPT_BLOCKS

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)

_CHANNELS = r"(channels?|chs?|chans|features|planes|filters)"
_INPUT_WIDTH = re.compile(rf"(in|input)_?({_CHANNELS}|dim)")
_OUTPUT_WIDTH = re.compile(rf"(out|output)_?({_CHANNELS}|dim)")
#: In timm, these are the width that the classifier reads.
_LAST_WIDTH = re.compile(r"num_features|head_hidden_size|last_channel")
_WIDTH = re.compile(
    rf"(\w+_)?{_CHANNELS}|(intermediate|hidden|inner|ffn|mlp|embed|embedding)(_size|_dim|_width)?"
    r"|dim|width|d_ff|d_model|n_embd|num_parameters|split_size"
)
_HEADS = re.compile(r"(n|num)?_?(attention_|attn_|query_|q_)?heads?|h")
_KEY_HEADS = re.compile(r"(n_|num_)?(key_value|kv)_heads?")
_HEADS_FOR_EACH_KEY = re.compile(r"num_(key_value|kv)_groups|n_rep")
_WIDTH_OF_HEADS = re.compile(r"split_size|all_head_(size|dim)|(attn|attention|inner)_dim|dim_attn")
_ALL_SIZES = (
    *(_INPUT_WIDTH, _OUTPUT_WIDTH, _LAST_WIDTH, _WIDTH, re.compile(r"(num_)?groups|nx|nf")),
    *(_HEADS, _KEY_HEADS, _HEADS_FOR_EACH_KEY, _WIDTH_OF_HEADS),
)
_LISTS_OF_SIZES = ("normalized_shape", KEPT_BLOCKS)

_AFFIXES = r"(to_|w_?|linear_|proj_)?({})(_?proj|_lin|_linear|_attn|_layer)?"
_QUERY_LAYER = re.compile(_AFFIXES.format("q|query|queries"), re.IGNORECASE)
_KEY_LAYER = re.compile(_AFFIXES.format("k|key|keys|kv|key_value"), re.IGNORECASE)
_FUSED_LAYER = re.compile(_AFFIXES.format("qkv|query_key_value|c_attn|in_proj"), re.IGNORECASE)
_ATTENTION_CLASS = re.compile(r"Attention|Attn|MHS?A|MSA")

Sizes = dict[str, dict[str, Any]]
"""The size attributes of each module, by the module's name."""


@dataclass(frozen=True)
class _Change:
    old: int
    new: int

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.new, self.old or 1)


@dataclass(frozen=True)
class _Layer:
    name: str
    inputs: _Change
    outputs: _Change


@contextmanager
def mending_sizes(model: nn.Module, groups: Mapping[nn.Module, int]) -> Iterator[None]:
    """After the block, set the size attributes to suit the tensors that were replaced in it."""
    shapes = {module: _shapes(module) for module in model.modules()}
    widths = {module: _widths(module) for module in shapes}
    yield
    changed = {module for module, old in shapes.items() if old != _shapes(module)}
    for module in changed:
        if module in groups:
            vars(module)["groups"] = groups[module]
        _mend_layer(module, shapes[module])
    for module in shapes:
        if widths[module] is not None or changed.isdisjoint(module.modules()):
            continue
        layers = [
            _Layer(name, *map(_Change, old, new))
            for name, inner in module.named_modules()
            if (old := widths[inner]) and (new := _widths(inner))
        ]
        if not _mend_attention(module, layers):
            _mend_container(module, layers)
        if isinstance(module, nn.TransformerEncoder) and any(
            isinstance(inner, NarrowAttention) for inner in module.modules()
        ):
            module.use_nested_tensor = False  # Only the fused kernel takes nested tensors.


def sizes_of(model: nn.Module) -> Sizes:
    """Read the attributes that resizing may change, in a form that JSON can hold."""
    sizes = {
        name: _numbers(module, *_ALL_SIZES)
        | {key: list(vars(module)[key]) for key in _LISTS_OF_SIZES if _is_list(module, key)}
        for name, module in model.named_modules()
    }
    return {name: own for name, own in sizes.items() if own}


def restore_sizes(model: nn.Module, sizes: Sizes) -> None:
    """Set the model's size attributes to what `sizes_of` read. Other entries are ignored."""
    for name, own in sizes_of(model).items():
        attributes = vars(model.get_submodule(name))
        for key in own.keys() & sizes.get(name, {}).keys():
            attributes[key] = type(attributes[key])(sizes[name][key])


def _is_list(module: nn.Module, key: str) -> bool:
    return isinstance(vars(module).get(key), list | tuple)


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    tensors = {**own_parameters(module), **own_buffers(module)}
    return {key: tuple(tensor.shape) for key, tensor in tensors.items() if tensor is not None}


def _widths(layer: Any) -> tuple[int, int] | None:
    """The inputs and outputs that a layer's attributes state, or None if it is no layer."""
    if isinstance(layer, CONVOLUTIONS):
        return layer.in_channels, layer.out_channels
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    if isinstance(layer, nn.MultiheadAttention):
        return layer.embed_dim, layer.num_heads * layer.head_dim
    return None if stock_class_of(layer) is None else (layer.nx, layer.nf)


def _mend_layer(layer: Any, old: Mapping[str, tuple[int, ...]]) -> None:
    """Mend a module whose own tensors had the shapes `old`."""
    new = _shapes(layer)
    if isinstance(layer, nn.MultiheadAttention):
        rows = new["in_proj_weight"][0] // 3 if "in_proj_weight" in new else new["q_proj_weight"][0]
        layer.num_heads = rows // layer.head_dim
        if rows != layer.embed_dim and type(layer) is nn.MultiheadAttention:
            NarrowAttention.adopt(layer)
    elif _widths(layer) is not None and "weight" in new:
        first, second = new["weight"][:2]
        if isinstance(layer, _TRANSPOSED):
            layer.in_channels, layer.out_channels = first, second * layer.groups
        elif isinstance(layer, CONVOLUTIONS):
            layer.out_channels, layer.in_channels = first, second * layer.groups
        elif isinstance(layer, nn.Linear):
            layer.out_features, layer.in_features = first, second
        else:
            layer.nx, layer.nf = first, second
    else:
        changes = [_Change(*pair) for key in old for pair in zip(old[key], new[key], strict=True)]
        if isinstance(layer, nn.GroupNorm):  # It can lose only whole groups.
            layer.num_groups = layer.num_groups * new["weight"][0] // layer.num_channels
        if "weight" in old and vars(layer).get("normalized_shape") == old["weight"]:
            layer.normalized_shape = new["weight"]
        for key, value in _numbers(layer, _WIDTH).items():
            _set_if_agreed(layer, key, (change.new for change in changes if change.old == value))


def _mend_container(module: nn.Module, layers: list[_Layer]) -> None:
    sides = [side for layer in layers for side in (layer.inputs, layer.outputs)]
    rules = (
        (_INPUT_WIDTH, [layer.inputs for layer in layers], slice(1)),
        (_OUTPUT_WIDTH, [layer.outputs for layer in layers], slice(-1, None)),
        (_LAST_WIDTH, sides, slice(-1, None)),
        (_WIDTH, sides, slice(None)),
    )
    for key, value in _numbers(module, *(pattern for pattern, _, _ in rules)).items():
        changes, deciding = next(rule[1:] for rule in rules if rule[0].fullmatch(key))
        _set_if_agreed(module, key, [c.new for c in changes if c.old == value][deciding])


def _mend_attention(module: Any, layers: list[_Layer]) -> bool:
    """Mend a module that counts heads. Returns whether it is one, and has lost some."""
    heads, key_heads = _numbers(module, _HEADS), _numbers(module, _KEY_HEADS)
    sharing = _numbers(module, _HEADS_FOR_EACH_KEY)
    if not (heads or key_heads or sharing or _numbers(module, _WIDTH_OF_HEADS)):
        return False
    shared_by = next(iter(sharing.values()), 1)
    if heads and key_heads:
        shared_by = max(heads.values()) // max(*key_heads.values(), 1)
    found = _queries_and_keys(module, layers, shared_by)
    if found is None or found[0].ratio == found[1].ratio == 1:
        return False
    queries, keys = found
    ratios = dict.fromkeys(heads, queries.ratio) | dict.fromkeys(key_heads, keys.ratio)
    ratios |= dict.fromkeys(sharing, queries.ratio / keys.ratio)
    used = _names_in_forward(module)
    for key, value in _numbers(module, _WIDTH_OF_HEADS, _WIDTH).items():
        # A name such as `embed_dim` may mean the width of the residual stream, which stays. If
        # attention's forward pass reads it, that is to split or to merge the heads.
        if value == queries.old and (_WIDTH_OF_HEADS.fullmatch(key) or key in used):
            ratios[key] = queries.ratio
    _scale(module, ratios)
    in_config = {"num_attention_heads": queries.ratio, "num_key_value_heads": keys.ratio}
    in_config = {key: ratio for key, ratio in in_config.items() if key in used - set(vars(module))}
    if in_config and "config" in used:
        # Phi-3 reads its heads from the config, which it shares with blocks that may keep others.
        module.config = copy.copy(module.config)
        _scale(module.config, in_config)
    return True


def _queries_and_keys(
    module: nn.Module, layers: list[_Layer], shared_by: int
) -> tuple[_Change, _Change] | None:
    """How the widths of all query heads and of all key heads changed, if the layers agree on it."""

    def outputs(pattern: re.Pattern[str]) -> set[_Change]:
        return {x.outputs for x in layers if pattern.fullmatch(x.name.rpartition(".")[2])}

    queries, fused = outputs(_QUERY_LAYER), outputs(_FUSED_LAYER)
    if not queries and len(fused) == 1:
        (rows,) = fused
        old = rows.old * shared_by // (shared_by + 2)
        read = [x.inputs for x in layers if x.inputs.old == old and x.inputs.ratio != 1]
        query = read[-1] if shared_by > 1 and read else _Change(old, int(old * rows.ratio))
        return query, _Change((rows.old - query.old) // 2, (rows.new - query.new) // 2)
    if not queries and not fused:
        stock = [x for x in layers if isinstance(module.get_submodule(x.name), NarrowAttention)]
        is_attention = _ATTENTION_CLASS.search(type(module).__name__)
        queries = {layer.outputs for layer in stock or (layers[:1] if is_attention else [])}
    keys = outputs(_KEY_LAYER) or queries
    return (next(iter(queries)), next(iter(keys))) if len(queries) == len(keys) == 1 else None


def _numbers(module: nn.Module, *patterns: re.Pattern[str]) -> dict[str, int]:
    return {
        key: value
        for key, value in vars(module).items()
        if type(value) is int and any(pattern.fullmatch(key) for pattern in patterns)
    }


def _names_in_forward(module: nn.Module) -> set[str]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return set() if code is None else set(code.co_names)


def _set_if_agreed(module: nn.Module, key: str, values: Iterable[int]) -> None:
    if len(distinct := set(values)) == 1:
        setattr(module, key, distinct.pop())


def _scale(holder: Any, ratios: Mapping[str, Fraction]) -> None:
    for key, ratio in ratios.items():
        if (value := getattr(holder, key) * ratio).denominator == 1:
            setattr(holder, key, int(value))
