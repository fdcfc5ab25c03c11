"""PEFT's layers over masked weights. A LoRA's product is masked like the weight beneath it.

The layer runs on the very weight that a merge would store, so merging changes no output.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.base.precision import without_autocast
from sparsetrain.base.torch_internals.modules import (
    convolve,
    is_offloaded,
    own_modules,
    own_parameters,
)
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import Masking, masked_attributes
from sparsetrain.sparsity.layers.sharding import is_sharded, whole
from sparsetrain.sparsity.masking.recomputing import recomputed

_LORA_MODULE = "peft.tuners.lora.layer"
_LORA_CLASSES = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d", "ParamWrapper")
#: These tuners scale a weight or train a masked copy of it, and so keep its zeros by themselves.
_KEEP_ZEROS = ("peft.tuners.ia3.", "peft.tuners.ln_tuning.")
#: The attribute of a layer that names its adapters which were trained without the mask.
_DENSE = "dense_adapters"


def is_tuner_layer(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names") and hasattr(type(module), "get_base_layer")


def is_lora(module: nn.Module) -> bool:
    return type(module).__module__ == _LORA_MODULE and type(module).__name__ in _LORA_CLASSES


def _key_of(layer: nn.Module) -> str:
    return str(vars(layer).get("parameter_name", "weight"))


def _parameter_under(layer: Any) -> Tensor | None:
    return own_parameters(layer.get_base_layer()).get(_key_of(layer))


def chain_under(layer: Any) -> Any:
    """The parametrizations of the weight that a LoRA layer adapts, or None if it has no mask."""
    return masked_attributes(layer.get_base_layer()).get(_key_of(layer))


def masked_loras(model: nn.Module) -> list[Any]:
    return [part for part in model.modules() if is_lora(part) and chain_under(part) is not None]


def masked_adapters(layer: Any) -> list[str]:
    """Name the layer's adapters whose products are masked, active or not."""
    return [name for name in layer.r if name not in vars(layer).get(_DENSE, ())]


def set_dense(model: nn.Module, is_dense: bool, name: str | None = None) -> None:
    """Say whether one adapter, or every present one, was trained without the masks."""
    for layer in masked_loras(model):
        names, dense = set(layer.r) if name is None else {name}, vars(layer).pop(_DENSE, set())
        if dense := (dense | names if is_dense else dense - names):
            vars(layer)[_DENSE] = dense


def dense_adapters(model: nn.Module) -> str:
    """Name the adapters that were trained without the masks, in one string for a saved state."""
    names = {name for layer in masked_loras(model) for name in vars(layer).get(_DENSE, ())}
    return ".".join(sorted(names))  # No module's name has a dot.


def resume_adapters(model: nn.Module, dense: str | bool) -> None:
    """Take what `dense_adapters` returned when a state was saved, or True for all adapters."""
    set_dense(model, dense is True)
    for name in filter(None, dense.split(".") if isinstance(dense, str) else ()):
        set_dense(model, True, name)


@contextmanager
def combining(model: nn.Module, names: Collection[str], result: str) -> Iterator[None]:
    """Inside the block, PEFT may combine adapters into a new one, which is masked as they are.

    It sees their products without the masks, since a masked product has no low rank.
    """
    layers = masked_loras(model)
    kinds = {n in masked_adapters(layer) for layer in layers for n in names if n in layer.r}
    if len(kinds) > 1:
        raise UsageError(
            "Some of these adapters were trained under the masks and some without, so no one "
            "adapter can stand for them. Activate them together instead."
        )
    is_new = not any(result in layer.r for layer in layers)
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(vars(layer).update, get_delta_weight=layer.get_delta_weight)
            vars(layer)["get_delta_weight"] = partial(type(layer).get_delta_weight, layer)
        yield
    if is_new:
        set_dense(model, kinds == {False}, result)


def forget_adapter(layer: nn.Module, name: str) -> None:
    vars(layer).get(_DENSE, set()).discard(name)


def check_tuners(model: nn.Module, masked: Collection[Tensor]) -> None:
    """Refuse the adapters that a merge would change, if these parameters are to be masked."""
    chosen = set(masked)
    for layer in filter(is_tuner_layer, model.modules()):
        check_tuner(layer, chosen)


def check_tuner(layer: Any, to_be_masked: Collection[Tensor] = ()) -> None:
    base = layer.get_base_layer()
    keys = {
        key
        for module in base.modules()
        for key, parameter in own_parameters(module).items()
        if key in masked_attributes(module) or parameter in to_be_masked
    }
    if is_lora(layer) and _key_of(layer) not in keys:
        return
    if keys and (obstacle := _obstacle(layer, base, keys)):
        raise UsageError(
            f"{obstacle} cannot train under a mask: merged, it would not be the model that was "
            "scored. Use plain LoRA or IA3, or leave that layer out of the masks or the adapter. "
            "To train it anyway, give PEFT st.bake(model), whose zeros a merge will fill."
        )


def _obstacle(layer: Any, base: nn.Module, masked_keys: Collection[str]) -> str | None:
    kind = type(layer)
    if kind.__module__.startswith(_KEEP_ZEROS):
        return None
    if not is_lora(layer):
        tuner = kind.__module__.removeprefix("peft.tuners.").removesuffix(".layer")
        return f"The adapter {tuner}.{kind.__name__}"
    if any(layer.use_dora.values()):
        return "DoRA"
    for variant in layer.lora_variant.values():
        return f"LoRA's {type(variant).__name__}"
    if getattr(base, "groups", 1) > 1:
        return "LoRA on a grouped convolution"
    if "bias" in masked_keys and any(layer.lora_bias.values()):
        return "lora_bias=True on pruned channels"
    if (chain := chain_under(layer)) is not None and chain[0].is_tied:
        return "LoRA on a weight that is tied to another layer's"
    return None


def product(layer: Any, name: str) -> Tensor:
    """What a merge adds to the weight. If that has a mask, it is masked and in the same dtype."""
    if (chain := chain_under(layer)) is None:
        delta: Tensor = type(layer).get_delta_weight(layer, name)
        return delta
    mask = chain[0] if name in masked_adapters(layer) else None
    return _product(layer, name, mask, chain.original.dtype)


def _product(layer: Any, name: str, mask: Masking | None, dtype: torch.dtype) -> Tensor:
    factors = [part[name] for part in (layer.lora_A, layer.lora_B) if name in part]
    with _fetched([*factors, *([] if mask is None else [mask])]):
        factor = factors[0].weight if factors else layer.lora_embedding_A[name]
        with without_autocast(factor.device):
            delta: Tensor = type(layer).get_delta_weight(layer, name).to(dtype)
        if mask is None:
            return delta
        return torch.where(mask.mask if is_sharded(delta) else whole(mask.mask), delta, 0)


@contextmanager
def _fetched(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Fetch what Accelerate has offloaded. It would do so only for a call of these modules."""
    with ExitStack() as stack:
        for module in filter(is_offloaded, modules):
            if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
                hook = vars(module)["_hf_hook"]
                hook.pre_forward(module)
                stack.callback(hook.post_forward, module, None)
        yield


def _applied(layer: Any) -> list[str]:
    """Name the adapters that the layer's forward pass adds to its weight."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.r]


def forward(layer: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The forward pass of any of PEFT's layers."""
    check_tuner(layer)
    has_own_pass = is_lora(layer) and chain_under(layer) is not None and masked_adapters(layer)
    if not has_own_pass or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs, *args, **kwargs)
    if (by_example := kwargs.pop("adapter_names", None)) is None:
        return _adapted(layer, _applied(layer), inputs, *args, **kwargs)
    if len(by_example) != len(inputs) or "parameter_name" in vars(layer):
        # PEFT refuses both, in its own words.
        return type(layer).forward(layer, inputs, *args, adapter_names=by_example, **kwargs)
    order, outputs = [], []
    for name in dict.fromkeys(by_example):
        rows = [row for row, own in enumerate(by_example) if own == name]
        names = [name] if name in layer.r else []
        outputs.append(_adapted(layer, names, inputs[rows], *args, **kwargs))
        order += rows
    return torch.cat(outputs)[sorted(range(len(order)), key=order.__getitem__)]


def _adapted(layer: Any, names: Sequence[str], inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
    base, chain = layer.get_base_layer(), chain_under(layer)
    if not names:
        return layer.base_layer(inputs, *args, **kwargs)
    # An adapter with dropout sees other inputs than the weight does, and so is applied apart.
    apart = [name for name in names if _drops(layer, name)]
    joined = [name for name in names if name not in apart]

    def run(*given: Any) -> Any:
        with _linked(chain, _AddProducts(partial(_merged, layer, joined))):
            return layer.base_layer(*given, **kwargs)

    # With several `target_parameters`, one layer wraps another. A repeat of the inner one alone
    # would lack the outer one's product, so only the outermost is recomputed.
    chains = own_modules(base)["parametrizations"].values()
    is_outermost = all(len(own) == 1 and isinstance(own[0], Masking) for own in chains)
    output = recomputed(base, run, inputs, *args) if is_outermost else run(inputs, *args)
    for name in apart:
        dropped = layer.lora_dropout[name](inputs)
        output = output + recomputed(base, partial(_times_product, layer, name), dropped)
    for name in names:
        if layer.lora_bias[name]:
            bias = (layer.lora_B[name].bias * layer.scaling[name]).to(output.dtype)
            output = output + bias.view(-1, *[1] * (chain.original.dim() - 2))
    return output


def _drops(layer: Any, name: str) -> bool:
    dropout = layer.lora_dropout[name]
    return name in layer.lora_A and dropout.training and getattr(dropout, "p", 0) > 0


def _times_product(layer: Any, name: str, inputs: Tensor) -> Tensor:
    delta = product(layer, name)
    if delta.dim() > 2:
        return convolve(layer.get_base_layer(), inputs, delta)
    return functional.linear(inputs, delta.T if layer.fan_in_fan_out else delta)


def _merged(layer: Any, names: Sequence[str], weight: Tensor) -> Tensor:
    chain = chain_under(layer)
    capture, is_fixed = chain[0].capture, not chain.original.requires_grad
    if capture is not None and capture.armed and is_fixed and torch.is_grad_enabled():
        # A method such as RigL needs the dense gradient, which a fixed weight would not get.
        weight = weight + weight.new_zeros((), requires_grad=True)
        weight.register_hook(partial(_add_to_capture, capture))
    for name in names:
        weight = weight + product(layer, name)
    return weight


def _add_to_capture(capture: Any, gradient: Tensor) -> None:
    arriving = gradient.detach().float() * capture.scale
    capture.total = arriving if capture.total is None else capture.total + arriving


class _AddProducts(nn.Module):
    """A parametrization for one call of a layer, which may read its weight many times."""

    def __init__(self, merged: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._merged = merged
        self._results: list[Tensor] = []

    def forward(self, weight: Tensor) -> Tensor:
        if not self._results:
            self._results.append(weight)  # PEFT reads the weight itself, to learn its dtype.
            self._results.append(self._merged(weight))
        return self._results[-1]


@contextmanager
def _linked(chain: nn.Module, link: nn.Module) -> Iterator[None]:
    """Inside the block, `link` comes right after the mask in a chain of parametrizations."""
    links = own_modules(chain)
    mask, *others = links.values()
    links.update({str(place): each for place, each in enumerate([mask, link, *others])})
    try:
        yield
    finally:
        links.popitem()
        links.update({str(place): each for place, each in enumerate([mask, *others])})


def check_can_merge(layer: Any, names: Sequence[str] | None) -> None:
    if chain_under(layer) is None or chain_under(layer)[0].mask.all():
        return
    for name in layer.active_adapters if names is None else names:
        if name in layer.r and name not in masked_adapters(layer):
            raise UsageError(
                f"The adapter {name!r} was trained without the masks, so a merge that keeps the "
                "zeros would change the model. To merge it and lose the zeros, call "
                "sparsifier.remove() first, or merge st.bake(model)."
            )


def products_in(model: nn.Module) -> dict[Masking, Callable[[Tensor], Tensor]]:
    """For each mask under running adapters, a function that adds their products to its weight."""

    @torch.no_grad()
    def add(layer: Any, names: Sequence[str], mask: Masking, weight: Tensor) -> Tensor:
        for name in names:
            delta = _product(layer, name, mask, weight.dtype)
            weight = weight + (delta if is_sharded(weight) else whole(delta))
        return weight

    masks = {layer: chain_under(layer)[0] for layer in masked_loras(model)}
    return {
        mask: partial(add, layer, names, mask)
        for layer, mask in masks.items()
        if (names := [name for name in _applied(layer) if name in masked_adapters(layer)])
    }


def trained_products(model: nn.Module) -> dict[Tensor, Callable[[], Tensor]]:
    """For each unmasked weight that running adapters change, a function that sums their products.

    The first masks must be chosen for the merged weights, since those are what they will mask.
    """

    @torch.no_grad()
    def total(adapters: Sequence[tuple[Any, str]], dtype: torch.dtype) -> Tensor:
        first, *others = (whole(_product(layer, name, None, dtype)) for layer, name in adapters)
        return sum(others, first)

    found: dict[Tensor, list[tuple[Any, str]]] = {}
    for layer in filter(is_lora, model.modules()):
        weight = _parameter_under(layer)
        # Any other variant is refused if its weight is to be masked.
        if weight is None or chain_under(layer) is not None or layer.lora_variant:
            continue
        for name in _applied(layer):
            if (factor := _zero_at_first(layer, name)).is_meta or whole(factor.detach()).any():
                found.setdefault(weight, []).append((layer, name))
    return {weight: partial(total, adapters, weight.dtype) for weight, adapters in found.items()}


@contextmanager
def parameters_in_sight(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Inside the block, these weights run without their idle `target_parameters` adapters.

    Such an adapter hands its module a copy of the weight, whose uses calibration cannot follow.
    """
    names, trained = {weight: name for name, weight in weights.items()}, trained_products(model)
    with ExitStack() as stack:
        for layer in filter(is_lora, model.modules()):
            weight = _parameter_under(layer)
            if "parameter_name" not in vars(layer) or weight not in names or not _applied(layer):
                continue
            if weight in trained:
                raise UsageError(
                    f"{names[weight]} cannot be calibrated under a trained adapter of "
                    "target_parameters. Merge it first, by merge_and_unload()."
                )
            stack.callback(setattr, layer, "_disable_adapters", False)
            vars(layer)["_disable_adapters"] = True
        yield


def _zero_at_first(layer: Any, name: str) -> Tensor:
    """The factor of an adapter that starts at zero, and so makes it idle."""
    factor: Tensor = (
        layer.lora_B[name].weight if name in layer.lora_B else layer.lora_embedding_A[name]
    )
    return factor


def _factors_to_clear(layer: Any) -> Iterator[Tensor]:
    return (_zero_at_first(layer, name) for name in masked_adapters(layer))


@contextmanager
def folding_adapters(model: nn.Module) -> Iterator[None]:
    """After a block that takes the masks off, move the running masked adapters into their weights.

    Stock PEFT would apply a product to the pruned entries too, so every masked adapter is zeroed.
    Nothing is written in place, since a copy may share its memory with the model.
    """
    products = products_in(model)
    masks = {layer: chain_under(layer)[0] for layer in masked_loras(model)}
    yield
    for layer, mask in masks.items():
        if chain_under(layer) is not None:
            continue
        if mask in products:
            weight = own_parameters(layer.get_base_layer())[_key_of(layer)]
            weight.data = products[mask](weight.data)
        for factor in _factors_to_clear(layer):
            factor.data = torch.zeros_like(factor)


@torch.no_grad()
def fold_state(model: nn.Module, state: dict[str, Any]) -> None:
    """Do to a plain state dict of the model what `folding_adapters` does to the model itself."""
    if not (layers := masked_loras(model)):
        return
    products = products_in(model)
    factors = {factor for layer in layers for factor in _factors_to_clear(layer)}
    for path, module in model.named_modules(remove_duplicate=False):
        chains, prefix = masked_attributes(module), f"{path}." if path else ""
        for key, parameter in own_parameters(module).items():
            if (name := prefix + key) in state and parameter in factors:
                state[name] = torch.zeros_like(state[name])
            elif name in state and key in chains and chains[key][0] in products:
                state[name] = products[chains[key][0]](state[name])
