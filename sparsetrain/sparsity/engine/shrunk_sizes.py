"""What a report says of pruned units and dropped blocks, which one model may have together."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor, nn

from sparsetrain.sparsity.inspection.layer_report import GroupReport, Report
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.layers.roles import running_slots
from sparsetrain.sparsity.parts.targeting import Targets
from sparsetrain.sparsity.structure.dropped_blocks import emptied, list_of, listed_blocks
from sparsetrain.sparsity.structure.removal import removed_entries


def with_shrunk_sizes(
    report: Report,
    model: nn.Module,
    targets: Targets,
    masks: Mapping[str, Tensor],
    present_names: Callable[[], Mapping[str, str]],
) -> Report:
    """Add the groups of units or the lists of blocks, and the sizes that `shrink` will leave.

    What was pruned before may be no more than zeros, which training can fill, so there the values
    count. `masks` and `targets` have the names that the tensors had at first.
    """
    if targets.units is None and not targets.blocks:
        return report
    now, slots = present_names(), find_slots(model)
    values = {name: slot.parameter for name, slot in slots.items()}
    empty = emptied(targets.blocks, masks)
    if targets.units is not None:
        groups, by_units = targets.units.reports(masks), targets.units.removed_entries(masks)
    else:
        totals, lost = Counter(map(list_of, targets.blocks)), Counter(map(list_of, empty))
        groups = tuple(GroupReport(n, "block", t, t - lost[n], None) for n, t in totals.items())
        stored = {**values, **{old: values[new] for old, new in now.items()}}
        by_units = {} if targets.narrowed is None else removed_entries(targets.narrowed, stored)
    removed = {now.get(name, name): count for name, count in by_units.items()}
    if empty or targets.dropped:
        blocks = listed_blocks(model)
        present = {now[name]: mask for name, mask in masks.items() if name in now}
        gone = emptied(blocks, present) + (emptied(blocks, values) if targets.dropped else [])
        inside = tuple(f"{block}." for block in gone)  # Their adapters go with them.
        removed |= {n: slot.parameter.numel() for n, slot in slots.items() if n.startswith(inside)}
    counted = [n for n, slot in running_slots(model, slots).items() if not slot.added_by_method]
    return replace(
        report,
        layers=tuple(
            replace(row, shrunk=row.total - removed.get(row.name, 0))
            if row.name in removed or targets.units is not None
            else row
            for row in report.layers
        ),
        groups=groups,
        shrunk_parameters=report.parameters - sum(removed.get(name, 0) for name in counted),
    )
