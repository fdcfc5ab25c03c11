"""The names that `backend=` takes. A backend's module is imported only when a layer needs it."""

import os
import re
from dataclasses import dataclass

import torch

from sparsetrain.errors import UsageError, resolved, suggest
from sparsetrain.sparsity.backends.kernel import Backend
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Block, Pattern
from sparsetrain.sparsity.parts.schedulers import Fixed

MASKED, SPARSE, AUTO = "masked", "sparse", "auto"
"""No kernels; the kernels of each layer's device; and those kernels only where they are faster."""


@dataclass(frozen=True)
class _DeviceKernels:
    """A backend of ours, and what `sparse` and `auto` know of it without importing it."""

    path: str
    device_type: str
    dtypes: tuple[torch.dtype, ...]
    pattern: type[Pattern] = Pattern


_OURS = {
    "cpu": _DeviceKernels("sparsetrain.sparsity.backends.cpu.bind", "cpu", (torch.float32,)),
    "block": _DeviceKernels(
        "sparsetrain.sparsity.backends.block.bind", "cuda", (torch.bfloat16, torch.float16), Block
    ),
}
_BLOCK_SIDES = (128, 64, 32, 16)
_registered: dict[str, Backend] = {}


def register_backend(name: str, bind: Backend) -> None:
    """Add a backend of your own, for `st.sparsify(backend=name)` and `train.backend=name`.

    Both also take the import path of `bind`, which needs no registration.

    Args:
        name: A name without dots. Registering it again replaces the earlier backend.
        bind: Takes an `st.parts.MaskedLayer`, and returns an `st.parts.Kernel` for it, or a string
            that says why it declines. It is asked again if the layer changes device or dtype.

    Examples:
        >>> st.register_backend("never", lambda layer: "it is only an example")
        >>> method = st.methods.magnitude(0.5)
        >>> row = st.sparsify(nn.Linear(4, 1), None, method, backend="never").report().layers[0]
        >>> row.backend, row.reason
        ('masked', 'it is only an example')
    """
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d][\w-]*", name):
        raise UsageError(f"A backend's name must be a word such as 'my_kernels', not {name!r}.")
    if is_ours(name):
        raise UsageError(f"{name!r} is a backend of sparsetrain's. Choose another name.")
    _registered[name] = _checked(name, bind)


def check_backend(name: object) -> None:
    """Refuse a name that stands for no backend. This imports none of our kernels."""
    known = [MASKED, SPARSE, AUTO, *_OURS, *_registered]
    if not isinstance(name, str):
        raise UsageError(
            f"backend must be a name, not {name!r}. Give yours one with st.register_backend."
        )
    if "." in name:
        backend_named(name)
    elif name not in known:
        raise UsageError(
            f"There is no backend {name!r}. {suggest(name, known)} For one of your own, call "
            "st.register_backend first, or give its import path."
        )


def is_ours(name: str) -> bool:
    return name in (MASKED, SPARSE, AUTO, *_OURS)


def backend_named(name: str) -> Backend:
    if name in _registered:
        return _registered[name]
    return _checked(name, resolved(_OURS[name].path if name in _OURS else name, "backend"))


def kernels_of(device: torch.device, pattern: Pattern) -> str | None:
    """Name the backend that `sparse` and `auto` mean on this device, if it has one."""
    if isinstance(pattern, Block) and os.environ.get("TRITON_INTERPRET") == "1":
        return "block"  # Triton's interpreter stands in for a GPU, on any device.
    return next((name for name, own in _OURS.items() if own.device_type == device.type), None)


def device_obstacle(
    device: torch.device, pattern: Pattern, dtype: torch.dtype | None = None
) -> str | None:
    """Say why a device's kernels can take no layer of this pattern that computes in `dtype`."""
    if (name := kernels_of(device, pattern)) is None:
        return f"there are no sparse kernels for {device.type}"
    own = _OURS[name]
    if not isinstance(pattern, own.pattern):
        return f"the kernels for {device.type} need a {own.pattern.__name__.lower()} pattern"
    if dtype is not None and dtype not in own.dtypes:
        taken = " or ".join(str(own_dtype).removeprefix("torch.") for own_dtype in own.dtypes)
        return f"the kernels for {device.type} compute in {taken}"
    return None


def pattern_of(method: Method) -> Pattern:
    """Return a method's pattern. Given masks, such as a lottery ticket, are searched for blocks."""
    given = [
        mask
        for part in method.schedulers
        if isinstance(part, Fixed)
        for mask in part.masks.values()
    ]
    matrices = [
        mask
        for mask in given
        if isinstance(mask, torch.Tensor) and mask.dim() == 2 and mask.dtype == torch.bool
        if not (mask.is_meta or is_sharded(mask))
    ]
    if type(method.pattern) is not Pattern or all(mask.all() for mask in matrices):
        return method.pattern
    for side in _BLOCK_SIDES:
        tiled = [mask for mask in matrices if not (len(mask) % side or mask.shape[1] % side)]
        if all(_has_blocks(mask, side) for mask in tiled) and not all(mask.all() for mask in tiled):
            return Block(side, side)
    return method.pattern


def _has_blocks(mask: torch.Tensor, side: int) -> bool:
    tiles = mask.unflatten(0, (-1, side)).unflatten(2, (-1, side))
    return torch.equal(tiles, tiles[:, :1, :, :1].expand_as(tiles))


def _checked(name: str, bind: Backend) -> Backend:
    if not callable(bind):
        raise UsageError(
            f"The backend {name!r} must be a function or a class that takes a layer, not {bind!r}."
        )
    return bind
