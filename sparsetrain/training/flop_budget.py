"""Turning `train.flops` into a number of steps, before training, since schedules need the length.

The forecast follows `meters.FlopsMeter`. It is exact if each layer's count of weights follows from
the schedule. If training decides how the weights are shared between layers, it is an estimate.
"""

import copy
from itertools import cycle

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, refuse_in_new_runs, warn
from sparsetrain.sparsity.parts import scores
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.running import new_masks
from sparsetrain.sparsity.sparsifier import engine_of
from sparsetrain.training.batching import batch_sizes
from sparsetrain.training.trainer import Trainer

#: The length of the trainer that is given to `steps_for`, in which any schedule fits.
TRIAL_STEPS = 10**7
_MOST_REFINEMENTS = 20
_TOLERANCE = 0.02


def steps_for(flops: float, trial: Trainer) -> int:
    """Find the number of steps whose cost is nearest to `flops`.

    This rewrites the schedules of the `trial` trainer, so do not train a result with it.
    """
    forecast = _Forecast(trial)
    steps = round(flops / forecast.cheapest_step)
    if not 1 <= steps <= TRIAL_STEPS:
        raise UsageError(
            f"train.flops={flops:g} is about {steps:,} steps of {forecast.cheapest_step:.2g} FLOPs "
            f"each. It must be from 1 to {TRIAL_STEPS:,} steps."
        )
    # The cost is nearly proportional to the length, so rescaling soon repeats a length.
    costs: dict[int, float] = {}
    while steps not in costs and len(costs) < _MOST_REFINEMENTS:
        costs[steps] = forecast.cost_of(steps)
        steps = max(round(steps * flops / costs[steps]), 1)
    return min(costs, key=lambda length: abs(costs[length] - flops))


def check_takes_one_pass(trial: Trainer) -> None:
    """Take a step with `trial`. Only that shows whether its optimizer needs several passes."""
    next(trial.steps())
    if trial.passes > 1:
        refuse_in_new_runs(
            f"{type(trial.optimizer).__name__} takes several passes in a step, so the run would "
            "cost a multiple of train.flops. Give its length in train.epochs or train.steps."
        )


def warn_if_missed(flops: float, spent: float, steps: int) -> None:
    if abs(spent - flops) > max(_TOLERANCE * flops, spent / steps):
        warn(
            f"This run cost {spent / flops:.2f} times train.flops={flops:g}. Its length came from "
            "a forecast, which cannot know how training will share the weights between layers. "
            "Reports show the FLOPs that were spent."
        )


class _Forecast:
    """Predicts the FLOPs of a run of any length.

    For each example, a step costs a forward pass and the gradients of inputs and weights. `_dense`,
    `_first` and `_last` are the costs of one forward pass with no masks, with the first masks, and
    at the final sparsity.
    """

    def __init__(self, trial: Trainer) -> None:
        engine = engine_of(trial.sparsifier)
        self._schedulers = engine.scheduling.schedulers
        self._batches = batch_sizes(len(trial.data.train or ()), trial.settings)
        self._is_latent = bool(engine.mask_set.latent)
        if self._is_latent and not self._schedulers:
            raise UsageError(
                "This method learns its sparsity, so its cost is not known before it trains. Give "
                "its length in train.epochs or train.steps, not in train.flops."
            )
        masks = {name: tensor.mask for name, tensor in engine.tensors.items()}
        self._dense, self._first = trial.flops.forward_cost({}), trial.flops.forward_cost(masks)
        #: The cost that no mask changes, such as a teacher's pass or a latent method's gradients.
        self._fixed = int(trial.flops.cost_per_example()) - self._masked_cost(self._first, step=1)
        prunes = [scheduler for scheduler in self._schedulers if isinstance(scheduler, Prune)]
        later = (prune for prune in prunes if prune.updates_masks)
        self._prune = next(later, None)
        self._first_amount, self._last = 0.0, self._first
        if self._prune is not None:
            self._first_amount = self._prune.plan(0) or 0.0
        if self._prune is not None and self._first_amount < 1:
            # The initial magnitudes stand in for the scores of a network that is yet to train.
            by_magnitude = copy.copy(self._prune)
            by_magnitude.score, by_magnitude.iterations = scores.magnitude, 1
            for pruned in new_masks(by_magnitude, engine.scheduling.network(0, {}), 1.0):
                masks |= pruned
            self._last = trial.flops.forward_cost(masks)
        cheapest = self._fixed + self._masked_cost(self._last, step=1)
        self.cheapest_step = max(cheapest * sum(self._batches) / len(self._batches), 1)

    def cost_of(self, steps: int) -> float:
        for scheduler in self._schedulers:
            scheduler.plan = scheduler.schedule.plan(Timeline(steps, len(self._batches)))
        total, forward = 0.0, float(self._first)
        for step, examples in zip(range(1, steps + 1), cycle(self._batches)):
            total += examples * (self._fixed + self._masked_cost(forward, step))
            if self._prune is not None and (amount := self._prune.plan(step)) is not None:
                planned = self._forward_at(amount)
                forward = planned if self._prune.revives else min(planned, forward)
        return max(total, 1)

    def _forward_at(self, amount: float) -> float:
        """Interpolate a forward pass's cost. `amount` runs from 0, dense, to 1, fully pruned."""
        if self._first_amount < 1:
            progress = (amount - self._first_amount) / (1 - self._first_amount)
            return self._first + progress * (self._last - self._first)
        return self._dense + amount * (self._last - self._dense)

    def _masked_cost(self, forward: float, step: int) -> float:
        """Return the part of one example's cost in `step` that depends on the masks."""
        if self._is_latent:
            return 2 * forward
        needs_all = any(scheduler.wants_gradients(step) for scheduler in self._schedulers)
        return 2 * forward + (self._dense if needs_all else forward)
