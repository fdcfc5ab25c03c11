"""Loss and accuracy over a whole split."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sparsetrain import ranks
from sparsetrain.data.dataset import Split
from sparsetrain.training.batching import evaluation_data
from sparsetrain.training.meters import widest_float


@dataclass(frozen=True)
class Evaluation:
    scores: dict[str, float]
    class_accuracy: list[float | None]
    """None for a class that the split lacks."""


@torch.no_grad()
def evaluate(
    predict: Callable[[Tensor], Tensor],
    split: Split,
    classes: int,
    batch_size: int,
    device: torch.device,
) -> Evaluation:
    totals = torch.zeros(2, dtype=widest_float(device), device=device)
    by_class = totals.new_zeros(2, classes)
    for inputs, labels in evaluation_data(split, batch_size):
        logits = predict(inputs).float()
        top1 = logits.argmax(1) == labels
        top5 = (logits.topk(min(5, logits.shape[1])).indices == labels[:, None]).any(1) | top1
        totals[0] += functional.cross_entropy(logits, labels, reduction="sum")
        totals[1] += top5.sum()
        by_class.index_add_(1, labels, torch.stack([top1, torch.ones_like(top1)]).to(totals))
    (loss, nearly_right), (right, seen) = (t.tolist() for t in ranks.summed([totals, by_class]))
    examples = sum(seen)
    scores = {
        "loss": round(loss / examples, 8),
        "accuracy": sum(right) / examples,
        "top5_accuracy": nearly_right / examples,
        "examples": int(examples),
    }
    return Evaluation(scores, [r / n if n else None for r, n in zip(right, seen, strict=True)])
