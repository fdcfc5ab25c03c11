"""What masks do to the gradients and the values inside one optimizer step."""

from torch.optim import AdamW

from sparsetrain.base.torch_internals.optimizers import fused_gradient_scale
from sparsetrain.sparsity.engine.first_masks import Setup
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.scheduling import Scheduling
from sparsetrain.sparsity.masking.masked_tensor import MaskedTensor
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.stepping import optimizer_state
from sparsetrain.sparsity.stepping.hooks import Step, StepListener


class MaskedStep(StepListener):
    """The part of a `MaskEngine` that acts in every step, whether or not that step counts."""

    priority = 1  # A method's penalties come after the user's edits.
    mask_set: MaskSet
    scheduling: Scheduling

    def __init__(self, method: Method, setup: Setup) -> None:
        self.method = method
        self._penalties = [scheduler for scheduler in setup.schedulers if scheduler.edits_gradients]
        self._step_factors = setup.step_factors

    @property
    def tensors(self) -> dict[str, MaskedTensor]:
        return self.mask_set.tensors

    @property
    def targets(self) -> dict[str, MaskedTensor]:
        return self.mask_set.targets

    @property
    def step(self) -> int:
        return self.scheduling.step

    def edits_gradients(self) -> bool:
        if self._penalties or self._seeds_moments():
            return True
        return any(mask.edits_gradient for _, mask in self.mask_set.latent)

    def begin(self, step: Step) -> None:
        for tensor, mask in self.mask_set.latent:
            if (held := mask.held()) is not None:
                step.hold(tensor.parameter, held)
        for name, factor in self._step_factors.items():
            step.scale(self.tensors[name].parameter, factor)

    def edit_gradients(self, step: Step) -> None:
        for name, tensor in self.tensors.items():
            parameter, mask = tensor.parameter, tensor.latent
            if mask is not None and mask.edits_gradient:
                mask.edit_own_gradients(parameter.detach(), step.groups)
            if parameter.grad is None or parameter not in step.groups:
                continue
            for penalty in self._penalties:
                penalty.edit_gradient(name, parameter, tensor.parametrization, self.step)
            if mask is not None and mask.edits_gradient:
                # Before torch 2.7, AdamW's groups do not say how it decays.
                decay = {"decoupled_weight_decay": isinstance(step.optimizer, AdamW)}
                mask.edit_gradient(
                    parameter.detach(), parameter.grad, decay | step.groups[parameter]
                )
            if self._seeds_moments():
                optimizer_state.seed_second_moments(step.optimizer, parameter, tensor.mask)

    def restrict_gradients(self, step: Step) -> None:
        for tensor in self.tensors.values():
            tensor.restrict_gradient()

    def update_early(self, step: Step) -> None:
        if fused_gradient_scale(step.optimizer) is not None:
            return
        for tensor in self.targets.values():
            kernel, weight = tensor.parametrization.kernel, tensor.parameter
            if kernel is not None and weight in step.groups and kernel.update(step, weight):
                step.skip(weight)

    def project(self, step: Step) -> None:
        self.mask_set.project(step.skipped)

    def _seeds_moments(self) -> bool:
        """Whether to seed second moments now, which is only in the step after a mask update."""
        update = self.scheduling.latest
        return self.method.seed_moments and update is not None and update.step == self.step
