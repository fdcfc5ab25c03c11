"""Each private or undocumented part of PyTorch that sparsetrain uses, as one named function.

When a new PyTorch breaks one of them, this is the only file to mend.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.nn.modules import module as modules
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.utils import _pair
from torch.nn.utils import prune
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

#: The name under which `torch.compile`'s wrapper holds the model.
COMPILED_CHILD = "_orig_mod"
_DDP_EXCLUSIONS = "_ddp_params_and_buffers_to_ignore"


# Modules. A parameter named `kind` is a module's class.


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


# Tensors


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place change, except one made through `.data`."""
    return tensor._version


def has_own_memory(tensor: Tensor) -> bool:
    """Whether this is a plain tensor whose values can be read at `data_ptr()`."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
    )


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def untracked_alias(tensor: Tensor) -> Tensor:
    """Return an alias that shares the tensor's memory and passes gradients on to it.

    Unlike a view, the alias does not keep the Python object `tensor` alive.
    """
    alias: Tensor = torch.ops.aten._unsafe_view.default(tensor, tensor.shape)
    return alias


def is_latest_node(node: Any) -> bool:
    """Whether autograd has recorded no operation since the one that has this `grad_fn`."""
    return bool(node._sequence_nr() + 1 == torch._C._autograd._get_sequence_nr())


def make_copy_on_write(tensor: Tensor) -> bool:
    """Mark the tensor's storage as copy-on-write, a mark that the next write removes.

    Returns False for mapped or shared memory, which cannot be marked.
    """
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return True


def is_copy_on_write(tensor: Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def looks_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch takes its strides as a wish for channels-last results."""
    return _strides_look_channels_last(tensor.shape, tensor.stride())


@lru_cache(maxsize=1024)
def _strides_look_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    like = torch.empty_strided(shape, strides, device="meta")
    return suggest_memory_format(like) == torch.channels_last


def hook_token(tensor: Tensor) -> tuple[object, int]:
    """Return a value that changes whenever the tensor's gradient hooks may have been lost."""
    return tensor._backward_hooks, tensor._cdata


def reconnect_hooks(tensor: Any) -> None:
    """Make autograd call the tensor's hooks again after `torch.utils.swap_tensors`.

    The swap leaves the tables of hooks on the Python object only. Assigning a table registers it.
    """
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, table)) is not None:
            setattr(tensor, table, hooks)


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor, outside autograd, or any other tensor as it is."""
    if type(tensor) is Tensor or type(tensor) is nn.Parameter:
        return tensor
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def pose_as_parameter(tensor: Any) -> None:
    """Make an instance of a tensor subclass pass `isinstance(tensor, nn.Parameter)`."""
    tensor._is_param = True


def lerp_each(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """Move each tensor towards its end, in place and in one batched operation."""
    torch._foreach_lerp_(tensors, ends, weight)


def copy_each(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its tensor, in one batched operation for each dtype."""
    for dtype in {tensor.dtype for tensor in tensors}:
        places = [place for place, tensor in enumerate(tensors) if tensor.dtype == dtype]
        torch._foreach_copy_([tensors[p] for p in places], [sources[p] for p in places])


def multiply_each(tensors: list[Tensor], factors: list[Tensor]) -> None:
    """Multiply each tensor by its factor, in place and in one batched operation."""
    torch._foreach_mul_(tensors, factors)


def maximum_each(tensors: list[Tensor], others: list[Tensor]) -> None:
    """Raise each tensor to its entrywise maximum with another, in one batched operation."""
    torch._foreach_maximum_(tensors, others)


def products_of(firsts: list[Tensor], seconds: list[Tensor]) -> Sequence[Tensor]:
    """Multiply the two lists pair by pair, in one batched operation."""
    return torch._foreach_mul(firsts, seconds)


def norms_of(tensors: Sequence[Tensor], order: float) -> list[Tensor]:
    """Take the norm of each tensor, in one batched operation."""
    return list(torch._foreach_norm(list(tensors), order))


def as_pair(size: Any) -> tuple[Any, ...]:
    """A size as pooling reads it: one number stands for both dimensions."""
    return tuple(_pair(size))


def leaves_of(nested: Any) -> list[Any]:
    """The leaves of any container that PyTorch knows."""
    return list(_pytree.tree_leaves(nested))


def flattened(nested: Any) -> tuple[list[Any], str]:
    """The leaves of any container that PyTorch knows, and a description of how it holds them."""
    leaves, structure = _pytree.tree_flatten(nested)
    return leaves, str(structure)


def map_leaves(convert: Callable[[Any], Any], nested: Any) -> Any:
    """Convert the leaves of any container that PyTorch knows. It is copied only if one changes."""
    leaves, structure = _pytree.tree_flatten(nested)
    converted = [convert(leaf) for leaf in leaves]
    unchanged = all(new is old for new, old in zip(converted, leaves, strict=True))
    return nested if unchanged else _pytree.tree_unflatten(converted, structure)


# Modes


def without_function_modes() -> AbstractContextManager[Any]:
    """A block in which no `__torch_function__` sees the operations."""
    block: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return block


def without_subclass_overrides() -> AbstractContextManager[Any]:
    """A block in which a tensor subclass's `__torch_function__` is not called."""
    block: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return block


def observing_operators(observe: Callable[[str, Any, Any], None]) -> AbstractContextManager[Any]:
    """A block that calls `observe(name, arguments, result)` after each ATen operator."""

    class Observer(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            observe(func.overloadpacket.__name__, args, result)
            return result

    return Observer()  # type: ignore[no-untyped-call]


@contextmanager
def intercepting_operators(replacements: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block each named ATen operator calls `replacement(kernel, *arguments)` instead.

    Unlike a mode, this costs other operators nothing, and reaches compiled graphs too. It uses the
    dispatcher's last stop before a device's kernel, which only factory functions occupy. An
    operator that is intercepted already stays as it is.
    """
    key = torch._C.DispatchKey.BackendSelect

    def intercept(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
        below = keys & torch._C._dispatch_keyset_full_after(key)
        kernel = partial(getattr(torch.ops.aten, name).default.redispatch, below)
        return replacements[name](kernel, *args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in replacements:
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key.name):
                library.impl(name, partial(intercept, name), key.name, with_keyset=True)
        yield


def compiles_deterministically() -> bool:
    """Whether Inductor refrains from timing kernels that round differently, as it can from 2.10."""
    from torch._inductor import config  # Slow to import.

    return bool(getattr(config, "deterministic", False))


def observing_tensors(observe: Callable[[Tensor, bool], None]) -> AbstractContextManager[Any]:
    """A block that calls `observe(tensor, is_written)` for each operator's inputs and results."""

    class Observer(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Otherwise compiled code would run uncompiled, and round differently.

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **(kwargs or {}))
            formal = func._schema.arguments if hasattr(func, "_schema") else []
            given = {a.name: value for a, value in zip(formal, args, strict=False)}
            given |= kwargs or {}
            written = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
            for values, is_written in (((args, kwargs, result), False), (written, True)):
                for leaf in _pytree.tree_leaves(values):
                    if isinstance(leaf, Tensor):
                        observe(leaf, is_written)
            return result

    return Observer()  # type: ignore[no-untyped-call]


def function_modes() -> list[Any]:
    """The modes that see an operation now, innermost last. `torch.device` is left out."""
    if not torch._C._is_torch_function_mode_enabled():
        return []
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def is_under_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_under_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def is_compiled_module(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or COMPILED_CHILD in module._modules


def is_jit_tracing() -> bool:
    return torch._C._get_tracing_state() is not None


def is_under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


# Optimizers


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Whether step hooks fire. They do not on a wrapper that skipped Optimizer's constructor."""
    is_wrapped = getattr(type(optimizer).step, "hooked", False)
    return bool(is_wrapped) and "_optimizer_step_pre_hooks" in vars(optimizer)


def step_hooks(optimizer: Optimizer, before: bool) -> list[int]:
    """The ids of the handles of the optimizer's own step hooks, in the order in which they run."""
    hooks = optimizer._optimizer_step_pre_hooks if before else optimizer._optimizer_step_post_hooks
    return list(hooks)


def takes_state_hooks(optimizer: Optimizer) -> bool:
    return "_optimizer_state_dict_post_hooks" in vars(optimizer)


def lr_scheduler_lists(scheduler: object) -> Iterator[tuple[str, list[Any]]]:
    """Yield a scheduler's lists that have an entry for each parameter group, with their names.

    The lists of the schedulers that it chains are included.
    """
    for name in ("base_lrs", "lr_lambdas", "_last_lr", "min_lrs", "max_lrs"):
        if isinstance(values := getattr(scheduler, name, None), list):
            yield name, values
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from lr_scheduler_lists(inner)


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


# Data


def stop_loader_workers(batches: Any) -> None:
    """End the processes behind a DataLoader's iterator, if it has any."""
    if hasattr(batches, "_shutdown_workers"):
        batches._shutdown_workers()
