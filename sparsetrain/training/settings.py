"""The `train` section of a config."""

from dataclasses import dataclass
from typing import Literal

from sparsetrain.durations import Duration
from sparsetrain.errors import UsageError, check_at_least, check_fraction


@dataclass(frozen=True)
class TrainSettings:
    """conf/config.yaml explains each field."""

    epochs: float = 8
    steps: int | None = None
    batch_size: int = 128
    drop_last: bool = False
    data_seed: int | None = None
    label_smoothing: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    rand_augment: int | None = None
    random_erasing: float = 0.0
    clip_norm: float | None = None
    weight_average: float | Literal["uniform"] | None = None
    average_start: Duration = 0
    bn_batches: int = 0
    score_examples: int | None = None
    calibration_examples: int = 128
    calibration_order: Literal["random", "first"] = "random"
    validate_every: Duration | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    accumulate: int = 1
    eval_every: Duration = "1ep"
    log_every: Duration | None = None
    eval_batch_size: int = 500
    tf32: bool = True
    channels_last: bool | None = None
    fused: bool | None = None
    compile: bool | str = False
    replay: Literal["auto"] | bool = "auto"
    deterministic: bool | Literal["auto"] = "auto"
    backend: str = "auto"
    streaming: Literal["auto"] | bool = "auto"
    flops: float | None = None

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "mixup", "cutmix", "bn_batches"):
            check_at_least(f"train.{name}", getattr(self, name) or 0, 0)
        for name in (
            "batch_size",
            "eval_batch_size",
            "accumulate",
            "score_examples",
            "calibration_examples",
        ):
            if getattr(self, name) is not None:
                check_at_least(f"train.{name}", getattr(self, name), 1)
        if self.flops is not None:
            check_at_least("train.flops", self.flops, 1)
        check_fraction("train.label_smoothing", self.label_smoothing)
        check_fraction("train.random_erasing", self.random_erasing)
        if self.rand_augment is not None and not 0 <= self.rand_augment <= 30:
            raise UsageError(f"train.rand_augment must be from 0 to 30, not {self.rand_augment}.")
        if self.clip_norm is not None and not self.clip_norm > 0:
            raise UsageError(f"train.clip_norm must be above 0 or null, not {self.clip_norm}.")
        if self.weight_average is None and self.average_start != 0:
            raise UsageError("train.average_start does nothing without train.weight_average.")
        if self.weight_average not in (None, "uniform"):
            check_fraction("train.weight_average", self.weight_average)
