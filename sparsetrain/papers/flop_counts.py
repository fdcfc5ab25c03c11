"""What a job would cost in FLOPs, from its masks and schedule alone.

This makes every mask of the schedule, so that a paper's figure can be checked without its data.
`training.flop_budget` has to price many lengths quickly, and so interpolates between two masks.
"""

from dataclasses import replace

import torch

from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError
from sparsetrain.job.architectures import fitted_to
from sparsetrain.job.job import Job
from sparsetrain.sparsity.engine.first_masks import set_up
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.layers.names import Masks, named_tensors
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.prune import Prune
from sparsetrain.sparsity.parts.running import new_masks


@torch.no_grad()
def count_flops(job: Job, input_shape: tuple[int, int, int], classes: int) -> dict[str, float]:
    """Count as the trainer's meter would, taking regrowth to keep each layer's count."""
    method, settings = job.method, job.recipe.settings
    if not isinstance(method, Method) or method.keeps_pruned_values or not settings.steps:
        raise UsageError("Counting needs train.steps, and a method whose pruned weights rest.")
    model = fitted_to(job.builder.architecture, {"input_shape": input_shape, "classes": classes})()
    example = torch.zeros(1, *input_shape)
    uses, tensors = weight_uses(model, example), named_tensors(model)

    setup = set_up(
        model,
        method,
        timeline=Timeline(settings.steps),
        include=job.builder.selection.include,
        exclude=job.builder.selection.exclude,
        seed=job.config["seed"],
        loss=None,
        example=example,
    )
    units = setup.targets.units

    def forward(masks: Masks) -> float:
        if units is None:
            gone = {name: mask.numel() - int(mask.count_nonzero()) for name, mask in masks.items()}
        else:
            gone = units.removed_entries(masks)
        return sum(2 * n * (tensors[name].numel() - gone.get(name, 0)) for name, n in uses.items())

    network, dense, training = setup.network, forward({}), 0.0
    sparse = forward(dict(network.masks))
    for step in range(1, settings.steps + 1):
        needs_all = any(scheduler.wants_gradients(step) for scheduler in setup.schedulers)
        training += 2 * sparse + (dense if needs_all else sparse)
        for prune in (scheduler for scheduler in setup.schedulers if isinstance(scheduler, Prune)):
            if (amount := prune.plan(step)) is not None:
                batches = new_masks(prune, network, amount)
                masks = {name: mask for batch in batches for name, mask in batch.items()}
                network = replace(network, masks={**network.masks, **masks})
                sparse = forward(dict(network.masks))
    return {
        "inference_flops": sparse,
        "training_flops": training * settings.batch_size,
        "inference_flops_share": sparse / dense,
        "training_flops_share": training / (3 * dense * settings.steps),
    }
