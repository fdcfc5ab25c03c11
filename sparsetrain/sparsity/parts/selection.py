"""Choosing the highest scores by exact count. Of equal scores, the earliest is kept."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

_DIGIT_BITS = 16
_DIGITS = 1 << _DIGIT_BITS


def top_count(scores: Sequence[Tensor], count: int | Tensor) -> list[Tensor]:
    """Masks that keep exactly `count` entries over all the tensors together."""
    is_on_host = all(score.is_cpu for score in scores)
    if is_on_host or not isinstance(count, Tensor):
        count = int(count)
        if count <= 0 or count >= sum(score.numel() for score in scores):
            return [torch.full_like(score, count > 0, dtype=torch.bool) for score in scores]
        if is_on_host:
            return _top_count_numpy(scores, count)
    flat = torch.cat([score.reshape(-1).to(scores[0].device) for score in scores])
    kept = top_per_row(flat[None], count)[0].split([score.numel() for score in scores])
    return [
        mask.view(score.shape).to(score.device) for mask, score in zip(kept, scores, strict=True)
    ]


def _top_count_numpy(scores: Sequence[Tensor], count: int) -> list[Tensor]:
    """Do `top_count` in NumPy, which selects in linear time. torch's CPU top-k is far slower."""
    arrays = [score.detach().numpy() for score in scores]
    flat = np.concatenate([array.ravel(order="K") for array in arrays])
    flat.partition(flat.size - count)
    threshold = flat[flat.size - count]
    ties_to_keep = int(np.count_nonzero(flat[-count:] == threshold))
    del flat
    masks = []
    for array in arrays:
        mask = np.asarray(array > threshold)
        if ties_to_keep:
            ties = np.flatnonzero(array == threshold)[:ties_to_keep]
            mask.flat[ties] = True
            ties_to_keep -= len(ties)
        masks.append(torch.from_numpy(mask))
    return masks


def top_per_row(scores: Tensor, counts: int | Tensor) -> Tensor:
    """A mask that keeps `counts` entries in each row: one number for all, or one for each."""
    if len(scores) == 1 and scores.is_cpu:
        return top_count([scores], int(counts))[0]
    order = scores.argsort(dim=1, descending=True, stable=True)
    # Only the constant True is scattered. To scatter a tensor deterministically, CUDA sorts again,
    # and in older versions of PyTorch it also waits for the host.
    kept = torch.zeros_like(scores, dtype=torch.bool)
    if not isinstance(counts, Tensor):
        return kept.scatter_(1, order[:, : max(counts, 0)], True)
    in_top = torch.arange(scores.shape[1], device=scores.device) < counts.to(order).reshape(-1, 1)
    # The other places stand in for the best one, which is kept unless its row keeps nothing.
    return kept.scatter_(1, order.where(in_top, order[:, :1]), True) & in_top[:, :1]


def apportion(shares: Sequence[float], total: int) -> list[int]:
    """Round `shares`, which sum to `total`, so that they still do: largest remainders go up."""
    counts = [int(share) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda index: counts[index] - shares[index])
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1
    return counts


def streamed_top_count(score_each: Callable[[], Iterator[Tensor]], count: int) -> Iterator[Tensor]:
    """Yield the masks of `top_count`, with only one tensor's scores in memory at a time.

    `score_each()` yields the scores afresh for each pass. Each pass makes a histogram of 16 more of
    their bits, from the highest down, and so fixes 16 more bits of the threshold.
    """
    bits = 8 * next(score_each()).element_size()
    threshold, ties_to_keep = -(1 << (bits - 1)), count
    for shift in range(bits - _DIGIT_BITS, -1, -_DIGIT_BITS):
        counts, start = torch.zeros(_DIGITS, dtype=torch.long), threshold >> shift
        for scores in score_each():
            upper = _ordered_integers(scores) >> shift
            digits = upper[(upper >= start) & (upper <= start + _DIGITS - 1)] - start
            counts += torch.bincount(digits, minlength=_DIGITS).cpu()
        at_least = counts.flip(0).cumsum(0).flip(0)
        digit = max(int((at_least >= ties_to_keep).sum()) - 1, 0)
        ties_to_keep -= int(at_least[digit] - counts[digit])
        threshold += digit << shift
    for scores in score_each():
        keys = _ordered_integers(scores)
        mask, ties = keys > threshold, (keys == threshold).nonzero()[:ties_to_keep, 0]
        mask[ties] = True
        ties_to_keep -= len(ties)
        yield mask.view(scores.shape)


def _ordered_integers(scores: Tensor) -> Tensor:
    """Flat integers that compare as the floats do. Adding 0 makes -0 equal to 0."""
    integer = torch.int64 if scores.dtype == torch.float64 else torch.int32
    bits = (scores.reshape(-1) + 0.0).view(integer)
    return torch.where(bits < 0, bits ^ torch.iinfo(integer).max, bits)
