"""An estimate of what a run holds on its device, made on the CPU from one example."""

from dataclasses import dataclass
from weakref import WeakSet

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
    model, settings = bench.inspected_model().eval(), bench.recipe.settings
    counted = WeakSet(parameter.untyped_storage() for parameter in model.parameters())
    weights, sizes = sum(storage.nbytes() for storage in counted), []

    def count(tensor: Tensor) -> None:
        """Nothing is kept, since there will be no backward pass."""
        if (storage := tensor.untyped_storage()) not in counted:  # Views share their storage.
            counted.add(storage)
            sizes.append(storage.nbytes())

    hooks = torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0))
    with preserved_generators(), torch.enable_grad(), hooks:
        run_example(model, bench.task.example())
    of_example = sum(sizes)
    splits = bench.data.splits().values()
    tensors = [part for split in splits for part in vars(split).values() if torch.is_tensor(part)]
    is_held = all(isinstance(split, DeviceSplit) for split in splits)
    return Footprint(
        weights=weights,
        activations=of_example * settings.batch_size // settings.accumulate,
        data=sum(tensor.nbytes for tensor in tensors) if is_held else None,
    )
