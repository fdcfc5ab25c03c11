"""Each private or undocumented part of PyTorch that sparsetrain uses, as one named function.

When a new PyTorch breaks one of them, this is the only file to mend.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _pair
from torch.nn.utils import prune
from torch.optim import Optimizer
from torch.utils import _pytree

#: The name under which `torch.compile`'s wrapper holds the model.
COMPILED_CHILD = "_orig_mod"
_DDP_EXCLUSIONS = "_ddp_params_and_buffers_to_ignore"


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live dict of a module's own parameters. Its order is that of `parameters()`."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    """The live dict of a module's own buffers, which is faster to read than an attribute."""
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The live dict of a module's children, which is faster to read than an attribute."""
    return module._modules


def load_hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks that run before a module loads its state, by their keys, without wrappers."""
    hooks = module._load_state_dict_pre_hooks
    return {key: getattr(hook, "hook", hook) for key, hook in hooks.items()}


def remove_load_hook(module: nn.Module, key: int) -> None:
    """Remove a hook without its handle, which a copy of the module does not have."""
    del module._load_state_dict_pre_hooks[key]


def state_loader(kind: type[nn.Module]) -> Callable[..., None]:
    """The method by which a class loads its own entries of a state dict."""
    return kind._load_from_state_dict


def set_state_loader(kind: Any, loader: Callable[..., None]) -> None:
    kind._load_from_state_dict = loader


def refuse_data_parallel(kind: Any, refuse: Callable[[], NoReturn]) -> None:
    """Call `refuse` whenever `nn.DataParallel` copies a module of this class to another GPU."""
    kind._replicate_for_data_parallel = lambda _module: refuse()


def torch_pruned_names(module: nn.Module) -> list[str]:
    """The module's own tensors that `torch.nn.utils.prune` masks."""
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]


def recurrent_caches(module: nn.Module) -> tuple[str, ...]:
    """The attributes in which a recurrent module caches its weights. Other modules have none."""
    return ("_flat_weights", "_flat_weight_refs") if isinstance(module, nn.RNNBase) else ()


def refresh_recurrent_caches(module: nn.Module) -> None:
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def conv_padding(conv: nn.Conv2d) -> Sequence[int]:
    """The left, right, top and bottom padding, also where it was given as `"same"`."""
    return conv._reversed_padding_repeated_twice


def overrides_forward(kind: type[nn.Module], stock: type[nn.Module]) -> bool:
    """Whether a subclass of Linear or Conv2d computes its output in a way of its own."""
    names = ("forward", "_conv_forward")
    return any(getattr(kind, name, None) is not getattr(stock, name, None) for name in names)


def ddp_exclusions(model: nn.Module) -> list[str]:
    """The names of the tensors that a DDP which wraps `model` later will leave alone."""
    return list(vars(model).get(_DDP_EXCLUSIONS, ()))


def set_ddp_exclusions(model: nn.Module, names: list[str]) -> None:
    vars(model).pop(_DDP_EXCLUSIONS, None)
    if names:
        setattr(model, _DDP_EXCLUSIONS, names)


# Tensors


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change, except one made through `.data`."""
    return tensor._version


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Move each tensor towards its end, in place and in one batched operation."""
    torch._foreach_lerp_(tensors, ends, weight)


def as_pair(size: Any) -> tuple[Any, ...]:
    """A size as pooling reads it: one number stands for both dimensions."""
    return tuple(_pair(size))


def map_leaves(convert: Callable[[Any], Any], nested: Any) -> Any:
    """Convert the leaves of any container that PyTorch knows. Without a change it is not copied."""
    leaves, structure = _pytree.tree_flatten(nested)
    converted = [convert(leaf) for leaf in leaves]
    unchanged = all(new is old for new, old in zip(converted, leaves, strict=True))
    return nested if unchanged else _pytree.tree_unflatten(converted, structure)


# Modes


def without_function_modes() -> AbstractContextManager[Any]:
    """A block in which no `__torch_function__` sees the operations."""
    block: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return block


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def is_under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


# Optimizers


def fused_step_overflowed(optimizer: Optimizer) -> bool:
    """Whether a GradScaler has told a fused optimizer to skip the step that it is in."""
    overflow = getattr(optimizer, "found_inf", None)
    return overflow is not None and bool(overflow)


def fused_gradient_scale(optimizer: Optimizer) -> Tensor | None:
    """The loss scale that a GradScaler has left for a fused optimizer to divide by."""
    return getattr(optimizer, "grad_scale", None)


def clear_fused_gradient_scale(optimizer: Optimizer) -> None:
    vars(optimizer)["grad_scale"] = None


def step_wrapper_code() -> CodeType:
    """The code of the wrapper around every `step`, which fires the step hooks."""
    return Optimizer.profile_hook_step(step_wrapper_code).__code__
