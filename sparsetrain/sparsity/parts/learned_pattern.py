"""MaskLLM: each group of M frozen weights learns a distribution over its N:M masks."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor, nn

from sparsetrain.base.precision import without_autocast
from sparsetrain.base.torch_internals.dispatch import may_be_differentiated
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.calibration.undoing import Undo
from sparsetrain.sparsity.layers.names import Masks, aliases_of, checked_masks, find_slots
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.calibrated import Calibrated
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import NOfM
from sparsetrain.sparsity.parts.rules import GradientRule
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.parts.schedules import Plan
from sparsetrain.sparsity.stepping.optimizer_state import Group

_DEVIATION = 0.01
#: The factor of the logits, and the temperature, at the start and at the end of the run.
_SCALES, _TEMPERATURES = (100.0, 500.0), (4.0, 0.05)
_LOGIT_DECAY = 0.1
_32_BITS = 0xFFFFFFFF


@dataclass(frozen=True)
class GumbelMasks(GradientRule):
    """Only logits learn: one for each mask that a group may have."""

    pattern: NOfM
    logit_lr: float
    weight_reward: float
    trains_weights = False
    keeps_pruned_values = learns_masks = needs_adam = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        return GumbelMask(weight, self, generator)

    def group_options(self, weights: Group, timeline: Timeline) -> Group:
        # As a term of the gradient, the decay would outweigh the loss.
        decay = _LOGIT_DECAY if weights.get("decoupled_weight_decay") else 0.0
        return {"lr": self.logit_lr, "weight_decay": decay}


class GumbelMask(LatentMask):
    """Training uses a noisy mean of each group's candidate masks, and all else the likeliest."""

    dense_products = 1
    is_recomputed = is_stored_where_kept = True
    candidates: Tensor
    #: The applied steps, the run's length, and this tensor's seed. The noise follows from them
    #: alone, so it is the same on every rank, in a recomputed pass and after a resume.
    clock: Tensor

    def __init__(self, weight: Tensor, rule: GumbelMasks, generator: torch.Generator) -> None:
        super().__init__(weight)
        self._pattern, self._reward, self.layout = rule.pattern, rule.weight_reward, Layout()
        self.edits_gradient = rule.weight_reward > 0
        places = range(rule.pattern.m)
        table = [[p in kept for p in places] for kept in combinations(places, rule.pattern.n)]
        seed = int(torch.randint(_32_BITS, (), generator=generator))
        drawn = torch.randn(weight.numel() // len(places), len(table), generator=generator)
        self.logits = nn.Parameter(drawn.mul_(_DEVIATION).to(weight.device))
        self.register_buffer("candidates", torch.tensor(table).to(weight.device), persistent=False)
        self.register_buffer("clock", torch.tensor([0, 1, seed]).to(weight.device))

    def favour(self, prior: Tensor, strength: float) -> None:
        """Raise each candidate's logit by the entries that it shares with `prior`."""
        shared = self.to_groups(prior).float() @ self.candidates.float().T
        by_chance = self._pattern.n**2 / self._pattern.m
        self.logits.data.add_(shared - by_chance, alpha=strength * _DEVIATION)

    def likeliest(self) -> Tensor:
        return self.from_groups(self.candidates[self.logits.detach().argmax(1)])

    def why_dense(self) -> str | None:
        is_soft = self.training and may_be_differentiated()
        return "MaskLLM trains on a soft mask, which keeps every weight" if is_soft else None

    def effective(self, weight: Tensor) -> Tensor:
        if self.why_dense() is None:
            return torch.where(self.mask, weight, 0)
        with without_autocast(weight.device):
            soft = self.shares(self.noise()) @ self.candidates.float()
        return (weight * self.from_groups(soft)).to(weight.dtype)

    def shares(self, noise: Tensor) -> Tensor:
        """The weight of each candidate in its group's soft mask."""
        scaled = self.logits.float() * self._between(*_SCALES)
        return ((scaled + noise) / self._between(*_TEMPERATURES)).softmax(1)

    def noise(self) -> Tensor:
        """Make this step's Gumbel noise, by hashing each logit's place with the step and seed."""
        step, _, seed = self.clock
        places = torch.arange(self.logits.numel(), device=self.clock.device)
        bits = _hashed(_hashed(places) ^ _hashed(_hashed(step) ^ seed))
        # With 23 bits, the middle of each interval is exact in float32, and never 0 or 1.
        uniform = ((bits >> 9).float() + 0.5) / 2**23
        return uniform.log().neg().log().neg().view(self.logits.shape)

    @torch.no_grad()
    def edit_own_gradients(self, weight: Tensor, stepped: Container[Tensor]) -> None:
        """Add the gradient of -reward × Σ(weight × soft mask)², a term that fades over the run."""
        if self.logits.grad is None or self.logits not in stepped:
            return
        shares, candidates = self.shares(self.noise()), self.candidates.float()
        by_entry = self.to_groups(weight).float().square() * (shares @ candidates)
        by_share = by_entry @ candidates.T
        by_logit = shares * (by_share - (shares * by_share).sum(1, keepdim=True))
        slope = self._between(*_SCALES) / self._between(*_TEMPERATURES)
        self.logits.grad.sub_(by_logit * (2 * self._between(self._reward, 0.0) * slope))

    def _between(self, first: float, last: float) -> Tensor:
        return first + (last - first) * (self.clock[0] / self.clock[1]).clamp(max=1)

    def to_groups(self, values: Tensor) -> Tensor:
        return torch.cat([self._pattern.to_units(rows) for rows in self.layout.to_rows(values)])

    def from_groups(self, groups: Tensor) -> Tensor:
        like = self.layout.to_rows(self.mask)
        parts = zip(groups.chunk(len(like)), like, strict=True)
        rows = [self._pattern.from_units(own, each.shape) for own, each in parts]
        return self.layout.from_rows(rows)


def _hashed(values: Tensor) -> Tensor:
    """Mix the lower 32 bits of each integer. No product overflows 64 bits."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _32_BITS
    return values ^ (values >> 16)


class _EveryStep:
    def plan(self, timeline: Timeline) -> Plan:
        return lambda step: 1.0


class LikeliestMasks(PruningScheduler):
    """Starts the logits from a prior, and after each step takes their masks and sets the clock."""

    pattern: NOfM
    revives = True
    may_use_loss = False

    def __init__(
        self, pattern: NOfM, prior: Mapping[str, Tensor] | Calibrated, prior_strength: float
    ) -> None:
        super().__init__(_EveryStep())
        self.pattern, self.prior, self._strength = pattern, prior, prior_strength

    @property
    def needs_calibration(self) -> bool:
        return isinstance(self.prior, Calibrated)

    def obstacles(self, network: Network) -> Mapping[str, str | None]:
        return self.prior.obstacles(network) if isinstance(self.prior, Calibrated) else {}

    @property
    def needs_trained_weights(self) -> bool:
        return True

    def fit_to(self, timeline: Timeline) -> None:
        super().fit_to(timeline)
        self._length = max(timeline.steps("100%", "maskllm's temperature"), 1)

    def prepare(self, network: Network) -> None:
        super().prepare(network)
        self._allowed: Masks | None = None
        for name, mask in self._masks_in(network).items():
            mask.layout = network.layouts.get(name, Layout())
        if not isinstance(self.prior, Calibrated):
            slots = find_slots(network.model)
            tensors = {name: slot.parameter for name, slot in slots.items()}
            self.prior = checked_masks(self.prior, tensors, aliases_of(slots))
        # A resumed run loads its logits. Until then, the model may hold the pruned weights.
        if network.step == 0:
            self._check_has_choices(network)
            self._favour(network, self._prior_masks(network))

    def _check_has_choices(self, network: Network) -> None:
        if not any(
            (mask.to_groups(network.weights[name] != 0).sum(1) > self.pattern.n).any()
            for name, mask in self._masks_in(network).items()
        ):
            raise UsageError(
                f"These weights are {self.pattern.n}:{self.pattern.m} already, so maskllm has "
                "nothing to choose from. Give it the dense weights, and name a prior such as "
                "sparsegpt, or give the masks as its prior."
            )

    def _prior_masks(self, network: Network) -> Mapping[str, Tensor]:
        if not isinstance(self.prior, Calibrated):
            return self.prior
        if network.calibration is None:
            raise UsageError(
                f"maskllm needs calibration=, some batches of the model's inputs, for its "
                f"{self.prior.name} prior."
            )
        # Each block is calibrated on the pruned ones before it, but only the masks are kept.
        calibration = replace(network.calibration, undo=Undo())
        with calibration.undo.in_any_case():
            found = self.prior.updates(replace(network, calibration=calibration), 1.0)
            return {name: mask for masks in found for name, mask in masks.items()}

    def _favour(self, network: Network, priors: Mapping[str, Tensor]) -> None:
        for name, mask in self._masks_in(network).items():
            if (prior := priors.get(name)) is None:
                rows = mask.layout.to_rows(network.weights[name].abs())
                prior = mask.layout.from_rows(list(map(self.pattern.best, rows)))
            mask.favour(prior, self._strength)

    def _limits(self, network: Network) -> Masks:
        """Find what may be kept: a weight that a given prior has zeroed cannot return.

        That waits for the first update, when a resumed run has its stored weights again.
        """
        if self._allowed is None:
            self._allowed = {}
            if not isinstance(self.prior, Calibrated):
                for name in self.prior.keys() & self._masks_in(network).keys():
                    weight = network.weights[name]
                    if not (allowed := self.prior[name].to(weight.device) | (weight != 0)).all():
                        self._allowed[name] = allowed
                self.prior = {}  # The logits hold the rest of it.
        return self._allowed

    def update(self, network: Network, amount: float) -> Masks:
        masks = self._masks_in(network)
        for mask in masks.values():
            if self.planned is not None:
                mask.clock[:2].copy_(self.planned)
            else:
                mask.clock[0].fill_(network.step)
                mask.clock[1].fill_(self._length)
        chosen = {name: mask.likeliest() for name, mask in masks.items()}
        limits = self._limits(network)
        return chosen | {n: chosen[n] & own.to(chosen[n].device) for n, own in limits.items()}

    def kind_of_step(self, step: int) -> Hashable:
        return "learning"

    def step_numbers(self, step: int) -> list[float]:
        return [step, self._length]

    @staticmethod
    def _masks_in(network: Network) -> dict[str, GumbelMask]:
        return {n: m for n, m in network.parametrizations.items() if isinstance(m, GumbelMask)}


class MaskLearning(Method):
    """A method that takes starting masks as its prior. Others take them as a limit."""

    stays_within_bounds = False

    def under(self, masks: Mapping[str, Tensor]) -> Method:
        if self.needs_calibration:
            raise UsageError(
                "maskllm has two priors: the one that is named, and the masks that it starts "
                "from. Start from dense weights without masks, or name no prior."
            )
        method = self._copy()
        method.bounds = masks
        for scheduler in method.schedulers:
            if isinstance(scheduler, LikeliestMasks):
                scheduler.prior = masks
        return method
