"""Fitting a method to a run: which tensors it takes, whether the weights suit it, and its masks."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from glob import escape
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base import files
from sparsetrain.errors import UsageError, refuse_in_new_runs
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.sparsity.engine.first_masks import first_masks
from sparsetrain.sparsity.inspection.ends import (
    chosen_targets,
    language_head,
    layer_order,
    targets_to_prune,
)
from sparsetrain.sparsity.layers.names import Masks, find_slots
from sparsetrain.sparsity.layers.roles import steering_tensors
from sparsetrain.sparsity.layers.targets import names_an_end
from sparsetrain.sparsity.parts.block_targets import WholeBlocks
from sparsetrain.sparsity.parts.calibrated import Calibrated
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Units
from sparsetrain.sparsity.parts.targeting import Targets, fitting_pattern
from sparsetrain.training.placement import streams_blocks
from sparsetrain.training.scoring import Scoring


def with_targets(bench: Workbench, method: Method) -> Workbench:
    """Settle `masks.by_method` and `masks.all_matrices`.

    Those keys are no part of a run's identity. Where one would make a difference, the tensors that
    it makes it to are among the run's inputs.
    """
    bench = _with_ends(bench)
    if method.narrows_to is None and method.is_dense:
        return bench
    if isinstance(method.pattern, Units | WholeBlocks):  # Neither key changes its targets.
        return bench
    model, chosen, example = bench.inspected_model(), bench.selection, bench.task.example()

    used = _targets(model, method, chosen, example)

    def targets(**changes: Any) -> list[str]:
        if (other := replace(chosen, **changes)) == chosen:
            return used
        with suppress(UsageError):  # Other keys than the run's may leave nothing to mask.
            return _targets(model, method, other, example)
        return []

    if unpruned := [name for name in targets(by_method=True) if name not in used]:
        bench = bench.noting(unpruned=unpruned)
    if differing := sorted(set(targets(all_matrices=False)) ^ set(used)):
        bench = bench.noting(other_matrices=differing)
    if method.narrows_to is None and used and used != targets(by_method=False, all_matrices=True):
        named = MaskSelection([*map(escape, used)], all_matrices=chosen.all_matrices)
        return replace(bench, selection=named)
    return bench


def narrowing_selection(model: nn.Module, selection: MaskSelection) -> MaskSelection:
    """The tensors that `small_dense` takes the sparse model to prune."""
    if selection.all_matrices and not selection.by_method:
        return selection
    return MaskSelection([*map(escape, _narrowed_for(model, selection))])


def _narrowed_for(model: nn.Module, chosen: MaskSelection) -> list[str]:
    if chosen.by_method:
        return layer_order(model, find_slots(model), None, False, chosen.all_matrices)
    return targets_to_prune(model, chosen.include, chosen.exclude, None, chosen.all_matrices)


def _targets(model: nn.Module, method: Method, chosen: MaskSelection, example: Any) -> list[str]:
    if method.narrows_to is not None:
        counted = _narrowed_for(model, chosen)
        return [name for name in find_slots(model) if name in counted]
    selection = model, chosen.include, chosen.exclude, example, chosen.all_matrices
    head = language_head(model, example, chosen.all_matrices) if chosen.by_method else None
    if head is None or _spares(method, model, head) or chosen.include is not None:
        names = targets_to_prune(*selection)
    else:
        routers = steering_tensors(model, find_slots(model)) if chosen.all_matrices else set()
        names = [name for name in chosen_targets(*selection) if name not in routers]
    return fitting_pattern(model, names, method.pattern, example, chosen.all_matrices)


def _with_ends(bench: Workbench) -> Workbench:
    """Settle which layers `first` and `last` are in `optim.layer_lr`."""
    optimizer: Any = bench.recipe.optimizer
    rates = getattr(optimizer, "layer_lr", None) or {}
    if not names_an_end(list(rates)):
        return bench
    slots = find_slots(model := bench.inspected_model())
    narrow = layer_order(model, slots, all_matrices=False)
    wide = layer_order(model, slots) if narrow else []
    ends = {
        end: escape(narrow[place].rpartition(".")[0])
        for end, place in (("first", 0), ("last", -1))
        if end in rates and narrow and narrow[place] != wide[place]
    }
    if not ends:
        return bench
    if bench.selection.all_matrices:
        return bench.noting(other_ends=list(ends))
    optimizer = replace(optimizer, layer_lr={ends.get(g, g): rate for g, rate in rates.items()})
    return replace(bench, recipe=replace(bench.recipe, optimizer=optimizer))


def _spares(method: Method, model: nn.Module, head: str) -> bool:
    """Whether the method leaves the head dense even under `masks.by_method`."""
    slots = find_slots(model)
    largest = max(len(slot.parameter) for slot in slots.values() if slot.is_embedding)
    is_calibrated = any(isinstance(scheduler, Calibrated) for scheduler in method.schedulers)
    return is_calibrated and len(slots[head].parameter) == largest


@torch.no_grad()
def masks_for(
    model: nn.Module,
    method: Method,
    targets: Targets,
    bench: Workbench,
    round: int,
    initial_weights: Mapping[str, Tensor],
    is_rehearsal: bool = False,
) -> Masks:
    """The masks that a one-shot method gives `model`, with the run's data and the round's draws."""
    scoring, takes_steps = scoring_of(bench), bench.timeline.total_steps != 0
    if streams_blocks(model, bench.device, bench.recipe.settings, takes_steps):
        scoring = replace(scoring, streams_to=bench.device)
    else:
        model.to(bench.device)
    options = scoring.options_for(method, is_quiet=True, is_rehearsal=is_rehearsal)
    context = Network(
        model, {}, {}, seed=bench.seed, step=round, initial_weights=initial_weights, **options
    )
    undoing = context.calibration.undo.on_error() if context.calibration else nullcontext()
    with bench.seeded("pruning", round), undoing:
        return {name: m.cpu() for name, m in first_masks(context, method, targets).masks.items()}


def rehearsed_masks(model: nn.Module, method: Method, targets: Targets, bench: Workbench) -> Masks:
    """Prune a model that is yet to train, so that what cannot work fails before it does."""
    with warnings.catch_warnings():  # They would be about weights that are never really pruned.
        warnings.simplefilter("ignore")
        return masks_for(model, method.in_one_iteration(), targets, bench, 1, {}, True)


def scoring_of(bench: Workbench) -> Scoring:
    return Scoring(bench.data, bench.task, bench.recipe.settings, bench.seed)


def check_can_start(bench: Workbench, method: Method) -> None:
    """Refuse a method that cannot make sense of the run's starting weights."""
    if method.needs_trained_weights:
        check_is_trained(bench)
    check_score_sees_change(method)


def check_score_sees_change(method: Method) -> None:
    if method.is_one_shot and method.uses_initial_weights:
        refuse_in_new_runs(
            "This score compares the weights with their initial values, and here those are the "
            "very weights that it prunes. Use it in +exp=lottery, or train first with method.at=."
        )


def check_is_trained(bench: Workbench) -> None:
    if not starts_trained(bench):
        refuse_in_new_runs(
            "This method or budget judges a trained network, and this one starts from random "
            "weights. Give start.run, model.weights or a pretrained model."
        )


def starts_trained(bench: Workbench) -> bool:
    """Whether the starting weights are other than a random draw, masked or not.

    Given weights may be such a draw, as a ticket is that was rewound to step 0. And a model's
    `_target_` may load weights itself, which shows in that two draws are the same.
    """
    if bench.start is None:
        first = _drawn_checksums(bench, 0)
        return not first.items().isdisjoint(_drawn_checksums(bench, 1).items())
    if not bench.start.landmarks:
        return True
    seed = bench.origin["seed"] if bench.origin else None
    drawn = _random_looking(replace(bench, seed=bench.seed if seed is None else seed).drawn_model())
    return not bench.start.are_as_drawn(drawn) or starts_trained(replace(bench, start=None))


def _drawn_checksums(bench: Workbench, draw: int) -> dict[str, str]:
    weights = _random_looking(bench.drawn_model("check", draw))
    return {name: files.checksum([weight]) for name, weight in weights.items()}


def _random_looking(model: nn.Module) -> dict[str, Tensor]:
    """The layers' weights, less those of only zeros and ones, for which nothing is drawn."""
    weights = {n: s.parameter.detach() for n, s in find_slots(model).items() if s.is_layer_weight}
    return {name: w for name, w in weights.items() if ((w != 0) & (w != 1)).any()}
