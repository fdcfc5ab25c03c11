"""A computed weight that passes writes on to the stored one.

Where pruned entries keep their values, or in a copy of a model, `module.weight` cannot be the
stored parameter. `nn.init` or `weight.data += …` would be lost on an ordinary temporary.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base.torch_internals.dispatch import without_subclass_overrides
from sparsetrain.base.torch_internals.tensors import pose_as_parameter
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.masking.mask import Mask

#: The operations that concern the stored parameter, and are passed on to it.
_OF_THE_PARAMETER = {
    *("requires_grad.__get__", "requires_grad.__set__", "requires_grad_"),
    *("grad.__get__", "grad.__set__", "register_hook", "register_post_accumulate_grad_hook"),
}
_VIEWS = {
    *("data.__get__", "T.__get__", "mT.__get__", "detach", "__getitem__", "view", "view_as"),
    *("reshape", "flatten", "t", "transpose", "permute", "narrow", "select", "squeeze"),
    *("unsqueeze", "diagonal", "chunk", "split", "unbind"),
}
_AS_A_PLAIN_TENSOR = {"__repr__", "__format__", "__deepcopy__", "__reduce_ex__"}


@dataclass(frozen=True)
class _Source:
    """A computed weight, with the stored parameter and the mask that it was computed from."""

    computed: Tensor
    stored: Tensor
    mask: Mask

    @torch.no_grad()
    def refresh(self) -> Tensor:
        """Recompute and return the weight, since training may have gone on since it was read."""
        present = self.mask.effective(self.stored).clone()
        self.computed.data.copy_(present)
        return present

    @torch.no_grad()
    def store(self, values: Tensor, before: Tensor) -> None:
        """Write the kept entries of `values` that differ from `before` to the stored parameter."""
        changed = (values != before) & self.mask.mask
        self.stored.data.copy_(
            torch.where(changed, self.mask.storing(values, self.stored), self.stored)
        )


class WriteThrough(Tensor):
    """The weight, or a view of it. Every other result of an operation is an ordinary tensor."""

    source: _Source
    is_view: bool

    @classmethod
    def of(cls, computed: Tensor, stored: Tensor, mask: Mask) -> Tensor:
        if type(computed) is not Tensor:  # PyTorch cannot give another subclass's tensor our class.
            return computed
        weight = cls._wrapping(computed, _Source(computed, stored, mask), is_view=False)
        pose_as_parameter(weight)  # `get_parameter` and the tying of weights take nothing else.
        return weight

    @classmethod
    def _wrapping(cls, tensor: Tensor, source: _Source, is_view: bool) -> "WriteThrough":
        wrapped = tensor.as_subclass(cls)
        wrapped.source, wrapped.is_view = source, is_view
        return wrapped

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("out", args[0] if args else kwargs.get("tensor"))
        with without_subclass_overrides():
            if not isinstance(target, cls):
                return func(*args, **kwargs)
            name, source = _name_of(func), target.source
            if name in _OF_THE_PARAMETER and not target.is_view:
                return func(source.stored, *args[1:], **kwargs)
            if name in _AS_A_PLAIN_TENSOR:
                return func(target.as_subclass(Tensor), *args[1:], **kwargs)
            if name == "data.__set__" and not target.is_view:
                if args[1].shape != source.stored.shape:
                    raise UsageError(resize_refusal(source.stored.shape, args[1].shape))
                values = args[1].clone()  # After `weight.data += …` it is the weight itself.
                source.store(values, source.refresh())
                source.refresh()
                return None
            if "out" in kwargs or _is_in_place(name):
                before = source.refresh()
                result = func(*args, **kwargs)
                source.store(source.computed, before)
                return result
            result = func(*args, **kwargs)
            if name not in _VIEWS:
                return result
            if isinstance(result, tuple):
                return tuple(cls._view(part, source) for part in result)
            return cls._view(result, source)

    @classmethod
    def _view(cls, result: Tensor, source: _Source) -> Tensor:
        """Wrap a true view. Indexing and reshaping may give a copy, whose writes must not last."""
        shared = result.untyped_storage().data_ptr() == source.computed.untyped_storage().data_ptr()
        return cls._wrapping(result, source, is_view=True) if shared else result


def resize_refusal(masked: torch.Size, now: torch.Size) -> str:
    return (
        f"A masked weight of shape {tuple(masked)} cannot take the shape {tuple(now)}. Resize it "
        "before st.sparsify, or after sparsifier.remove(). To shard it, use FSDP2, not FSDP1."
    )


def _name_of(func: Any) -> str:
    name = str(getattr(func, "__name__", ""))
    return f"{func.__self__.__name__}.{name}" if name in ("__get__", "__set__") else name


def _is_in_place(name: str) -> bool:
    if name in ("requires_grad_", "detach_", "share_memory_"):
        return False
    return name in ("__setitem__", "__ipow__") or (name.endswith("_") and not name.endswith("__"))
