"""The base of the masks that gradient rules make."""

from collections.abc import Container

from torch import Tensor

from sparsetrain.sparsity.layers.weight_kinds import Layout
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.stepping.optimizer_state import Group


class LatentMask(Mask):
    """A mask whose pruned entries keep their stored values, and can return with them.

    A `GradientRule` makes one for each weight. In a subclass, override `effective(weight)` to give
    the weight of the forward pass. There `self.mask` is the bool mask, and `self.select` zeroes the
    pruned entries of a tensor. Its buffers and parameters are saved with the model. If that weight
    is always zero where pruned, return None from `why_dense`, and sparse kernels may run the layer.

    Args:
        weight: The weight to be masked, which gives the mask its shape and device.

    Examples:
        >>> class AllLearn(st.parts.LatentMask):
        ...     def effective(self, weight):
        ...         return st.parts.straight_through(self.select(weight.detach()), weight)
        >>> weight = torch.ones(2, requires_grad=True)
        >>> latent = AllLearn(weight)
        >>> latent.mask[0] = False
        >>> latent(weight).tolist()
        [0.0, 1.0]
    """

    keeps_pruned_values = True
    is_stored_where_kept = False
    #: Whether `edit_gradient` and `edit_own_gradients` are called in each step.
    edits_gradient = False
    #: Whether the mask follows from the parameters after every step, and so cannot be set.
    is_derived = False
    #: Whether the backward pass computes the weight again, so that no layer keeps one until then.
    is_recomputed = False
    #: For counting FLOPs: the dense products of a training pass that ignores the mask, or else 0.
    dense_products = 0

    def start(self, weight: Tensor, first_mask: Tensor, layout: Layout) -> None:
        """Set up from the starting weight. It is called once, when the first mask is known."""

    def learners(self) -> Tensor | None:
        """Return the entries whose gradient must be computed, or None for all of them."""
        return None

    def why_dense(self) -> str | None:
        """Say why `effective` may now be non-zero where pruned. With None, kernels may run it."""
        return f"{type(self).__name__} does not say that its weight is zero where pruned"

    def kernel_obstacle(self) -> str | None:
        return super().kernel_obstacle() or self.why_dense()

    def needs_dense_gradient(self) -> bool:
        return super().needs_dense_gradient() or self.learners() is not self.mask

    def held(self) -> Tensor | None:
        """Return the entries that an optimizer step must not move, or None if all may."""
        return None

    def edit_gradient(self, weight: Tensor, gradient: Tensor, group: Group) -> None:
        """Add a penalty to `gradient` in place, once in each step and after unscaling.

        `group` holds the options of the weight's parameter group.
        """

    def edit_own_gradients(self, weight: Tensor, stepped: Container[Tensor]) -> None:
        """Like `edit_gradient`, for those of the mask's own parameters that are being `stepped`."""

    def refresh(self, weight: Tensor) -> None:
        """Bring what depends on the mask or the weight up to date."""
