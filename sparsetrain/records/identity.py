"""What makes two configs the same run."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sparsetrain.base import secrets
from sparsetrain.records import migrations

Config = Mapping[str, Any]

#: What a run adds to its saved config, besides `inputs`.
RECORDED_KEYS = (
    *("format", "environment", "working_directory", "sources", "measures"),
    *("stages", "skipped_stages", "concluded", "failure", "leaks", "scored_images"),
)
#: These are recorded but free to change, so that a run can be moved, resumed or extended. Where one
#: names a file or changes the inputs, a checksum among the run's `inputs` stands in for it.
CIRCUMSTANCES = (
    *("out", "device", "threads", "rank_timeout", "on_code_change", "preprocessing", "untyped"),
    *(
        "checkpoint",
        "wandb",
        "benchmarks",
        "model.weights",
        "start.run",
        "start.stage",
        "start.zeros",
    ),
    *("typed_preprocessing", "model.match_classes", "model.match_inputs", "model.probe"),
    *("data.root", "data.download", "data.url", "data.labels", "data.workers", "data.cache"),
    *("data.hold_out_by", "masks.by_method", "masks.all_matrices"),
    *("train.accumulate", "train.eval_every", "train.log_every", "train.eval_batch_size"),
    *("train.tf32", "train.channels_last", "train.fused", "train.compile"),
    *("train.deterministic", "train.backend", "train.replay", "train.streaming"),
    *("distill.teacher", "distill.stage", "distill.other_data", "distill.allow_import"),
    *("lottery.rounds", "lottery.controls", "lottery.control_rounds"),
)
#: More of them, for single targets. Under a user's target the same names may mean anything.
_CIRCUMSTANCES_OF = {
    "sparsetrain.data.text": ("train", "test", "tokenizer", "bos", "train_windows"),
    "sparsetrain.data.labelled_text": (
        *("train", "test", "tokenizer"),
        *("unlabelled", "check_labels", "verbatim"),
    ),
    "sparsetrain.data.folder": ("fit_to_weights",),
    "sparsetrain.data.shards": ("train", "test"),
    "sparsetrain.data.tiny_shakespeare": ("tokenizer", "bos"),
    "sparsetrain.methods.fixed": ("masks",),
}
#: These map globs to values, and a later entry overrides an earlier one, so their order counts.
_ORDERED = ("method.budget", "optim.layer_lr", "lottery.layer_rates")
#: The other keys of a start or a teacher name that run, whose own seed may follow this run's.
_SEEDED = ("seed", "inputs.start.checksum", "inputs.teacher.checksum")
_NAMED_ELSEWHERE = (
    *("sparsetrain.models.hf", "sparsetrain.models.timm"),
    "sparsetrain.training.torch_optimizer",
)


@dataclass(frozen=True)
class Identity:
    config: Config

    @cached_property
    def values(self) -> dict[str, Any]:
        """The value of each dotted key that counts."""
        return dict(_flattened(self.config, ""))

    @property
    def digest(self) -> str:
        """What ends the name of the run's folder."""
        return digest_of(migrations.as_first_named(self.values, self.config))

    @property
    def digest_in_clear(self) -> str:
        """The digest of this run if it was stored with its secrets, which then counted."""
        return Identity(secrets.revealed("", self.config)).digest

    @property
    def experiment(self) -> str:
        """A digest that the run shares with its repeats under other seeds."""
        return digest_of(migrations.as_first_named(self.across_seeds(), self.config))

    def across_seeds(self) -> dict[str, Any]:
        """What a run has in common with its repeats."""
        return {key: value for key, value in self.values.items() if key not in _SEEDED}

    def differences(self, saved: Config) -> list[str]:
        """A line for each key in which a saved config is another run than this one."""
        old, new = Identity(saved).values, self.values

        def shown(values: dict[str, Any], key: str) -> str:
            return json.dumps(values.get(key), ensure_ascii=False, default=str)

        return [
            f"{key}: {shown(old, key)} there, {shown(new, key)} now"
            for key in sorted(old.keys() | new.keys())
            if key not in old or key not in new or not secrets.could_stand_for(new[key], old[key])
        ]


def is_circumstance(key: str) -> bool:
    """Whether a dotted key may change while the run stays the same, if its inputs do."""
    names_files = key in ("data.train", "data.test", "data.tokenizer", "method.masks")
    return names_files or key in CIRCUMSTANCES or key.partition(".")[0] in CIRCUMSTANCES


def is_ours(target: object) -> bool:
    """Whether a `_target_` names code of sparsetrain's."""
    return isinstance(target, str) and target.startswith("sparsetrain.")


def choice(config: Config, group: str) -> str:
    """A short name for the data, model, method, optimizer or schedule."""
    section = config[group]
    name = str(section["_target_"]).rpartition(".")[2]
    if section["_target_"] in _NAMED_ELSEWHERE:  # Its name may be a path, or hold a colon.
        return re.split(r"[/\\:]", str(section["name"]).rstrip("/\\"))[-1]
    if group == "model":
        return str(section.get("name") or f"{name}{section.get('depth', '')}")
    return name


def digest_of(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def _flattened(section: Config, prefix: str) -> Iterator[tuple[str, Any]]:
    of_target = _CIRCUMSTANCES_OF.get(str(section.get("_target_")), ())
    for name, value in section.items():
        key = f"{prefix}{name}"
        if key in RECORDED_KEYS or key in CIRCUMSTANCES or name in of_target:
            continue
        if isinstance(value, Mapping) and key not in _ORDERED:
            yield from _flattened(value, f"{key}.")
        else:
            yield key, _canonical(value)


def _canonical(value: Any) -> Any:
    """So that `optim.weight_decay=0` and `optim.weight_decay=0.0` are one run."""
    if isinstance(value, Mapping):
        return [[key, _canonical(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, str):
        return secrets.masked(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
