"""What a report says of dropped blocks."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor

from sparsetrain.sparsity.inspection.layer_report import GroupReport, Report
from sparsetrain.sparsity.structure.dropped_blocks import emptied, list_of


def with_blocks(
    report: Report,
    blocks: Mapping[str, list[str]],
    masks: Mapping[str, Tensor],
    present_names: Callable[[], Mapping[str, str]],
) -> Report:
    """Add each list of blocks as a group, with the sizes that `shrink` will leave."""
    if not blocks:
        return report
    dropped, now = emptied(blocks, masks), present_names()
    totals, lost = Counter(map(list_of, blocks)), Counter(map(list_of, dropped))
    gone = {now.get(name, name): masks[name].numel() for b in dropped for name in blocks[b]}
    return replace(
        report,
        layers=tuple(replace(row, shrunk=0) if row.name in gone else row for row in report.layers),
        groups=tuple(GroupReport(n, "block", t, t - lost[n], None) for n, t in totals.items()),
        shrunk_parameters=report.parameters - sum(gone.values()),
    )
