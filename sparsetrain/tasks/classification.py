"""One class for each example, by cross-entropy."""

import math
import random
from collections.abc import Mapping, Sequence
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

    shares: tuple[tuple[Tensor | None, Tensor], ...]
    """A share of None is the whole loss."""
    smoothing: float

    def __len__(self) -> int:
        _, targets = self.shares[0]
        return len(targets)

    def mean_loss(self, logits: Tensor) -> Tensor:
        losses = []
        for share, targets in self.shares:
            loss = functional.cross_entropy(logits, targets, label_smoothing=self.smoothing)
            losses.append(loss if share is None else share.to(loss.dtype) * loss)
        return sum(losses[1:], losses[0])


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
            mean = targets.mean_loss(outputs)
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
        """Apply label smoothing, mixup and CutMix to a batch that is trained on."""
        return self.mixed(batch, self.mixing(seed, step))

    def mixing(self, seed: int, step: int) -> list[float]:
        """Draw a step's mixup and CutMix. With both, a step takes one of them at random.

        The numbers are the share of an input that mixup keeps, 1 if the step takes CutMix, and
        CutMix's box. The one that is not taken gets numbers that change nothing.
        """
        mixup, cutmix = self.softening.mixup, self.softening.cutmix
        if not (mixup or cutmix):
            return []
        draw = random.Random(derive_seed(seed, "mixup", step))
        if cutmix and (not mixup or draw.random() < 0.5):
            return [1.0, 1.0, *_drawn_box(cutmix, derive_seed(seed, "cutmix", step))]
        return [draw.betavariate(mixup, mixup), 0.0, 0.0, 0.0, 0.0]

    def mixed(self, batch: Batch, numbers: Sequence[float] | Tensor) -> Batch:
        """Apply label smoothing and the `numbers` of `mixing`, as a list or a float64 vector.

        The same operations run whatever their values, and none waits for the device.
        """
        if (softening := self.softening) == Softening():
            return batch
        inputs, labels = self.unpacked(batch)
        labels = labels.long()
        if not (softening.mixup or softening.cutmix):
            return inputs, _SoftLabels(((None, labels),), softening.label_smoothing)
        kept, takes_cutmix, *box = numbers
        # Adding takes a number or a tensor alike, and copies nothing from the host.
        zero = inputs.new_zeros((), dtype=widest_float(inputs.device))
        kept, takes_cutmix = zero + kept, zero + takes_cutmix
        others, shares = inputs.roll(1, 0), []
        if softening.mixup:
            wide = torch.promote_types(inputs.dtype, torch.float32)
            inputs = others.to(wide).lerp(inputs.to(wide), kept.to(wide)).to(inputs.dtype)
            shares += [(kept - takes_cutmix, labels), (1 - kept, labels.roll(1, 0))]
        if softening.cutmix:
            is_pasted = _in_box(inputs, *box)
            inputs = torch.where(is_pasted, others, inputs)
            own_share = 1 - is_pasted.sum(dtype=zero.dtype) / is_pasted.numel()
            own = (labels[:, None] == torch.arange(self.data.classes, device=labels.device)).float()
            shares.append((takes_cutmix, own.roll(1, 0) * (1 - own_share) + own * own_share))
        return inputs, _SoftLabels(tuple(shares), softening.label_smoothing)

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


def _drawn_box(alpha: float, seed: int) -> list[float]:
    """Draw the box of torchvision's CutMix, for images of any size.

    The numbers are half its side as a share of the image's, and 32 random bits for each coordinate
    of its centre. Modulo the width and the height, those are what `torch.randint` would give.
    """
    concentration = torch.tensor([float(alpha)])
    with seeded(seed):
        kept = float(torch.distributions.Beta(concentration, concentration).sample())
        bits = int(torch.empty((), dtype=torch.long).random_(-(2**63), None)) % 2**64
    return [0.5 * math.sqrt(1 - kept), *map(float, divmod(bits, 2**32))]


def _in_box(images: Tensor, half_side: Any, column_bits: Any, row_bits: Any) -> Tensor:
    """Mark the pixels in a box of `_drawn_box`, whose numbers are floats or scalar tensors."""

    def in_span(size: int, bits: Any) -> Tensor:
        centre, reach = bits % size, (half_side * size) // 1
        places = torch.arange(size, device=images.device)
        inside: Tensor = (places >= centre - reach) & (places < centre + reach)
        return inside

    height, width = images.shape[-2:]
    return in_span(height, row_bits)[:, None] & in_span(width, column_bits)


def check_softening(softening: Softening, data: Dataset) -> None:
    kind = data.test.input_kind
    if softening.cutmix and kind != "images":
        raise UsageError("train.cutmix needs images.")
    if softening.mixup and kind not in ("images", "features"):
        raise UsageError("train.mixup needs inputs that can be blended, such as images.")
