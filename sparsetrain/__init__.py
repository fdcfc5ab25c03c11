"""Exact sparse training for PyTorch.

Each public name is imported when it is first used. Importing the package alone does not load
PyTorch, so that a command can print its help or list runs without waiting for it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparsetrain.errors import SparsetrainWarning, UsageError

if TYPE_CHECKING:
    from sparsetrain import methods, parts
    from sparsetrain.sparsity.adoption import nonzero_masks, take_torch_masks
    from sparsetrain.sparsity.backends.registry import register_backend
    from sparsetrain.sparsity.calibration.streaming import streamed
    from sparsetrain.sparsity.freezing import freeze
    from sparsetrain.sparsity.gradient_edits import edit_grads
    from sparsetrain.sparsity.inspection.audit import audit
    from sparsetrain.sparsity.layers.weight_kinds import register_weight
    from sparsetrain.sparsity.masking.baking import bake, editing
    from sparsetrain.sparsity.masking.saving import plain_state_dict
    from sparsetrain.sparsity.replaying import replayable, replayed
    from sparsetrain.sparsity.side_passes import side_pass
    from sparsetrain.sparsity.sparsifier import Sparsifier, sparsify

__version__ = "0.2.0"

__all__ = [
    "SparsetrainWarning",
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
    "register_backend",
    "register_weight",
    "replayable",
    "replayed",
    "side_pass",
    "sparsify",
    "streamed",
    "take_torch_masks",
]

#: The module of `sparsetrain.sparsity` that defines each name.
_MODULES = {
    "Sparsifier": "sparsifier",
    "audit": "inspection.audit",
    "bake": "masking.baking",
    "edit_grads": "gradient_edits",
    "editing": "masking.baking",
    "freeze": "freezing",
    "nonzero_masks": "adoption",
    "plain_state_dict": "masking.saving",
    "register_backend": "backends.registry",
    "register_weight": "layers.weight_kinds",
    "replayable": "replaying",
    "replayed": "replaying",
    "side_pass": "side_passes",
    "sparsify": "sparsifier",
    "streamed": "calibration.streaming",
    "take_torch_masks": "adoption",
}
#: `import sparsetrain` is enough to reach these submodules.
_SUBMODULES = ("methods", "parts", "durations")

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            module = importlib.import_module(f"{__name__}.sparsity.{_MODULES[name]}")
            globals()[name] = getattr(module, name)
            return globals()[name]
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
