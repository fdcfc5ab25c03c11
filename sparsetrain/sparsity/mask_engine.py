"""The one owner of a model's masks, the optimizer state that goes with them, and the clock."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS, SGD, Optimizer
from torch.utils.hooks import RemovableHandle

from sparsetrain import ranks
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.first_masks import Setup, follower_masks
from sparsetrain.sparsity.inspection.connectivity import connected_masks
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.inspection.layer_report import Report, build_report
from sparsetrain.sparsity.layers.names import (
    Masks,
    aliases_of,
    checked_masks,
    named_tensors,
    wrappers,
)
from sparsetrain.sparsity.masking import interop
from sparsetrain.sparsity.masking.baking import restore_forward
from sparsetrain.sparsity.masking.dense_gradients import take_dense_gradients
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.masked_tensor import MaskedTensor
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.stepping import added_parameters, optimizer_state
from sparsetrain.sparsity.stepping.hooks import Step, StepListener, listen, stop_listening
from sparsetrain.sparsity.stepping.optimizer_state import Group, Optimizers, groups_by_parameter
from sparsetrain.torch_internals import (
    fused_gradient_scale,
)

STATE_FORMAT = 1


@dataclass(frozen=True)
class MaskUpdate:
    """How much one update changed the masks."""

    step: int
    pruned: int
    grown: int


class MaskEngine(StepListener):
    """The working parts behind a `Sparsifier`. The runner's meters read them; users do not."""

    priority = 1  # A method's penalties come after the user's edits.

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        method: Method,
        setup: Setup,
        scaler: GradScaler | None,
    ) -> None:
        self.step = 0
        """Applied optimizer steps."""
        self.last_update: MaskUpdate | None = None
        self._model, self._method, self._scaler = model, method, scaler
        self._base = replace(setup.network, weights={}, masks={})
        self._schedulers, self._followers = setup.schedulers, setup.followers
        self._aliases = aliases_of(setup.slots)
        self._added = {
            setup.slots[name].parameter: parameters
            for name, mask in setup.network.parametrizations.items()
            if (parameters := list(mask.parameters()))
        }
        if self._added and any(isinstance(w, DistributedDataParallel) for w in wrappers(model)):
            raise UsageError(
                "This method adds parameters, which an existing DistributedDataParallel would "
                "not average. Call sparsify before you wrap the model."
            )
        self._optimizers: list[Optimizer] = []
        self._name_hooks: list[RemovableHandle] = []
        self._postponed: int | None = None
        self._removed = False
        self._writes = 0
        self._waiting: set[Optimizer] = set()
        optimizers = optimizer_state.as_optimizers(optimizer)
        new_groups = self._check_optimizers(optimizers, [s.parameter for s in setup.slots.values()])
        self._install(setup)
        self._attach(optimizers, new_groups)

    @property
    def masks(self) -> Masks:
        return {name: tensor.mask.clone() for name, tensor in self.tensors.items()}

    @property
    def revision(self) -> object:
        """Changes whenever the masks, or the gradients that the next step needs, may have."""
        return self._writes, self._armed, self.step if self._derived else None

    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        self._check_not_removed()
        if self._derived:
            raise UsageError("This method's masks follow from its weights, so they cannot be set.")
        with torch.no_grad():
            self._write(self._checked(masks))

    def attach(self, optimizer: Optimizers) -> None:
        self._check_not_removed()
        optimizers = optimizer_state.as_optimizers(optimizer)
        new_groups = self._check_optimizers(
            optimizers, [t.parameter for t in self.tensors.values()]
        )
        self._detach()
        self._attach(optimizers, new_groups)

    def remove(self) -> None:
        if self._removed:
            return
        for optimizer in self._optimizers:
            added_parameters.withdraw(optimizer, [p for each in self._added.values() for p in each])
        self._detach()
        for tensor in self.tensors.values():
            tensor.remove()
        for parameter in self._stopped:
            parameter.requires_grad_(True)
        restore_forward(self._base.model)
        interop.refresh_ddp_exclusions(self._model)
        self._removed = True

    def report(self, example: Any = None) -> Report:
        example, model = self._base.example if example is None else example, self._base.model
        masks = {name: tensor.mask for name, tensor in self.tensors.items()}
        if example is None:
            return build_report(model, masks, self.targets, None, {})
        connected = connected_masks(model, masks, example)
        return build_report(model, masks, self.targets, weight_uses(model, example), connected)

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": STATE_FORMAT,
            "step": self.step,
            "seed": self._base.seed,
            "postponed": self._postponed,
            "last_update": None if self.last_update is None else dict(vars(self.last_update)),
            "masks": self.masks,
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_not_removed()
        if state.get("format") != STATE_FORMAT:
            raise UsageError(
                f"This is no Sparsifier state of format {STATE_FORMAT}: its format is "
                f"{state.get('format')!r}. If a newer sparsetrain wrote it, upgrade."
            )
        masks = self._checked(state["masks"])
        if missing := self.tensors.keys() - masks.keys():
            raise UsageError(f"The state has no mask for {', '.join(map(repr, sorted(missing)))}.")
        expected = [scheduler.state_dict().keys() for scheduler in self._schedulers]
        if [saved.keys() for saved in state["schedulers"]] != expected:
            raise UsageError("The state was saved under another method.")
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
        for name, tensor in self.tensors.items():
            tensor.parametrization.write(masks[name])
            tensor.project()
        self.step, self._postponed = state["step"], state["postponed"]
        self.last_update = state["last_update"] and MaskUpdate(**state["last_update"])
        self._base = replace(self._base, seed=state["seed"])
        self._start_waiting()

    @contextmanager
    def rewound_afterwards(self) -> Iterator[None]:
        """Take steps that do not count: the clock, masks and scheduler state return on leaving."""
        state, waiting = self.state_dict(), set(self._waiting)
        totals = [capture.total for capture in self._captures]
        try:
            yield
        finally:
            self.load_state_dict(state)
            self._waiting = waiting
            for capture, total in zip(self._captures, totals, strict=True):
                capture.total = total

    def edits_gradients(self) -> bool:
        return self._seeds_moments() or any(mask.edits_gradient for _, mask in self._latent)

    def begin(self, step: Step) -> None:
        for tensor, mask in self._latent:
            if (held := mask.held()) is not None:
                step.hold(tensor.parameter, held)

    def edit_gradients(self, step: Step) -> None:
        for tensor in self.tensors.values():
            parameter, mask = tensor.parameter, tensor.latent
            if parameter.grad is None or parameter not in step.groups:
                continue
            if mask is not None and mask.edits_gradient:
                mask.edit_gradient(parameter.detach(), parameter.grad, step.groups[parameter])
            if self._seeds_moments():
                optimizer_state.seed_second_moments(step.optimizer, parameter, tensor.mask)

    def restrict_gradients(self, step: Step) -> None:
        for tensor in self.tensors.values():
            tensor.restrict_gradient()

    def update_early(self, step: Step) -> None:
        if type(step.optimizer) is SGD and fused_gradient_scale(step.optimizer) is None:
            for tensor in self.targets.values():
                if (kernel := tensor.parametrization.kernel) is not None and kernel.trains_sparse:
                    kernel.take_over_sgd(step, tensor.parameter)

    def project(self, step: Step) -> None:
        for tensor in self.tensors.values():
            if tensor.parameter not in step.skipped:
                tensor.project()

    def finish(self, step: Step) -> None:
        self._waiting.discard(step.optimizer)
        if self._waiting:
            return
        self.step += 1
        for tensor, mask in self._derived:
            mask.refresh(tensor.parameter.detach())
        if any(scheduler.is_due(self.step) for scheduler in self._schedulers):
            self._postponed = self.step
        if self._armed or self._postponed is not None:
            self._run_schedulers()
        self._start_waiting()

    @torch.no_grad()
    def _run_schedulers(self) -> None:
        gradients = self._take_gradients() if self._armed else {}
        if gradients:
            for scheduler in self._schedulers:
                scheduler.observe(self._network(self.step, gradients))
        if (due := self._postponed) is None:
            return
        if not all(gradient.isfinite().all() for gradient in gradients.values()):
            warnings.warn(
                "A mask update waits for the next step, since the dense gradient is not finite.",
                stacklevel=2,
            )
            return
        self._postponed = None
        before = {name: tensor.mask.clone() for name, tensor in self.targets.items()}
        for scheduler in self._schedulers:
            if (amount := scheduler.plan(due)) is not None:
                self._write(self._checked(scheduler.update(self._network(due, gradients), amount)))
        after = [(before[name], tensor.mask) for name, tensor in self.targets.items()]
        pruned = int(sum((old & ~new).count_nonzero().cpu() for old, new in after))
        grown = int(sum((new & ~old).count_nonzero().cpu() for old, new in after))
        self.last_update = MaskUpdate(self.step, pruned, grown)
        if grown and self._method.restart_momentum:
            for optimizer in self._optimizers:
                optimizer_state.clear_momentum(optimizer)

    def _take_gradients(self) -> dict[str, Tensor]:
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        found = take_dense_gradients(self.targets, scale)
        if not found and self._postponed is not None:
            raise UsageError(
                "A mask update needs the dense gradient, but no backward() reached the masked "
                "weights since the last step."
            )
        return found

    def _network(self, step: int, gradients: Mapping[str, Tensor]) -> Network:
        return replace(
            self._base,
            weights={name: tensor.parameter.detach() for name, tensor in self.targets.items()},
            masks={name: tensor.mask for name, tensor in self.targets.items()},
            step=step,
            gradients=gradients,
        )

    def _write(self, masks: Masks) -> None:
        masks = follower_masks(masks, self._followers) | masks
        self._writes += 1
        names = sorted(masks)
        agreed = ranks.tensors_from_main([masks[name] for name in names])
        homes = [(optimizer, groups_by_parameter(optimizer)) for optimizer in self._optimizers]
        for name, mask in zip(names, agreed, strict=True):
            self.tensors[name].write(mask, homes)

    def _start_waiting(self) -> None:
        """Start the next step. It counts once every optimizer in `_clock` has stepped."""
        self._waiting = set(self._clock)
        self._armed = any(
            scheduler.wants_gradients(step)
            for scheduler in self._schedulers
            for step in (self.step + 1, self._postponed)
            if step is not None
        )
        for capture in self._captures:
            capture.armed = self._armed

    def _install(self, setup: Setup) -> None:
        captures = any(scheduler.uses_gradients for scheduler in self._schedulers)
        self._stopped = [
            parameter
            for parameter in self._base.model.parameters()
            if parameter.requires_grad and not self._method.rule.trains_weights
        ]
        for parameter in self._stopped:
            parameter.requires_grad_(False).grad = None
        for name, values in setup.redrawn.items():
            setup.slots[name].parameter.copy_(values)
        self.targets = {
            name: MaskedTensor(setup.slots[name], mask, captures)
            for name, mask in setup.network.parametrizations.items()
        }
        self.tensors = self.targets | {
            name: MaskedTensor(setup.slots[name], Mask(setup.slots[name].parameter), False)
            for name in self._followers
        }
        self._latent = [(t, t.latent) for t in self.targets.values() if t.latent is not None]
        self._derived = [(tensor, mask) for tensor, mask in self._latent if mask.is_derived]
        self._captures = [c for t in self.targets.values() if (c := t.parametrization.capture)]
        self._write(dict(setup.network.masks))
        interop.refresh_ddp_exclusions(self._model)
        interop.support_averaged_models()

    def _check_optimizers(
        self, optimizers: list[Optimizer], masked: list[Tensor]
    ) -> list[tuple[Optimizer, Group]]:
        """Refuse optimizers that cannot work, and plan groups for the parameters we add."""
        if self._method.updates_masks and any(
            isinstance(optimizer, LBFGS) for optimizer in optimizers
        ):
            raise UsageError(
                "LBFGS keeps a history over all weights, which a mask update would invalidate. "
                "Use it with fixed or one-shot masks, or choose another optimizer."
            )
        if self._method.seed_moments and optimizers and all(isinstance(o, SGD) for o in optimizers):
            warnings.warn(
                "seed_moments does nothing under SGD, which has no second moments.", stacklevel=1
            )
        stepped = {p for optimizer in optimizers for p in groups_by_parameter(optimizer)}
        if optimizers and masked and stepped.isdisjoint(self._base.model.parameters()):
            raise UsageError("The optimizer holds none of this model's parameters.")
        rule, timeline = self._method.rule, self._base.timeline
        return added_parameters.plan_groups(
            optimizers, self._added, lambda group: rule.group_options(group, timeline)
        )

    def _attach(self, optimizers: list[Optimizer], groups: list[tuple[Optimizer, Group]]) -> None:
        for optimizer, group in groups:
            optimizer.add_param_group(group)
        self._optimizers = optimizers
        ours = {tensor.parameter for tensor in self.tensors.values()}
        ours.update(parameter for each in self._added.values() for parameter in each)
        self._clock = [o for o in optimizers if not ours.isdisjoint(groups_by_parameter(o))]
        self._clock = self._clock or optimizers
        for optimizer in optimizers:
            listen(optimizer, self)
            self._name_hooks += optimizer_state.key_state_by_name(
                optimizer, lambda: named_tensors(self._model)
            )
            homes = groups_by_parameter(optimizer)
            for tensor in self.tensors.values():
                tensor.reset_pruned_state(optimizer, homes)
        self._start_waiting()

    def _detach(self) -> None:
        for optimizer in self._optimizers:
            stop_listening(optimizer, self)
        while self._name_hooks:
            self._name_hooks.pop().remove()
        self._optimizers = []

    def _seeds_moments(self) -> bool:
        update = self.last_update
        return self._method.seed_moments and update is not None and update.step == self.step

    def _checked(self, masks: Mapping[str, Tensor]) -> Masks:
        parameters = {name: tensor.parameter for name, tensor in self.tensors.items()}
        return checked_masks(masks, parameters, self._aliases)

    def _check_not_removed(self) -> None:
        if self._removed:
            raise UsageError("This Sparsifier was removed. Call st.sparsify again.")
