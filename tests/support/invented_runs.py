"""Run folders with results that a test has made up."""

import copy
import json
from pathlib import Path

import yaml

from sparsetrain.base import files
from tests.support import ROOT

SAMPLE = ROOT / "tests/samples/run_format_1"
CONFIG = yaml.safe_load((SAMPLE / "config.yaml").read_text())
ENTRY = json.loads((SAMPLE / "summary.json").read_text())["stages"][0]
HOSTILE = r"=1+1 <img src=x onerror=alert(1)> $\frac{$ 50% & _a_ | #"


def invent(path, seed=0, changes=(), **result):
    """A finished single run, as far as its config and its result go."""
    config = copy.deepcopy({key: value for key, value in CONFIG.items() if key != "lottery"})
    config |= {"seed": seed, "stages": ["train"], "method": {"_target_": "x.dense"}}
    for key, value in dict(changes).items():
        section, name = key.split(".")
        config[section][name] = value
    files.write_text(Path(path, "config.yaml"), yaml.safe_dump(config, sort_keys=False))
    entry = ENTRY | {"name": "train"} | result
    files.write_text(Path(path, "summary.json"), json.dumps({"format": 1, "stages": [entry]}))
    files.write_text(Path(path, "stages/train/result.json"), json.dumps({"format": 1, **entry}))
