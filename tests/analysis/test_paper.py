"""From a sweep to a paper: selection, differences, the table and the figures."""

import io
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, strategies
from scipy import stats

from sparsetrain import UsageError, analysis, report, sweep
from sparsetrain.analysis import Group, Run, drawing, load_report
from tests.support import QUICK, run
from tests.support.invented_runs import HOSTILE, invent
from tests.support.run_files import sheet

#: By method, sparsity and learning rate: each seed's validation and test accuracy, in percent.
SEARCH = {
    ("static", 0.9, 0.1): ([80, 82, 84], [80, 90, 70]),
    ("static", 0.9, 0.2): ([90, 70, 80], [95, 95, 95]),  # The best on test, and on one seed.
    ("rigl", 0.9, 0.1): ([70, 70, 70], [60, 60, 60]),
    ("rigl", 0.9, 0.2): ([85, 85, 85], [81, 92, 73]),
    ("static", 0.98, 0.1): ([50, 50, 50], [50, 50, 50]),
    ("static", 0.98, 0.2): ([60, 60, 60], [61, 62, 63]),
    ("rigl", 0.98, 0.1): ([65, 65, 65], [51, 52, 53]),
    ("rigl", 0.98, 0.2): ([65, 65, 65], [99, 99, 99]),  # A tie, which the first one wins.
}
SELECT = ["--select", "validation_accuracy", "--over", "optim.lr"]


@pytest.fixture
def searched():
    for (method, sparsity, lr), (validation, test) in SEARCH.items():
        changes = {"method._target_": f"x.{method}", "method.sparsity": sparsity, "optim.lr": lr}
        for seed in range(3):
            invent(
                f"runs/{method}-{sparsity}-{lr}-{seed}",
                seed,
                changes,
                sparsity=sparsity,
                validation_accuracy=validation[seed] / 100,
                validation_loss=-validation[seed] / 100,
                test_accuracy=test[seed] / 100,
                total_training_flops=1e9 * (1 - sparsity) * len(method),
            )


@pytest.mark.slow
def test_the_best_on_validation_is_reported_though_another_is_best_on_test(searched, capsys):
    assert report.main([*SELECT, "runs"]) == 0
    rows = sheet("runs/report/results.csv")
    found = [(r["method"], r["optim.lr"], round(float(r["test_accuracy_mean"]), 6)) for r in rows]
    assert found == [
        ("rigl", "0.2", 0.82),
        ("rigl", "0.1", 0.52),
        ("static", "0.1", 0.8),
        ("static", "0.2", 0.62),
    ]
    assert Path("runs/report/by_sparsity.md").read_text() == (
        "| Method | 90% | 98% |\n| --- | --: | --: |\n"
        "| RigL | **82.00 ± 9.54** | 52.00 ± 1.00 |\n"
        "| Static | 80.00 ± 10.00 | **62.00 ± 1.00** |\n"
    )
    assert r"\textbf{\boldmath 82.00 $\pm$ 9.54}" in Path("runs/report/by_sparsity.tex").read_text()
    assert "<b>82.00 ± 9.54</b>" in Path("runs/report.html").read_text()
    candidates = sheet("runs/report/candidates.csv")
    assert [row["selected"] for row in candidates].count("yes") == 4 == len(candidates) / 2
    assert not [key for key in candidates[0] if key.startswith("test_")]
    printed = capsys.readouterr()
    assert "chosen optim.lr" in printed.out
    assert "test split" not in printed.err

    assert report.main(["runs"]) == 0
    assert not Path("runs/report/candidates.csv").exists()


def test_a_loss_selects_its_lowest_and_a_test_measure_is_refused(searched):
    by_loss, by_default = (
        load_report("runs", select=s, over="optim.lr") for s in ("validation_loss", None)
    )
    assert [g.chosen for g in by_loss.groups] == [g.chosen for g in by_default.groups]
    for key in ("test_accuracy", "early_stop_test_accuracy"):
        with pytest.raises(UsageError, match=f"select on {key.replace('test', 'validation')}"):
            load_report("runs", select=key, over="optim.lr")


@pytest.mark.slow
@pytest.mark.parametrize(("third", "edges"), [(None, 0), (0.1, 1), (0.9, 2)])
def test_a_winner_at_the_edge_of_the_range_is_pointed_out(third, edges, searched):
    """At 90%, the lowest rate wins for static and the middle one for RigL, unless a third does."""
    for method, seed in product(("static", "rigl"), range(3 if third else 0)):
        changes = {"method._target_": f"x.{method}", "method.sparsity": 0.9, "optim.lr": 0.4}
        invent(f"runs/{method}-{seed}", seed, changes, sparsity=0.9, validation_accuracy=third)
    caption = load_report("runs", over="optim.lr").results.caption
    said = re.search(r"In (\d) of 4, that optim.lr is the lowest or highest", caption)
    assert (int(said[1]) if said else 0) == edges


def test_the_method_and_its_learning_rate_can_be_chosen_together(searched):
    groups = load_report("runs", over=["method", "optim.lr"]).groups
    assert [(g.chosen, g.candidates) for g in groups] == [
        ({"method": "rigl", "optim.lr": 0.2}, 4),
        ({"method": "rigl", "optim.lr": 0.1}, 4),
    ]


@pytest.mark.slow
def test_differences_by_hand(searched):
    """At 90% they are 1, 2 and 3 points, and Student's quantile for two degrees is 4.3027."""
    assert report.main(["runs", *SELECT, "--baseline", "static"]) == 0
    first, second = (
        [float(row[key]) for key in ("sparsity", "difference", "low", "high", "paired_seeds")]
        for row in sheet("runs/report/differences.csv")
    )
    margin = 4.3027 * 0.01 / 3**0.5
    assert first == pytest.approx([0.9, 0.02, 0.02 - margin, 0.02 + margin, 3], abs=1e-6)
    assert second == pytest.approx([0.98, -0.1, -0.1, -0.1, 3])


@pytest.mark.slow
def test_each_result_meets_the_baseline_with_its_own_settings_and_seeds(searched):
    invent("runs/dense", 1, {"optim.lr": 0.1}, test_accuracy=0.95)
    rows = load_report("runs", baseline="method=static", where="method!=dense").frame("differences")
    assert rows["difference"].tolist() == pytest.approx([-0.2, 0.02, -0.13, 0.37])
    with pytest.warns(
        UserWarning, match="4 of 8 results, such as .*optim.lr=0.2.* have no baseline"
    ):
        rows = load_report("runs", baseline="dense").frame("differences")
    assert rows["difference"].tolist() == pytest.approx([-0.35, -0.43, -0.05, -0.45])
    assert "low" not in rows
    with pytest.warns(UserWarning, match="such as dense.* differs in its sparsity"):
        assert len(load_report("runs", baseline="static").frame("differences")) == 4


@given(
    strategies.lists(strategies.tuples(*[strategies.integers(0, 100)] * 2), min_size=2, max_size=8)
)
def test_an_interval_is_that_of_scipys_paired_test(pairs):
    def group(values, order):
        runs = [Run(Path(), {"seed": n}, {"train": {"x": each}}) for n, each in enumerate(values)]
        return Group({}, "train", runs[::order])

    ours, theirs = zip(*pairs, strict=True)
    found = analysis.paired_difference(group((*ours, 7), 1), group(theirs, -1), "x", 0.9)
    if len({a - b for a, b in pairs}) == 1:
        assert found.low == found.high == ours[0] - theirs[0]
    else:
        expected = stats.ttest_rel(ours, theirs).confidence_interval(0.9)
        assert (found.low, found.high) == pytest.approx(tuple(expected))


@pytest.mark.slow
def test_a_lotterys_rounds_meet_their_own_controls_or_round_0():
    run("+exp=lottery", *QUICK, "lottery.rounds=2", "data.validation=0.2")
    with pytest.warns(UserWarning, match="round_00"):
        rows = load_report("out", baseline="control=reinit").frame("differences")
    assert rows["baseline"].tolist() == [f"magnitude, round_0{n}_reinit" for n in (1, 2)]
    rows = load_report("out", baseline="stage=round_00", where="control=null").frame("differences")
    assert rows["stage"].tolist() == ["round_01", "round_02"]
    assert load_report("out").frame("by_sparsity")["method"].tolist() == ["ticket", "reinitialised"]
    assert [g.candidates for g in load_report("out", over="stage").groups] == [3, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--select validation_acuracy --over optim.lr", "Did you mean 'validation_accuracy'"),
        ("--select validation_accuracy", "needs --over"),
        ("--over lr", "Choose from: optim.lr"),
        ("--over seed", "never selected"),
        ("--over train.epochs", "told apart by method, optim.lr, method.sparsity"),
        ("--where method=rgl", "Choose from: rigl, static"),
        ("--where methd=rigl", "Did you mean 'method'"),
        ("--where rigl", "is no filter"),
        ("--where optim.lr<much", "no number"),
        ("--where optim.lr>5", "Nothing matches optim.lr>5"),
        ("--where sparsity=0.5", "Choose from: 0.9, 0.98"),
        ("--baseline set", "Choose from: rigl, static"),
        ("--baseline optim.lr<1", "matches every result"),
        ("--baseline static --confidence 95", "between 0 and 1"),
        ("--confidence 0.9", "does nothing without --baseline"),
        ("--select test_accuracy --over optim.lr", "would tune on the test split"),
        ("--select early_stop_validation_loss --over optim.lr", "train.validate_every=100it"),
        ("--columns lr", "Choose from: optim.lr"),
        ("--columns seed", "Seeds are averaged"),
        ("--columns optim.lr --over optim.lr", "leaves none for --columns"),
        ("--name rgl R", "Did you mean 'rigl'"),
        ("--order gmp", "No line is called 'gmp'"),
        ("--name rigl Static", "would both be called"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(line, message, searched, capsys):
    assert report.main(["runs", *line.split()]) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs/report").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--over optim.lr", "needs a validation split"),
        ("data.validation=0.2 --over optim.rate", "Did you mean 'optim.lr'"),
        ("--measure test_acuracy", "Did you mean 'test_accuracy'"),
        ("--baseline method=set", "No run has method=set"),
        ("--columns optim.rate", "Did you mean 'optim.lr'"),
        ("--measure early_stop_test_accuracy", "needs train.validate_every"),
        ("--name rgl R", "No line is called 'rgl'"),
    ],
)
def test_a_sweep_refuses_a_wrong_option_before_training(line, message, capsys):
    assert sweep.main([*QUICK, "method=rigl", "optim.lr=0.1,0.2", *line.split()]) == 1
    assert message in capsys.readouterr().err
    assert not Path("results").exists()


@pytest.mark.slow
def test_a_sweep_shows_validation_and_takes_the_options(capsys):
    line = [*QUICK, "data.validation=0.2", "optim.lr=0,0.1", "launcher=basic", "out=runs"]
    assert sweep.main(line) == 0
    assert "validation accuracy (%)" in capsys.readouterr().out
    assert sweep.main(["--over", "optim.lr", *line, "--name", "dense", "Ours"]) == 0
    assert [row["optim.lr"] for row in sheet("runs/report/results.csv")] == ["0.1"]
    assert sheet("runs/report/by_sparsity.csv")[0]["method"] == "Ours"
    assert sweep.main([*line, "--columns", "optim.lr"]) == 0
    assert Path("runs/report/by_sparsity.md").read_text().startswith("| Method | 0 | 0.1 |")


@pytest.mark.slow
def test_figures_are_filtered_renamed_ordered_and_labelled(searched):
    names = {"rigl": HOSTILE, "optim.lr=0.1": ""}
    made = load_report("runs", names=names, order="static", where=["optim.lr<0.3", "sparsity>0.5"])
    legend = [" ".join(text.get_text().split()) for text in made.figure().legends[0].get_texts()]
    assert legend == ["Static", "Static, optim.lr=0.2", HOSTILE, f"{HOSTILE}, optim.lr=0.2"]
    flops = load_report("runs", over="optim.lr").figure("flops")
    assert [text.get_text() for text in flops.axes[0].texts] == ["90%", "98%"] * 2
    with pytest.raises(UsageError, match="Choose from: sparsity, flops"):
        made.figure("curve")


def test_twelve_lines_differ_in_colour_and_marker_and_keep_their_looks():
    for number in range(12):
        changes = {"method._target_": "x.rigl", "method.sparsity": 0.5, "optim.lr": number}
        invent(f"runs/{number}", 0, changes, sparsity=0.5, total_training_flops=number + 1.0)
    made = load_report("runs")
    first, second = (
        [(line.get_color(), line.get_marker()) for line in made.figure(name).axes[0].lines]
        for name in ("sparsity", "flops")
    )
    assert first == second
    assert len(dict(first)) == len({marker for _, marker in first}) == 12
    assert (
        len({str(drawing.line_style(n)) for n in range(drawing.MOST_LINES)}) == drawing.MOST_LINES
    )


@pytest.mark.slow
@pytest.mark.figures
def test_a_figure_that_the_user_saves_has_no_type_3_font(searched):
    load_report("runs", names={"rigl": "$a"}).figure().savefig(file := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in file.getvalue()
    assert b"/Type3" not in file.getvalue()


def test_close_sparsities_get_columns_of_their_own():
    for sparsity in (0.999, 0.9995, 0.9999):
        changes = {"method._target_": "x.set", "method.sparsity": sparsity}
        invent(f"runs/{sparsity}", 0, changes, sparsity=sparsity)
    assert report.main(["runs"]) == 0
    assert "| Method | 99.9% | 99.95% | 99.99% |" in Path("runs/report/by_sparsity.md").read_text()


def test_the_page_opens_with_a_summary_and_the_figure_and_lists_settings(searched):
    assert report.main(["runs", *SELECT]) == 0
    page = Path("runs/report.html").read_text()
    assert "At 90% sparsity: test accuracy 82.00 ± 9.54% (RigL, the best of 2)." in page
    titles = re.findall("<h2>(.*)</h2>", page)
    assert titles[:3] == [
        "Test accuracy against sparsity",
        "Test accuracy (%) by sparsity",
        "Results",
    ]
    assert "<td>rigl, optim.lr=0.1, method.sparsity=0.9, seed=2</td>" in page


def test_a_frame_has_the_numbers_and_names_its_extra(searched, monkeypatch):
    made = load_report("runs", where="method=rigl")
    assert made.frame()["test_accuracy_mean"].tolist() == pytest.approx([0.6, 0.52, 0.82, 0.99])
    assert len(made.frame("seeds")) == 12
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match=r"\[pandas\]"):
        made.frame()


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX"
)
def test_the_latex_compiles_and_keeps_the_users_text(searched):
    name = HOSTILE + " a--b"
    assert report.main(["runs", *SELECT, "--baseline", "static", "--name", "rigl", name]) == 0
    tables = "\n\n".join(rf"\input{{{path}}}" for path in Path("runs/report").glob("*.tex"))
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\tiny "
        + tables
        + r"\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    assert "=1+1 <img src=x onerror=alert(1)>" in text
    assert "a--b" in text
