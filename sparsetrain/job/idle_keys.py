"""Keys that the user has set, and that would have no effect."""

from collections.abc import Collection
from dataclasses import asdict

from sparsetrain.records.identity import Config, is_ours
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.tasks.distillation import DistillSettings
from sparsetrain.training.settings import TrainSettings


def idle_keys(config: Config, method: Method, typed: Collection[str]) -> dict[str, str]:
    """A message for each of the `typed` keys that is idle.

    Our own files set keys for whatever they may be combined with, so those are no mistake.
    """
    train, data, distill = config["train"], config["data"], config["distill"]
    lottery, schedule = config.get("lottery", {}), config["schedule"]
    has_no_decay = config["optim"].get("weight_decay") == 0
    length = next(train[key] for key in ("flops", "steps", "epochs") if train[key] is not None)
    without = {
        "train.mixup": ("training", length == 0),
        "train.cutmix": ("training", length == 0),
        "distill.teacher": ("training", length == 0 and not method.may_use_loss),
        "lora.rank": ("training", length == 0),
        "lora.alpha": ("lora.rank", config["lora"]["rank"] is None),
        "data.subset": ("data.name", is_ours(data["_target_"]) and not data.get("name")),
        "data.reflect": ("data.crop_padding", data.get("crop_padding") == 0),
        "data.url": ("data.download=true", data.get("download") is False),
        "optim.decay_all": ("optim.weight_decay", has_no_decay),
        "schedule.gamma": ("schedule.milestones", schedule.get("milestones") == []),
        "lottery.control_rounds": ("lottery.controls", not lottery.get("controls")),
        "train.score_examples": ("a method whose scores use examples", not method.may_use_loss),
        "train.calibration_examples": ("a method that calibrates", not method.needs_calibration),
        "train.calibration_order": ("a method that calibrates", not method.needs_calibration),
        "distill.temperature": (
            "a distill.output_weight on logits",
            distill["outputs"] == "values" or not distill["output_weight"],
        ),
        "distill.outputs": ("distill.output_weight", not distill["output_weight"]),
    }
    if not config["benchmarks"]["tasks"]:
        without |= {
            f"benchmarks.{k}": ("benchmarks.tasks", True) for k in ("limit", "include_path")
        }
    if distill["teacher"] is None:
        without |= {f"distill.{name}": ("distill.teacher", True) for name in distill}
    reasons = {
        key: f"{key} does nothing without {needed}."
        for key, (needed, is_lacking) in without.items()
        if is_lacking and key in typed and _asks_for_something(config, key)
    }
    if "train.epochs" in typed and train["epochs"] == 0 and (train["steps"] or train["flops"]):
        reasons["train.epochs"] = "train.epochs=0 does nothing beside train.steps or train.flops."
    return reasons


def _asks_for_something(config: Config, key: str) -> bool:
    """Typing the value that stands for "off" or "as usual" is no mistake."""
    section, _, name = key.partition(".")
    value = config[section].get(name)
    usual = {"train": asdict(TrainSettings()), "distill": asdict(DistillSettings())}
    if section in usual:
        return bool(value != usual[section][name])
    return value is False if key == "optim.decay_all" else bool(value)
