"""The figures of a run that trains a shrunk model, set against the model that it was cut from."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.inspection.layer_report import Report, build_report
from sparsetrain.sparsity.structure.size_attributes import Sizes

#: In the result of a stage whose model is shrunk: the size attributes that the full model has not.
SHRUNK_SIZES = "shrunk_sizes"
_ATTRIBUTE = "sparsetrain_full_size"


@dataclass(frozen=True)
class FullSize:
    weights: int
    parameters: int
    flops: int

    @classmethod
    def of(cls, model: nn.Module, example: Any) -> "FullSize":
        report = build_report(model, {}, (), weight_uses(model, example), {})
        return cls(_weights(report), report.parameters, round(report.dense_flops or 0))


def mark_as_shrunk(model: nn.Module, full: FullSize, sizes: Sizes) -> None:
    vars(model)[_ATTRIBUTE] = full, sizes


def against_full_size(figures: dict[str, Any], model: nn.Module, report: Report) -> dict[str, Any]:
    """Restate a row or a result of `report`, so that deleted weights count as pruned ones.

    The figures of a model that was not shrunk are returned as they are.
    """
    if _ATTRIBUTE not in vars(model):
        return figures
    full, sizes = vars(model)[_ATTRIBUTE]
    of_weights, restated = _weights(report) / full.weights, dict(figures)
    left = dict.fromkeys(("sparsity", "effective_sparsity", "shrunk_sparsity"), of_weights)
    for key, share in (left | {"parameter_sparsity": report.parameters / full.parameters}).items():
        if figures.get(key) is not None:
            restated[key] = 1 - (1 - figures[key]) * share
    if figures.get("ever_active") is not None:
        restated["ever_active"] *= of_weights
    if "dense_inference_flops" in figures:
        restated |= {"dense_inference_flops": full.flops, "parameters": full.parameters}
        restated.setdefault("shrunk_parameters", report.parameters)
        restated[SHRUNK_SIZES] = sizes
    return restated


def _weights(report: Report) -> int:
    return sum(layer.total for layer in report.layers if layer.is_layer_weight)
