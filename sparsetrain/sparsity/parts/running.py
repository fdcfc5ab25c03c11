"""Running a scheduler on the view of the network that it expects."""

from collections.abc import Iterator

from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.parts import rows, unit_view
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.schedulers import PruningScheduler


def view_for(scheduler: PruningScheduler, network: Network) -> Network:
    if not scheduler.sees_rows:
        return network
    return rows.by_rows(network) if network.units is None else unit_view.by_units(network)


def new_masks(scheduler: PruningScheduler, network: Network, amount: float) -> Iterator[Masks]:
    """Run one update, and yield its masks as the model stores them, a few tensors at a time."""
    view = view_for(scheduler, network)
    updates = scheduler.updates(view, amount)
    allowed = network.allowed
    if view is not network:
        updates = (unit_view if view.is_by_units else rows).joined(updates, network)
    for masks in updates:
        # The starting masks are enforced here, so that a user's scheduler need not know of them.
        yield {n: m & allowed[n].to(m.device) if n in allowed else m for n, m in masks.items()}
