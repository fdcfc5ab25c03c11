"""Seeing every weight as rows of (outputs, inputs, *kernel), however it is stored.

Patterns and budgets know only that layout. A transposed weight is turned, and a stack becomes one
weight for each expert, with its index after the name.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.parts.network import Network, OnDemand, shapes_of

Layouts = Mapping[str, Layout]


def by_rows(network: Network) -> Network:
    if not network.layouts:
        return network
    return replace(
        network,
        weights=split(network.weights, network.layouts),
        masks=split(network.masks, network.layouts),
        gradients=split(network.gradients, network.layouts),
        allowed=split(network.allowed, network.layouts),
        initial_weights=split(network.initial_weights, network.layouts),
        kept_gradients=split(network.kept_gradients, network.layouts),
        layouts={},
        as_stored=network,
    )


def split(stored: Mapping[str, Tensor], layouts: Layouts) -> Mapping[str, Tensor]:
    """View each stored tensor as rows. A stack becomes one tensor for each expert."""

    @functools.lru_cache(maxsize=1)  # A sharded stack is gathered once for all of its experts.
    def rows_of(name: str) -> list[Tensor]:
        return layouts.get(name, Layout()).to_rows(stored[name])

    shapes, places = {}, {}
    for name, shape in shapes_of(stored).items():
        layout = layouts.get(name, Layout())
        for index, rows in enumerate(layout.to_rows(torch.empty(shape, device="meta"))):
            part = f"{name}.{index}" if layout.is_stacked else name
            shapes[part], places[part] = rows.shape, (name, index)

    def rows_of_part(part: str) -> Tensor:
        name, index = places[part]
        return rows_of(name)[index]

    return OnDemand(shapes, rows_of_part)


def joined(batches: Iterable[Mapping[str, Tensor]], network: Network) -> Iterator[Masks]:
    """Turn masks by rows back into masks as `network` stores them.

    A stack is yielded once all its experts have arrived. If some never do, it comes last, and they
    keep their present masks.
    """
    waiting: dict[str, dict[int, Tensor]] = {}
    sizes = network.sizes

    def stack(name: str) -> Tensor:
        layout, given = network.layouts[name], waiting.pop(name)
        present = layout.to_rows(network.masks[name]) if len(given) < sizes[name][0] else []
        experts = dict(enumerate(present)) | given
        return layout.from_rows([experts[index] for index in sorted(experts)])

    for batch in batches:
        done: Masks = {}
        for part, mask in batch.items():
            name, index = part, "0"
            if part not in network.masks:
                name, _, index = part.rpartition(".")
            layout = network.layouts.get(name, Layout())
            if not layout.is_stacked:
                done[name] = layout.from_rows([mask])
                continue
            waiting.setdefault(name, {})[int(index)] = mask
            if len(waiting[name]) == sizes[name][0]:
                done[name] = stack(name)
        yield done
    yield {name: stack(name) for name in list(waiting)}
