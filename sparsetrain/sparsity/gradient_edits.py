"""Changing gradients just before the optimizer uses them."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import named_tensors
from sparsetrain.sparsity.stepping.hooks import Step, StepListener, listen, stop_listening
from sparsetrain.sparsity.stepping.optimizer_state import groups_by_parameter
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers

Edit = Callable[[str, Tensor], Tensor]


def edit_grads(
    model: nn.Module | Mapping[str, Tensor], optimizer: Optimizers, fn: Edit
) -> "GradientEditor":
    """Replace each gradient by `fn(name, grad)` just before every optimizer step.

    It acts from the very next step, even if `backward()` has already run. `fn` sees unscaled
    gradients, after any clipping and after each evaluation of a closure. Parameters without a
    gradient are passed over. An edit cannot move pruned or frozen entries.

    Args:
        model: A module, or a mapping from names to bare tensors.
        optimizer: One optimizer or several.
        fn: Takes a plain name and a gradient, and returns a tensor of the same shape and dtype.

    Returns:
        A handle whose `remove()` ends the edits.

    Examples:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> optimizer = torch.optim.SGD([weight], lr=1.0)
        >>> editor = st.edit_grads({"w": weight}, optimizer, lambda name, grad: grad.clamp(-1, 1))
        >>> weight.grad = torch.tensor([0.5, 100.0])
        >>> optimizer.step()
        >>> weight.tolist()
        [-0.5, -1.0]
    """
    return GradientEditor(model, optimizer, fn)


class GradientEditor(StepListener):
    """The handle that `edit_grads` returns."""

    def __init__(
        self, model: nn.Module | Mapping[str, Tensor], optimizer: Optimizers, fn: Edit
    ) -> None:
        if not callable(fn):
            raise UsageError(f"edit_grads needs a function of (name, grad), not {fn!r}.")
        self._model = model
        self._fn = fn
        self._parameters = named_tensors(model)
        self._known: set[Tensor] = set()
        self._optimizers = as_optimizers(optimizer)
        if not self._optimizers:
            raise UsageError("edit_grads acts in an optimizer's step, so it needs an optimizer.")
        stepped = {p for inner in self._optimizers for p in groups_by_parameter(inner)}
        if stepped.isdisjoint(self._parameters.values()):
            raise UsageError("The optimizer holds none of this model's parameters.")
        for inner in self._optimizers:
            listen(inner, self)

    def remove(self) -> None:
        while self._optimizers:
            stop_listening(self._optimizers.pop(), self)

    def edits_gradients(self) -> bool:
        return True

    def edit_gradients(self, step: Step) -> None:
        if not self._known.issuperset(step.groups):  # A parameter group may have been added.
            self._known.update(step.groups)
            self._parameters = named_tensors(self._model)
        edited = [
            (parameter, self._edited(name, parameter.grad))
            for name, parameter in self._parameters.items()
            if parameter.grad is not None and parameter in step.groups
        ]
        for parameter, gradient in edited:
            if gradient.is_sparse or parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = gradient
            elif gradient is not parameter.grad:
                parameter.grad.copy_(gradient)  # In place: DDP's buckets may alias it.

    def _edited(self, name: str, gradient: Tensor) -> Tensor:
        result = self._fn(name, gradient)
        if not isinstance(result, Tensor):
            raise UsageError(
                f"The edit of {name!r} returned {type(result).__name__}. Return the gradient."
            )
        if result.shape != gradient.shape or result.dtype != gradient.dtype:
            raise UsageError(
                f"The edit of {name!r} returned {tuple(result.shape)} {result.dtype}, but the "
                f"gradient is {tuple(gradient.shape)} {gradient.dtype}."
            )
        return result
