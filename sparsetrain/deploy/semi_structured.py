"""2:4 linear layers as PyTorch's semi-structured tensors, for sparse tensor cores."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.layers.examples import run_example, tensors_in
from sparsetrain.sparsity.masking.baking import bake, stock_view

# The sizes that both of PyTorch's backends take in half precision.
_OUTPUT_MULTIPLE, _INPUT_MULTIPLE = 32, 64
#: Rounding in bf16 moves a deep model's outputs by a few percent. A wrong product is far off.
_TOLERANCE = 0.1
#: In inference these modules pass their layers' weights to kernels that take only dense ones.
_READ_BY_FUSED_KERNELS = {
    nn.MultiheadAttention: ("out_proj",),
    nn.TransformerEncoderLayer: ("linear1", "linear2"),
}


def semi_structured_layers(model: nn.Module) -> dict[str, str | None]:
    """Check which linear layers `to_semi_structured` would convert. This needs no GPU.

    A layer qualifies if each group of 4 neighbouring inputs has at most 2 nonzero weights in each
    row, its outputs are a multiple of 32, and its inputs a multiple of 64. The layers of PyTorch's
    own attention and encoder modules never do.

    Args:
        model: A masked or stock model.

    Returns:
        For each `nn.Linear` by name, why it cannot be converted, or None if it can.

    Examples:
        >>> from sparsetrain import deploy
        >>> model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 10))
        >>> _ = st.sparsify(model, None, st.methods.magnitude(0.5, "uniform", pattern="2:4"))
        >>> deploy.semi_structured_layers(model)
        {'0': None, '1': 'it is 2:4, but 10×32 is no multiple of 32×64'}
    """
    modules = dict(stock_view(model).named_modules())
    read_directly = {
        layer
        for module in modules.values()
        for kind, names in _READ_BY_FUSED_KERNELS.items()
        if isinstance(module, kind)
        for layer in map(module.get_submodule, names)
    }
    return {
        name: "attention's fused kernel cannot take it"
        if layer in read_directly
        else _obstacle(layer)
        for name, layer in modules.items()
        if isinstance(layer, nn.Linear)
    }


def to_semi_structured(
    model: nn.Module, dtype: torch.dtype = torch.float16, *, example: Any = None
) -> nn.Module:
    """Copy a model to CUDA for inference, with its 2:4 linear layers on sparse tensor cores.

    Each layer that `semi_structured_layers` accepts gets one of PyTorch's semi-structured tensors
    as its weight, and is checked against its dense form. The other layers stay dense.

    Args:
        model: A masked or stock model, which is left as it is.
        dtype: The half-precision type of the copy, which its inputs must have too.
        example: An input of the model, on which to check the whole copy as well.

    Returns:
        The copy, in eval mode and without gradients.

    Raises:
        UsageError: If no layer qualifies, there is no GPU of compute capability 8.0 or more, or a
            check fails.

    Reference:
        Mishra et al. 2021, [Accelerating Sparse Deep Neural
        Networks](https://arxiv.org/abs/2104.08378).

    Examples:
        >>> from sparsetrain import deploy
        >>> model = nn.Sequential(nn.Linear(64, 32))
        >>> _ = st.sparsify(model, None, st.methods.magnitude(0.5, "uniform", pattern="2:4"))
        >>> if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0):
        ...     outputs = deploy.to_semi_structured(model)(torch.rand(64, 64).cuda().half())
    """
    obstacles = semi_structured_layers(model)
    if None not in obstacles.values():
        example = ""
        if obstacles:
            name, why = next(iter(obstacles.items()))
            example = f" In {name!r}, {why}."
        raise UsageError(f"No linear layer can be a 2:4 tensor.{example}")
    if not torch.cuda.is_available():
        raise UsageError("The 2:4 pattern is valid, but semi-structured tensors need a CUDA GPU.")
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        major, minor = capability
        raise UsageError(
            "The 2:4 pattern is valid, but sparse tensor cores need compute capability 8.0, and "
            f"this GPU has {major}.{minor}."
        )
    converted = bake(model).to("cuda", dtype).eval().requires_grad_(False)
    compress_layers(converted, [name for name, why in obstacles.items() if why is None], example)
    return converted


@torch.no_grad()
def compress_layers(model: nn.Module, names: Sequence[str], example: Any) -> None:
    """Give the named layers semi-structured weights, and check that the outputs stay the same."""
    whole = None if example is None else run_example(model, example)
    for name in names:
        layer = cast(nn.Linear, model.get_submodule(name))
        # It is a slice, as a language model gives its head, and small enough not to overflow.
        drawn = torch.rand(2, 8, layer.in_features, generator=torch.Generator().manual_seed(0))
        probe = (drawn - 0.5).to(layer.weight)[:, 1:]
        expected = layer(probe)
        compressed = torch.sparse.to_sparse_semi_structured(layer.weight.contiguous())
        layer.weight = nn.Parameter(compressed, requires_grad=False)
        layer.register_forward_pre_hook(_with_plain_strides, with_kwargs=True)
        layer.register_forward_hook(_contiguous_output)
        _check(f"The layer {name!r}", layer, probe, expected)
    if example is not None:
        _check("The model", model, example, whole)


def _with_plain_strides(_layer: nn.Module, args: Any, kwargs: Any) -> Any:
    """Lay the input out so that PyTorch takes it as one matrix, which the sparse product needs.

    `contiguous` alone would leave the strides of a dimension of size 1, such as the last token's.
    """
    return map_leaves(lambda t: t.reshape(-1).contiguous().view(t.shape), (args, kwargs))


def _contiguous_output(_layer: nn.Module, _args: Any, output: Tensor) -> Tensor:
    """The sparse product comes transposed, and models call `view` on a linear layer's output."""
    return output.contiguous()


def _check(what: str, module: nn.Module, example: Any, expected: Any) -> None:
    try:
        found = run_example(module, example)
    except Exception as error:  # PyTorch's sparse tensors support few operations.
        if is_out_of_memory(error):
            raise
        raise UsageError(
            f"{what} does not run with semi-structured weights: {described(error)}. A weight that "
            "is used outside its layer's forward pass must be left out of the 2:4 pruning."
        ) from None
    for ours, dense in zip(tensors_in(found), tensors_in(expected), strict=True):
        if dense.is_floating_point() and (finite := dense.isfinite()).any():
            gap, size = ((v[finite].float().norm().item()) for v in (ours - dense, dense))
            if not gap <= _TOLERANCE * size:
                raise UsageError(
                    f"{what} gives other outputs with semi-structured weights: they differ by "
                    f"{gap:.3g}, where their norm is {size:.3g}. Use st.bake(model) on this GPU."
                )


def _obstacle(layer: nn.Linear) -> str | None:
    outputs, inputs = layer.weight.shape
    if inputs % 4:
        return "its inputs are no multiple of 4"
    kept = (layer.weight != 0).reshape(-1, 4)
    if crowded := int((kept.sum(1, dtype=torch.uint8) > 2).count_nonzero()):
        return f"{crowded:,} groups of 4 keep more than 2"
    if outputs % _OUTPUT_MULTIPLE or inputs % _INPUT_MULTIPLE:
        multiple = f"{_OUTPUT_MULTIPLE}×{_INPUT_MULTIPLE}"
        return f"it is 2:4, but {outputs}×{inputs} is no multiple of {multiple}"
    return None
