"""What the callbacks for transformers and for Lightning have in common."""

import copy
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, suggest, warn
from sparsetrain.integrations.progress import Outlook
from sparsetrain.sparsity.engine import added_parameters
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.engine.options import Framework, Options
from sparsetrain.sparsity.freezing import Freezer
from sparsetrain.sparsity.inspection.ends import layer_order
from sparsetrain.sparsity.layers.names import Masks, find_slots, unwrap
from sparsetrain.sparsity.layers.targets import names_an_end, select_targets
from sparsetrain.sparsity.masking.interop import refresh_ddp_exclusions
from sparsetrain.sparsity.parts.budgets import Global
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.patterns import Pattern, Units
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.schedulers import Fixed
from sparsetrain.sparsity.sparsifier import Sparsifier, check_is_method, engine_of, start_engine
from sparsetrain.sparsity.stepping.wrappers import as_optimizers

#: A last update that adds no more sparsity than this is like any other of a schedule's.
_SMALL_JUMP = 0.05
#: The engines that callbacks have started, each with the callback's `include` and `exclude`.
_engines: "weakref.WeakKeyDictionary[MaskEngine, object]" = weakref.WeakKeyDictionary()
_START_ANEW = (
    "first call the earlier callback's sparsifier.remove(). The zeros can then fill in, unless "
    "you pass method.under(masks)."
)


def engines_on(model: nn.Module) -> list[MaskEngine]:
    return [engine for engine in _engines if engine.model is model and not engine.is_removed]


def withdraw_added(engine: MaskEngine, optimizers: Sequence[Optimizer]) -> None:
    """Take a method's own parameters out of optimizers that were built from a masked model."""
    added = [parameter for own in engine.mask_set.added().values() for parameter in own]
    for optimizer in as_optimizers(optimizers):
        if not engine.followed.knows(optimizer):
            added_parameters.withdraw(optimizer, added)


def _is_same(method: Method, earlier: Method) -> bool:
    is_given = method.bounds or any(isinstance(part, Fixed) for part in method.schedulers)
    return method is earlier or (method.description() == earlier.description() and not is_given)


def _masks_to_go_on_from(earlier: MaskEngine, method: Method, timeline: Timeline) -> Masks | None:
    """Return the earlier masks if `method` would start denser, and so let their zeros fill in.

    They hold until its schedule passes them. A method that could not keep them is refused.
    """
    report = earlier.mask_set.report(example=None)
    is_by_units = isinstance(method.pattern, Units)
    now = (report.unit_sparsity or 0.0) if is_by_units else report.masked_sparsity
    for part in method.schedulers:
        if not isinstance(part, Prune) or method.bounds:
            continue
        start = part.schedule.plan(timeline)(0) or 0
        if start == 1 or start * part.sparsity >= now:
            continue
        # Under another budget or pattern, a layer may be past what the new method leaves it.
        budgets = {Global, *map(type, earlier.method.budgets)}
        fits = type(part.budget) in budgets and method.pattern in (
            Pattern(),
            earlier.method.pattern,
        )
        if part.revives or part.sparsity < now - 1e-3 or not fits:
            raise UsageError(
                f"An earlier callback left this model {now:.1%} sparse. This method starts denser, "
                "and cannot go on from those masks, since it revives weights, ends denser, or has "
                f"another budget or pattern. To run it all the same, {_START_ANEW}"
            )
        return earlier.mask_set.copies()
    return None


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
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        framework: Framework,
        outlook: Outlook,
        scaler: GradScaler | None = None,
        starts_over: bool = True,
    ) -> None:
        """Freeze and prune the model, as a call of the framework's trainer begins.

        `outlook` is of the whole run if it is resumed, and otherwise of what is to come.
        `starts_over` says that the framework counts its steps from 0.
        """
        earlier = self.freezer if unwrap(model) is self._model else None
        freezer = None
        if self._frozen is not None:
            group = self._options.process_group
            freezer = Freezer(model, optimizers, self._frozen, group, is_saved=False)
        try:
            if (engine := self._engine) is not None and engine.model is unwrap(model):
                engine.attach(optimizers, framework)
                refresh_ddp_exclusions(model)
            elif self._method is not None:
                self._mask(self._method, model, optimizers, framework, outlook, scaler)
        except UsageError:
            if freezer is not None:
                freezer.remove()
            raise
        if earlier is not None:
            earlier.remove()
        self.freezer, self._model = freezer, unwrap(model)
        if (engine := self._engine) is not None and not framework.is_resuming:
            self._join_run(engine, outlook, starts_over)
        self._trained_to = self._sparsities().get("sparsity", 0.0)

    @property
    def _engine(self) -> MaskEngine | None:
        engine = None if self.sparsifier is None else engine_of(self.sparsifier)
        return None if engine is None or engine.is_removed else engine

    def _mask(
        self,
        method: Method,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        framework: Framework,
        outlook: Outlook,
        scaler: GradScaler | None,
    ) -> None:
        timeline = self._as_given(outlook.timeline())
        options = replace(
            self._options,
            total_steps=timeline.total_steps or self._options.total_steps,
            steps_per_epoch=timeline.steps_per_epoch,
            scaler=self._options.scaler or scaler,
        )
        earlier, inherited, kept = self._earlier(method, unwrap(model), optimizers), None, None
        if earlier is not None:
            if framework.is_resuming:
                earlier.mask_set.take_loaded()
            elif _is_same(method, earlier.method):
                inherited = copy.deepcopy(earlier.saved.pack())
            else:
                kept = _masks_to_go_on_from(earlier, method, timeline)
            withdraw_added(earlier, optimizers)
            earlier.remove()
        framework = replace(framework, epoch_ends=timeline.epoch_ends, inherited=inherited)
        engine = start_engine(model, optimizers, method, options, framework)
        if kept is not None:
            own = engine.mask_set.copies()
            with engine.in_use():
                engine.mask_set.write(
                    engine.mask_set.checked({n: own[n] & kept[n] for n in own if n in kept})
                )
        _engines[engine] = (self._options.include, self._options.exclude)
        self.sparsifier = Sparsifier(engine)

    def _earlier(
        self, method: Method, model: nn.Module, optimizers: Sequence[Optimizer]
    ) -> MaskEngine | None:
        """Find the engine that an earlier run's callback left on the tensors that we prune."""
        include, exclude, example = (
            self._options.include,
            self._options.exclude,
            self._options.example,
        )
        left = [
            e
            for e in engines_on(model)
            if not any(map(e.followed.knows, as_optimizers(optimizers)))
        ]
        for engine in left:
            if _engines[engine] == (include, exclude):
                return engine
        for engine in left:
            slots = find_slots(model)
            layers = layer_order(model, slots, example, certain=names_an_end(include, exclude))
            ours = set(select_targets(model, slots, include, exclude, layers))
            is_given = any(isinstance(part, Fixed) for part in method.schedulers)
            if not is_given and ours.intersection(engine.mask_set.present_names().values()):
                raise UsageError(
                    "An earlier callback's masks are on this model, with (include, exclude) = "
                    f"{_engines[engine]}, and this one has {(include, exclude)}. To go on from "
                    f"them, give the same. To prune other tensors, {_START_ANEW}"
                )
        return None

    def _join_run(self, engine: MaskEngine, outlook: Outlook, starts_over: bool) -> None:
        """Let a clock that may have run before go on into this run.

        A schedule that is over stays so in a run that counts from 0, such as a lottery ticket's.
        """
        scheduling, timeline = engine.scheduling, engine.scheduling.timeline
        epochs = math.ceil(timeline.epochs_at(engine.step)) if timeline.steps_per_epoch else 0
        is_over = starts_over and engine.step > 0 and not scheduling.has_updates_left()
        was_over = not starts_over and self._progress.get("is_over", False)
        scheduling.progress = {
            "earlier_epochs": epochs - outlook.epoch,
            "is_over": is_over or was_over,
        }
        self._follow(outlook, is_exact=True)

    @property
    def _progress(self) -> dict[str, Any]:
        """What has been seen of the run. It is saved with the clock."""
        progress = None if self._engine is None else self._engine.scheduling.progress
        return {} if progress is None else progress

    def _following(self) -> MaskEngine | None:
        """Return the engine if it has a schedule that must keep up with the run."""
        engine = self._engine
        is_scheduled = engine is not None and engine.method.updates_masks
        return engine if is_scheduled and not self._progress.get("is_over") else None

    def _follow(self, outlook: Outlook, is_exact: bool = False) -> None:
        """Fit the schedule again if the run will not end where it was thought to."""
        if (engine := self._following()) is None:
            return
        epoch = max(outlook.epoch + self._progress.get("earlier_epochs", 0), 0)
        outlook, fitted = replace(outlook, epoch=epoch), engine.scheduling.timeline
        if self._options.total_steps is not None:
            outlook = replace(outlook, steps_left=None)
        if self._options.steps_per_epoch is not None:
            outlook = replace(outlook, left_in_epoch=None)
        if is_exact or outlook.contradicts(fitted, engine.step) or self._as_given(fitted) != fitted:
            before = self._sparsities()["masked_sparsity"] if outlook.steps_left == 0 else 1.0
            engine.refit(self._as_given(outlook.timeline(engine.step, fitted)))
            if before < 1 and (now := self._sparsities()["masked_sparsity"]) > before + _SMALL_JUMP:
                warn(
                    f"The run ended sooner than could be foreseen, so it went from {before:.1%} to "
                    f"{now:.1%} sparse after its last step. Pass total_steps={engine.step}."
                )

    def _as_given(self, timeline: Timeline) -> Timeline:
        """Put in the lengths that the user gave, which count for more than the framework's."""
        if self._options.total_steps is not None:
            timeline = replace(timeline, total_steps=self._options.total_steps)
        if self._options.steps_per_epoch is not None:
            timeline = Timeline(timeline.total_steps, self._options.steps_per_epoch)
        return timeline

    def _say_if_short(self) -> None:
        """Warn, as training ends, if the schedule has not reached its sparsity."""
        if (engine := self._engine) is None:
            return
        target, reached = engine.scheduling.unreached_sparsity(), self._sparsities()
        now = reached.get("unit_sparsity", reached["masked_sparsity"])
        if target is not None and now < target - 1e-4:
            warn(
                f"Training stopped at step {engine.step}, before the schedule's end. The masked "
                f"weights are {now:.1%} sparse, and the target is {target:.1%}. Train on or resume "
                "to reach it."
            )

    def _say_there_is_no_best(self) -> None:
        warn(
            "There is no best checkpoint. Only those at the last sparsity, "
            f"{self._trained_to:.1%}, compete, and the best of them was not saved. Evaluate and "
            "save together, and at least once after the schedule's end."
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
            if report.unit_sparsity is not None:
                values["unit_sparsity"] = report.unit_sparsity
            self._measured_at, self._measured = revision, values
        return self._measured
