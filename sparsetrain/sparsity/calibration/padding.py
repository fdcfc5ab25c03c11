"""Which rows of a layer's input are padding.

A model may take several sequences, each with a mask of its own. The data flow of one pass shows
which of them a layer reads: cross-attention's keys never depend on the target, for example. Where
a layer's rows are not that sequence's tokens in a plain order, as an expert's are not, each
example of the batch must run alone, with its padding cut off.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn import functional

from sparsetrain.base.torch_internals.dispatch import observing_operators
from sparsetrain.base.torch_internals.tensors import has_storage, map_leaves
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.examples import tensors_in


class Side(IntEnum):
    """A sequence that a model takes. What depends on several has the tokens of the highest."""

    CONTEXT = 1
    SOURCE = 2
    TARGET = 3


_MASKS = {
    "encoder_attention_mask": Side.CONTEXT,
    "attention_mask": Side.SOURCE,
    "decoder_attention_mask": Side.TARGET,
}
_IGNORED_LABEL = -100
#: An additive mask hides a token by a value such as -10,000 or -inf.
_BLOCKED = -1000


class Tokens:
    """The arguments of one call of a model, and the real tokens of each sequence among them."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any]) -> None:
        formal = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in formal if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._positional = [*names, *map(str, range(len(args)))][: len(args)]
        self._given = given = dict(zip(self._positional, args, strict=True)) | dict(kwargs)
        self.masks: dict[Side, Tensor] = {}
        is_of_transformers = hasattr(model, "save_pretrained")  # Others may mask the other way.
        for key, side in _MASKS.items():
            if isinstance(mask := given.get(key), Tensor) and mask.dim() == 2:
                if not ((mask == 0) | (mask == 1)).all():
                    raise UsageError(
                        "A calibration batch gives the model an attention_mask with values other "
                        "than 0 and 1. If those are labels, leave them out."
                    )
                self.masks[side] = mask.bool()
            elif is_of_transformers and side is not Side.CONTEXT and _is_by_pairs(mask):
                is_real = _attending_to_themselves(given[key])
                self.masks |= {} if is_real.all() else {side: is_real}
        self._targets = {key for key in given if key.startswith("decoder_")}
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            self._targets.add("labels")
            if isinstance(labels := given.get("labels"), Tensor) and labels.dim() == 2:
                # Collators mark the target's padding only by the labels that they end it with.
                is_real = (labels != _IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
                self.masks.setdefault(Side.TARGET, is_real)
        elif self._targets == {"decoder_attention_mask"}:  # The target comes after the source.
            self._targets.update(self._fitting(Side.TARGET)[-1:])
        self.padded = frozenset(side for side, mask in self.masks.items() if not mask.all())
        self._sources = set(self._fitting(Side.SOURCE))
        self.can_be_cut = bool(self._sources) or Side.SOURCE not in self.masks
        """False if the mask is for tokens that the model makes itself, such as patches."""

    @property
    def kind(self) -> object:
        """A value that is equal for the batches that one `Placement` serves."""
        squares = [len(mask) == mask.shape[1] for mask in self.masks.values()]
        singles = [1 in mask.shape for mask in self.masks.values()]
        return (*self._given, *self.masks, self.padded, *squares, *singles)

    def examples(self) -> list[int]:
        """List the examples that have a real token in each of their sequences."""
        filled = zip(*(mask.any(1).tolist() for mask in self.masks.values()), strict=True)
        return [example for example, sides in enumerate(filled) if all(sides)]

    def alone(self, example: int) -> tuple[Any, Any]:
        """Return the arguments and keywords for one example, without its padding."""
        size = len(next(iter(self.masks.values())))

        def cut(side: Side | None, value: Tensor) -> Tensor:
            is_by_pairs = _is_by_pairs(value) and any(value is self._given.get(k) for k in _MASKS)
            if value.dim() and len(value) == size:
                value = value[example : example + 1]
            mask = None if side is None else self.masks.get(side)
            if mask is None:
                return value
            real = mask[example].to(value.device)
            if is_by_pairs:
                return value[..., real] if value.shape[2] == 1 else value[..., real, :][..., real]
            return value[:, real] if value.shape[:2] == (1, len(real)) else value

        return self.converted(cut)

    def converted(self, convert: Any) -> tuple[Any, Any]:
        """Return the arguments and keywords, with `convert(side, tensor)` for each tensor."""

        def of_leaf(key: str, leaf: Any) -> Any:
            return convert(self._side_of(key), leaf) if isinstance(leaf, Tensor) else leaf

        given = {key: map_leaves(partial(of_leaf, key), v) for key, v in self._given.items()}
        return tuple(given.pop(key) for key in self._positional), given

    def _fitting(self, side: Side) -> list[str]:
        """Name the arguments that have an entry for each token of this side's mask."""
        if (mask := self.masks.get(side)) is None:
            return []
        shapes = (mask.shape, (1, mask.shape[1]))  # The examples may share their positions.
        return [
            key
            for key, value in self._given.items()
            if key not in _MASKS and key not in self._targets
            if any(tensor.shape[:2] in shapes for tensor in tensors_in(value))
        ]

    def _side_of(self, key: str) -> Side | None:
        if key in _MASKS:
            return _MASKS[key]
        if key in self._targets:
            return Side.TARGET
        if key == "encoder_hidden_states" and "encoder_outputs" not in self._given:
            return Side.CONTEXT
        is_source = key in self._sources or not self._sources
        return Side.SOURCE if is_source else None


def _is_by_pairs(mask: object) -> bool:
    """Whether this has the shape of transformers' masks of (examples, heads, queries, keys)."""
    return isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[2] in (1, mask.shape[3])


def _attending_to_themselves(mask: Tensor) -> Tensor:
    """Find the real tokens of a mask by pairs. One of floats is added to the attention's scores."""
    own = mask.expand(-1, -1, mask.shape[3], -1).diagonal(dim1=2, dim2=3)
    return (own > _BLOCKED if own.is_floating_point() else own != 0).any(1)


class DataFlow:
    """Follows the sequences through a forward pass, by the memory that each operator touches."""

    def __init__(self) -> None:
        self._sides: WeakKeyDictionary[Any, Side] = WeakKeyDictionary()
        self.lengthened: dict[Side, int] = {}
        """The length to which the model itself pads a sequence, as Longformer does."""

    def marked(self, side: Side | None, tensor: Tensor) -> Tensor:
        """Return a copy that counts as that side's. The source and target may be one tensor."""
        copy = tensor.clone()
        if side is not None and has_storage(copy):
            self._sides[copy.untyped_storage()] = side
        return copy

    def side_of(self, *values: Any) -> Side | None:
        stored = (tensor.untyped_storage() for tensor in tensors_in(values) if has_storage(tensor))
        return max(filter(None, map(self._sides.get, stored)), default=None)

    @contextmanager
    def following(self) -> Iterator[None]:
        def pass_on(operator: str, args: Any, result: Any) -> None:
            if (side := self.side_of(args)) is not None:
                for tensor in filter(has_storage, tensors_in(result)):
                    self._sides[tensor.untyped_storage()] = side
                if operator == "constant_pad_nd" and result.dim() == 2 and args[1][0] == 0:
                    self.lengthened.setdefault(side, result.shape[1])

        with observing_operators(pass_on):
            yield


@dataclass(frozen=True)
class _Place:
    side: Side
    is_time_first: bool


class Placement:
    """For each use of each weight in a pass, the sequence whose tokens its rows are."""

    def __init__(self) -> None:
        self._places: dict[str, list[_Place | None]] = defaultdict(list)
        self.unplaced: str | None = None
        """A weight that reads a padded sequence, in rows that cannot be matched with its tokens."""

    def note(
        self, name: str, inputs: Tensor, has_rows: bool, flow: DataFlow, tokens: Tokens
    ) -> None:
        """Add a weight's next use. Without `has_rows`, its inputs are images or routed tokens."""
        side, rows = flow.side_of(inputs), tuple(inputs.shape[:-1]) if has_rows else None
        place, mask = None, None if side is None else tokens.masks.get(side)
        if side is not None and mask is not None:
            size, length = mask.shape
            if rows is not None and (longer := flow.lengthened.get(side, 0)) in rows:
                length = max(length, longer)
            if rows in ((size, length), (size * length,), (length, size)):
                place = _Place(side, is_time_first=rows == (length, size) and size != length)
                is_known = size != length or rows == (size * length,)
            else:  # One row for each example is a summary of it, unless a loop takes the tokens.
                is_known = rows in ((size,), (size, 1)) and not self._places[name]
            if not is_known and side in tokens.padded and tokens.can_be_cut:
                self.unplaced = self.unplaced or name
        self._places[name].append(place)

    def real(self, name: str, number: int, inputs: Tensor, tokens: Tokens) -> Tensor | None:
        """Mark the real rows of a weight's `number`th input in a pass. None stands for all."""
        if not (places := self._places.get(name)):
            if tokens.padded:
                raise _not_matched(name)
            return None
        place = places[min(number, len(places) - 1)]
        if place is None or (mask := tokens.masks.get(place.side)) is None:
            return None
        length, rest = divmod(inputs.shape[:-1].numel(), len(mask))
        if rest or length < mask.shape[1]:
            if place.side in tokens.padded:
                raise _not_matched(name)
            return None
        if length == mask.shape[1] and place.side not in tokens.padded:
            return None
        mask = functional.pad(mask, (0, length - mask.shape[1]))  # The model's own padding.
        return (mask.T if place.is_time_first else mask).to(inputs.device)


def _not_matched(name: str) -> UsageError:
    return UsageError(
        f"Which inputs of {name} are padding is not known, since the model treats the calibration "
        "batches in different ways. Give batches without padding, or exclude the layer."
    )
