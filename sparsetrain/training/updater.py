"""From gradients to new weights: the optimizers, learning rates, loss scaling and clipping."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import SGD, Adam, AdamW

from sparsetrain.base.declarations import is_declared, is_known
from sparsetrain.base.graphs import has_graphs
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.masking.preservation import preserved_buffers, put_back
from sparsetrain.sparsity.stepping.state_names import (
    lay_out_like_parameters,
    load_named_state,
    named_state,
)
from sparsetrain.training.any_optimizer import AnyOptimizer
from sparsetrain.training.optimizer_trial import Handling, set_mode, try_out
from sparsetrain.training.optimizers import OptimizerRecipe
from sparsetrain.training.settings import TrainSettings


class Updater:
    """Gives the trainer one interface to its optimizers, whether they are ours or not."""

    def __init__(
        self,
        model: nn.Module,
        recipe: OptimizerRecipe | AnyOptimizer,
        settings: TrainSettings,
        device: torch.device,
    ) -> None:
        self._model, self._clip_norm = model, settings.clip_norm
        self._is_ours = isinstance(recipe, OptimizerRecipe)
        self._handling = try_out(recipe, model) if isinstance(recipe, AnyOptimizer) else Handling()
        fused = has_graphs(device) if settings.fused is None else settings.fused
        built = recipe.build(model, fused)
        self.optimizers = built if isinstance(built, list) else [built]
        set_mode(self.optimizers, "train")
        self.scaler = GradScaler(device.type) if settings.precision == "fp16" else None
        if self.scaler is not None and (self._handling.gives_closure or len(self.optimizers) > 1):
            raise UsageError(
                "train.precision=fp16 skips steps that overflow, which works only with a single "
                "optimizer that needs no closure. Use bf16."
            )
        self.lr = float(self._groups()[0].get("lr") or 0) if recipe.lr is None else recipe.lr
        self.note_parameters()

    def replay_obstacle(self) -> str | None:
        """Say why a graph cannot hold the optimizers' steps, or return None if it can."""
        if self.scaler is not None:
            return "train.precision=fp16 checks each step for overflow on the host (bf16 does not)"
        for optimizer in self.optimizers:
            name, groups = type(optimizer).__name__, optimizer.param_groups
            if self._handling.gives_closure:
                return f"{name} evaluates the loss again within its step"
            if is_declared(optimizer):
                continue
            if not is_known(optimizer):
                return f"the optimizer {name} is not declared safe to replay, by st.replayable"
            is_fused = type(optimizer) in (SGD, Adam, AdamW) and all(g["fused"] for g in groups)
            if is_fused or all(group.get("capturable") for group in groups):
                continue
            if self._is_ours:
                return (
                    "train.fused=false takes an optimizer that reads its learning rate on the host"
                )
            keys = [f"optim.{key}=true" for key in ("capturable", "fused") if key in groups[0]]
            can_help = keys and ("capturable" in groups[0] or type(optimizer) is SGD)
            return f"{name} does part of its step on the host" + (
                f" (with {keys[0]} it does not)" if can_help else ""
            )
        return None

    def rates(self, factor: float) -> list[float]:
        """Return each group's learning rate: `factor` times the one that it started with."""
        return [float(lr) * factor for lr in self._base_lrs if lr is not None]

    def set_rates(self, rates: Iterable[float | Tensor]) -> None:
        for group, rate in zip(self._scheduled_groups(), rates, strict=True):
            group["lr"] = rate

    @contextmanager
    def rates_from(self, rates: Tensor) -> Iterator[None]:
        """Inside the block the learning rates are tensors, whose values a graph does not freeze."""
        numbers = [group["lr"] for group in self._scheduled_groups()]
        self.set_rates(rates.float())
        try:
            yield
        finally:
            self.set_rates(numbers)

    def note_parameters(self) -> None:
        """Record the parameters and base learning rates. Call it again if a method adds some."""
        self._parameters = list(self._model.parameters())
        self._base_lrs = [group.get("lr") for group in self._groups()]

    def zero_grad(self) -> None:
        """Clear all gradients, also those that no optimizer would clear and that would pile up."""
        for parameter in self._parameters:
            parameter.grad = None

    def backward(self, summed_loss: Tensor, share: float | Tensor) -> None:
        """Add the gradient of `share` times the loss."""
        if self.scaler is not None:
            self.scaler.scale(summed_loss * share).backward()
        elif isinstance(share, Tensor):
            summed_loss.backward(share.to(summed_loss.dtype).expand_as(summed_loss))
        else:  # Passing the share as the starting gradient saves a multiplication in the graph.
            summed_loss.backward(torch.full_like(summed_loss, share))

    def unscale(self) -> None:
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizers[0])

    def apply(self, recompute: Callable[[], Tensor]) -> int:
        """Step on the present gradients. Returns how often `recompute` was called for new ones."""
        self._clip()
        if self.scaler is not None:
            self.scaler.step(self.optimizers[0])
            self.scaler.update()
            return 0
        passes = 0

        def closure() -> Any:
            nonlocal passes
            passes += 1
            # BatchNorm's statistics come from the first pass alone, as SAM's authors advise.
            with torch.enable_grad(), preserved_buffers(self._model):
                loss = recompute()
            self._clip()
            return loss

        for optimizer in self.optimizers:
            if self._handling.gives_closure:
                optimizer.step(closure)
            else:
                optimizer.step()
        return passes

    @property
    def has_own_weights(self) -> bool:
        """Whether the weights to evaluate are not those that are being trained."""
        return any(hasattr(optimizer, "eval") for optimizer in self.optimizers)

    @contextmanager
    def weights_to_evaluate(self) -> Iterator[None]:
        """Inside the block, the model has a schedule-free optimizer's weights for evaluation.

        Its `train()` does not undo its `eval()` exactly, so the weights are put back from a copy.
        """
        held = self._model.parameters() if self.has_own_weights else ()
        saved = [(parameter, parameter.detach().clone()) for parameter in held]
        set_mode(self.optimizers, "eval")
        try:
            yield
        finally:
            set_mode(self.optimizers, "train")
            for parameter, values in saved:
                put_back(parameter, values)

    def state_dict(self) -> Any:
        """Save our optimizers' state by parameter name, and other people's by their own method.

        Those may keep state in their groups, or beside them, where we would not find it.
        """
        if self._is_ours:
            return named_state(self.optimizers[0], named_tensors(self._model))
        return [self._handling.state_of(optimizer) for optimizer in self.optimizers]

    def load_state_dict(self, state: Any) -> None:
        if isinstance(state, Mapping):
            load_named_state(self.optimizers[0], named_tensors(self._model), state)
            return
        for optimizer, saved in zip(self.optimizers, state, strict=True):
            self._handling.restore(optimizer, saved)
            lay_out_like_parameters(optimizer)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _scheduled_groups(self) -> list[dict[str, Any]]:
        """Leave out the groups of optimizers that work out their own learning rate."""
        return [g for g, lr in zip(self._groups(), self._base_lrs, strict=True) if lr is not None]

    def _clip(self) -> None:
        if self._clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._clip_norm)
