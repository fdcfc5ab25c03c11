"""Checking that a shrunk model computes what the masked one does, in eval and in train mode."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.base.precision import allowing_tf32, without_autocast
from sparsetrain.base.seeds import seeded
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.layers.examples import run_example, tensors_in
from sparsetrain.sparsity.masking.preservation import preserved_buffers

_DROPOUT = re.compile(r"(feature_)?(alpha_)?dropout(\dd)?_?")
#: The place of `dropout_p` among the arguments of PyTorch's functions for attention.
_DROPOUT_ARGUMENT = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
#: A gap of up to this many times the measured effect of rounding is put down to rounding.
_ROUNDING_MARGIN = 4


def check_same_outputs(smaller: nn.Module, full: nn.Module, example: Any) -> None:
    """Raise a UsageError unless the outputs differ by no more than rounding explains."""
    for mode in ("eval", "train"):
        try:
            expected = outputs_of(full, example, mode)
        except Exception as error:  # The forward pass is the user's code.
            if mode == "eval" or is_out_of_memory(error):
                raise
            continue  # In train mode it may need labels, or BatchNorm a larger batch.
        try:
            found = outputs_of(smaller, example, mode)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise _refusal(f"fails in {mode} mode with {described(error)}") from None
        if [each.shape for each in found] != [each.shape for each in expected]:
            raise _refusal(f"has outputs of other shapes in {mode} mode")
        gap = _largest_gap(found, expected)
        margin = gap / _ROUNDING_MARGIN
        if margin > _rounding(full) and margin > _noise(full, example, mode, expected):
            raise _refusal(f"differs in {mode} mode by {gap:.2g} of the largest output")


@torch.no_grad()
def outputs_of(model: nn.Module, example: Any, mode: str, seed: int = 0) -> list[Tensor]:
    """Run the model in `eval` or `train` mode without dropout, and leave it as it was."""
    device = next(model.parameters()).device
    with (
        preserved_buffers(model),
        seeded(seed, device),
        allowing_tf32(False),
        without_autocast(device),
        _WithoutDropout() if mode == "train" else nullcontext(),
    ):
        return list(tensors_in(run_example(model.train(mode == "train"), example)))


@contextmanager
def changing_outputs(
    model: nn.Module, change: Callable[[nn.Module, Tensor], Tensor]
) -> Iterator[None]:
    """Inside the block, each module that has a matrix passes its output through `change`."""

    def hook(layer: nn.Module, _: object, output: Any) -> Any:
        is_float = isinstance(output, Tensor) and output.is_floating_point()
        return change(layer, output) if is_float else output

    with ExitStack() as stack:
        for module in model.modules():
            if any(parameter.dim() > 1 for parameter in module.parameters(recurse=False)):
                stack.enter_context(module.register_forward_hook(hook))
        yield


def _refusal(fault: str) -> UsageError:
    return UsageError(
        f"The shrunk model {fault}. Its forward pass depends on a width in a way that sparsetrain "
        "does not know. Exclude the layers of that width from pruning."
    )


def _rounding(model: nn.Module) -> float:
    """The relative error of one layer's output, which changes with the order of its sum."""
    epsilon = max(torch.finfo(p.dtype).eps for p in model.parameters() if p.is_floating_point())
    # In half precision a sum is made in float32, and is rounded only once.
    return epsilon / 2 if epsilon > 1e-6 else 16 * epsilon


def _noise(full: nn.Module, example: Any, mode: str, expected: list[Tensor]) -> float:
    """Measure how far the full model differs from itself, by rounding and by its random draws.

    No fixed tolerance would do, since BatchNorm on a small batch amplifies rounding enormously.
    """
    generator, rounding = torch.Generator().manual_seed(0), _rounding(full)

    def rounded(_: nn.Module, output: Tensor) -> Tensor:
        noise = torch.randn(output.shape, generator=generator).to(output)
        return output + noise * (rounding * output.abs())

    with changing_outputs(full, rounded):
        other = outputs_of(full, example, mode, seed=1)
    return _largest_gap(other, expected)


def _largest_gap(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest difference in any output, as a share of that output's largest finite value."""
    gaps = [0.0]
    for ours, theirs in zip(found, expected, strict=True):
        # An output of whole numbers, such as a class, may flip by rounding.
        if not theirs.is_floating_point() or not theirs.numel():
            continue
        is_finite = theirs.isfinite()
        difference = (ours - theirs).where(is_finite, 0).abs().nan_to_num(torch.inf).max()
        if difference > 0:
            gaps.append(float(difference.float() / theirs.where(is_finite, 0).abs().max()))
    return max(gaps)


class _WithoutDropout(TorchFunctionMode):
    """Dropout draws for each entry, so it cannot draw alike in models of different widths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if _DROPOUT.fullmatch(name):
            return args[0] if args else kwargs["input"]
        if (place := _DROPOUT_ARGUMENT.get(name)) is not None:
            if len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs["dropout_p"] = 0.0
        return func(*args, **kwargs)
