"""The per-layer account of a masked model."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sparsetrain.sparsity.layers.names import Slot, find_slots
from sparsetrain.sparsity.layers.roles import is_counted, running_slots
from sparsetrain.sparsity.layers.sharding import count_kept
from sparsetrain.sparsity.masking.mask import mask_of

#: A matrix with this share of the parameters is listed, whatever it is.
_LARGE_SHARE = 0.001
_NAMES_SHOWN = 4


@dataclass(frozen=True)
class LayerReport:
    """One row of a report, on one tensor."""

    name: str
    shape: tuple[int, ...]
    total: int
    kept: int
    masked: bool
    is_layer_weight: bool
    """Whether it is a weight matrix, and so part of the report's `sparsity`."""
    connected: int | None
    """Kept weights on a path from input to output. Needs an example."""
    uses: float | None
    """Multiply-adds for each kept weight and example. Needs an example."""
    kernel: str
    """`sparse` or `dense`: what the layer ran on in its latest training pass, or else any other."""
    dead_units: int | None = None
    """Rows of the weight with no connected entry. Needs an example."""
    connected_inputs: int | None = None
    """Input features or channels that a connected entry reads. Needs an example."""
    shrunk: int | None = None
    """The entries that `shrink` leaves, under the channel and head patterns. FLOPs count those."""
    backend: str = "masked"
    """The backend whose kernel ran that pass, or `masked` if it ran dense."""
    reason: str | None = None
    """Why it ran dense, if another backend than `masked` was asked for."""

    @property
    def sparsity(self) -> float:
        return 1 - self.kept / self.total if self.total else 0.0

    @property
    def flops(self) -> float | None:
        entries = self.kept if self.shrunk is None else self.shrunk
        return None if self.uses is None else 2 * entries * self.uses


@dataclass(frozen=True)
class GroupReport:
    """One group of channels or heads, named after their first writer, or a list of blocks."""

    name: str
    kind: str
    total: int
    kept: int
    spared: str | None
    """Why the method leaves it all its units, if it does."""


@dataclass(frozen=True)
class Report:
    """What a model keeps, by layer and in total. Print it for a table.

    Counts come from the masks, so a kept weight that happens to be zero counts as kept.
    """

    layers: tuple[LayerReport, ...]
    parameters: int
    groups: tuple[GroupReport, ...] = ()
    """The groups of units, under the channel and head patterns."""
    shrunk_parameters: int | None = None
    """The parameters of the model that `shrink` makes, under those patterns."""

    @property
    def unit_sparsity(self) -> float | None:
        """The pruned share of the units that the method prunes, which its `sparsity` then means."""
        if not (pruned := [group for group in self.groups if group.spared is None]):
            return None
        return 1 - sum(group.kept for group in pruned) / sum(group.total for group in pruned)

    @property
    def sparsity(self) -> float:
        """The pruned share of all weight matrices but the embeddings, masked or not."""
        return _sparsity([layer for layer in self.layers if layer.is_layer_weight])

    @property
    def shrunk_sparsity(self) -> float | None:
        """The share of those matrices that `shrink` deletes, if units or blocks are pruned.

        It is less than `sparsity` if pruned weights stay as zeros, as they do under a LayerNorm.
        """
        counted = [layer for layer in self.layers if layer.is_layer_weight]
        if not self.groups or not counted:
            return None
        deleted = sum(row.total - row.shrunk for row in counted if row.shrunk is not None)
        return deleted / sum(layer.total for layer in counted)

    @property
    def masked_sparsity(self) -> float:
        """The pruned share of the masked tensors, which is what a method's `sparsity` means."""
        return _sparsity([layer for layer in self.layers if layer.masked])

    @property
    def parameter_sparsity(self) -> float:
        """The pruned share of all parameters, biases and norms included."""
        return sum(layer.total - layer.kept for layer in self.layers) / max(self.parameters, 1)

    @property
    def effective_sparsity(self) -> float | None:
        """As `sparsity`, but weights on no path from input to output count as pruned."""
        if all(layer.connected is None for layer in self.layers):
            return None
        counted = [layer for layer in self.layers if layer.is_layer_weight]
        live = sum(layer.kept if layer.connected is None else layer.connected for layer in counted)
        return 1 - live / sum(layer.total for layer in counted)

    @property
    def empty_layers(self) -> list[str]:
        """The layers that keep no weight, but for those of dropped blocks."""
        return [row.name for row in self.layers if row.total and not row.kept and row.shrunk != 0]

    @property
    def flops(self) -> float | None:
        """Theoretical inference cost for one example. Multiplies and adds count separately."""
        counted = [layer.flops for layer in self.layers if layer.flops is not None]
        return sum(counted) if counted else None

    @property
    def effective_flops(self) -> float | None:
        """As `flops`, without the weights that lead into or out of a dead channel."""
        if self.flops is None or self.effective_sparsity is None:
            return None
        kept = (layer.kept if layer.connected is None else layer.connected for layer in self.layers)
        return sum(2 * n * (layer.uses or 0) for n, layer in zip(kept, self.layers, strict=True))

    @property
    def dense_flops(self) -> float | None:
        counted = [2 * layer.total * layer.uses for layer in self.layers if layer.uses is not None]
        return sum(counted) if counted else None

    def __str__(self) -> str:
        rows = [("tensor", "shape", "kept", "total", "sparsity", "FLOPs", "kernel", "")]
        rows += [
            (
                layer.name,
                "×".join(map(str, layer.shape)),
                f"{layer.kept:,}",
                f"{layer.total:,}",
                f"{layer.sparsity:.2%}",
                "-" if layer.flops is None else f"{layer.flops:,.0f}",
                layer.kernel,
                _remark(layer),
            )
            for layer in self.layers
        ]
        widths = [max(len(row[column]) for row in rows) for column in range(7)]
        lines = [
            "  ".join(
                [name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), remark]
            ).rstrip()
            for name, *numbers, remark in rows
        ]
        return "\n".join([*lines, "", *self._kernels(), *self._groups(), *self._totals()])

    def _kernels(self) -> list[str]:
        """Name the backends that ran, and the layers that ran dense for each reason."""
        backends = Counter(layer.backend for layer in self.layers if layer.kernel == "sparse")
        declined: dict[str, list[str]] = {}
        for layer in self.layers:
            if layer.reason is not None:
                declined.setdefault(layer.reason, []).append(layer.name)
        lines = [f"Layers on the {name} backend: {count}." for name, count in backends.items()]
        for why, names in declined.items():
            rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"Dense, since {why}: {', '.join(names[:_NAMES_SHOWN])}{rest}.")
        return lines

    def _groups(self) -> list[str]:
        lines, spared = [], dict[str, list[str]]()
        for group in self.groups:
            if group.spared is None:
                lines.append(f"{group.name} keeps {group.kept:,} of {group.total:,} {group.kind}s.")
            else:
                spared.setdefault(group.spared, []).append(group.name)
        lines += [f"Left whole, since {why}: {', '.join(names)}." for why, names in spared.items()]
        if self.unit_sparsity is not None:
            lines.append(
                f"Pruned: {self.unit_sparsity:.2%} of the units. The shrunk model has "
                f"{self.shrunk_parameters:,} of {self.parameters:,} parameters."
            )
        if (deleted := self.shrunk_sparsity) is not None and deleted < self.sparsity:
            lines.append(
                f"It lacks {deleted:.2%} of the weight matrices, and keeps the other pruned "
                "weights as zeros."
            )
        return lines

    def _totals(self) -> list[str]:
        lines = [
            f"Sparsity: {self.masked_sparsity:.2%} of masked tensors, {self.sparsity:.2%} of "
            f"weight matrices, {self.parameter_sparsity:.2%} of all parameters."
        ]
        if self.effective_sparsity is not None:
            lines.append(
                f"Effective sparsity, without disconnected weights: {self.effective_sparsity:.2%}."
            )
        if self.flops is not None and self.dense_flops:
            lines.append(
                f"Theoretical FLOPs for one example: {self.flops:,.0f}, "
                f"{self.flops / self.dense_flops:.3f} of dense."
            )
            if (live := self.effective_flops) is not None and live < self.flops:
                lines.append(
                    f"After dead channels: {live:,.0f}, {live / self.dense_flops:.3f} of dense."
                )
        else:
            lines.append("Pass example= for FLOPs and effective sparsity.")
        if self.empty_layers:
            lines.append(f"Empty layers: {', '.join(self.empty_layers)}.")
        return lines


def build_report(
    model: nn.Module,
    masks: Mapping[str, Tensor],
    targets: Collection[str],
    uses: Mapping[str, float] | None,
    connected: Mapping[str, Tensor],
) -> Report:
    """Count what `masks` keep. `targets` names the tensors that the method prunes.

    The other masks follow pruned channels or keep a starting mask. `uses` and `connected` come from
    a pass on an example, and are None and empty without one.
    """
    running = running_slots(model, find_slots(model))
    slots = {name: slot for name, slot in running.items() if not slot.added_by_method}
    parameters = sum(slot.parameter.numel() for slot in slots.values())
    layers = tuple(
        LayerReport(
            name=name,
            shape=tuple(slot.parameter.shape),
            total=slot.parameter.numel(),
            kept=count_kept(masks[name]) if name in masks else slot.parameter.numel(),
            masked=name in targets,
            is_layer_weight=is_counted(slot),
            connected=int(connected[name].count_nonzero()) if name in connected else None,
            **_what_ran(slot),
            dead_units=_dead_units(slot, connected[name]) if name in connected else None,
            connected_inputs=_live_inputs(slot, connected[name]) if name in connected else None,
            uses=None if uses is None else uses.get(name, 0.0),
        )
        for name, slot in slots.items()
        if name in masks
        or is_counted(slot)
        or name in (uses or ())
        or _is_large_matrix(slot, parameters)
    )
    return Report(layers, parameters)


def _what_ran(slot: Slot) -> dict[str, Any]:
    if (mask := mask_of(slot)) is None or mask.kernel is None:
        return {"kernel": "dense", "reason": None if mask is None else mask.declined}
    if (reason := mask.kernel.reason()) is not None:
        return {"kernel": "dense", "reason": reason}
    return {"kernel": "sparse", "backend": mask.kernel.backend}


def _is_large_matrix(slot: Slot, parameters: int) -> bool:
    return slot.parameter.dim() > 1 and slot.parameter.numel() >= _LARGE_SHARE * parameters


def _dead_units(slot: Slot, connected: Tensor) -> int:
    rows = slot.kind.layout.to_rows(connected)
    return sum(int((~weight.flatten(1).any(1)).sum()) for weight in rows)


def _live_inputs(slot: Slot, connected: Tensor) -> int:
    groups = getattr(slot.module, "groups", 1)  # Each group of rows has inputs of its own.
    parts = [part for rows in slot.kind.layout.to_rows(connected) for part in rows.chunk(groups)]
    return sum(int(part.transpose(0, 1).flatten(1).any(1).sum()) for part in parts)


def _sparsity(layers: list[LayerReport]) -> float:
    total = sum(layer.total for layer in layers)
    return (total - sum(layer.kept for layer in layers)) / total if total else 0.0


def _remark(layer: LayerReport) -> str:
    if layer.total and not layer.kept:
        return "dropped" if layer.shrunk == 0 else "EMPTY"
    if layer.connected is not None and layer.connected < layer.kept:
        return f"{layer.kept - layer.connected:,} disconnected"
    if layer.masked:
        return ""
    if layer.kept < layer.total:
        return "follows its channels" if len(layer.shape) < 2 else "keeps its starting mask"
    return (
        "not masked" if layer.is_layer_weight or len(layer.shape) < 2 else "not masked or counted"
    )
