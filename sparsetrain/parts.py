"""The parts from which a new score or method is made.

A `Method` holds pruning schedulers, which produce masks, and a gradient rule, which says which
weights learn. A scheduler such as `Prune` or `Regrow` joins four choices: a score ranks the
weights, a `Budget` says how many each layer keeps, a `Pattern` says what shape the masks have, and
a `Schedule` says when they change.

Examples:
    >>> def smallest(network):
    ...     return {name: -weight.abs() for name, weight in network.weights.items()}
    >>> model = nn.Linear(4, 1)
    >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
    >>> sparsifier = st.sparsify(model, None, st.parts.Method(st.parts.Prune(0.5, smallest)))
    >>> model.weight.tolist()
    [[1.0, 0.0, 2.0, 0.0]]
"""

from sparsetrain.sparsity.backends.kernel import Kernel, MaskedLayer
from sparsetrain.sparsity.calibration.input_scores import LayerInputs, uses_input_products
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import straight_through
from sparsetrain.sparsity.parts.budgets import Budget
from sparsetrain.sparsity.parts.fitted_budgets import Owl
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.regrowth import Regrow
from sparsetrain.sparsity.parts.rules import GradientRule, StraightThrough, WiderSet
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Alternating, Cosine, Cubic, Once, Schedule
from sparsetrain.sparsity.parts.scores import uses_gradients, uses_initial_weights

__all__ = [
    "Alternating",
    "Budget",
    "Cosine",
    "Cubic",
    "GradientRule",
    "Kernel",
    "LatentMask",
    "LayerInputs",
    "MaskedLayer",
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
    "uses_input_products",
]
