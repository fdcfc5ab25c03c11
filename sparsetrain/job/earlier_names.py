"""Recognising a run that was made before transformers renamed its model's tensors.

The checksums in a run's identity cover the tensors' names, so the same weights have others now.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sparsetrain.base import files
from sparsetrain.experiments.workbench import Workbench
from sparsetrain.models.hf_tensors import earlier_names


def earlier_inputs(bench: Workbench) -> dict[str, Any]:
    """The inputs that this run would have recorded under the earlier names."""
    inputs, model = bench.inputs(), bench.inspected_model()
    of_weights = _checksum(bench.given_weights or {}, model)
    of_masks = _checksum(bench.given_masks or {}, model)
    if inputs["weights"] is not None:
        inputs["weights"] = of_weights
    if "masks" in inputs:
        inputs["masks"] = of_masks
    if "start" in inputs:
        of_its_masks = of_masks if inputs["start"]["masked"] else files.tensors_checksum({})
        inputs["start"]["checksum"] = files.checksum([of_weights, of_its_masks])
    if "teacher" in inputs:
        task: Any = bench.task
        key = "checksum" if "checksum" in inputs["teacher"] else "weights"
        of_teacher = _checksum(task.teacher.state_dict(), task.teacher)
        inputs["teacher"] = inputs["teacher"] | {key: of_teacher}
    return inputs


def _checksum(tensors: Mapping[str, Tensor], model: nn.Module) -> str:
    names = earlier_names(model)
    return files.tensors_checksum({names.get(name, name): own for name, own in tensors.items()})
