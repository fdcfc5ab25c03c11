"""Private parts of `torch.utils.data`."""

from typing import Any


def stop_loader_workers(batches: Any) -> None:
    """End the processes behind a DataLoader's iterator, if it has any."""
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()
