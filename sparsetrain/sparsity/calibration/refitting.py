"""Making up for a layer's removed inputs, by least squares on the moments of all its inputs."""

import torch
from torch import Tensor

#: What is added to the diagonal of the kept inputs' covariance, as a share of its mean.
DAMPING = 0.01


def compensated(
    weight: Tensor,
    mask: Tensor,
    mean: Tensor,
    products: Tensor | None,
    *,
    has_bias: bool,
    refit: bool,
    damping: float = DAMPING,
) -> tuple[Tensor, Tensor]:
    """Return a matrix that is zero outside `mask`, and what to add to the layer's bias.

    Args:
        weight: The matrix, of (outputs, inputs).
        mask: Which of its entries may stay. The removed inputs are its empty columns.
        mean: The inputs' means.
        products: The means of the inputs' products. Only a bias without a refit needs none.
        has_bias: If not, the kept inputs must also stand in for the constant that a bias would be.
        refit: Whether the removed inputs are predicted from the kept ones, or taken as constant.
        damping: See `DAMPING`.
    """
    new, kept = weight * mask, mask.any(0).nonzero().flatten()
    if (refit or not has_bias) and len(kept):
        assert products is not None
        lost, kept_mean = weight - new, mean[kept]
        # These are the moments of the lost outputs with the kept inputs, and of those inputs.
        means = torch.outer(lost @ mean, kept_mean)
        cross = lost @ products[:, kept] if refit else means
        moments = products[kept[:, None], kept]
        # Constant inputs have a covariance of rounding errors, which must not be inverted.
        limits = torch.finfo(moments.dtype)
        floor = 1000 * limits.eps * moments.diagonal().mean() + limits.tiny
        if has_bias:
            cross = cross - means
            moments.addr_(kept_mean, kept_mean, alpha=-1)
        moments.diagonal().add_(damping * moments.diagonal().mean().clamp(min=0) + floor)
        change = torch.linalg.solve(moments, cross.T).T
        if not (allowed := mask[:, kept]).all():
            # Under earlier masks, each row goes as far along its allowed part as lowers its error.
            change = change * allowed
            curvature = (change @ moments * change).sum(1).clamp(min=limits.tiny)
            change = change * ((change * cross).sum(1) / curvature)[:, None]
        new[:, kept] += change
    return new, (weight - new) @ mean
