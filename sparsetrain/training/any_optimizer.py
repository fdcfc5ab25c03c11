"""Optimizers that we did not write: any class of `torch.optim`, and any other class or factory."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.errors import UsageError, check_at_least, described, refuse_in_new_runs, suggest
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.roles import is_conv_or_linear
from sparsetrain.training.optimizers import LayerRates, parameter_groups

_NAMES_FOR_A_MODEL = ("model", "module", "net", "network", "model_or_params")


@dataclass(frozen=True, eq=False)
class AnyOptimizer:
    """The recipe for an optimizer of any class or factory.

    `create` is called with the parameters and `options`. If its first argument has a name such as
    `model`, it is given the model instead.
    """

    create: Callable[..., Any]
    options: Mapping[str, Any]
    decay_all: bool = True
    layer_lr: LayerRates = None

    def __post_init__(self) -> None:
        for glob, lr in (self.layer_lr or {}).items():
            check_at_least(f"optim.layer_lr.{glob}", lr, 0)
        if self._takes_model and (self.layer_lr or not self.decay_all):
            raise UsageError(
                f"{self.name} is given the model and groups its parameters itself, so "
                "optim.layer_lr and optim.decay_all cannot reach it."
            )

    @property
    def name(self) -> str:
        return getattr(self.create, "__name__", type(self.create).__name__)

    @property
    def lr(self) -> float | None:
        """The learning rate in the options or the signature, or None if neither gives one."""
        default = getattr(inspect.signature(self.create).parameters.get("lr"), "default", None)
        lr = self.options.get("lr", default)
        return lr if isinstance(lr, int | float) else None

    def build(self, model: nn.Module, fused: bool) -> list[Optimizer]:
        """Make the optimizers. `fused` is ignored, since their own options decide that."""
        try:
            made = self._created(model)
        except (TypeError, ValueError, AssertionError, KeyError) as error:
            raise UsageError(f"optim: {self.name} cannot be built. {described(error)}") from None
        optimizers = list(made) if isinstance(made, list | tuple) else [made]
        if not optimizers or not all(isinstance(item, Optimizer) for item in optimizers):
            raise UsageError(
                f"{self.name} must return an optimizer, or several, not {type(made).__name__}."
            )
        return optimizers

    @property
    def _takes_model(self) -> bool:
        return next(iter(inspect.signature(self.create).parameters), "") in _NAMES_FOR_A_MODEL

    def _created(self, model: nn.Module) -> Any:
        options: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in self.options.items()
        }
        if self._takes_model:
            return self.create(model, **options)
        groups = parameter_groups(model, {}, self.decay_all, self.layer_lr)
        if self.create is getattr(torch.optim, "Muon", None):
            return _muon_and_adamw(model, groups, **options)
        is_plain = [list(group) for group in groups] == [["params"]]
        return self.create(groups[0]["params"] if is_plain else groups, **options)


def own_keys_of(create: Callable[..., Any]) -> tuple[str, ...]:
    """Return the config keys that we accept for an optimizer, beyond its own arguments."""
    return ("adamw_lr",) if create is getattr(torch.optim, "Muon", None) else ()


def torch_optimizer(
    name: str,
    lr: float | None = None,
    weight_decay: float | None = None,
    decay_all: bool = True,
    layer_lr: LayerRates = None,
    **options: Any,
) -> AnyOptimizer:
    """Make the recipe for any optimizer of `torch.optim`, by the name of its class.

    What is not given keeps that class's default. `Muon` takes only the matrices of linear layers,
    so it is paired with an AdamW for the other parameters, whose learning rate is the option
    `adamw_lr`.

    Args:
        name: The name of the class, such as `RMSprop`.
        lr: The learning rate.
        weight_decay: The weight decay, as that class applies it.
        decay_all: If false, parameters with under two dimensions, such as biases, get no decay.
        layer_lr: Learning rates for single layers, by a glob of their names, `first` or `last`.
        **options: The other arguments of the class.

    Returns:
        A recipe whose `build` makes a list of optimizers for a model.

    Raises:
        UsageError: If there is no such class, or it lacks one of the options.

    Examples:
        >>> from sparsetrain import training
        >>> recipe = training.torch_optimizer("RMSprop", lr=1e-3, alpha=0.9)
        >>> (optimizer,) = recipe.build(nn.Linear(4, 2), fused=False)
        >>> type(optimizer).__name__, optimizer.defaults["alpha"]
        ('RMSprop', 0.9)
    """
    classes = {
        key: value
        for key, value in vars(torch.optim).items()
        if inspect.isclass(value) and issubclass(value, Optimizer) and value is not Optimizer
    }
    if name not in classes:
        raise UsageError(f"torch.optim has no {name!r}. {suggest(name, classes)}")
    options |= {k: v for k, v in (("lr", lr), ("weight_decay", weight_decay)) if v is not None}
    known = [*list(inspect.signature(classes[name]).parameters)[1:], *own_keys_of(classes[name])]
    if unknown := [key for key in options if key not in known]:
        key = unknown[0]
        raise UsageError(f"There is no key 'optim.{key}' for {name}. {suggest(key, known)}")
    return AnyOptimizer(classes[name], options, decay_all, layer_lr)


def _muon_and_adamw(
    model: nn.Module, groups: list[dict[str, Any]], adamw_lr: float = 1e-3, **options: Any
) -> list[Optimizer]:
    """Muon takes the linear layers' matrices. Embeddings, kernels and vectors go to AdamW."""
    slots = find_slots(model).values()
    layers = {slot.parameter for slot in slots if is_conv_or_linear(slot) and not slot.is_embedding}
    matrices = {slot.parameter for slot in slots if slot.parameter.dim() == 2} & layers
    if not matrices:
        raise UsageError("This model has no linear layer for Muon to train.")
    if (share := sum(map(Tensor.numel, matrices)) / sum(map(Tensor.numel, layers))) < 0.5:
        refuse_in_new_runs(
            f"PyTorch's Muon takes only matrices, which hold {share:.1%} of this model's conv and "
            "linear weights, so AdamW would do most of the training. For a Muon that takes "
            "convolutions too, install timm and set optim._target_=timm.optim.Muon."
        )

    def groups_of(is_matrix: bool) -> list[dict[str, Any]]:
        kept = ([p for p in group["params"] if (p in matrices) == is_matrix] for group in groups)
        return [group | {"params": own} for group, own in zip(groups, kept, strict=True) if own]

    muon = torch.optim.Muon(groups_of(is_matrix=True), **options)
    if not (rest := groups_of(is_matrix=False)):
        return [muon]
    return [muon, torch.optim.AdamW(rest, adamw_lr, weight_decay=muon.defaults["weight_decay"])]
