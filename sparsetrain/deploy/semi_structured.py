"""2:4 linear layers as PyTorch's semi-structured tensors, for sparse tensor cores."""

import torch
from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.masking.baking import bake

# The sizes that both of PyTorch's backends take in half precision.
_OUTPUT_MULTIPLE, _INPUT_MULTIPLE = 32, 64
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
    modules = dict(bake(model).named_modules())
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


def to_semi_structured(model: nn.Module, dtype: torch.dtype = torch.float16) -> nn.Module:
    """Copy a model to CUDA for inference, with its 2:4 linear layers on sparse tensor cores.

    Each layer that `semi_structured_layers` accepts gets one of PyTorch's semi-structured tensors
    as its weight. The other layers stay dense.

    Args:
        model: A masked or stock model, which is left as it is.
        dtype: The half-precision type of the copy, which its inputs must have too.

    Returns:
        The copy, in eval mode and without gradients.

    Raises:
        UsageError: If no layer qualifies, or there is no GPU of compute capability 8.0 or more.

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
    for name, layer in converted.named_modules():
        if isinstance(layer, nn.Linear) and obstacles[name] is None:
            compressed = torch.sparse.to_sparse_semi_structured(layer.weight.contiguous())
            layer.weight = nn.Parameter(compressed, requires_grad=False)
    return converted


def _obstacle(layer: nn.Linear) -> str | None:
    outputs, inputs = layer.weight.shape
    if inputs % 4:
        return "its inputs are no multiple of 4"
    if crowded := int(((layer.weight != 0).reshape(-1, 4).sum(1) > 2).sum()):
        return f"{crowded:,} groups of 4 keep more than 2"
    if outputs % _OUTPUT_MULTIPLE or inputs % _INPUT_MULTIPLE:
        multiple = f"{_OUTPUT_MULTIPLE}×{_INPUT_MULTIPLE}"
        return f"it is 2:4, but {outputs}×{inputs} is no multiple of {multiple}"
    return None
