"""Reading, comparing and editing the files that runs and reports write."""

import csv
import json
from pathlib import Path

import yaml
from safetensors.torch import load_file

from tests.support.comparisons import assert_same_tensors


def untimed(record):
    """Without the figures that differ from one run of a config to the next."""
    return {k: v for k, v in record.items() if not k.endswith(("_seconds", "_per_second"))}


def stages(folder):
    summary = json.loads((Path(folder) / "summary.json").read_text())
    return {stage["name"]: untimed(stage) for stage in summary["stages"]}


def rows(folder):
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [untimed(json.loads(line)) for line in lines]


def tensors(folder, stage="train", kind="weights"):
    return load_file(Path(folder) / "stages" / stage / f"{kind}.safetensors")


def assert_same_run(first, second):
    assert rows(first) == rows(second)
    assert stages(first) == stages(second)
    for stage in stages(first):
        for kind in ("weights", "masks"):
            assert_same_tensors(tensors(first, stage, kind), tensors(second, stage, kind))


def file_contents(folder):
    return {p: p.read_bytes() for p in Path(folder).rglob("*") if p.is_file() and p.name != ".lock"}


def sheet(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def edit(path, change):
    """Apply `change` to the content of a JSON or YAML file."""
    path = Path(path)
    is_json = path.suffix == ".json"
    content = (json.loads if is_json else yaml.safe_load)(path.read_text())
    change(content)
    path.write_text((json.dumps if is_json else yaml.safe_dump)(content))
