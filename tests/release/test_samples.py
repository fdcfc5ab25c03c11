"""What each release stored opens whole, keeps its meaning and resumes.

scripts/make_release_sample.py made the archives. A failure here is never mended by editing one.
"""

import functools
import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain import analysis, deploy, export, report, runs, sweep
from sparsetrain.job.binding import bind_job
from sparsetrain.records import migrations
from sparsetrain.records.identity import RECORDED_KEYS
from sparsetrain.run import main
from tests.support import ROOT, refusal
from tests.support.comparisons import assert_same_tensors
from tests.support.run_files import file_contents, sheet

RELEASES = ("release_1", "release_2")
#: These commands now make another run, or are refused. CHANGELOG.md says why.
CORRECTED = {
    *("refilled", "idle", "unsplit", "llama", "text", "narrow", "channels"),
    *("rigl", "srigl", "granet", "variational_dropout", "wanda", "sparsegpt", "obd"),
}

# A repeated run warns where a new one would be refused, and some of these prune a layer away.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::sparsetrain.errors.SparsetrainWarning"),
]


def archive(release):
    return tarfile.open(ROOT / f"tests/samples/{release}.tar.xz")


@functools.cache
def index(release):
    with archive(release) as opened:
        return json.load(opened.extractfile("index.json"))


EVERY_RUN = [(release, name) for release in RELEASES for name in index(release)["runs"]]


@pytest.fixture(scope="session")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release in RELEASES:
        with archive(release) as opened:
            opened.extractall(folder / release, filter="data")
    return folder


@pytest.fixture
def sample(release, unpacked, own_code):
    shutil.copytree(unpacked / release, ".", symlinks=True, dirs_exist_ok=True)
    return index(release)


def assert_results(entry):
    (saved,) = analysis.load_runs(entry["folder"])
    assert saved.finished
    results = {
        name: [stage["sparsity"], stage["test_loss"]] for name, stage in saved.stages.items()
    }
    assert results == {name: pytest.approx(pair, 1e-3) for name, pair in entry["results"].items()}


@pytest.mark.parametrize(("release", "name"), EVERY_RUN)
def test_a_run_ends_from_its_own_config_as_it_did_then(sample, name):
    entry = sample["runs"][name]
    (before,) = analysis.load_runs(entry["folder"])
    assert before.finished != name.startswith("interrupted")
    existing = set(Path("results/runs").iterdir())
    assert main([f"{entry['folder']}/config.yaml", "--allow-import"]) == 0
    assert set(Path("results/runs").iterdir()) == existing
    assert_results(entry)


@pytest.mark.parametrize(("release", "name"), EVERY_RUN)
def test_a_command_finds_its_run_unless_a_default_was_corrected(sample, name):
    entry = sample["runs"][name]
    before = file_contents(entry["folder"])
    existing = set(Path("results/runs").iterdir())
    status = main(entry["command"])
    if name.removeprefix("interrupted ") in CORRECTED:
        assert file_contents(entry["folder"]) == before
    else:
        assert (status, set(Path("results/runs").iterdir())) == (0, existing)
        assert_results(entry)


@pytest.mark.parametrize("release", ["release_2"])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("refilled", "start.zeros=fill"),
        ("interrupted unsplit", "data.hold_out_by=position"),
        ("interrupted llama", "masks.by_method=true"),
        ("narrow", "method.pattern=rows"),
        ("interrupted rigl", "method.interval=null"),
    ],
)
def test_the_changelogs_key_finds_a_run_whose_default_was_corrected(sample, name, key):
    existing = set(Path("results/runs").iterdir())
    assert main([*sample["runs"][name]["command"], key]) == 0
    assert set(Path("results/runs").iterdir()) == existing
    assert_results(sample["runs"][name])


@pytest.mark.parametrize("release", RELEASES)
def test_no_stored_config_takes_a_value_from_todays_defaults(release):
    for words, stored in index(release)["choices"]:
        recorded = {"format": 1, "environment": {}, "inputs": {}}
        migrated = migrations.config(stored | recorded)
        config = {key: value for key, value in migrated.items() if key not in RECORDED_KEYS}
        bound = bind_job(config).config
        assert bound == {key: value for key, value in config.items() if key != "inputs"}, words


@pytest.mark.parametrize("release", RELEASES)
def test_runs_are_listed_reported_and_rebuilt_without_being_changed(sample):
    before = file_contents("results/runs")
    assert runs.main(["results/runs"]) == report.main(["results/runs", "--out", "shown"]) == 0
    loaded = analysis.load_runs("results/runs")
    assert len(loaded) == len(sample["runs"])
    for saved in (saved for saved in loaded if saved.finished):
        assert_same_tensors(dict(saved.model().state_dict()), saved.weights())
    assert file_contents("results/runs") == before


@pytest.mark.parametrize("release", RELEASES)
def test_a_sweep_gains_a_seed(sample, capsys):
    assert sweep.main([*sample["sweep"], "seed=0,1"]) == 0
    assert "2 finished, 2 to run" in capsys.readouterr().out
    assert [row["seeds"] for row in sheet("sweep/report/results.csv")] == ["2", "2"]


@pytest.mark.parametrize("release", RELEASES)
def test_exports_load_and_can_be_made_again(sample):
    folder = Path(sample["runs"]["narrow"]["folder"])
    model, inputs = analysis.load_runs(folder)[0].model(), torch.randn(5, 3, 4, 4)
    for kind in ("packed", "shrunk"):
        loaded = getattr(deploy, f"load_{kind}")(folder / f"exports/train/{kind}.safetensors")
        torch.testing.assert_close(loaded(inputs), model(inputs))
    assert export.main([str(folder), "--format", "packed", "shrunk", "state_dict"]) == 0


@pytest.mark.parametrize("release", RELEASES)
def test_a_new_run_may_not_validate_on_what_an_old_one_trained_on(sample, capsys):
    started = sample["runs"]["started"]["command"]
    assert "4 of this run's 12 validation" in refusal(capsys, *started, "data.validation=12")


@pytest.mark.parametrize("release", RELEASES)
def test_a_loop_goes_on_from_its_three_states_as_it_did_then(sample):
    for name, saved in torch.load("states.pt").items():
        model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
        method = getattr(st.methods, name)(*(() if name == "str" else (0.5,)))
        sparsifier = st.sparsify(model, optimizer, method, total_steps=20)
        for key, part in {"model": model, "optimizer": optimizer, "sparsifier": sparsifier}.items():
            part.load_state_dict(saved[key])
        for step in range(8, 16):
            optimizer.zero_grad()
            model(torch.arange(32.0).reshape(4, 8).add(step).sin()).sub(
                1
            ).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(st.bake(model).state_dict(), saved["later"], msg=name)
