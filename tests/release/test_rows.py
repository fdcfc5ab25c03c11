"""Runs and states of version 0.1 that pruned channels go on under the rows pattern.

scripts/make_rows_sample.py made the archive. A failure here is never mended by editing it.
"""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain import analysis
from sparsetrain.records.identity import Identity
from sparsetrain.run import main
from tests.support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize("name", ["slimming", "lottery", "wide"])
def test_an_interrupted_run_ends_as_it_did_then(name):
    with tarfile.open(ROOT / "tests/samples/release_2_rows.tar.xz") as opened:
        opened.extractall(".", filter="data")
    entry = json.loads(Path("index.json").read_text())[name]
    (before,) = analysis.load_runs(entry["folder"])
    assert before.config["method"]["pattern"] == "rows"
    by_groups = {**before.config, "method": {**before.config["method"], "pattern": "channel"}}
    assert not entry["folder"].endswith(Identity(by_groups).digest)
    assert entry["folder"].endswith(Identity(before.config).digest)
    assert main([f"{entry['folder']}/config.yaml"]) == 0
    (saved,) = analysis.load_runs(entry["folder"])
    results = {n: [stage["sparsity"], stage["test_loss"]] for n, stage in saved.stages.items()}
    assert results == {n: pytest.approx(pair, 1e-3) for n, pair in entry["results"].items()}


def test_a_state_loads_under_rows_and_says_so_under_channel():
    def start(pattern):
        model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
        method = st.methods.magnitude(0.5, "global", pattern=pattern)
        return model, st.sparsify(model, None, method, exclude="last")

    earlier, sparsifier = start("rows")
    state = sparsifier.state_dict()
    state["method"] = "Prune Once Channel() 0.5 magnitude Global, GradientRule"
    _, resumed = start("rows")
    resumed.load_state_dict(state)
    assert torch.equal(resumed.masks["0.bias"], sparsifier.masks["0.bias"])
    model, by_groups = start("channel")
    with pytest.raises(st.UsageError, match='pattern="rows"'):
        by_groups.load_state_dict(state)
    with pytest.raises(st.UsageError, match='pattern="rows"'):
        model.load_state_dict(earlier.state_dict())
