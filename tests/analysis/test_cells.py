"""A table says what it holds: counts, failures, patterns, steps, and any key across."""

from pathlib import Path

import pytest

from sparsetrain import UsageError
from sparsetrain.analysis import load_report
from sparsetrain.run import main
from tests.analysis.invented_sweeps import invent_seeds, is_everywhere, written
from tests.support import QUICK, run
from tests.support.invented_runs import invent, method
from tests.support.run_files import sheet

pytestmark = pytest.mark.usefixtures("undrawn")


def test_a_measure_that_is_not_finite_is_counted_out_and_named(capsys):
    for seed, loss in enumerate([1.0, ..., 2.0]):
        invent(f"runs/{seed}", seed, method("set", 0.9), sparsity=0.9, test_loss=loss)
    invent_seeds("static", {}, [50, 50, 50], test_loss=3.0)
    table = written("--measure", "test_loss", "--baseline", "static")
    assert "| SET | 1.5000 ± 0.7071 (n=2; seed 1 not finite) |" in table
    assert "| Static | 3.0000 ± 0.0000 (n=3) |" in table
    assert is_everywhere("seed 1 not finite")
    assert "over 3 seeds" not in capsys.readouterr().out
    assert [row["seeds"] for row in sheet("runs/report/results.csv")] == ["2", "3"]
    assert [row["90%_count"] for row in sheet("runs/report/by_sparsity.csv")] == ["2", "3"]
    (row,) = sheet("runs/report/differences.csv")
    assert (row["paired_seeds"], row["left_out"]) == ("2", "seed 1 not finite")


def test_a_second_measure_has_its_own_count():
    invent("runs/0", 0, validation_accuracy=0.5, validation_examples=9)
    invent("runs/1", 1, validation_examples=9)
    written()
    assert "| 50.00 (n=1; seed 1 not finite) | 10.00" in Path("runs/report/results.md").read_text()


def test_failed_seeds_count_in_their_cell_and_its_survivors_are_not_ranked():
    invent_seeds("rigl", {}, ["diverged", 99, "diverged"])
    invent_seeds("set", {}, [70, 70, "stopped"])
    invent_seeds("snip", {}, ["failed", "diverged"])
    invent_seeds("static", {}, [60, 60, 60])
    assert written().splitlines()[2:] == [
        "| RigL | 99.00 (n=1; seeds 0, 2 diverged) |",
        "| SET | 70.00 ± 0.00 (n=2; seed 2 unfinished) |",
        "| SNIP | (n=0; seed 0 failed; seed 1 diverged) |",
        "| Static | 60.00 ± 0.00 (n=3) |",
    ]
    assert is_everywhere("seeds 0, 2 diverged")
    assert is_everywhere("seed 0 failed; seed 1 diverged")
    made = load_report("runs")
    assert [group.line for group in made.groups] == ["RigL", "SET", "Static"]
    assert made.groups[0].gaps("test_accuracy") == {0: "diverged", 2: "diverged"}
    assert "diverged" in made.figure().axes[0].get_yticklabels()[0].get_text()


def test_a_report_of_nothing_but_failures_names_them():
    invent_seeds("set", {}, ["diverged", "diverged"])
    assert "| SET | (n=0; seeds 0, 1 diverged) |" in written()
    assert not load_report("runs").figure().axes[0].lines


def test_a_curve_crosses_out_the_mean_of_survivors():
    invent_seeds("set", {}, [80, 82], sparsity=0.5)
    invent_seeds("set", {}, [70, "diverged"], sparsity=0.9)
    crosses = load_report("runs").figure().axes[0].collections[-1]
    assert crosses.get_offsets().tolist() == [pytest.approx([0.1, 70])]


def test_scans_count_each_point_and_are_not_compared_by_their_dense_networks():
    point = {"layer": None, "target": 0.9, "sparsity": 0.9, "inference_flops": 1}
    for name, scores in {
        "magnitude": [{"test_loss": 2.0}, {}],
        "random": [{"test_loss": 3.0}],
    }.items():
        for seed, score in enumerate(scores):
            invent(f"runs/{name}{seed}", seed, method(name, None), scan=[point | score])
    rows = load_report("runs", measure="test_loss").frame("scan")
    assert (rows["seeds"].tolist(), rows["left_out"][0]) == ([1, 1], "seed 1 not finite")
    for options in ({"baseline": "random"}, {"over": "method"}):
        with pytest.raises(UsageError, match="by their dense networks"):
            load_report("runs", **options)


@pytest.mark.parametrize(
    ("outcomes", "reason"),
    [
        (["diverged", 99, "diverged"], "seeds 0, 2 diverged"),
        ([99, 99, "failed"], "seed 2 failed"),
        (["diverged"] * 3, "seeds 0, 1, 2 diverged"),
        ([99, "stopped", "stopped"], "seeds 1, 2 unfinished"),
        ([99, 99, None], "only 2 of 3 seeds"),
    ],
)
def test_a_candidate_that_lacks_seeds_cannot_win_and_is_named_in_every_format(outcomes, reason):
    invent_seeds("set", {"optim.lr": 0.1}, [60, 61, 62])
    invent_seeds("set", {"optim.lr": 1}, outcomes)
    assert "| SET | 61.00 ± 1.00 |" in written("--over", "optim.lr")
    assert is_everywhere(f"set, optim.lr=1 ({reason})")
    assert [row["barred"] for row in sheet("runs/report/candidates.csv")] == ["", reason]


def test_extra_seeds_neither_win_nor_lose_a_selection():
    for lr, outcomes in {0.1: [50, 50, 99, 99], 0.2: [60, 60], 0.4: [55, 55]}.items():
        invent_seeds("set", {"optim.lr": lr}, outcomes)
    made = load_report("runs", over="optim.lr")
    assert made.groups[0].chosen == {"optim.lr": 0.2}
    assert "over the seeds that its rivals share" in made.results.caption


def test_candidates_with_no_common_seed_are_refused():
    invent_seeds("set", {"optim.lr": 0.1}, [50, None])
    invent_seeds("set", {"optim.lr": 0.2}, [None, 60])
    with pytest.raises(UsageError, match="no seed in common"):
        load_report("runs", over="optim.lr")


def test_if_every_candidate_has_failed_there_is_no_winner():
    invent_seeds("set", {"optim.lr": 1}, [90, "diverged"])
    invent_seeds("set", {"optim.lr": 2}, ["diverged", 95])
    invent_seeds("static", {"optim.lr": 1}, [50, 50])
    assert "| SET | (n=0; seeds 0, 1 diverged) |" in written("--over", "optim.lr")


@pytest.mark.slow
def test_a_real_divergence_reaches_the_table():
    run(*QUICK, "data.validation=0.2", out="runs/sound")
    assert main([*QUICK, "data.validation=0.2", "optim.lr=1e30", "out=runs/wild"]) == 1
    assert "seed 0 diverged" in written()
    assert "Could not be selected: dense, optim.lr=1e+30" in written("--over", "optim.lr")


def test_the_score_at_early_stop_can_select():
    for lr, last, stopped in ((0.1, 70, 0.7), (0.2, 60, 0.8)):
        scores = {"early_stop_validation_accuracy": stopped, "early_stop_validation_loss": stopped}
        invent_seeds("set", {"optim.lr": lr}, [last], **scores)
    for key, lr in {"accuracy": 0.2, "loss": 0.1}.items():
        made = load_report("runs", select=f"early_stop_validation_{key}", over="optim.lr")
        assert made.groups[0].chosen == {"optim.lr": lr}


@pytest.fixture
def patterned():
    invent_seeds("dense", {}, [90], sparsity=0)
    for name, accuracy in {"magnitude": 40, "wanda": 70}.items():
        changes = method(name, 0.5, pattern="2:4")
        invent_seeds(name, changes, [accuracy], sparsity=0.26, masked_sparsity=0.5)


def test_the_pattern_is_shown_and_table_figure_and_filter_have_one_sparsity(patterned):
    assert written().splitlines()[:5:4] == [
        "| Method | 0% | 26% |",
        "| Wanda, 2:4 |  | **70.00** |",
    ]
    assert is_everywhere("2:4")
    assert "method.sparsity=0.5 gives 26%" in written()
    assert [row["method.sparsity"] for row in sheet("runs/report/results.csv")] == [
        "",
        "0.5",
        "0.5",
    ]
    made = load_report("runs", where="sparsity=0.26")
    assert made.figure().axes[0].get_title() == "Test accuracy, 26% sparse"
    assert len(load_report("runs", baseline="dense").frame("differences")) == 2


def test_other_patterns_and_other_tensors_are_not_ranked_or_paired(patterned):
    invent_seeds("sparsegpt", method("sparsegpt", 0.5), [80], sparsity=0.26, masked_sparsity=0.5)
    invent_seeds("lamp", method("lamp", 0.26, pattern="2:4"), [85], 0.26, masked_sparsity=0.26)
    invent_seeds("obd", method("obd", 0.5, pattern="2:4"), [10], 0.5, masked_sparsity=0.5)
    table = written()
    assert table.split("**")[1::2] == ["70.00 (masks on 52.00% of the weights)"]
    assert Path("runs/report/by_sparsity.tex").read_text().count(r"\midrule") == 2
    with pytest.warns(UserWarning, match="results, such as .* have no baseline"):
        rows = load_report("runs", baseline="magnitude").frame("differences")
    assert rows["method"].tolist() == ["dense", "wanda"]


def test_steps_are_shown_where_they_differ():
    invent_seeds("rigl", {}, [69], steps=310)
    invent_seeds("set", {}, [80], steps=310)
    assert "steps" not in written() + Path("runs/report/results.md").read_text()
    invent_seeds("static", {}, [70], steps=1500)
    table = written("--baseline", "static")
    assert all(cell in table for cell in ("69.00 (310 steps)", "70.00 (1,500 steps)"))
    assert [float(row["steps"]) for row in sheet("runs/report/results.csv")] == [310, 310, 1500]
    assert "| 310 | 1,500 |" in Path("runs/report/differences.md").read_text()


def test_a_total_that_leaves_out_its_source_is_not_shown():
    for seed, inherited in enumerate([None, 5]):
        changes = method("set", 0.9)
        invent(f"runs/{seed}", seed, changes, sparsity=0.9, inherited_training_flops=inherited)
    invent_seeds("static", {}, [50], total_training_flops=7)
    written()
    assert [row["total_training_flops"] for row in sheet("runs/report/results.csv")] == ["", "7.0"]
    assert sheet("runs/report/seeds.csv")[0]["total_training_flops"] == ""
    assert "did not record" in Path("runs/report/results.tex").read_text()
    assert len(load_report("runs").figure("flops").axes[0].lines) == 1


def on(data, **others):
    return {"data._target_": f"x.{data}", "inputs.data": data, **others}


def test_datasets_go_across_with_the_models_and_recipes_that_they_bring():
    for data, model, accuracies in (("mnist", "lenet", (90, 95)), ("cifar", "vgg", (70, 60))):
        for name, accuracy in zip(("set", "static"), accuracies, strict=True):
            changes = {"model._target_": f"x.{model}", "optim.lr": len(model)}
            invent_seeds(name, on(data) | changes, [accuracy])
    assert written("--columns", "data", "--name", "mnist", "MNIST").splitlines()[::2] == [
        "| Method (90% sparse) | cifar, vgg | MNIST, lenet |",
        "| SET | **70.00** | 90.00 |",
    ]
    assert [axes.get_title().split(", ")[-1] for axes in load_report("runs").figure().axes] == [
        "cifar",
        "mnist",
    ]


def test_a_switch_goes_across_and_each_sparsity_is_ranked_for_itself():
    for number, (name, sparsity, switch) in enumerate(
        (n, s, w) for n in ("rigl", "set") for s in (0.9, 0.99) for w in (False, True)
    ):
        invent_seeds(name, {"method.supar": switch}, [50 + number * (-1) ** switch], sparsity)
    invent_seeds("dense", {}, [99], sparsity=0)
    assert written("--columns", "method.supar").splitlines() == [
        "| Method | none | false | true |",
        "| --- | --: | --: | --: |",
        "| Dense | 99.00 |  |  |",
        "| RigL, 90% |  | 50.00 | **49.00** |",
        "| RigL, 99% |  | 52.00 | **47.00** |",
        "| SET, 90% |  | **54.00** | 45.00 |",
        "| SET, 99% |  | **56.00** | 43.00 |",
    ]


def test_patterns_targets_and_methods_go_across(patterned):
    invent_seeds("wanda", method("wanda", 0.75, pattern="1:4"), [20], 0.39, masked_sparsity=0.75)
    assert "| Wanda |  | 20.00 (39% sparse) | **70.00 (26% sparse)** |" in written(
        "--columns", "method.pattern"
    )
    assert written("--columns", "method.sparsity").startswith(
        "| Method | none | 0.5, 2:4 | 0.75, 1"
    )
    assert "| 2:4, 26% |  | 40.00 | **70.00** |" in written("--columns", "method")


def test_a_key_in_which_repeats_differ_makes_no_columns():
    for seed in (0, 1):
        invent(f"runs/{seed}", seed, {"threads": seed + 1})
    with pytest.raises(UsageError, match="still repeats of one experiment"):
        load_report("runs", columns="threads")


def test_a_lotterys_controls_go_across():
    run("+exp=lottery", *QUICK, "lottery.rounds=2", "lottery.rate=0.5", "masks.exclude=[]")
    table = load_report("out", columns="control").frame("by_sparsity")
    assert table["method"].tolist() == ["0%", "50%", "75%"]
    assert table["reinit_count"].fillna(0).tolist() == [0, 1, 1]


def test_a_single_sparsity_gets_a_row_for_each_line_and_no_pile_of_points():
    for name, outcomes in {"set": [70, 80], "static": [60, 62]}.items():
        invent_seeds(name, {}, outcomes)
    invent_seeds("dense", {}, [90], sparsity=0)
    (axes,) = load_report("runs").figure().axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["Dense", "SET", "Static"]
    points = [number for line in axes.lines for number in line.get_xydata()[0]]
    assert points == pytest.approx([90, 0, 75, 1, 61, 2])


def test_mappings_in_labels_are_shown_as_they_were_written():
    for every, layer in ((5, "fc1"), (9, "fc2")):
        changes = {
            "callbacks": [{"_target_": "sparsetrain.callbacks.GradientNorms", "every": every}]
        }
        invent_seeds("static", changes | {"optim.layer_lr": {layer: 0.5}}, [50])
    written()
    table = Path("runs/report/results.csv").read_text().replace('"', "")
    assert "[{_target_: sparsetrain.callbacks.GradientNorms, every: 5}]" in table
    assert "{fc1: 0.5}" in table
