"""Private parts of `torch.nn`. A parameter named `kind` is a module's class."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import prune
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

#: The name under which `torch.compile`'s wrapper holds the model.
COMPILED_CHILD = "_orig_mod"
_DDP_EXCLUSIONS = "_ddp_params_and_buffers_to_ignore"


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


def after_conversions(kind: Any, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` after `.to()` and its kin have converted a module of this class."""
    convert = kind._apply

    def converting(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = convert(module, *args, **kwargs)
        callback(module)
        return result

    kind._apply = converting


def after_loads(kind: Any, callback: Callable[[Any], None]) -> None:
    """Call `callback(module)` after a module of this class has loaded its own entries."""
    load = state_loader(kind)

    def loading(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        load(module, *args, **kwargs)
        callback(module)

    set_state_loader(kind, loading)


def remove_save_hook(module: nn.Module, hook: object) -> None:
    """Remove a state dict hook without its handle, which a copy of the module does not have."""
    for key in [key for key, each in module._state_dict_hooks.items() if each is hook]:
        del module._state_dict_hooks[key]


def is_fsdp_managed(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def is_offloaded(module: nn.Module) -> bool:
    """Whether Accelerate fetches the module's weights for each call."""
    return bool(getattr(vars(module).get("_hf_hook"), "offload", False))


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


def convolve(layer: Any, inputs: Tensor, weight: Tensor) -> Tensor:
    """A convolution layer's operation, with its padding and stride, on another weight."""
    output: Tensor = layer._conv_forward(inputs, weight, None)
    return output


def forward_hooks(module: nn.Module, before: bool) -> Collection[Any]:
    """The hooks that run before the module's forward pass, or those that run after it."""
    return (module._forward_pre_hooks if before else module._forward_hooks).values()


def hooks_on(owner: nn.Module | Tensor | Optimizer) -> list[Any]:
    """The hooks that a training step fires on a module, a tensor or an optimizer."""
    tables: list[Any]
    if isinstance(owner, nn.Module):
        tables = [owner._forward_pre_hooks, owner._forward_hooks]
        tables += [owner._backward_pre_hooks, owner._backward_hooks]
    elif isinstance(owner, Tensor):
        tables = [owner._backward_hooks, owner._post_accumulate_grad_hooks]
    else:
        tables = [owner._optimizer_step_pre_hooks, owner._optimizer_step_post_hooks]
    return [hook for table in tables if table for hook in table.values()]


def global_hooks() -> list[Any]:
    """The hooks that a training step fires on every module, or on every optimizer."""
    tables: list[Any] = [modules._global_forward_pre_hooks, modules._global_forward_hooks]
    tables += [modules._global_backward_pre_hooks, modules._global_backward_hooks]
    tables += [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    return [hook for table in tables for hook in table.values()]


def remove_forward_hook(module: nn.Module, hook: object) -> None:
    """Remove a hook of either kind without its handle, which a copy of a model does not have."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, each in hooks.items() if each == hook]:
            del hooks[key]
            module._forward_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def ddp_exclusions(model: nn.Module) -> list[str]:
    """The names of the tensors that a DDP which wraps `model` later will leave alone."""
    return list(vars(model).get(_DDP_EXCLUSIONS, ()))


def set_ddp_exclusions(model: nn.Module, names: list[str]) -> None:
    vars(model).pop(_DDP_EXCLUSIONS, None)
    if names:
        setattr(model, _DDP_EXCLUSIONS, names)
