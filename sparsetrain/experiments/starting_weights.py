"""The weights that a run starts from, and the one model that holds them until it trains."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from sparsetrain.base import files
from sparsetrain.models.large_models import is_large
from sparsetrain.sparsity.layers.names import find_slots


@dataclass(frozen=True, eq=False)
class StartingWeights:
    """What is known of the weights, and how to load them again. They may fill the memory."""

    load: Callable[[], nn.Module]
    """Builds a model with these weights. What they lack is as the seed draws it."""
    names: frozenset[str]
    checksum: str
    is_pretrained: bool
    """Whether its library builds the model with them. That may differ from a drawn one in more than
    its weights, such as in which of them are tied."""
    landmarks: Mapping[str, tuple[Tensor, Tensor]]
    """For each layer, the place and the value of the largest weight in each row. It is empty if
    the weights are known to be trained."""
    warning: str | None = None
    """What the user is told of them, once the run has passed its checks."""

    @classmethod
    def of(
        cls,
        model: nn.Module,
        weights: Mapping[str, Tensor],
        load: Callable[[], nn.Module],
        is_pretrained: bool = False,
    ) -> "StartingWeights":
        """Describe `weights`, which `load` has just given to `model`."""
        landmarks = {}
        slots = {} if is_pretrained else find_slots(model)
        for name, slot in slots.items():
            if slot.is_layer_weight and name in weights and slot.parameter.numel():
                rows = _as_rows(slot.parameter)
                places = rows.abs().argmax(1, keepdim=True)
                landmarks[name] = places, rows.gather(1, places)
        checksum = files.tensors_checksum(weights)
        return cls(load, frozenset(weights), checksum, is_pretrained, landmarks)

    def are_as_drawn(self, drawn: Mapping[str, Tensor]) -> bool:
        """Whether they are these drawn weights, apart from any that are pruned."""
        shared = {name: own for name, own in self.landmarks.items() if name in drawn}
        return bool(shared) and all(
            ((values == _as_rows(drawn[name]).gather(1, places)) | (values == 0)).all()
            for name, (places, values) in shared.items()
        )


def _as_rows(weight: Tensor) -> Tensor:
    return weight.detach().reshape(len(weight), -1)


class HeldModel:
    """A place for one model, which a workbench shares with all its variants."""

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._made_from: object = None

    def get(self, made_from: object) -> nn.Module | None:
        return self._model if self._made_from == made_from else None

    def hold(self, made_from: object, model: nn.Module) -> None:
        self._model, self._made_from = model, made_from

    def take(self) -> nn.Module:
        model, self._model, self._made_from = self._model, None, None
        assert model is not None
        return model

    def drop(self) -> None:
        """Free the model, to make room for the next."""
        if self._model is not None and is_large(self.take()):
            gc.collect()
