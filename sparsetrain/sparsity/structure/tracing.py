"""Finding a model's groups."""

import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.copying import copy_of
from sparsetrain.sparsity.layers.names import Slot, find_slots
from sparsetrain.sparsity.layers.roles import adapters
from sparsetrain.sparsity.structure.branches import (
    Route,
    TooManyBranchesError,
    is_model_code,
    is_raised_by_model,
)
from sparsetrain.sparsity.structure.capture import Capture, export_steps, passes_without_effects
from sparsetrain.sparsity.structure.couplings import Couplings, StoredAxis
from sparsetrain.sparsity.structure.grouping import Grouping
from sparsetrain.sparsity.structure.groups import Graph, Reason
from sparsetrain.sparsity.structure.idle_layers import pin_around_idle_layers
from sparsetrain.sparsity.structure.resizing import resize
from sparsetrain.sparsity.structure.rules import apply_rules
from sparsetrain.sparsity.structure.skeleton import FakeModel, skeleton_of
from sparsetrain.sparsity.structure.trial import Rehearsal, Trial, rehearse


@dataclass(frozen=True)
class _Pass:
    """The forward pass in one mode, and by one route if it branches on its data."""

    training: bool
    #: The modules that stay in eval mode, since their train mode cannot be captured.
    in_eval_mode: Collection[str]
    capture: Capture
    rehearsal: Rehearsal
    route: Route | None = None


def trace_groups(model: nn.Module, example: Any) -> Graph:
    """Find the groups of coupled slices, in eval mode and in train mode together.

    The model may be masked, wrapped or compiled, and is left as it was.

    Raises:
        UsageError: If there is no example, or the forward pass cannot be captured.
    """
    if example is None:
        raise UsageError(
            "Pruning channels or heads needs example=, an input for the model, to find which of "
            "its layers are coupled."
        )
    skeleton = skeleton_of(model)
    if not (slots := find_slots(skeleton)):
        return Graph()
    device = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))

    def faked(plain: nn.Module) -> FakeModel:
        return FakeModel(plain, example, device)

    passes = _capture_passes(lambda: faked(skeleton))
    found = Couplings({name for name, slot in slots.items() if slot.parameter.is_floating_point()})
    for one in passes:
        apply_rules(found, one.capture)
    unused = [n for n, slot in slots.items() if slot.is_layer_weight and n not in found.shapes]
    _pin_around_unseen_layers(found, passes, unused)
    pin_around_idle_layers(found, [step for one in passes for step in one.capture.steps], slots)
    _list_unfollowed_layers(found, slots)
    added = adapters(skeleton, slots)
    while (trial := Trial(grouping := Grouping(found, added))).removed:
        narrow = copy_of(skeleton)
        resize(narrow, grouping.graph, trial.removed)
        if not (failures := _failures(trial, faked(narrow), passes)):
            break
        for name, reason in failures.items():
            _give_way(found, grouping, name, reason)
    return grouping.graph


def _capture_passes(new_model: Callable[[], FakeModel]) -> list[_Pass]:
    """Capture the pass in eval mode, and that in train mode if it differs."""
    fake = new_model()
    try:
        capture = _exported(fake, False, ())
    except UsageError as refusal:
        if not _depends_on_data(refusal.__cause__):
            raise
        return _passes_by_every_route(new_model)
    fake = new_model()
    fake.set_mode(False)
    if (evaluating := rehearse(fake)).error is not None:
        raise _refusal(evaluating.error) from evaluating.error
    passes = [_Pass(False, (), capture, evaluating)]
    in_eval_mode: set[str] = set()
    while True:
        fake.set_mode(True, in_eval_mode)
        if (training := rehearse(fake)).error is None:
            break
        # Such a module may need targets to train, or skip layers by the value of a random tensor.
        failing = _failing_modules(fake.model, training.error)
        in_eval_mode |= failing or {name for name, _ in fake.model.named_modules()}
        if not failing:
            training = evaluating
            break
    if training == evaluating:
        return [replace(passes[0], in_eval_mode=in_eval_mode)]
    return [
        *passes,
        _Pass(True, in_eval_mode, _exported(new_model(), True, in_eval_mode), training),
    ]


def _passes_by_every_route(new_model: Callable[[], FakeModel]) -> list[_Pass]:
    """Capture each way through a model that branches on its data, since other inputs take them."""
    passes = _routes_in_mode(new_model, False, [])
    try:
        return _routes_in_mode(new_model, True, passes)
    except UsageError:
        every_module = {name for name, _ in new_model().model.named_modules()}
        return [replace(one, in_eval_mode=every_module) for one in passes]


def _routes_in_mode(
    new_model: Callable[[], FakeModel], training: bool, known: Sequence[_Pass]
) -> list[_Pass]:
    """Add to the `known` passes those that differ from them."""

    def steered(route: Route) -> FakeModel:
        fake = new_model()
        fake.route = route
        fake.set_mode(training)
        return fake

    rehearsals: dict[Route, Rehearsal] = {}
    routes = [Route()]
    while routes:
        fake = steered(route := routes.pop())
        rehearsals[route] = rehearse(fake)
        routes += fake.other_routes
        if route.rejected_by:
            rehearsals[route] = rehearse(steered(route))
        # A route that ends in the model's own `raise` has no outputs to keep, but one must be left.
        is_hopeless = not routes and all(one.error for one in rehearsals.values())
        if (error := rehearsals[route].error) and (is_hopeless or not is_raised_by_model(error)):
            raise _refusal(error) from error
    passes = list(known)
    for route, rehearsal in rehearsals.items():
        is_known = any((one.route, one.rehearsal) == (route, rehearsal) for one in known)
        if rehearsal.error is None and not is_known:
            capture = _exported(steered(route), training, ())
            passes.append(_Pass(training, (), capture, rehearsal, route))
    return passes


def _depends_on_data(error: BaseException | None) -> bool:
    return "DataDependent" in type(error).__name__


def _exported(fake: FakeModel, training: bool, in_eval_mode: Collection[str]) -> Capture:
    fake.set_mode(training, in_eval_mode)
    try:
        with passes_without_effects():
            return export_steps(fake)
    except Exception as error:
        raise _refusal(error) from error


def _refusal(error: Exception) -> UsageError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_model_code(frame.filename)]
    where = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
    what = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, TooManyBranchesError):
        what = str(error)
    elif _depends_on_data(error):
        what = "it branches on the values in a tensor"
    return UsageError(
        "Channels and heads are found with torch.export, which cannot capture this model's forward "
        f"pass{where} ({what}). Check that the model takes example=, or prune a "
        "part of the model that can be exported."
    )


def _failing_modules(model: nn.Module, error: Exception) -> set[str]:
    """Name the innermost module in train mode that raised `error`, and the others of its class."""
    modules = dict(model.named_modules())
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module) and owner.training and owner in modules.values():
            return {name for name, module in modules.items() if type(module) is type(owner)}
    return set()


def _pin_around_unseen_layers(
    found: Couplings, passes: Sequence[_Pass], unused: Collection[str]
) -> None:
    """Pin all that a module's unused layers might read, if its train mode could not be seen."""
    for module in sorted(passes[-1].in_eval_mode):
        prefix = f"{module}." if module else ""
        if any(name.startswith(prefix) for name in unused):
            reason = Reason("unknown", "a branch for train mode", module)
            for step in (step for one in passes for step in one.capture.steps):
                if f"{step.module}.".startswith(prefix):
                    found.pin(reason, *(axis for value in step.inputs for axis in value.axes))


def _list_unfollowed_layers(found: Couplings, slots: Mapping[str, Slot]) -> None:
    """Give a kept group to each layer whose weight is no operator's weight as it is stored."""
    followed = {key.tensor for key in found.roles}
    for name, slot in slots.items():
        if slot.is_layer_weight and name in found.shapes and name not in followed:
            rows = found.stored_axis(StoredAxis(name, int(slot.kind.layout.is_transposed)))
            found.give_role(rows, "writer")
            found.pin(Reason("unknown", "the making of a weight", name.rpartition(".")[0]), rows)


def _failures(trial: Trial, narrow: FakeModel, passes: Sequence[_Pass]) -> dict[str, Reason]:
    for one in passes:
        narrow.set_mode(one.training, one.in_eval_mode)
        narrow.route = one.route
        if failures := trial.failures(one.capture, one.rehearsal, rehearse(narrow)):
            return failures
    return {}


def _give_way(found: Couplings, grouping: Grouping, name: str, reason: Reason) -> None:
    """Ask less of a group that failed the trial: whole key-value groups only, or else nothing."""
    units, placement = grouping.units, grouping.placements[name]
    if placement.shared is None:
        found.late_pins.append((np.flatnonzero(np.isin(units.of, placement.units)), reason))
        return
    for sharing in units.sharings:
        if units.of[sharing.originals[0]] == placement.shared[0]:
            found.ties.append((sharing.copies, sharing.originals.repeat(sharing.copies.shape[1])))
