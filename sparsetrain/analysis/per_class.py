"""Which classes pay for sparsity."""

import statistics
from collections.abc import Sequence

from sparsetrain.analysis import lineage
from sparsetrain.analysis.groups import Group, differences, seeds_made_from, sparsity_of
from sparsetrain.errors import UsageError

_KEY = "test_class_accuracy"


def class_accuracy_change(group: Group, dense: Group) -> dict[int, float]:
    """Find which classes pay for sparsity.

    Args:
        group: A stage of a classifier, over its seeds.
        dense: The stage to compare it with, which was tested on the same data.

    Returns:
        By class index, the group's mean test accuracy minus that of `dense`.

    Examples:
        >>> from sparsetrain import analysis
        >>> from sparsetrain.run import run
        >>> quick = ("+exp=train", "train.steps=5", "wandb.mode=disabled")
        >>> runs = [run(*quick, f"method={method}") for method in ("dense", "static")]
        Data: ...
        >>> dense, static = analysis.group_runs(runs)
        >>> len(analysis.class_accuracy_change(static, dense))
        10
    """
    if lineage.DATA in differences(group, dense):
        raise UsageError("The two groups were tested on different data.")
    if not (has_classes(group) and has_classes(dense)):
        raise UsageError("These runs do not record accuracy by class.")
    ours, theirs = _means(group), _means(dense)
    return {index: ours[index] - theirs[index] for index in ours}


def has_classes(group: Group) -> bool:
    return all(_KEY in result for result in group.results)


def dense_references(groups: Sequence[Group]) -> dict[Group, Group]:
    """For each sparse group, the dense one most like it, of the same lineage or its source."""
    usable = [group for group in groups if has_classes(group) and not group.is_preliminary]
    dense = [group for group in usable if sparsity_of(group) == 0]
    references = {}
    for group in usable:
        if group in dense:
            continue
        own, likeness = group.all_settings, {}
        for other in dense:
            apart = set(differences(group, other)) - {lineage.MASK_PATTERN, lineage.GIVEN_MASKS}
            is_source = seeds_made_from(group, other) and apart <= {lineage.START, lineage.TEACHER}
            if is_source or not apart:
                shared = sum(own.get(key) == value for key, value in other.all_settings.items())
                likeness[other] = shared
        if likeness:
            references[group] = max(likeness, key=likeness.__getitem__)
    return references


def _means(group: Group) -> dict[int, float]:
    by_class = zip(*(result[_KEY] for result in group.results), strict=True)
    return {i: statistics.fmean(seeds) for i, seeds in enumerate(by_class) if None not in seeds}
