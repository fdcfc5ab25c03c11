"""Training a student towards a teacher: its outputs (Hinton et al. 2015), and its blocks' outputs
by SquareHead (Kurtic et al. 2023).
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.data.dataset import Batch
from sparsetrain.errors import UsageError, check_at_least
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.tasks.protocol import Task, TaskWrapper
from sparsetrain.tasks.supervised import logits_of, shape_of

#: Added to the mean square of the teacher's features. SquareHead's authors take bfloat16's epsilon.
_EPSILON = torch.finfo(torch.bfloat16).eps


@dataclass(frozen=True)
class DistillSettings:
    """The `distill` section of a config. conf/config.yaml explains each field."""

    teacher: str | None = None
    stage: str | None = None
    task_weight: float = 0.5
    output_weight: float = 0.5
    temperature: float = 2.0
    outputs: Literal["auto", "logits", "values"] = "auto"
    squarehead_weight: float = 0.0
    blocks: str | Sequence[str] | None = None
    other_data: bool = False
    allow_import: bool = False

    def __post_init__(self) -> None:
        for name in ("task_weight", "output_weight", "squarehead_weight"):
            check_at_least(f"distill.{name}", getattr(self, name), 0)
        check_at_least("distill.temperature", self.temperature, 1e-3)
        if not (self.output_weight or self.squarehead_weight):
            raise UsageError("distill.output_weight or distill.squarehead_weight must be above 0.")
        if self.blocks is not None and not self.squarehead_weight:
            raise UsageError("distill.blocks does nothing without distill.squarehead_weight.")


@dataclass(frozen=True)
class _Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class Distilled(TaskWrapper):
    """A task whose loss also pulls the model towards a frozen teacher.

    Hooks record each call that the inner task makes of the student, and the teacher is then called
    with the same arguments. So it sees the same augmentation, whatever form a batch has.
    """

    def __init__(
        self,
        inner: Task,
        teacher: nn.Module,
        settings: DistillSettings,
        blocks: Sequence[str],
        teacher_flops: int,
    ) -> None:
        super().__init__(inner)
        self.teacher = teacher.eval().requires_grad_(False)
        self._settings, self._blocks = settings, blocks
        self.extra_flops = teacher_flops
        """What the teacher's forward pass adds to the cost of training on one example."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with _recorded(model, self._blocks) as (calls, features):
            own = self.inner.loss(model, batch)
        if not calls:
            raise UsageError("Distillation needs a task whose loss calls the model as a whole.")
        if next(self.teacher.parameters()).device != own.device:
            self.teacher.to(own.device)
        with torch.no_grad(), _recorded(self.teacher, self._blocks) as (_, wanted_features):
            wanted = [self.teacher(*call.args, **call.kwargs) for call in calls]
        settings, term = self._settings, own.new_zeros(())
        if settings.output_weight:
            labelled = self.inner.labelled(batch) if hasattr(self.inner, "labelled") else None
            for call, output in zip(calls, wanted, strict=True):
                distance = self._distance(logits_of(call.output), logits_of(output), labelled)
                term = term + settings.output_weight * distance / len(calls)
        if settings.squarehead_weight:
            real = calls[0].kwargs.get("attention_mask")
            distance = squarehead(features, wanted_features, real)
            term = term + settings.squarehead_weight * distance / len(calls)
        return settings.task_weight * own + self.inner.count(batch) * term

    def _distance(self, student: Any, teacher: Any, labelled: Tensor | None) -> Tensor:
        """Measure how far the student's outputs are from the teacher's, per example or token."""
        if not isinstance(student, Tensor) or getattr(teacher, "shape", None) != student.shape:
            raise UsageError(
                "distill.output_weight needs one tensor of the same shape from both models, but "
                f"the student returns {shape_of(student)} and the teacher {shape_of(teacher)}."
            )
        if self._settings.outputs == "values":
            return functional.mse_loss(student, teacher)
        axis = 1 if student.dim() > 3 else -1  # A segmentation map has its classes on axis 1.
        if student.dim() < 2 or student.shape[axis] < 2:
            raise UsageError("A single output has no softmax. Set distill.outputs=values.")
        temperature = self._settings.temperature
        own = functional.log_softmax(student / temperature, axis)
        wanted = functional.log_softmax(teacher / temperature, axis)
        divergence = functional.kl_div(own, wanted, reduction="none", log_target=True).sum(axis)
        return temperature**2 * _mean_where(divergence, labelled)


def squarehead(student: Sequence[Tensor], teacher: Sequence[Tensor], real: Tensor | None) -> Tensor:
    """Compute the SquareHead loss from the outputs of both models' blocks.

    Each block adds the mean squared difference of its two outputs, divided by the mean square of
    the teacher's. `real` marks the tokens that are no padding. The ratio is taken in each
    micro-batch, so it depends a little on `train.accumulate` and on the number of ranks.
    """
    student_shapes = [tuple(output.shape) for output in student]
    teacher_shapes = [tuple(output.shape) for output in teacher]
    if student_shapes != teacher_shapes or not student:
        raise UsageError(
            "SquareHead needs blocks with outputs of the same shapes in both models, but the "
            f"student's are {student_shapes[:4]} and the teacher's {teacher_shapes[:4]}. Name "
            "them in distill.blocks, or distil the outputs alone."
        )
    ratios = []
    for own, wanted in zip(student, teacher, strict=True):
        counted = real if real is not None and real.shape == own.shape[:-1] else None
        difference, size = (
            _mean_where(values.square().mean(-1), counted)
            for values in (own.float() - wanted.float(), wanted.float())
        )
        ratios.append(difference / (size + _EPSILON))
    return torch.stack(ratios).sum()


def _mean_where(values: Tensor, counted: Tensor | None) -> Tensor:
    if counted is None:
        return values.mean()
    return torch.where(counted.bool(), values, 0).sum() / counted.sum().clamp(min=1)


@contextmanager
def _recorded(
    model: nn.Module, blocks: Sequence[str]
) -> Iterator[tuple[list[_Call], list[Tensor]]]:
    """Record the model's calls and its named blocks' outputs, in order, inside a `with`."""
    calls: list[_Call] = []
    features: list[Tensor] = []

    def see_call(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        calls.append(_Call(args, kwargs, output))

    def see_block(_: nn.Module, __: Any, output: Any) -> None:
        features.append(next(tensors_in(output)).clone())  # A later layer may overwrite it.

    with ExitStack() as stack:
        stack.enter_context(model.register_forward_hook(see_call, with_kwargs=True))
        for name in blocks:
            stack.enter_context(model.get_submodule(name).register_forward_hook(see_block))
        yield calls, features
