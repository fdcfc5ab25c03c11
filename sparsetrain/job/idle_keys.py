"""Keys that are set and have no effect. Released commands may have them, so they only warn."""

from sparsetrain.records.identity import Config, is_ours
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.tasks.distillation import DistillSettings


def idle_keys(config: Config, method: Method) -> list[str]:
    """A sentence for each."""
    train, data, lottery = config["train"], config["data"], config.get("lottery", {})
    uses_loss = method.may_use_loss
    decay = config["optim"].get("weight_decay")
    distill = DistillSettings(**config["distill"])
    reasons = {
        "The distill keys do nothing without distill.teacher.": (
            distill.teacher is None and distill != DistillSettings()
        ),
        "data.subset does nothing without data.name.": (
            is_ours(data["_target_"]) and data.get("subset") and not data["name"]
        ),
        "train.score_examples does nothing: this method's scores use no examples.": (
            train["score_examples"] is not None and not uses_loss
        ),
        "The calibration keys of train do nothing: this method needs no calibration.": (
            (train["calibration_examples"], train["calibration_order"]) != (128, "random")
            and not (method.needs_calibration)
        ),
        "method.explore does nothing without optim.weight_decay.": (
            config["method"].get("explore") is True and decay == 0
        ),
        "lottery.control_rounds does nothing without lottery.controls.": (
            lottery.get("control_rounds") and not lottery["controls"]
        ),
        "data.reflect does nothing without data.crop_padding.": (
            data.get("reflect") is True and data.get("crop_padding") == 0
        ),
        "data.url does nothing with data.download=false.": (
            data.get("url") and data.get("download") is False
        ),
        "schedule.gamma does nothing without schedule.milestones.": (
            config["schedule"].get("milestones") == []
        ),
    }
    return [reason for reason, applies in reasons.items() if applies]
