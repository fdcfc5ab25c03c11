"""The data, architecture and recipe that all stages of a run share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain import methods
from sparsetrain.base import files
from sparsetrain.base.seeds import derive_seed, seed_every_library, seeded
from sparsetrain.data.dataset import Dataset
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.models.weights import load_weights
from sparsetrain.records.history import History
from sparsetrain.sparsity.masking.preservation import preserved_generators
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.tasks.protocol import Task
from sparsetrain.training.batching import timeline_of
from sparsetrain.training.learning_rates import RateSchedule
from sparsetrain.training.trainer import Recipe, Trainer


def model_inputs(data: Dataset) -> dict[str, Any]:
    """What a run records of its data, so that its model can be built again without that."""
    kind = data.test.input_kind
    return {
        "input_shape": list(data.test.input_shape),
        "classes": data.classes,
        **({} if kind == "images" else {"input_kind": kind}),
    }


@dataclass(frozen=True)
class MaskSelection:
    """The `masks` section of a config."""

    include: str | Sequence[str] | None = None
    exclude: str | Sequence[str] = ()
    by_method: bool = False
    all_matrices: bool = True


@dataclass(frozen=True)
class Workbench:
    data: Dataset
    task: Task
    architecture: Callable[..., nn.Module]
    recipe: Recipe
    selection: MaskSelection
    device: torch.device
    seed: int
    given_weights: Mapping[str, Tensor] | None = None
    given_masks: Mapping[str, Tensor] | None = None
    origin: Mapping[str, Any] | None = None
    """The stage of another run that the given tensors came from."""
    history: History = field(default_factory=History)
    more_inputs: Mapping[str, Any] = field(default_factory=dict)
    """What else the identity holds, such as the teacher."""
    notes: Sequence[str] = ()
    """What the user is told when the run starts."""

    @property
    def timeline(self) -> Timeline:
        return timeline_of(self.data.train, self.recipe.settings)

    def with_settings(self, **changes: Any) -> "Workbench":
        settings = replace(self.recipe.settings, **changes)
        return replace(self, recipe=replace(self.recipe, settings=settings))

    def noting(self, note: str | None = None, **inputs: Any) -> "Workbench":
        notes = [*self.notes, note] if note else self.notes
        return replace(self, notes=notes, more_inputs={**self.more_inputs, **inputs})

    def inputs(self) -> dict[str, Any]:
        """Checksums and sizes, which stand in for paths in the run's identity."""
        weights = None if self.origin else self.given_weights
        masks = None if self.origin and self.origin["masked"] else self.given_masks
        return {
            "data": self.data.fingerprint_by_name(),
            **model_inputs(self.data),
            "weights": weights and files.tensors_checksum(weights),
            **({"start": dict(self.origin)} if self.origin else {}),
            **({"masks": files.tensors_checksum(masks)} if masks else {}),
            **self.more_inputs,
        }

    def starting(self, method: Method) -> Method:
        """The method that trains from the starting point, whose masks it must keep."""
        if method.init is not None and self.given_weights is not None:
            raise UsageError("method.init would overwrite the given weights. Set method.init=null.")
        if method.sets_initial_values and self.given_weights is not None:
            raise UsageError(
                "method.supar and method.initial_scale are for training from scratch, and would "
                "spoil the given weights."
            )
        if not self.given_masks:
            return method
        return (
            methods.fixed(self.given_masks) if method.is_dense else method.under(self.given_masks)
        )

    def seeded(self, *stream: object) -> AbstractContextManager[None]:
        """A block in which a user's code draws by the seed and `stream` alone, on every rank."""
        return seeded(derive_seed(self.seed, *stream), self.device)

    def drawn_model(self, *stream: object) -> nn.Module:
        """A model whose initial weights depend on the seed and `stream` alone."""
        with preserved_generators():
            seed_every_library(derive_seed(self.seed, "init", *stream))
            return self.architecture()

    def initial_model(self) -> nn.Module:
        """The run's starting point: the given weights if any, and otherwise the seed's draw."""
        return self.model_with(self.given_weights or {})

    def model_with(self, weights: Mapping[str, Tensor]) -> nn.Module:
        model = self.drawn_model()
        load_weights(model, {**model.state_dict(), **weights})
        return model

    def trainer(
        self,
        model: nn.Module,
        method: Method,
        *,
        round: int = 0,
        start: int = 0,
        stop: int | None = None,
        rates: RateSchedule | None = None,
    ) -> Trainer:
        """Make a trainer with the round's own data order.

        `masks.include` and `masks.exclude` apply in round 0 only, since later rounds bring masks.
        """
        selection = MaskSelection() if round else self.selection
        with self.seeded("setup", round):
            return Trainer(
                model,
                method,
                self.data,
                self.recipe if rates is None else replace(self.recipe, rates=rates),
                self.device,
                task=self.task,
                seed=derive_seed(self.seed, "round", round),
                start=start,
                stop=stop,
                include=selection.include,
                exclude=selection.exclude,
            )
