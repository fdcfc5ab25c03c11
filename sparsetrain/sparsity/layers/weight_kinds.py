"""The kinds of weight that we know: what their axes mean, and how often each is used.

Other libraries' layers are known by their names and attributes, so that none is imported.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.errors import UsageError, suggest
from sparsetrain.sparsity.layers.examples import tensors_in

CountUses = Callable[[Any, str, Sequence[Any], dict[str, Any], Any], float]
"""Takes a module, its weight's name, and the arguments, keywords and output of one call.

It returns the multiply-adds that each entry of the weight cost in that call.
"""


@dataclass(frozen=True)
class Layout:
    """How a weight is stored. Its rows are (outputs, inputs, *kernel), as in Linear and Conv."""

    #: Whether inputs come before outputs.
    is_transposed: bool = False
    #: Whether the first axis runs over separate weights, such as the experts of a mixture.
    is_stacked: bool = False

    def to_rows(self, stored: Tensor) -> list[Tensor]:
        """Return views of shape (outputs, inputs, *kernel), one for each weight in the stack."""
        weights = stored.unbind(0) if self.is_stacked else [stored]
        return [weight.transpose(0, 1) if self.is_transposed else weight for weight in weights]

    def from_rows(self, weights: Sequence[Tensor]) -> Tensor:
        stored = [weight.transpose(0, 1) if self.is_transposed else weight for weight in weights]
        return torch.stack(stored) if self.is_stacked else stored[0]


@dataclass(frozen=True)
class WeightKind:
    """What we know of one parameter of one class of layer."""

    layout: Layout = Layout()
    #: Whether a layer multiplies its inputs by it. Only such a weight is masked by default.
    is_layer_weight: bool = True
    #: Whether it is a conv or linear weight, a stack of them, or one that the user registered.
    is_conv_or_linear: bool = False
    #: Whether PyTorch uses it inside one function with others, where `fused` finds its inputs.
    is_fused: bool = False
    #: Why a row is no channel that can be pruned alone, if it is not.
    channelless: str | None = None
    #: Why its rows are not the layer's outputs, if they are not.
    rowless: str | None = None
    #: Counts its uses in one call. If it is None, they are counted from the operators that run.
    count_uses: CountUses | None = None
    #: If its first axis holds experts one after another, the module's attribute that counts them.
    joined_experts: str | None = None


def _for_each_output(module: Any, key: str, args: Any, kwargs: Any, output: Any) -> float:
    return float(next(tensors_in(output)).numel() / len(getattr(module, key)))


def _for_each_input(module: Any, key: str, args: Any, kwargs: Any, output: Any) -> float:
    return float(next(tensors_in([args, kwargs])).numel() / len(getattr(module, key)))


def _for_each_routing(module: Any, key: str, args: Any, kwargs: Any, output: Any) -> float:
    """Count the tokens that an expert gets, on average over the experts.

    They are counted from the routing indices. A module that takes none gets each token once for
    every expert that it was sent to.
    """
    given = list(tensors_in([args, kwargs]))
    chosen = next((tensor for tensor in given if not tensor.is_floating_point()), None)
    routings = given[0].shape[:-1].numel() if chosen is None else chosen.numel()
    return routings / len(getattr(module, key))


_LINEAR = WeightKind(is_conv_or_linear=True, count_uses=_for_each_output)
_TRANSPOSED_CONV = WeightKind(
    is_conv_or_linear=True,
    rowless="a transposed convolution stores its outputs on the second axis",
    count_uses=_for_each_input,
)
_CONV1D_OF_TRANSFORMERS = WeightKind(
    Layout(is_transposed=True), is_conv_or_linear=True, count_uses=_for_each_input
)
_ATTENTION = WeightKind(is_fused=True, channelless="its rows belong to attention's heads")
_RECURRENT = WeightKind(is_fused=True, channelless="a recurrent unit has rows in several weights")
_ATTENTION_KEYS = tuple(f"{part}_proj_weight" for part in ("in", *"qkv"))
_RECURRENT_KEY = re.compile(r"weight_(ih|hh|hr)(_l\d+(_reverse)?)?")
EMBEDDING = WeightKind(is_layer_weight=False)

_BY_CLASS: dict[tuple[type, str], WeightKind] = {
    **{(layer, "weight"): _LINEAR for layer in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)},
    (nn.ConvTranspose1d, "weight"): _TRANSPOSED_CONV,
    (nn.ConvTranspose2d, "weight"): _TRANSPOSED_CONV,
    (nn.ConvTranspose3d, "weight"): _TRANSPOSED_CONV,
    **{(nn.MultiheadAttention, key): _ATTENTION for key in _ATTENTION_KEYS},
    (nn.Bilinear, "weight"): WeightKind(is_fused=True),
    **{(layer, "weight"): EMBEDDING for layer in (nn.Embedding, nn.EmbeddingBag)},
}
_STACK = WeightKind(Layout(is_stacked=True))
_JOINED = WeightKind(
    channelless="its experts share their channels", joined_experts="moe_num_experts"
)
_BY_HEAD = WeightKind(rowless="its heads have an axis of their own")
#: The weights that transformers holds as bare parameters, without saying how they are stored.
_BY_CLASS_NAME: dict[tuple[str, str], WeightKind] = {
    **{("XLNetRelativeAttention", key): _BY_HEAD for key in "qkvor"},
    ("JetMoeParallelExperts", "weight"): _STACK,
    **{("InklingSharedExperts", f"{part}_proj"): _STACK for part in ("gate", "up", "down")},
    **{("DbrxExpertGLU", key): _JOINED for key in ("w1", "v1")},
    ("DbrxExpertGLU", "w2"): replace(_JOINED, layout=Layout(is_transposed=True)),
}
#: The names that users have passed to `register_weight`, for each class.
_REGISTERED: dict[type, list[str]] = {}


def register_weight(
    layer: type[nn.Module], name: str = "weight", *, transposed: bool = False, stacked: bool = False
) -> None:
    """Declare a weight of your own layer, so that it is masked by default.

    It then counts as a conv or linear weight in every model of this process, and patterns such as
    2:4 know which of its axes holds the inputs. Call it before `st.sparsify`.

    Args:
        layer: The module's class. Its subclasses count too.
        name: The parameter's name in that module.
        transposed: Whether it is stored as (inputs, outputs), and not as (outputs, inputs).
        stacked: Whether an extra first axis runs over separate weights, such as experts.

    Examples:
        >>> class Projection(nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.matrix = nn.Parameter(torch.randn(4, 3))  # Inputs, outputs.
        >>> st.register_weight(Projection, "matrix", transposed=True)
        >>> sparsifier = st.sparsify(Projection(), None, st.methods.magnitude(0.5, pattern="2:4"))
        >>> sparsifier.masks["matrix"].sum(0).tolist()
        [2, 2, 2]
    """
    if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
        raise UsageError(f"register_weight needs a module's class, not {layer!r}.")
    _BY_CLASS[layer, name] = WeightKind(Layout(transposed, stacked), is_conv_or_linear=True)
    _REGISTERED.setdefault(layer, []).append(name)


def check_registered_weights(model: nn.Module) -> None:
    """Refuse a registration that names no weight of the model's layers, and so would do nothing.

    One right name for a class is enough, since a wrong one cannot be taken back in a notebook.
    """
    for layer, names in _REGISTERED.items():
        modules = [module for module in model.modules() if isinstance(module, layer)]
        found = (getattr(module, name, None) for module in modules for name in names)
        if modules and not any(isinstance(value, Tensor) for value in found):
            known = [name for name, _ in modules[0].named_parameters(recurse=False)]
            raise UsageError(
                f"register_weight was given {names[-1]!r}, which is no parameter of "
                f"{layer.__name__} itself. {suggest(names[-1], known)}"
            )


def kind_of_weight(module: nn.Module, key: str, dimensions: int = 2) -> WeightKind | None:
    """Return the kind of a module's parameter, or None if it is of no known kind."""
    for base in type(module).__mro__:
        if (base, key) in _BY_CLASS:
            return _BY_CLASS[base, key]
        if (base.__name__, key) in _BY_CLASS_NAME:
            return _BY_CLASS_NAME[base.__name__, key]
        if (base.__name__, key) == ("Conv1D", "weight") and hasattr(module, "nf"):
            return _CONV1D_OF_TRANSFORMERS
        if base.__name__.endswith("Experts") and dimensions == 3:
            return _experts(module)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase) and _RECURRENT_KEY.fullmatch(key):
        return _RECURRENT
    return None


def weight_keys(module: nn.Module) -> list[str]:
    """Name the attributes from which one of PyTorch's layers reads its weights."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return list(filter(_RECURRENT_KEY.fullmatch, dir(module)))
    if isinstance(module, nn.MultiheadAttention):
        is_packed = module.kdim == module.vdim == module.embed_dim
        return list(_ATTENTION_KEYS[:1] if is_packed else _ATTENTION_KEYS[1:])
    kind = kind_of_weight(module, "weight")
    return ["weight"] if kind is not None and kind.is_layer_weight else []


def stock_class_of(module: nn.Module) -> type[nn.Module] | None:
    """Return `nn.Linear`, `nn.Conv2d` or transformers' `Conv1D`, if the module is one."""
    for base in type(module).__mro__:
        from_transformers = base.__module__ == "transformers.pytorch_utils"
        if base in (nn.Linear, nn.Conv2d) or (from_transformers and base.__name__ == "Conv1D"):
            return base
    return None


def _experts(module: nn.Module) -> WeightKind | None:
    """Describe transformers' stacked experts, or return None if their layout is not known.

    The module says whether they are transposed, and Llama 4's always are. Shapes are not guessed
    from.
    """
    is_transposed = getattr(module, "is_transposed", None)
    if is_transposed is None and "Llama4" in type(module).__name__:
        is_transposed = True
    if not isinstance(is_transposed, bool):
        return None
    layout = Layout(is_transposed, is_stacked=True)
    return WeightKind(layout, is_conv_or_linear=True, count_uses=_for_each_routing)
