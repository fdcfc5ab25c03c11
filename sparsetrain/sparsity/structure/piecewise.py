"""Finding the groups inside the parts of a model whose whole forward pass cannot be captured.

A model that loops on its data, or routes tokens to experts, still has MLPs and blocks that do
not. Their inputs and outputs keep their sizes, so what lies between the parts need not be known.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.tensors import leaves_of
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.examples import run_example
from sparsetrain.sparsity.masking.preservation import preserved_buffers, preserved_generators
from sparsetrain.sparsity.structure.branches import run_independently
from sparsetrain.sparsity.structure.groups import Graph
from sparsetrain.sparsity.structure.tracing import trace_groups

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def trace_whole_or_parts(model: nn.Module, example: Any) -> Graph:
    """Find a stock model's groups. If it cannot be captured, find those inside the parts that can.

    The caller must check its result on real tensors, since a module may read its parts' weights.
    """
    try:
        return trace_groups(model, example)
    except UsageError:
        calls = _calls(model, example)
        if not (names := list(_capturable_parts(model, "", calls, {}))):
            raise
    return trace_groups(_SideBySide(model, names), tuple(calls[name] for name in names))


class _SideBySide(nn.Module):
    """Has a model's tensors under their own names, and calls some parts on inputs of their own."""

    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self._names = names
        for name, child in model.named_children():
            self.add_module(name, child)

    def forward(self, *calls: _Call) -> list[Any]:
        return [
            run_independently(name, partial(self.get_submodule(name), *args, **kwargs))
            for name, (args, kwargs) in zip(self._names, calls, strict=True)
        ]


@torch.no_grad()
def _calls(model: nn.Module, example: Any) -> dict[str, _Call]:
    """The arguments of each module that has layers of its own, and that a graph could be given."""
    calls: dict[str, _Call] = {}
    holders = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def note(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        leaves = leaves_of((args, kwargs))
        if all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in leaves):
            calls.setdefault(name, (args, dict(kwargs)))

    with ExitStack() as stack, preserved_generators(), preserved_buffers(model):
        for name, module in model.named_modules():
            weights = [p for p in module.parameters() if p.dim() > 1]
            if len(weights) > 1 and all(holders[id(weight)] == 1 for weight in weights):
                hook = partial(note, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        run_example(model, example)
    return calls


def _capturable_parts(
    module: nn.Module, prefix: str, calls: Mapping[str, _Call], verdicts: dict[object, bool]
) -> Iterator[str]:
    for key, child in module.named_children():
        # Repeated blocks are tried once.
        name, kind = prefix + key, tuple(map(type, child.modules()))
        if name in calls and kind not in verdicts:
            try:
                trace_groups(_SideBySide(module, [key]), (calls[name],))
                verdicts[kind] = True
            except UsageError:
                verdicts[kind] = False
        if name in calls and verdicts[kind]:
            yield name
        else:
            yield from _capturable_parts(child, f"{name}.", calls, verdicts)
