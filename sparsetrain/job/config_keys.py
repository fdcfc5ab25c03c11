"""The keys of a run's config that no target or settings class declares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sparsetrain.data.holding_out import HoldOutBy
from sparsetrain.records.sources import OnCodeChange

Section = dict[Any, Any]


@dataclass(frozen=True)
class TopLevel:
    """conf/config.yaml explains each key. An experiment may add a section of its own."""

    data: Section
    model: Section
    task: Section
    method: Section
    masks: Section
    optim: Section
    schedule: Section
    train: Section
    start: Section
    distill: Section
    benchmarks: Section
    lora: Section
    callbacks: list[Any]
    checkpoint: Section
    wandb: Section
    seed: int
    out: str | None
    device: str
    threads: int | None
    rank_timeout: float
    on_code_change: OnCodeChange
    preprocessing: Literal["auto", "weights", "data"]
    untyped: Sequence[str] = ()
    """The keys that our own files have put beside a `_target_` of the user's, if there is one."""
    typed_preprocessing: Sequence[str] = ()
    """Those of the data's size, mean and std that the user set. They outrank the weights' own."""


@dataclass(frozen=True)
class DataKeys:
    """The keys under `data` that the job acts on itself, and that the target never sees."""

    validation: float = 0
    hold_out_by: HoldOutBy = "content"


@dataclass(frozen=True)
class ModelKeys:
    """The keys under `model` that the job acts on itself, and that the target never sees."""

    weights: str | None = None
    new_classifier: bool = False
    match_classes: bool = True
    match_inputs: bool = True
    probe: bool = True
