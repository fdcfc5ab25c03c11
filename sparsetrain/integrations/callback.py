"""What the callbacks for transformers and for Lightning have in common."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.errors import UsageError, suggest
from sparsetrain.sparsity.engine.options import Framework, Options
from sparsetrain.sparsity.freezing import Freezer
from sparsetrain.sparsity.layers.names import unwrap
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.sparsifier import Sparsifier, check_is_method, engine_of, start_engine


class BaseCallback:
    """Prunes or freezes once training starts, when the framework has restored any checkpoint.

    While it is in use, the model's `state_dict()` has a stock model's keys, so that every
    checkpoint loads without sparsetrain. The masks and the clock travel in the optimizer's state.

    Args:
        method: The method to prune by, if any.
        frozen: The entries to hold, as for `st.freeze`, if any.
        options: The keywords of `st.sparsify`. The run's length and the scaler need not be given.
    """

    def __init__(
        self,
        method: Method | None = None,
        *,
        frozen: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        known = [field.name for field in fields(Options)]
        for name in options:
            if name not in known:
                raise UsageError(f"SparsityCallback has no option {name!r}. {suggest(name, known)}")
            if method is None and name != "process_group":
                raise UsageError(f"{name}= does nothing without a method.")
        if method is not None:
            check_is_method(method)
        elif frozen is None:
            raise UsageError("SparsityCallback needs a method, or frozen=, or both.")
        self._method, self._frozen, self._options = method, frozen, Options(**options)
        self.sparsifier: Sparsifier | None = None
        """Set once training starts, if there is a method."""
        self.freezer: Freezer | None = None
        self._model: nn.Module | None = None
        self._measured: dict[str, float] = {}
        self._measured_at: object = None
        #: The sparsity when `_has_outdated_scores` was last called.
        self._trained_to = 0.0

    def _start(
        self, model: nn.Module, optimizers: Sequence[Optimizer], framework: Framework, **found: Any
    ) -> None:
        """Freeze and prune the model, as a call of the framework's trainer begins.

        `found` holds the options of `sparsify` that the framework knows. Each is used only if the
        user has not given it.
        """
        earlier = self.freezer if unwrap(model) is self._model else None
        freezer = None
        if self._frozen is not None:
            group = self._options.process_group
            freezer = Freezer(model, optimizers, self._frozen, group, is_saved=False)
        try:
            self._prune(model, optimizers, framework, found)
        except UsageError:
            if freezer is not None:
                freezer.remove()
            raise
        if earlier is not None:
            earlier.remove()
        self.freezer, self._model = freezer, unwrap(model)
        self._trained_to = self._sparsities().get("sparsity", 0.0)

    def _prune(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        framework: Framework,
        found: Mapping[str, Any],
    ) -> None:
        """Mask a new model, or attach the masks from an earlier call to the new optimizers."""
        if self.sparsifier is not None and unwrap(model) is self._model:
            engine_of(self.sparsifier).attach(optimizers, framework)
        elif self._method is not None:
            unset = {key: v for key, v in found.items() if getattr(self._options, key) is None}
            options = replace(self._options, **unset)
            self.sparsifier = Sparsifier(
                start_engine(model, optimizers, self._method, options, framework)
            )

    def _has_outdated_scores(self) -> bool:
        """Say whether the schedule has changed the sparsity since the previous call.

        The framework must then forget its best validation score. A denser model usually scores
        better, so it would stay the best checkpoint, and early stopping would cut pruning short.
        """
        if self.sparsifier is None:
            return False
        before, self._trained_to = self._trained_to, self._sparsities()["sparsity"]
        # A method that learns its sparsity changes it at every step, and has no target to miss.
        return self._trained_to != before and not engine_of(self.sparsifier).mask_set.derived

    def _sparsities(self) -> dict[str, float]:
        """Return the values to log, recounted only if the masks changed. All ranks must call it."""
        if self.sparsifier is None:
            return {}
        engine = engine_of(self.sparsifier)
        if self._measured_at != (revision := (id(engine), engine.revision)):
            report = engine.mask_set.report(example=None)
            values = {"sparsity": report.sparsity, "masked_sparsity": report.masked_sparsity}
            self._measured_at, self._measured = revision, values
        return self._measured
