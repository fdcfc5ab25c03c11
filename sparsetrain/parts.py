"""What a new score or method is made from."""

from sparsetrain.sparsity.masking.mask import LatentMask, straight_through
from sparsetrain.sparsity.parts.budgets import Budget
from sparsetrain.sparsity.parts.fitted_budgets import Owl
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.parts.regrowth import Regrow
from sparsetrain.sparsity.parts.rules import GradientRule, StraightThrough, WiderSet
from sparsetrain.sparsity.parts.schedulers import Prune, PruningScheduler
from sparsetrain.sparsity.parts.schedules import Alternating, Cosine, Cubic, Once, Schedule
from sparsetrain.sparsity.parts.scores import uses_gradients, uses_initial_weights

__all__ = [
    "Alternating",
    "Budget",
    "Cosine",
    "Cubic",
    "GradientRule",
    "LatentMask",
    "Method",
    "Network",
    "Once",
    "Owl",
    "Pattern",
    "Prune",
    "PruningScheduler",
    "Regrow",
    "Schedule",
    "StraightThrough",
    "WiderSet",
    "straight_through",
    "uses_gradients",
    "uses_initial_weights",
]
