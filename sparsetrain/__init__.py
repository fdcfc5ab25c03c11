"""Exact sparse training for PyTorch."""

from sparsetrain import methods, parts
from sparsetrain.errors import UsageError
from sparsetrain.moved_modules import keep_released_paths
from sparsetrain.sparsity.adoption import nonzero_masks, take_torch_masks
from sparsetrain.sparsity.freezing import freeze
from sparsetrain.sparsity.gradient_edits import edit_grads
from sparsetrain.sparsity.inspection.audit import audit
from sparsetrain.sparsity.layers.table import register_weight
from sparsetrain.sparsity.masking.baking import bake, editing
from sparsetrain.sparsity.masking.saving import plain_state_dict
from sparsetrain.sparsity.side_passes import side_pass
from sparsetrain.sparsity.sparsifier import Sparsifier, sparsify

keep_released_paths()

__all__ = [
    "Sparsifier",
    "UsageError",
    "audit",
    "bake",
    "edit_grads",
    "editing",
    "freeze",
    "methods",
    "nonzero_masks",
    "parts",
    "plain_state_dict",
    "register_weight",
    "side_pass",
    "sparsify",
    "take_torch_masks",
]
