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
    """For each linear layer, why it cannot be converted, or None if it can. Needs no GPU."""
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
    """A copy on CUDA for inference, in which every linear layer that can be is converted."""
    obstacles = semi_structured_layers(model)
    if None not in obstacles.values():
        example = "".join(f" In {name!r}, {why}." for name, why in list(obstacles.items())[:1])
        raise UsageError(f"No linear layer can be a 2:4 tensor.{example}")
    if not torch.cuda.is_available():
        raise UsageError("The 2:4 pattern is valid, but semi-structured tensors need a CUDA GPU.")
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        raise UsageError(
            "The 2:4 pattern is valid, but sparse tensor cores need compute capability 8.0, and "
            f"this GPU has {capability[0]}.{capability[1]}."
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
