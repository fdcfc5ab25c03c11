"""One class for each example, by cross-entropy."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain.base.accelerators import widest_float
from sparsetrain.base.measures import CLASSIFICATION_MEASURES
from sparsetrain.base.seeds import derive_seed, seeded
from sparsetrain.data.dataset import Batch, Dataset
from sparsetrain.errors import UsageError
from sparsetrain.tasks.protocol import Sums
from sparsetrain.tasks.supervised import Supervised, shape_of


@dataclass(frozen=True)
class Softening:
    """The keys of `train` that soften the labels of the batches that are trained on."""

    label_smoothing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0


@dataclass(frozen=True)
class _SoftLabels:
    """The targets of an augmented batch: labels or probabilities, each with its share of loss."""

    shares: tuple[tuple[float, Tensor], ...]
    smoothing: float

    def __len__(self) -> int:
        _, targets = self.shares[0]
        return len(targets)


class Classification(Supervised):
    """Predict one class for each example, by cross-entropy.

    The model returns one logit for each class, and a target is a class's number. The measures are
    `accuracy`, `top5_accuracy` and `loss`. In a run, `train.label_smoothing`, `train.mixup` and
    `train.cutmix` change the batches that are trained on, and never those that are scored.

    Args:
        data: The dataset. Its `classes` is the number of logits that the model must return.

    Reference:
        Zhang et al. 2018, [mixup: Beyond Empirical Risk
        Minimization](https://arxiv.org/abs/1710.09412). Yun et al. 2019,
        [CutMix](https://arxiv.org/abs/1905.04899).

    Examples:
        >>> from sparsetrain import data, tasks
        >>> task = tasks.Classification(data.fashion_mini())
        >>> logits, labels = torch.zeros(2, 10), torch.tensor([3, 7])
        >>> round(task.summed_loss(logits, labels).item(), 3)  # Twice log(10).
        4.605
    """

    measures = CLASSIFICATION_MEASURES
    softening = Softening()

    def summed_loss(self, outputs: Any, targets: Tensor | _SoftLabels) -> Tensor:
        self._check(outputs, targets)
        if isinstance(targets, Tensor):
            mean = functional.cross_entropy(outputs, targets.long())
        else:
            first, *others = (
                share * functional.cross_entropy(outputs, each, label_smoothing=targets.smoothing)
                for share, each in targets.shares
            )
            mean = sum(others, first)
        # In float64 this product and the trainer's division cancel exactly, so the gradient has the
        # same bits as that of PyTorch's mean loss.
        return mean.to(widest_float(mean.device)) * len(targets)

    def sums(self, outputs: Any, targets: Tensor) -> Mapping[str, Tensor | float]:
        self._check(outputs, targets)
        labels = targets.long()
        top1 = outputs.argmax(1) == labels
        top5 = (outputs.topk(min(5, outputs.shape[1])).indices == labels[:, None]).any(1) | top1
        by_class = labels.new_zeros(2, self.data.classes)
        by_class.index_add_(1, labels, torch.stack([top1, torch.ones_like(top1)]).long())
        loss = functional.cross_entropy(outputs, labels, reduction="sum")
        return {"loss": loss, "top5": top5.sum(), "by_class": by_class}

    def scores(self, sums: Sums) -> Mapping[str, Any]:
        right, seen = sums["by_class"].tolist()
        examples = sum(seen)
        return {
            "loss": round(float(sums["loss"]) / examples, 8),
            "accuracy": sum(right) / examples,
            "top5_accuracy": float(sums["top5"]) / examples,
            "class_accuracy": [r / n if n else None for r, n in zip(right, seen, strict=True)],
        }

    def augmented(self, batch: Batch, seed: int, step: int) -> Batch:
        """Apply `softening` to a batch. With both mixup and CutMix, a step takes one at random."""
        if (softening := self.softening) == Softening():
            return batch
        inputs, labels = self.unpacked(batch)
        labels, draw = labels.long(), random.Random(derive_seed(seed, "mixup", step))
        shares: tuple[tuple[float, Tensor], ...] = ((1.0, labels),)
        if softening.cutmix and (not softening.mixup or draw.random() < 0.5):
            from torchvision.transforms import v2  # Slow to import.

            cut_and_mix = v2.CutMix(alpha=float(softening.cutmix), num_classes=self.data.classes)
            with seeded(derive_seed(seed, "cutmix", step)):
                inputs, probabilities = cut_and_mix(inputs, labels)
            shares = ((1.0, probabilities),)
        elif softening.mixup:
            own = draw.betavariate(softening.mixup, softening.mixup)
            inputs = inputs.roll(1, 0).lerp(inputs, own)
            shares = ((own, labels), (1 - own, labels.roll(1, 0)))
        return inputs, _SoftLabels(shares, softening.label_smoothing)

    def _check(self, outputs: Any, targets: Any) -> None:
        if isinstance(targets, Tensor) and (targets.is_floating_point() or targets.dim() != 1):
            raise UsageError(
                "task=classification needs one whole number as the label of each example, not "
                f"{targets.dtype} of {shape_of(targets)}. For values, use task=regression."
            )
        if getattr(outputs, "shape", None) != (len(targets), self.data.classes):
            raise UsageError(
                f"The model must return one logit for each of the {self.data.classes} classes, "
                f"but for a batch of {len(targets)} it returns {shape_of(outputs)}."
            )


def check_softening(softening: Softening, data: Dataset) -> None:
    kind = data.test.input_kind
    if softening.cutmix and kind != "images":
        raise UsageError("train.cutmix needs images.")
    if softening.mixup and kind not in ("images", "features"):
        raise UsageError("train.mixup needs inputs that can be blended, such as images.")
