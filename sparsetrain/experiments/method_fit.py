"""Fitting a method to a run: which tensors it takes, whether the weights suit it, and its masks."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from glob import escape

import torch
from torch import Tensor, nn

from sparsetrain.errors import refuse_in_new_runs
from sparsetrain.experiments.workbench import MaskSelection, Workbench
from sparsetrain.sparsity.engine.first_masks import first_masks
from sparsetrain.sparsity.inspection.ends import chosen_targets, language_head, targets_to_prune
from sparsetrain.sparsity.layers.names import Masks, find_slots
from sparsetrain.sparsity.parts.calibrated import Calibrated
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.targeting import Targets
from sparsetrain.training.scoring import Scoring


def with_targets(bench: Workbench, method: Method) -> Workbench:
    """Settle `masks.by_method`.

    That key is no part of a run's identity. Where it would make a difference, the tensors that
    stay dense without it are among the run's inputs.
    """
    if method.narrows_to is None and (method.is_dense or bench.selection.include is not None):
        return bench
    model, selection, example = bench.drawn_model(), bench.selection, bench.task.example()
    slots = find_slots(model)
    if method.narrows_to is not None:
        own = _layer_weights(model)
        shared = targets_to_prune(model, selection.include, selection.exclude)
    elif (head := language_head(model, example)) is None or _spares(method, model, head):
        return bench
    else:
        chosen = chosen_targets(model, None, selection.exclude, example)
        own = [name for name in chosen if not method.pattern.obstacle(slots[name], name == head)]
        shared = [name for name in own if name != head]
    if set(own) == set(shared):
        return bench
    if selection.by_method:
        return replace(bench, selection=MaskSelection([*map(escape, own)], by_method=True))
    return bench.noting(unpruned=[name for name in slots if name in own and name not in shared])


def narrowing_selection(model: nn.Module, selection: MaskSelection) -> MaskSelection:
    """The tensors that `small_dense` takes the sparse model to prune."""
    return (
        MaskSelection([*map(escape, _layer_weights(model))]) if selection.by_method else selection
    )


def _layer_weights(model: nn.Module) -> list[str]:
    return [name for name, slot in find_slots(model).items() if slot.is_layer_weight]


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
    options = scoring_of(bench).options_for(method, is_quiet=True, is_rehearsal=is_rehearsal)
    model.to(bench.device)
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
    if bench.given_weights is None:
        first, second = (_random_looking(bench.drawn_model("check", draw)) for draw in range(2))
        return any(weight.equal(second[name]) for name, weight in first.items())
    seed = bench.origin["seed"] if bench.origin else None
    drawn = _random_looking(replace(bench, seed=bench.seed if seed is None else seed).drawn_model())
    given = {name: bench.given_weights[name] for name in drawn if name in bench.given_weights}
    is_drawn = all(((own == drawn[name]) | (own == 0)).all() for name, own in given.items())
    return not (given and is_drawn) or starts_trained(replace(bench, given_weights=None))


def _random_looking(model: nn.Module) -> dict[str, Tensor]:
    """The layers' weights, less those of only zeros and ones, for which nothing is drawn."""
    weights = {n: s.parameter.detach() for n, s in find_slots(model).items() if s.is_layer_weight}
    return {name: w for name, w in weights.items() if ((w != 0) & (w != 1)).any()}
