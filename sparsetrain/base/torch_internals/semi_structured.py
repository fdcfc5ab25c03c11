"""A 2:4 weight in cuSPARSELt's compressed form that any code can read.

PyTorch's own class supports a handful of operators. A linear layer reaches `expand`, which is not
among them, if its input cannot be viewed as one matrix, as the last tokens that a language model
gives its head cannot. Its kernel ignores strides, so a sliced matrix gives a wrong product, and
some versions return a transposed result, on which models then call `view`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.sparse import SparseSemiStructuredTensorCUSPARSELT
from torch.utils import _pytree

from sparsetrain.errors import UsageError

#: cuSPARSELt wants sizes and addresses that are multiples of 16 bytes, or 8 half-precision numbers.
_ALIGNMENT = 8
_READ_ONLY = "A 2:4 tensor cannot be written to. Change the original model, and convert it again."


class Product(NamedTuple):
    """The operands of a linear layer's product."""

    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    is_transposed: bool
    """Whether the weight is (inputs, outputs), as in transformers' `Conv1D`."""

    def compute(self) -> Tensor:
        if self.is_transposed:
            assert self.bias is not None
            return torch.addmm(self.bias, self.inputs, self.weight)
        return functional.linear(self.inputs, self.weight, self.bias)


def as_product(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Product | None:
    """Return a call's operands, if it is the call that `nn.Linear` or `Conv1D` makes."""
    if func is functional.linear and "out" not in kwargs:
        given = dict(zip(("input", "weight", "bias"), args, strict=False), **kwargs)
        return Product(given["input"], given["weight"], given.get("bias"), False)
    if func is torch.addmm and len(args) == 3 and not kwargs and args[1].dim() == 2:
        return Product(args[1], args[2], args[0], True)
    return None


@torch.library.custom_op("sparsetrain::semi_structured_linear", mutates_args=())
def _linear(
    rows: Tensor, packed: Tensor, bias: Tensor | None, outputs: int, fuses_transpose: bool
) -> Tensor:
    """It is one operator, so that `torch.compile` cannot choose other strides for the kernel."""
    count = len(rows)
    if count % _ALIGNMENT:
        rows = functional.pad(rows, (0, 0, 0, -count % _ALIGNMENT))
    result = torch._cslt_sparse_mm(
        packed,
        _aligned(rows).t(),
        bias=None if bias is None else _aligned(bias),
        transpose_result=fuses_transpose,
    )
    return (result if fuses_transpose else result.t())[:count].contiguous()


@_linear.register_fake
def _(rows: Tensor, packed: Tensor, bias: Tensor | None, outputs: int, fuses: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], outputs)


def _aligned(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.storage_offset() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class SemiStructuredWeight(SparseSemiStructuredTensorCUSPARSELT):
    """Its layer's product runs on sparse tensor cores. Any other use decompresses it for the call.

    As in the base class, a weight of (inputs, outputs) has `packed_t` in place of `packed`.
    """

    # The base class would announce its table of operators, which this class does not use.
    _PROTOTYPE_WARNING_SHOWN = True

    @classmethod
    def compress(cls, weight: Tensor, is_transposed: bool, fuses_transpose: bool) -> Tensor:
        """Compress a 2:4 weight in half precision.

        The kernel computes (outputs, tokens). With `fuses_transpose` it writes that result
        transposed, and otherwise a copy does.
        """
        packed = torch._cslt_compress(_aligned(weight.t() if is_transposed else weight))
        if is_transposed:
            return cls(weight.shape, None, None, packed, None, None, fuses_transpose)
        return cls(weight.shape, packed, None, None, None, None, fuses_transpose)

    def to_dense(self) -> Tensor:  # type: ignore[override]
        is_transposed = self.packed is None
        identity = torch.eye(self.shape[not is_transposed], dtype=self.dtype, device=self.device)
        columns = self._times(identity, None)
        return columns if is_transposed else columns.t().contiguous()

    def _times(self, inputs: Tensor, bias: Tensor | None) -> Tensor:
        packed, outputs = self.packed, self.shape[0]
        if packed is None:
            packed, outputs = self.packed_t, self.shape[1]
        rows = inputs.reshape(-1, inputs.shape[-1])
        result: Tensor = _linear(rows, packed, bias, outputs, self.fuse_transpose_cusparselt)
        return result.view(*inputs.shape[:-1], outputs)

    def _product(self, product: Product) -> Tensor:
        inputs, _, bias, is_transposed = product
        dtype = self.dtype
        if torch.is_autocast_enabled(self.device.type):
            dtype = torch.get_autocast_dtype(self.device.type)
            inputs, bias = inputs.to(dtype), None if bias is None else bias.to(dtype)
        outputs, width = (self.shape[1], self.shape[0]) if is_transposed else self.shape
        operands = [inputs] if bias is None else [inputs, bias]
        # The kernel checks next to nothing and has no gradient. PyTorch's dense product has both.
        suits_kernel = (
            is_transposed == (self.packed is None)
            and not inputs.is_nested
            and inputs.shape[-1:] == (width,)
            and inputs.numel() > 0
            and (bias is None or bias.shape == (outputs,))
            and all(t.dtype == dtype == self.dtype and t.device == self.device for t in operands)
            and not (torch.is_grad_enabled() and any(t.requires_grad for t in operands))
        )
        if suits_kernel:
            return self._times(inputs, bias)
        return Product(inputs, self.to_dense(), bias, is_transposed).compute()

    def _with_packed(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        packed, packed_t = (t if t is None else convert(t) for t in (self.packed, self.packed_t))
        fuses_transpose = self.fuse_transpose_cusparselt
        return type(self)(self.shape, packed, None, packed_t, None, None, fuses_transpose)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self._with_packed(torch.clone)
        vars(copy).update(vars(self))  # Among these is the mark of a parameter.
        return copy

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        product = as_product(func, args, kwargs)
        if product is not None and isinstance(product.weight, cls):
            return product.weight._product(product)
        if func is torch._has_compatible_shallow_copy_type:
            return False  # So `model.cpu()` replaces the parameter, and does not set its `data`.
        if getattr(func, "__name__", "") == "__set__" and func.__self__ is Tensor.data:
            raise UsageError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:
            # A view is an inference tensor only if its base is one.
            with torch.inference_mode(args[0].is_inference()):
                return args[0]._with_packed(lambda packed: packed)
        # Under `inference_mode`, operators such as `to` arrive whole, and may have nothing to do.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        formal = func._schema.arguments
        given = {a.name: value for a, value in zip(formal, args, strict=False)} | kwargs
        written = [given.get(a.name) for a in formal if a.alias_info and a.alias_info.is_write]
        if any(isinstance(leaf, cls) for leaf in _pytree.tree_leaves(written)):
            raise UsageError(_READ_ONLY)
        is_inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(is_inference), torch.no_grad():
            args, kwargs = _pytree.tree_map_only(cls, cls.to_dense, (args, kwargs))
            if func.is_view:
                return func(*args, **kwargs)
        return func(*args, **kwargs)
