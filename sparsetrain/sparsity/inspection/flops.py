"""How often each weight is used, from which theoretical FLOPs follow.

A forward pass costs 2 × kept weights × uses, summed over layers: multiplies and adds count
separately, and biases, norms and activations are ignored.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from sparsetrain.base.torch_internals.dispatch import observing_operators
from sparsetrain.sparsity.layers.examples import as_arguments, tensors_in
from sparsetrain.sparsity.layers.fused import FusedProducts, Product
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.roles import is_counted
from sparsetrain.sparsity.layers.sharding import check_not_offloaded
from sparsetrain.sparsity.layers.weight_kinds import kind_of_weight
from sparsetrain.sparsity.masking.baking import stock_view
from sparsetrain.sparsity.masking.preservation import preserved_generators

#: For each matrix product, the position of its first factor. The second follows it.
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}
#: Operators whose result still counts as the weight. Views are listed too, since the view of a
#: tensor subclass may have a storage of its own.
_COPIES = ("clone", "_to_copy", "t", "transpose", "permute", "view", "expand")
_JOINS = ("cat", "stack")


def weight_uses(model: nn.Module, example: Any) -> dict[str, float]:
    """For each weight, the multiply-adds that one entry costs for one example.

    The first dimension of `example` is the batch.
    """
    check_not_offloaded(model, "FLOPs cannot be counted")
    uses, _ = trace_weights(model, example)
    return uses


def trace_weights(model: nn.Module, example: Any) -> tuple[dict[str, float], list[str]]:
    """The uses of each weight, and the weights' names in the order of those uses."""
    plain = stock_view(model).eval()
    args, kwargs = as_arguments(example, plain)
    trace, has_fused = _Trace(plain), any(slot.kind.is_fused for slot in find_slots(plain).values())
    with (
        preserved_generators(),
        torch.no_grad(),
        observing_operators(trace.see_operator),
        FusedProducts(trace.see_product) if has_fused else nullcontext(),
    ):
        plain(*args, **kwargs)
    first = next(tensors_in([args, kwargs]))
    batch = len(first) if first.dim() > 1 else 1
    # Take the larger count. The table misses a weight that is handed to F.linear directly.
    counts = trace.by_table | trace.by_operators
    return {name: counts[name] / batch for name in dict.fromkeys(trace.order)}, trace.order


def _source_of(layer: Any) -> Tensor | None:
    """The parameter that stands for a weight which is computed, as by weight or spectral norm."""
    if parametrize.is_parametrized(layer, "weight"):
        sources = list(layer.parametrizations.weight.parameters(recurse=False))
    else:  # These are the names under PyTorch's older hooks.
        own = dict(layer.named_parameters(recurse=False))
        sources = [own[key] for key in ("weight_v", "weight_orig") if key in own]
    return max(reversed(sources), key=Tensor.numel, default=None)


class _Trace:
    """Counts uses in two ways: by what we know of a weight's layer, and by ATen operators."""

    def __init__(self, plain: nn.Module) -> None:
        self.by_table: Counter[str] = Counter()
        self.by_operators: Counter[str] = Counter()
        self.order: list[str] = []
        self._slots = {n: s for n, s in find_slots(plain).items() if s.parameter.dim() > 1}
        self._names = {slot.parameter: name for name, slot in self._slots.items()}
        # Views of a weight share its storage. Copies are added as they are made.
        self._stored = {s.parameter.untyped_storage(): {n: 1.0} for n, s in self._slots.items()}
        owners = {module for slot in self._slots.values() for module, _ in slot.owners}
        for module in filter(lambda m: m in owners or _source_of(m) is not None, plain.modules()):
            module.register_forward_hook(self._see_call, with_kwargs=True)

    def see_operator(self, operator: str, args: Any, result: Any) -> None:
        if operator in (*_COPIES, *_JOINS):
            parts = args[0] if operator in _JOINS else args[:1]
            if shares := self._joined_shares(parts):
                self._stored[result.untyped_storage()] = shares
        elif operator in _PRODUCTS:
            first, second = args[_PRODUCTS[operator] :][:2]
            for factor in (first, second):
                self._count(factor, result.numel() * first.shape[-1])
        elif operator == "convolution":
            inputs, weight, is_transposed = args[0], args[1], args[6]
            self._count(weight, (inputs if is_transposed else result).numel() * weight[0].numel())

    def _see_call(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        weights = dict(module.named_parameters(recurse=False))
        if (source := _source_of(module)) is not None:
            weights["weight"] = source
        for key, weight in weights.items():
            kind = kind_of_weight(module, key, weight.dim())
            if kind is not None and kind.count_uses is not None and weight in self._names:
                self._add(self.by_table, weight, kind.count_uses(module, key, args, kwargs, output))

    def see_product(self, product: Product) -> None:
        self._add(self.by_table, product.weight, product.uses)

    def _count(self, factor: Tensor, multiply_adds: int) -> None:
        for name, share in self._shares_of(factor).items():
            weight = self._slots[name].parameter
            self._add(self.by_operators, weight, share * multiply_adds / weight.numel())

    def _add(self, counts: Any, weight: Tensor, uses: float) -> None:
        if weight in self._names:
            counts[self._names[weight]] += uses
            self.order.append(self._names[weight])

    def _joined_shares(self, parts: Sequence[Tensor]) -> dict[str, float]:
        """A table that is joined to activations, as a class token is, becomes one of them."""
        are_all_stored = all(map(self._shares_of, parts))
        size = sum(part.numel() for part in parts)
        joined: dict[str, float] = {}
        for part in parts:
            for name, share in self._shares_of(part).items():
                if are_all_stored or is_counted(self._slots[name]):
                    joined[name] = joined.get(name, 0.0) + share * part.numel() / size
        return joined

    def _shares_of(self, tensor: Tensor) -> dict[str, float]:
        """The weights that a tensor is made of, each with its share of the entries."""
        is_plain = tensor.layout == torch.strided and not tensor.is_nested and tensor.numel()
        return self._stored.get(tensor.untyped_storage(), {}) if is_plain else {}
