"""Loading runs, comparing them over seeds, and looking into their masks."""

from sparsetrain.analysis.comparisons import Difference, paired_difference
from sparsetrain.analysis.groups import Group, Stat, group_runs
from sparsetrain.analysis.masks import (
    collapsed_layers,
    dead_units,
    effective_sparsity,
    ever_active,
    mask_overlap,
)
from sparsetrain.analysis.per_class import class_accuracy_change
from sparsetrain.analysis.runs_report import RunsReport, load_report
from sparsetrain.experiments.instability import errors_between, instability
from sparsetrain.records.saved_run import Run, load_runs

__all__ = [
    "Difference",
    "Group",
    "Run",
    "RunsReport",
    "Stat",
    "class_accuracy_change",
    "collapsed_layers",
    "dead_units",
    "effective_sparsity",
    "errors_between",
    "ever_active",
    "group_runs",
    "instability",
    "load_report",
    "load_runs",
    "mask_overlap",
    "paired_difference",
]
