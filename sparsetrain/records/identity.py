"""What makes two configs the same run."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

Config = Mapping[str, Any]

#: Recorded, but free to change, so that a run can be extended or moved. `inputs` holds checksums
#: of the data and of the starting weights, which stand in for their paths.
CIRCUMSTANCES = (
    *("format", "out", "device", "threads", "wandb", "checkpoint", "environment", "stages"),
    *("data.root", "data.download", "data.url", "data.workers", "data.cache", "data.labels"),
    *("model.weights", "start.run", "start.stage"),
    *("lottery.rounds", "lottery.controls", "lottery.control_rounds"),
    *("train.backend", "train.accumulate", "train.eval_every", "train.log_every"),
    *("train.eval_batch_size", "train.tf32", "train.channels_last", "train.fused"),
    *("train.compile", "train.deterministic"),
)

#: A scientific key that is added after a release goes here, with the value that gives the older
#: behaviour. At that value it is left out of the identity, so older runs are still found.
ADDED_KEYS: dict[str, Any] = {"train.validate_every": None, "start.take": "trained"}

#: The rest of `inputs.start` names the source, whose own seed may follow this run's.
_SEEDED = ("seed", "inputs.start.checksum")

#: Mappings of globs, in which a later entry overrides an earlier one.
_ORDERED = ("method.budget", "optim.layer_lr", "lottery.layer_rates")


def identity(config: Config) -> dict[str, Any]:
    return {
        key: value
        for key, value in _flattened(config, "")
        if key not in ADDED_KEYS or value != ADDED_KEYS[key]
    }


def digest(config: Config) -> str:
    return _digest(identity(config))


def across_seeds(config: Config) -> dict[str, Any]:
    """What a run has in common with its repeats."""
    return {key: value for key, value in identity(config).items() if key not in _SEEDED}


def digest_across_seeds(config: Config) -> str:
    return _digest(across_seeds(config))


def choice(config: Config, group: str) -> str:
    """A short name for the data, model, method, optimizer or schedule."""
    section = config[group]
    name = str(section["_target_"]).rpartition(".")[2]
    return (
        str(section.get("name") or f"{name}{section.get('depth', '')}")
        if group == "model"
        else name
    )


def differences(saved: Config, wanted: Config) -> list[str]:
    old, new = identity(saved), identity(wanted)

    def shown(values: dict[str, Any], key: str) -> str:
        return json.dumps(values.get(key, ADDED_KEYS.get(key)), ensure_ascii=False)

    return [
        f"{key}: {shown(old, key)} there, {shown(new, key)} now"
        for key in sorted(old.keys() | new.keys())
        if key not in old or key not in new or old[key] != new[key]
    ]


def _digest(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:10]


def _flattened(config: Config, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        key = f"{prefix}{name}"
        if key in CIRCUMSTANCES:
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
    return int(value) if isinstance(value, float) and value.is_integer() else value
