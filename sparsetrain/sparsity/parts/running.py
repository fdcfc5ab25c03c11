"""Running a scheduler on the view of the network that it expects."""

from collections.abc import Iterator

from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.parts import rows
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.schedulers import PruningScheduler


def view_for(scheduler: PruningScheduler, network: Network) -> Network:
    return rows.by_rows(network) if scheduler.sees_rows else network


def new_masks(scheduler: PruningScheduler, network: Network, amount: float) -> Iterator[Masks]:
    """An update's masks as the model stores them, a few tensors at a time."""
    view = view_for(scheduler, network)
    updates = scheduler.updates(view, amount)
    allowed = network.allowed
    for masks in updates if view is network else rows.joined(updates, network):
        # A user's scheduler need not know of the bounds.
        yield {n: m & allowed[n].to(m.device) if n in allowed else m for n, m in masks.items()}
