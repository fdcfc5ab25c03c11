"""Moved to `deferred_reads`."""

from sparsetrain.sparsity.layers.deferred_reads import read_later as ask

__all__ = ["ask"]
