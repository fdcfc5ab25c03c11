"""2:4 linear layers as PyTorch's semi-structured tensors, for sparse tensor cores."""

from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.deploy.semi_structured_trials import convert_all, convert_faster
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.layers.weight_kinds import stock_class_of
from sparsetrain.sparsity.masking.baking import bake, stock_view

# The sizes that both of PyTorch's backends take in half precision.
_OUTPUT_MULTIPLE, _INPUT_MULTIPLE = 32, 64
#: In inference these modules pass their layers' weights to kernels that take only dense ones.
_READ_BY_FUSED_KERNELS = {
    nn.MultiheadAttention: ("out_proj",),
    nn.TransformerEncoderLayer: ("linear1", "linear2"),
}


def semi_structured_layers(model: nn.Module) -> dict[str, str | None]:
    """Check which linear layers `to_semi_structured` can convert. This needs no GPU.

    A layer qualifies if each group of 4 neighbouring inputs has at most 2 nonzero weights in each
    row, its outputs are a multiple of 32, and its inputs a multiple of 64. The layers of PyTorch's
    own attention and encoder modules never do.

    Args:
        model: A masked or stock model.

    Returns:
        For each `nn.Linear` and transformers' `Conv1D` by name, why it cannot be converted, or None
        if it can.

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
        if stock_class_of(layer) not in (None, nn.Conv2d)
    }


def to_semi_structured(
    model: nn.Module, dtype: torch.dtype = torch.float16, *, example: Any = None
) -> nn.Module:
    """Copy a model to CUDA for inference, with 2:4 layers on sparse tensor cores where they gain.

    Each layer that `semi_structured_layers` accepts is timed on the shapes that `example` gives it.
    It gets a `torch.sparse.SparseSemiStructuredTensor` as its weight if that saves 5% of its time,
    and if the whole model is then faster too. If no layer does, a warning says so and the copy is
    dense. Each converted layer, and the whole copy, is checked against its dense form.

    The copy takes inputs of any size, but small ones, such as the steps of `generate`, are much
    slower in a converted layer. A converted weight is read-only. Code that uses it for anything but
    its layer's product gets a dense copy, which is made anew each time. safetensors cannot store
    it, so save the original model, and convert that after loading.

    Args:
        model: A masked or stock model, which is left as it is.
        dtype: `torch.float16` or `torch.bfloat16`, which the copy's inputs must have too.
        example: An input of the size that the copy will get: a tensor, a tuple of arguments or a
            mapping of keywords. Without one, nothing can be timed. Every layer that qualifies is
            then converted, which saves 7/16 of its memory, and a warning says that it may be slow.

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
        >>> batch = torch.rand(8192, 64)
        >>> fast = deploy.to_semi_structured(model, example=batch)  # doctest: +SKIP
        >>> outputs = fast(batch.cuda().half())  # doctest: +SKIP
    """
    copy, names = half_precision_copy(model, dtype)
    if example is None:
        convert_all(copy, names)
        warn(
            "Without example=, every 2:4 layer is converted untimed. That saves memory, but is "
            "many times slower than dense unless a call has thousands of tokens. Pass example= to "
            "convert only the layers that are faster."
        )
    elif not (outcome := convert_faster(copy, names, example)).converted:
        warn(f"{outcome.summary} The copy is dense.")
    return copy


def half_precision_copy(model: nn.Module, dtype: torch.dtype) -> tuple[nn.Module, list[str]]:
    """Return a dense copy on the GPU, and the names of its layers that can be converted."""
    if dtype not in (torch.float16, torch.bfloat16):
        given = "a tensor. Pass an input as example=" if isinstance(dtype, Tensor) else repr(dtype)
        raise UsageError(f"dtype must be torch.float16 or torch.bfloat16, not {given}.")
    obstacles = semi_structured_layers(model)
    names = [name for name, why in obstacles.items() if why is None]
    if not names:
        first = [f" In {name!r}, {why}." for name, why in obstacles.items()][:1]
        raise UsageError(f"No linear layer can be a 2:4 tensor.{''.join(first)}")
    device = _gpu()
    copy = bake(model).eval().requires_grad_(False)
    frequencies = _rotary_frequencies(copy)
    copy.to(device, dtype)
    for module, name, values in frequencies:
        setattr(module, name, values.to(device))
    return copy, names


def _rotary_frequencies(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    """List the buffers that transformers keeps in float32 when it loads a model in half precision.

    The position multiplies their rounding. In bfloat16 an angle is off by radians at 2,000 tokens.
    """
    return [
        (module, name, values)
        for module in model.modules()
        if type(module).__module__.startswith("transformers.")
        and type(module).__name__.endswith("RotaryEmbedding")
        for name, values in module.named_buffers(recurse=False)
        if name.endswith("inv_freq")
    ]


def _gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise UsageError("The 2:4 pattern is valid, but semi-structured tensors need a CUDA GPU.")
    if (capability := torch.cuda.get_device_capability()) < (8, 0):
        major, minor = capability
        raise UsageError(
            "The 2:4 pattern is valid, but sparse tensor cores need compute capability 8.0, and "
            f"this GPU has {major}.{minor}."
        )
    return torch.device("cuda")


def _obstacle(layer: nn.Module) -> str | None:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is None:
        return "its weight is computed from other tensors"
    rows = weight if isinstance(layer, nn.Linear) else weight.t()
    outputs, inputs = rows.shape
    if inputs % 4:
        return "its inputs are no multiple of 4"
    kept = (rows != 0).reshape(-1, 4)
    if crowded := int((kept.sum(1, dtype=torch.uint8) > 2).count_nonzero()):
        return f"{crowded:,} groups of 4 keep more than 2"
    if outputs % _OUTPUT_MULTIPLE or inputs % _INPUT_MULTIPLE:
        multiple = f"{_OUTPUT_MULTIPLE}×{_INPUT_MULTIPLE}"
        return f"it is 2:4, but {outputs}×{inputs} is no multiple of {multiple}"
    return None
