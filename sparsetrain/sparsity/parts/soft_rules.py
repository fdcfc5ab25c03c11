"""Gradient rules whose forward pass does more than mask: S-STE, and variational dropout."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.base.torch_internals.modules import convolve
from sparsetrain.durations import Duration, Timeline
from sparsetrain.errors import UsageError, check_at_least, refuse_in_new_runs
from sparsetrain.sparsity.calibration import layer_inputs
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.sparsity.layers.names import find_slots, stored_parameter
from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask, straight_through
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import NOfM
from sparsetrain.sparsity.parts.rules import GradientRule
from sparsetrain.sparsity.parts.schedulers import PruningScheduler
from sparsetrain.sparsity.stepping.optimizer_state import Group

#: Molchanov et al.'s fit of the KL divergence.
_K1, _K2, _K3 = 0.63576, 1.87320, 1.48695
_INITIAL_LOG_VARIANCE = -10.0
#: The authors' bound on log(σ² / weight²), past which the KL term has no gradient.
_LARGEST_LOG_ALPHA = 8.0


@dataclass(frozen=True)
class SoftStraightThrough(GradientRule):
    """S-STE: each group shrinks by its largest pruned magnitude, and a fixed scale restores it."""

    pattern: NOfM
    keeps_pruned_values = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        return _SoftMask(weight, self.pattern)


class _SoftMask(LatentMask):
    scale: Tensor
    #: The starting mask of `Method.under`, if there is one.
    allowed: Tensor | None = None

    def __init__(self, weight: Tensor, pattern: NOfM) -> None:
        super().__init__(weight)
        self.register_buffer("scale", weight.new_ones(()))
        self._pattern, self._layout = pattern, Layout()

    def start(self, weight: Tensor, first_mask: Tensor, layout: Layout) -> None:
        """Fit the scale by least squares, so that the shrunk weight is nearest the original."""
        self._layout, wide = layout, torch.promote_types(weight.dtype, torch.float32)
        shrunk = (self._shrunk(weight) * first_mask).to(wide)
        if (size := shrunk.square().sum()) > 0:
            self.scale.copy_((weight * shrunk).sum() / size)

    def why_dense(self) -> None:
        return None

    def effective(self, weight: Tensor) -> Tensor:
        return straight_through(self.scale * self.select(self._shrunk(weight.detach())), weight)

    def stored_for(self, values: Tensor) -> Tensor:
        thresholds = self._thresholds(torch.where(self.mask, torch.inf, values))
        # A group that keeps more than N, as only `set_masks` allows, has no such threshold.
        return values / self.scale + thresholds.nan_to_num(posinf=0).copysign(values)

    def mask_of_average(self, average: Tensor) -> Tensor:
        """An average has its own top N, and under another mask would keep fewer than N."""
        pattern = self._pattern
        found: list[Tensor] = []
        allowed = torch.ones_like(self.mask) if self.allowed is None else self.allowed
        allowed = allowed.to(average.device)
        for rows in self._layout.to_rows(average.abs().where(allowed, -torch.inf)):
            found += pattern.select({"rows": rows}, rows.numel() * pattern.n // pattern.m).values()
        return self._layout.from_rows(found) & allowed

    def _shrunk(self, weight: Tensor) -> Tensor:
        thresholds = self._thresholds(weight)
        return weight - weight.clamp(-thresholds, thresholds)

    def _thresholds(self, weight: Tensor) -> Tensor:
        """Give each entry the largest magnitude in its group that is not among the top N."""
        pattern, found = self._pattern, []
        for rows in self._layout.to_rows(weight):
            groups = pattern.to_units(rows)
            # Not `kthvalue`, for which older versions of PyTorch have no deterministic kernel.
            threshold = groups.abs().sort(dim=1).values[:, -pattern.n - 1, None]
            found.append(pattern.from_units(threshold.expand_as(groups), rows.shape))
        return self._layout.from_rows(found)


@dataclass(frozen=True)
class GaussianNoise(GradientRule):
    """Each weight learns a variance σ², and is pruned if log(σ² / weight²) passes `threshold`."""

    threshold: float = 3.0
    noise_lr: float | None = None
    keeps_pruned_values = learns_masks = needs_adam = True

    def parametrization(self, weight: Tensor, generator: torch.Generator) -> Mask:
        return _NoisyMask(weight, self.threshold)

    def group_options(self, weights: Group, timeline: Timeline) -> Group:
        return {"weight_decay": 0.0} | ({} if self.noise_lr is None else {"lr": self.noise_lr})


class _NoisyMask(LatentMask):
    is_derived = is_stored_where_kept = True
    dense_products = 2

    def __init__(self, weight: Tensor, threshold: float) -> None:
        super().__init__(weight)
        self.log_variance = nn.Parameter(torch.full_like(weight, _INITIAL_LOG_VARIANCE))
        self._threshold, self._is_transposed = threshold, False
        self._allowed: Tensor | None = None

    def start(self, weight: Tensor, first_mask: Tensor, layout: Layout) -> None:
        self._is_transposed = layout.is_transposed
        self._allowed = None if first_mask.all() else first_mask

    def log_alpha(self, weight: Tensor) -> Tensor:
        return self._log_ratio(_squares(weight)).clamp(-_LARGEST_LOG_ALPHA, _LARGEST_LOG_ALPHA)

    @torch.no_grad()
    def kl_gradients(self, weight: Tensor, scale: float | Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients of `scale` × the summed KL term, for the weight and log-variance.

        They are written out, since autograd would make three times as many passes over the weight.
        """
        squares = _squares(weight)
        ratio = self._log_ratio(squares)
        bump = (ratio * _K3).add_(_K2).sigmoid_()
        bump.addcmul_(bump, bump, value=-1)
        slope = ratio.neg().sigmoid_().mul_(-0.5 * scale)
        if isinstance(scale, Tensor) or not weight.is_cpu:
            # A product rounds alike with a number and with a tensor, and so eagerly and in a graph.
            slope.sub_(bump.mul_(_K1 * _K3 * scale))
        else:
            slope.sub_(bump, alpha=_K1 * _K3 * scale)
        slope.mul_(ratio.abs_().le_(_LARGEST_LOG_ALPHA))
        return (slope * weight).div_(squares).mul_(-2), slope

    def _log_ratio(self, squares: Tensor) -> Tensor:
        return self.log_variance.float() - squares.log()

    def why_dense(self) -> str | None:
        return "variational dropout trains on every weight" if self._learns() else None

    def effective(self, weight: Tensor) -> Tensor:
        """Training uses every weight, so that one which is drowned in noise can come back."""
        return self._within_bounds(weight) if self._learns() else self.select(weight)

    def after_layer(self, layer: Any, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        """Add the weights' noise to the layer's output, as a forward hook.

        Drawing it for each output and example gives far steadier gradients than drawing each
        weight.
        """
        if not self._learns():
            return output
        weight = stored_parameter(layer, "weight")
        squares = next(tensors_in([args, kwargs])).square()
        variances = (self.log_alpha(weight).exp() * weight.square()).to(weight.dtype)
        variances = self._within_bounds(variances)
        if isinstance(layer, layer_inputs.CONVOLUTIONS):
            spread = convolve(layer, squares, variances)
        else:
            spread = functional.linear(squares, variances.T if self._is_transposed else variances)
        return output + ((spread.float() + 1e-8).sqrt() * torch.randn_like(output)).to(output.dtype)

    def refresh(self, weight: Tensor) -> None:
        with torch.no_grad():
            self.write(self._within_bounds(self.log_alpha(weight) < self._threshold))

    def _learns(self) -> bool:
        return self.training and torch.is_grad_enabled()

    def _within_bounds(self, values: Tensor) -> Tensor:
        return values if self._allowed is None else values * self._allowed.to(values.device)


def _squares(weight: Tensor) -> Tensor:
    """Square the weights, and keep the squares above 0 so that they have a logarithm."""
    return weight.float().square().add_(1e-16)


def kl_divergence(log_alpha: Tensor) -> Tensor:
    """Return each weight's KL divergence from the log-uniform prior, which noise lowers to 0.

    Training never computes it. `_NoisyMask.kl_gradients` writes out its gradient instead.
    """
    return _K1 - _K1 * (_K2 + _K3 * log_alpha).sigmoid() + 0.5 * functional.softplus(-log_alpha)


class _Never:
    def plan(self, timeline: Timeline) -> Any:
        return lambda step: None


class KlPenalty(PruningScheduler):
    """Adds the gradient of variational dropout's KL term, which rises from `start` to `end`."""

    may_use_loss = False
    edits_gradients = True

    def __init__(self, strength: float, start: Duration, end: Duration) -> None:
        super().__init__(_Never())
        check_at_least("kl_weight", strength, 0)
        self._strength, self._ramp = strength, (start, end)

    def obstacles(self, network: Network) -> Mapping[str, str | None]:
        slots, modules = find_slots(network.model), network.model.modules()
        never_called = {m.out_proj for m in modules if isinstance(m, nn.MultiheadAttention)}
        return {
            name: "attention never calls it, so it gets no noise"
            if slots[name].module in never_called
            else layer_inputs.obstacle(slots[name])
            for name in network.weights
        }

    def prepare(self, network: Network) -> None:
        if not network.training_examples:
            raise UsageError(
                "Variational dropout weighs its KL term against the whole training set, so pass "
                "training_examples=, the number of its examples or tokens."
            )
        self._scale = self._strength / network.training_examples
        super().prepare(network)

    def fit_to(self, timeline: Timeline) -> None:
        start, end = self._ramp
        self._start = timeline.steps(start, "start")
        self._end = timeline.steps(end, "end")
        if self._start > self._end:
            raise UsageError(f"The KL term would start at step {self._start}, after its end.")
        if 0 < (timeline.total_steps or 0) <= self._start:
            refuse_in_new_runs(
                f"The KL term would start at step {self._start}, when the run is over."
            )

    def kind_of_step(self, step: int) -> Hashable:
        return self._share_after(step - 1) > 0

    def step_numbers(self, step: int) -> list[float]:
        return [self._share_after(step - 1) * self._scale]

    def _share_after(self, step: int) -> float:
        if step >= self._end:
            return 1.0
        return (step - self._start) / (self._end - self._start) if step > self._start else 0.0

    def edit_gradient(self, name: str, parameter: Tensor, mask: Mask, step: int) -> None:
        if not isinstance(mask, _NoisyMask) or not (share := self._share_after(step)):
            return
        scale = share * self._scale if self.planned is None else self.planned[0]
        extras = mask.kl_gradients(parameter, scale)
        for tensor, extra in zip((parameter, mask.log_variance), extras, strict=True):
            if tensor.grad is not None:
                tensor.grad.add_(extra)
