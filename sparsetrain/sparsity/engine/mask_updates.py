"""Moved to `scheduling`."""

from sparsetrain.sparsity.engine.scheduling import UpdateCounts as Tally

__all__ = ["Tally"]
