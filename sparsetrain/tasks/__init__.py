"""A task holds all that the trainer knows of a problem: its loss, and how a model is scored."""

from sparsetrain.base.measures import Measure
from sparsetrain.tasks.causal_lm import CausalLM
from sparsetrain.tasks.classification import Classification
from sparsetrain.tasks.penalties import l1
from sparsetrain.tasks.protocol import Evaluator, Task
from sparsetrain.tasks.regression import Regression
from sparsetrain.tasks.supervised import Supervised

#: The built-in tasks, by the names that `Dataset.task` uses.
NAMED = {"classification": Classification, "regression": Regression, "causal_lm": CausalLM}

__all__ = [
    "CausalLM",
    "Classification",
    "Evaluator",
    "Measure",
    "Regression",
    "Supervised",
    "Task",
    "l1",
]
