"""An estimate of what a run holds on its device, made on the CPU from one example."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparsetrain.data.dataset import DeviceSplit
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.sparsity.layers.examples import run_example
from sparsetrain.sparsity.masking.preservation import preserved_generators


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes."""

    weights: int
    activations: int
    """What the forward pass of one micro-batch keeps for its backward pass, in float32."""
    data: int | None
    """None if batches come from the host."""


def footprint_of(bench: Workbench) -> Footprint:
    model, settings = bench.drawn_model().eval(), bench.recipe.settings
    weights = dict(map(_storage, model.parameters()))
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        kept.update([_storage(tensor)])
        return tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with preserved_generators(), torch.enable_grad(), hooks:
        run_example(model, bench.task.example())
    of_example = sum(size for address, size in kept.items() if address not in weights)
    splits = bench.data.splits().values()
    tensors = [part for split in splits for part in vars(split).values() if torch.is_tensor(part)]
    is_held = all(isinstance(split, DeviceSplit) for split in splits)
    return Footprint(
        weights=sum(weights.values()),
        activations=of_example * settings.batch_size // settings.accumulate,
        data=sum(tensor.nbytes for tensor in tensors) if is_held else None,
    )


def _storage(tensor: Tensor) -> tuple[int, int]:
    """The address and size of a tensor's memory, which its views share."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.nbytes()
