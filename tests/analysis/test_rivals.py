"""Which results compete, and which may not: methods' own defaults, leaks and missing seeds."""

import shutil
from pathlib import Path

import pytest

from sparsetrain import UsageError
from sparsetrain.analysis import load_report, load_runs
from sparsetrain.analysis.lineage import settings_of
from sparsetrain.analysis.method_defaults import brought_keys
from sparsetrain.records.identity import Identity
from tests.analysis.invented_sweeps import invent_seeds, is_everywhere, written
from tests.support import QUICK, run
from tests.support.invented_runs import invent, method
from tests.support.run_files import sheet

pytestmark = pytest.mark.usefixtures("undrawn")

UNSTRUCTURED = {"method.pattern": "unstructured"}
TOP_KAST = UNSTRUCTURED | {"method.explore": True, "optim.weight_decay": 1e-4}
ADAM = {"optim._target_": "x.adam", "optim.lr": 0.001}


def invent_methods(best):
    for name, changes, reached in (
        ("static", UNSTRUCTURED, 0.9),
        ("mest", {}, 0.9),
        ("srigl", {}, 0.907),
        ("topkast", TOP_KAST, 0.9),
        ("variational_dropout", ADAM | {"method.sparsity": None}, 0.9002),
    ):
        changes = method(name, 0.9) | changes
        invent_seeds(name, changes, [80 if name == best else 60], reached, masked_sparsity=reached)


@pytest.mark.parametrize(
    ("best", "name"),
    [
        ("mest", "MEST"),
        ("srigl", "SRigL"),
        ("topkast", "Top-KAST"),
        ("variational_dropout", "Variational dropout"),
    ],
)
def test_all_methods_at_one_sparsity_compete_and_the_winner_is_named(best, name):
    invent_methods(best)
    assert f"| selected | 80.00 ({name}) |" in written("--over", "method")
    (row,) = sheet("runs/report/results.csv")
    assert (row["method"], row["candidates"]) == (best, "5")


def test_every_method_at_one_sparsity_meets_the_baseline():
    invent_methods("static")
    for baseline, mean in {"static": -0.2, "topkast": 0.05}.items():
        rows = load_report("runs", baseline=baseline).frame("differences")
        assert (len(rows), rows["difference"].mean()) == (4, pytest.approx(mean))
        assert rows["baseline_sparsity"].tolist() == [0.9] * 4
    assert "SRigL rounds each layer's fan-in to a whole number: method" in written()
    assert "masked or not" not in written()


def test_a_rival_with_the_same_weight_decay_comes_first():
    invent_seeds("topkast", TOP_KAST, [80])
    for decay, accuracy in {0: 50, 1e-4: 70}.items():
        invent_seeds("static", {"optim.weight_decay": decay}, [accuracy])
    rows = load_report("runs", baseline="static").frame("differences")
    assert rows["difference"].tolist() == pytest.approx([0.1])
    made = load_report("runs", over="method")
    assert [(g.chosen["method"], g.candidates) for g in made.groups] == [
        ("static", 1),
        ("topkast", 2),
    ]


def test_other_sparsities_and_typed_settings_still_part_methods():
    invent_seeds("static", {}, [50])
    invent_seeds("topkast", TOP_KAST | {"optim.weight_decay": 0.01}, [80])
    invent_seeds("srigl", method("srigl", 0.9), [80], 0.85, masked_sparsity=0.85)
    invent_seeds("wanda", method("wanda", 0.9), [80], 0.895, masked_sparsity=0.9)
    invent_seeds("set", {}, [80], 0.9995)
    invent_seeds("rigl", {}, [80], 0.9999)
    with pytest.raises(UsageError, match="nothing to select"):
        load_report("runs", over="method")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["topkast", "variational_dropout"])
def test_what_a_method_is_known_to_bring_is_what_the_configs_give_it(name):
    folders = [run(*QUICK, f"method={choice}", out=choice) for choice in (name, "static")]
    ours, theirs = (settings_of(load_runs(folder)[0].config) for folder in folders)
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    assert {key for key in differing if not key.startswith("method")} <= brought_keys(ours, theirs)


def test_a_setting_with_no_finished_seed_has_a_row_and_is_a_candidate():
    for lr, outcomes in {0.1: [60, 62], 0.2: ["stopped"] * 2, 0.4: [99, "stopped"]}.items():
        invent_seeds("set", {"optim.lr": lr}, outcomes)
    table = written()
    assert "| SET, optim.lr=0.2 | (n=0; seeds 0, 1 unfinished) |" in table
    assert "**99" not in table
    assert "set, optim.lr=0.2 (seeds 0, 1 unfinished)" in written("--over", "optim.lr")
    (row,) = sheet("runs/report/results.csv")
    assert (row["optim.lr"], row["candidates"]) == ("0.1", "3")


def test_a_recorded_leak_is_told_everywhere_and_wins_nothing():
    leak = "Half of the test examples are training examples."
    invent_seeds("set", {"optim.lr": 0.1}, [60])
    invent_seeds("set", {"optim.lr": 0.2}, [70])
    invent_seeds("set", {"optim.lr": 0.4, "leaks": [leak]}, [99])
    table = written("--baseline", "optim.lr=0.1")
    assert "| 99.00 (leak) |" in table
    assert "**70.00**" in table
    assert is_everywhere(leak)
    for name in ("results", "seeds", "differences"):
        assert [row["leak"] for row in sheet(f"runs/report/{name}.csv")][-2:] == ["", "yes"]
    assert "| SET | 70.00 |" in written("--over", "optim.lr")
    assert is_everywhere("optim.lr=0.4 (leak)")


@pytest.mark.parametrize(
    ("source", "leaks"),
    [
        ({"data.validation": 0}, True),
        ({"data.validation": 0.1}, True),
        ({"data.validation": 0.2}, False),
        ({"data.validation": 0, "data._target_": "x.other"}, False),
    ],
)
@pytest.mark.parametrize(("role", "key"), [("start", "start.run"), ("teacher", "distill.teacher")])
def test_a_source_that_held_out_less_is_a_leak_even_if_unrecorded(source, leaks, role, key):
    invent("source", 0, source)
    experiment = Identity(load_runs("source")[0].config).experiment
    origin = {"experiment": experiment, "stage": "train", "seed": 0}
    for lr in (0.1, 0.2):
        changes = {"data.validation": 0.2, key: "source", f"inputs.{role}": origin}
        invent_seeds("set", changes | {"optim.lr": lr}, [100 * lr])
    assert ("(n=0; seed 0 barred)" if leaks else "20.00") in written("--over", "optim.lr")
    shutil.move("source", "moved")
    assert [bool(g.leaks) for g in load_report("runs", "moved").groups] == [False, leaks, leaks]


def test_seeds_that_change_nothing_are_one_result():
    invent_seeds("lamp", {}, [65] * 3, steps=0)
    invent_seeds("magnitude", {}, [60] * 3, steps=0)
    invent_seeds("random", {}, [10, 20, 30], steps=0)
    assert "**65.00 (n=1; seeds 0, 1, 2 identical)**" in written("--baseline", "magnitude")
    assert is_everywhere("seeds 0, 1, 2 identical")
    fixed, drawn = sheet("runs/report/differences.csv")
    assert (fixed["low"], fixed["left_out"]) == ("", "identical seeds, so no interval")
    assert float(drawn["low"]) == pytest.approx(-0.4 - 4.3027 * 0.1 / 3**0.5, abs=1e-4)


def test_a_narrowed_network_costs_a_share_of_the_full_width():
    def share():
        written()
        rows = {row["method"]: row for row in sheet("runs/report/results.csv")}
        return rows["small_dense"]["inference_flops_share"]

    invent_seeds("small_dense", {}, [50], inference_flops=98, dense_inference_flops=98)
    invent_seeds("set", {"model.width": 7}, [50], inference_flops=5, dense_inference_flops=50)
    assert share() == ""
    invent_seeds("static", {}, [50], inference_flops=100, dense_inference_flops=1000)
    assert float(share()) == 0.098


def test_a_narrowed_run_needs_no_other_to_give_its_share():
    for name in ("small_dense", "dense"):
        run(*QUICK, f"method={name}", out=name)
    narrow, full = (load_runs(name)[0].result() for name in ("small_dense", "dense"))
    share = load_report("small_dense").frame()["inference_flops_share"].item()
    assert share == narrow["inference_flops"] / full["inference_flops"] < 0.2


def test_scans_do_not_stand_in_the_papers_table_as_their_dense_networks():
    point = {"layer": None, "target": 0.9, "sparsity": 0.9, "inference_flops": 1}
    for name in ("magnitude", "random"):
        invent(f"runs/{name}", 0, method(name, None), scan=[point | {"test_accuracy": 0.5}])
    invent_seeds("set", {}, [60])
    assert written().splitlines()[::2] == ["| Method | 90% |", "| SET | 60.00 |"]
    assert Path("runs/report/scan.csv").exists()
    with pytest.raises(UsageError, match="by their dense networks"):
        load_report("runs", baseline="set", where="method!=random")
