"""Moved to `weight_kinds`."""

from sparsetrain.sparsity.layers.weight_kinds import Layout, kind_of_weight, register_weight

__all__ = ["Layout", "kind_of_weight", "register_weight"]
