"""Run folders with results that a test has made up."""

import copy
import json
from pathlib import Path

import torch
import yaml

from sparsetrain.base import files
from sparsetrain.records.run_folder import RunFolder
from tests.support import ROOT

SAMPLE = ROOT / "tests/samples/run_format_1"
CONFIG = yaml.safe_load((SAMPLE / "config.yaml").read_text())
ENTRY = json.loads((SAMPLE / "summary.json").read_text())["stages"][0]
HOSTILE = r"=1+1 <img src=x onerror=alert(1)> $\frac{$ 50% & _a_ | #"


def invent(path, seed=0, changes=(), **result):
    """A finished single run. `changes` are to its config, by key, with at most one dot in each."""
    _write_config(path, seed, changes)
    entry = ENTRY | {"name": "train"} | result
    entry = {key: value for key, value in entry.items() if value is not ...}
    files.write_text(Path(path, "summary.json"), json.dumps({"format": 1, "stages": [entry]}))
    files.write_text(Path(path, "stages/train/result.json"), json.dumps({"format": 1, **entry}))
    RunFolder(Path(path)).save_tensors("train", "masks", {"fc.weight": torch.eye(2).bool()})


def invent_unfinished(path, seed=0, changes=(), failure=None):
    """A run with no result, which has `diverged`, has `failed`, or else was stopped."""
    recorded = failure and {"reason": f"It {failure}.", "diverged": failure == "diverged"}
    _write_config(path, seed, {**dict(changes), "failure": recorded})
    Path(path, "stages").mkdir(exist_ok=True)


def method(name, sparsity, **others):
    """The changes that choose a method."""
    keys = {"_target_": f"x.{name}", "sparsity": sparsity, **others}
    return {f"method.{key}": value for key, value in keys.items()}


def _write_config(path, seed, changes):
    config = copy.deepcopy({key: value for key, value in CONFIG.items() if key != "lottery"})
    config |= {"seed": seed, "stages": ["train"], "method": {"_target_": "x.dense"}}
    for key, value in dict(changes).items():
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
    files.write_text(Path(path, "config.yaml"), yaml.safe_dump(config, sort_keys=False))
