"""The data, architecture and recipe that all stages of a run share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain import methods, models
from sparsetrain.base import files
from sparsetrain.base.seeds import derive_seed, seed_every_library, seeded
from sparsetrain.data.dataset import Dataset
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.experiments.starting_weights import HeldModel, StartingWeights
from sparsetrain.models.large_models import stop_caching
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
    start: StartingWeights | None = None
    given_masks: Mapping[str, Tensor] | None = None
    origin: Mapping[str, Any] | None = None
    """The stage of another run that the given tensors came from."""
    history: History = field(default_factory=History)
    more_inputs: Mapping[str, Any] = field(default_factory=dict)
    """What else the identity holds, such as the teacher."""
    notes: Sequence[str] = ()
    """What the user is told when the run starts."""
    narrowing: Callable[[nn.Module], None] | None = None
    """Cuts each model that is built down to size, if the run goes on from a shrunk one."""
    check_source: Callable[[], None] | None = None
    """Raises if the files from which each stage builds the architecture have changed."""
    _held: HeldModel = field(default_factory=HeldModel, repr=False, compare=False)

    @property
    def timeline(self) -> Timeline:
        return timeline_of(self.data.train, self.recipe.settings)

    @property
    def given_weights(self) -> Mapping[str, Tensor] | None:
        """The tensors of the inspected model that are given, and not drawn."""
        if self.start is None:
            return None
        state = self.inspected_model().state_dict()
        return {name: tensor for name, tensor in state.items() if name in self.start.names}

    def with_settings(self, **changes: Any) -> "Workbench":
        settings = replace(self.recipe.settings, **changes)
        return replace(self, recipe=replace(self.recipe, settings=settings))

    def noting(self, note: str | None = None, **inputs: Any) -> "Workbench":
        notes = [*self.notes, note] if note else self.notes
        return replace(self, notes=notes, more_inputs={**self.more_inputs, **inputs})

    def inputs(self) -> dict[str, Any]:
        """Checksums and sizes, which stand in for paths in the run's identity."""
        masks = None if self.origin and self.origin["masked"] else self.given_masks
        return {
            "data": self.data.fingerprint_by_name(),
            **model_inputs(self.data),
            "weights": None if self.origin or self.start is None else self.start.checksum,
            **({"start": dict(self.origin)} if self.origin else {}),
            **({"masks": files.tensors_checksum(masks)} if masks else {}),
            **self.more_inputs,
        }

    def starting(self, method: Method) -> Method:
        """The method that trains from the starting point, whose masks it must keep."""
        if method.init is not None and self.start is not None:
            raise UsageError("method.init would overwrite the given weights. Set method.init=null.")
        if method.sets_initial_values and self.start is not None:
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

    def starting_from(self, start: StartingWeights, model: nn.Module) -> "Workbench":
        """This workbench with starting weights, which `model` has already."""
        self._held.hold((self.architecture, self.seed, start), model)
        return replace(self, start=start)

    def apart(self) -> "Workbench":
        """This workbench, for making a model that exists beside the inspected one."""
        return replace(self, _held=HeldModel())

    def at_full_size(self) -> "Workbench":
        """This workbench, for making a model that is not shrunk, as a teacher from a file is."""
        return self if self.narrowing is None else replace(self.apart(), narrowing=None, start=None)

    def drawn_model(self, *stream: object) -> nn.Module:
        """A new model whose weights depend on the seed and `stream` alone."""
        self._held.drop()
        if self.check_source is not None:
            self.check_source()
        with preserved_generators():
            seed_every_library(derive_seed(self.seed, "init", *stream))
            model = self.architecture()
        if not isinstance(model, nn.Module):
            raise UsageError(f"model._target_ must return a module, not {type(model).__name__}.")
        if self.narrowing is not None:
            with preserved_generators():
                self.narrowing(model)
        return model

    def inspected_model(self) -> nn.Module:
        """The run's starting point, for checks. All share one model, so none may change it."""
        if (model := self._held.get(self._origin_of_model)) is None:
            model = self.initial_model()
            self._held.hold(self._origin_of_model, model)
        return model

    def initial_model(self) -> nn.Module:
        """The run's starting point, for the caller to keep: the given weights, or the seed's draw.

        A model of transformers or timm may be large, so the one that was inspected is handed over.
        Any other is built again, since a user's model may remember the passes that it has made.
        """
        if self.start is None:
            return self.drawn_model()
        is_from_hub = getattr(self.architecture, "func", None) in models.FROM_ELSEWHERE
        if is_from_hub and self._held.get(self._origin_of_model) is not None:
            return self._held.take().train()
        self._held.drop()
        return self.start.load()

    def model_with(self, weights: Mapping[str, Tensor]) -> nn.Module:
        is_pretrained = self.start is not None and self.start.is_pretrained
        model = self.initial_model() if is_pretrained else self.drawn_model()
        load_weights(model, {**model.state_dict(), **weights})
        return model

    @property
    def _origin_of_model(self) -> object:
        return self.architecture, self.seed, self.start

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
        stop_caching(model)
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
