"""Private parts of PyTorch's dispatcher, modes, compiler and graphs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from sparsetrain.base.torch_internals.modules import COMPILED_CHILD

Function = TypeVar("Function", bound=Callable[..., Any])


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
        if keys.has(torch._C.DispatchKey.Meta):  # The compiler wants shapes, which may be symbols.
            return kernel(*args, **kwargs)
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
        supports_higher_order_operators = takes_any_operator = True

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


def is_transforming() -> bool:
    """Whether `torch.func` or the JIT's tracer is at work, and needs ordinary operations."""
    return torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state() is not None


def is_intercepted() -> bool:
    """Whether a transform, the JIT's tracer or a dispatch mode sees the operations.

    `observing_tensors` does not count, since the step that it watches must run as any other does.
    """
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return True
    return torch._C._len_torch_dispatch_stack() > 0 and not all(
        hasattr(mode, "takes_any_operator") for mode in _get_current_dispatch_mode_stack()
    )


def is_under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def end_failed_capture(device: torch.device, pool: object) -> None:
    """Tell CUDA's allocator that a capture is over, which older versions forget if it failed."""
    for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
        if device.type == "cuda" and hasattr(torch._C, name):
            with suppress(RuntimeError):  # It knows already.
                getattr(torch._C, name)(device.index, pool)


def may_be_differentiated() -> bool:
    """Whether gradients are on, or are off only inside an autograd Function.

    Reentrant activation checkpointing runs its first pass there. Unlike `no_grad`, a Function also
    turns forward-mode gradients off.
    """
    if torch.is_grad_enabled():
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def while_tracing(function: Function) -> Function:
    """Have torch.compile call `function` once, as it traces, and keep the result as a constant.

    This is `torch.compiler.assume_constant_result`, which would import the whole compiler.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function
