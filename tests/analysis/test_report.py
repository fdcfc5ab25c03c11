import csv
import json
import shutil
from pathlib import Path

import pytest
import safetensors
import torch
from hypothesis import given, strategies
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import sync_playwright
from rich.console import Console

from sparsetrain import UsageError, analysis, report
from sparsetrain.analysis import profiles
from sparsetrain.cli import table_formats
from sparsetrain.cli.table_formats import Column, Table
from tests.support import QUICK, TOY, run
from tests.support.invented_runs import CONFIG, HOSTILE, SAMPLE, invent, method
from tests.support.run_files import sheet


def test_mean_spread_and_count_by_hand_in_every_format(capsys):
    for seed, accuracy in enumerate([0.8, 0.85, 0.9]):
        invent(f"runs/a{seed}", seed, {"train.eval_every": seed + 1}, test_accuracy=accuracy)
    invent("runs/deep/b", 0, {"optim.lr": 0.5}, test_accuracy=0.7)
    assert report.main(["runs", "runs/a0", "--out", "paper"]) == 0
    three, one = sheet("paper/report/results.csv")
    assert float(three["test_accuracy_mean"]) == pytest.approx(0.85)
    assert float(three["test_accuracy_std"]) == pytest.approx(0.05)
    assert (three["seeds"], one["seeds"], one["test_accuracy_std"]) == ("3", "1", "")
    assert one["optim.lr"] == "0.5"
    assert "85.00 ± 5.00" in capsys.readouterr().out
    assert "| 85.00 ± 5.00 | 3 |" in Path("paper/report/results.md").read_text()
    assert r"& 85.00 $\pm$ 5.00 & 3 &" in Path("paper/report/results.tex").read_text()
    assert [row["seed"] for row in sheet("paper/report/seeds.csv")] == ["0", "1", "2", "0"]


@pytest.mark.parametrize(
    "key",
    [
        *("optim.weight_decay", "train.data_seed", "train.validate_every", "masks.exclude"),
        *("train.backend", "inputs.data", "inputs.weights", "model._target_", "method.new"),
    ],
)
def test_runs_that_differ_in_more_than_the_seed_are_kept_apart_and_named_apart(key):
    invent("runs/a", 0)
    invent("runs/b", 1, {key: "other." + str(CONFIG["model"]["_target_"])})
    first, second = analysis.group_runs(analysis.load_runs("runs"))
    assert len(first.runs) == len(second.runs) == 1
    assert first.settings != second.settings
    assert key in first.settings | second.settings


def test_a_copy_of_a_run_does_not_count_as_another_seed():
    invent("runs/a")
    invent("runs/b")
    with pytest.warns(UserWarning, match="runs/b is left out"):
        (group,) = analysis.group_runs(analysis.load_runs("runs"))
    assert group.stat("test_accuracy").count == 1


def test_accuracy_by_class_against_dense_by_hand():
    invent("runs/dense", test_class_accuracy=[0.9, 0.8, None, 0.5])
    sparse = {"method._target_": "x.static", "method.sparsity": 0.5}
    for seed, second in enumerate([0.5, 0.7]):
        accuracies = [0.9, second, None, 0.6]
        invent(f"runs/s{seed}", seed, sparse, sparsity=0.5, test_class_accuracy=accuracies)
    dense, static = analysis.group_runs(analysis.load_runs("runs"))
    assert analysis.class_accuracy_change(static, dense) == pytest.approx({0: 0, 1: -0.2, 3: 0.1})
    assert report.main(["runs"]) == 0
    assert sheet("runs/report/classes.csv")[0]["worst_classes"] == "1 (-20.0), 0 (+0.0), 3 (+10.0)"


def test_an_unfinished_run_of_format_1_is_reported_and_left_as_it_is(capsys):
    shutil.copytree(SAMPLE, "old")
    with Path("old/metrics.jsonl").open("a") as log:
        log.write('{"stage": "round_01", "st')  # As while the run writes a row.
    before = Path("old/metrics.jsonl").read_bytes()
    assert report.main(["old"]) == 0
    assert "1 of 1 runs are not finished" in capsys.readouterr().out
    seeds = {row["stage"]: row["seeds"] for row in sheet("old/report/results.csv")}
    assert seeds == {"round_00": "1", "round_01": "0"}
    assert Path("old/metrics.jsonl").read_bytes() == before
    shutil.rmtree("old/stages/round_00")
    assert report.main(["old"]) == 0
    assert "stopped, last logged" in Path("old/report.html").read_text()
    assert [row["seeds"] for row in sheet("old/report/results.csv")] == ["0"]


def test_bad_input_is_explained(capsys):
    Path("empty").mkdir()
    invent("runs/a")
    for line, message in {
        "nowhere": "nowhere does not exist",
        "empty": "no run folder at or below empty",
        "runs --measure validation_accuracy": "has recorded validation_accuracy",
    }.items():
        assert report.main(line.split()) == 1
        assert message in capsys.readouterr().err
    Path("runs/a/stages/train/result.json").write_text("{")
    with pytest.raises(UsageError, match=r"result\.json is damaged"):
        analysis.load_runs("runs")


def test_users_text_stays_text_in_latex_and_markdown():
    table = Table("", [Column("a", "a_b")], [{"a": "[1] \\x {50%} & $y^2$ ~ #\n<b>|"}])
    assert table_formats.as_latex(table).splitlines()[2::2][:2] == [
        r"a\_b \\",
        r"{[}1] \textbackslash{}x \{50\%\} \& \$y\textasciicircum{}2\$ \textasciitilde{} \# "
        r"\textless{}b\textgreater{}\textbar{} \\",
    ]
    last = table_formats.as_markdown(table).splitlines()[-1]
    assert last == r"| \[1\] \\x {50%} \& \$y^2\$ \~ # \<b\>\| |"


@given(strategies.integers(10, 120))
def test_a_narrow_terminal_cuts_no_word_or_number(width):
    columns = [Column("a", "claim"), Column("b", "test accuracy (%)", ".2%")]
    row = {"a": "a rather long_unbroken_name [bold]", "b": analysis.Stat(0.5, 0.01, 2)}
    console = Console(force_terminal=True, width=width, color_system=None, soft_wrap=True)
    with console.capture() as captured:
        table_formats.print_table(Table("", columns, [row]), console)
    text = captured.get()
    assert all(part in text for part in ("50.00 ± 1.00", "accuracy", *row["a"].split()))
    assert max(map(len, text.splitlines())) <= max(width, 35)


@given(strategies.text('=+-@ \t\r\n",a1é', min_size=1))
def test_any_text_is_one_csv_cell_and_no_formula(text):
    table = Table("", [Column("a", "a"), Column("b", "b", "d")], [{"a": text, "b": -1}])
    _, (cell, number) = csv.reader(table_formats.as_csv(table).splitlines())
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert cell.removeprefix("'").split() == text.split()
    assert number == "-1"


@pytest.fixture
def compared():
    for seed in (0, 1):
        for name in ("dense", "static", "rigl"):
            run(*TOY, f"method={name}", f"seed={seed}", out=f"runs/{name}{seed}")
    run("+exp=lottery", *TOY, "lottery.rounds=2", "lottery.rate=0.5", out="runs/lottery")


@pytest.mark.slow
def test_a_report_compares_masks_and_reads_no_weights(compared, monkeypatch):
    opened, safe_open = [], safetensors.safe_open
    monkeypatch.setattr(
        safetensors,
        "safe_open",
        lambda path, kind: opened.append(path.name) or safe_open(path, kind),
    )
    assert report.main(["runs"]) == 0
    assert set(opened) == {"masks.safetensors"}
    overlaps = {row["between"]: row for row in sheet("runs/report/overlap.csv")}
    for key in ("observed", "chance"):  # Any half of the earlier round would overlap as much.
        assert float(overlaps["rounds"][key]) == pytest.approx(0.5, abs=1e-3)
    seeds, methods = overlaps["seeds"], overlaps["methods"]
    assert float(seeds["observed"]) == pytest.approx(float(seeds["chance"]), abs=0.01)
    # RigL began with static's mask, so all that they share is what RigL has left of its own start.
    assert float(methods["observed"]) == pytest.approx(float(methods["chance"]))
    assert float(methods["observed"]) > 5 * float(seeds["observed"])


@pytest.mark.slow
def test_chance_for_two_methods_is_that_of_shuffling_them_within_their_common_start():
    for name in ("static", "set", "rigl"):
        run(*QUICK, f"method={name}", "model.width=0.3", out=name)
    start, first, second = (
        analysis.load_runs(name)[0].masks() for name in ("static", "set", "rigl")
    )
    generator, both, either = torch.Generator().manual_seed(0), 0, 0

    def shuffled(mask, began):
        mask = mask.clone()
        for side in (began, ~began):
            mask[side] = mask[side][torch.randperm(int(side.sum()), generator=generator)]
        return mask

    for name in [name for name in start if not start[name].all()] * 20:
        moved = shuffled(first[name], start[name])
        both, either = (
            both + int((moved & second[name]).sum()),
            either + int((moved | second[name]).sum()),
        )
    assert analysis.mask_overlap(first, second, start).chance == pytest.approx(both / either, 0.02)
    (row,) = analysis.load_report("set", "rigl").frame("overlap").itertuples()
    assert row.chance == pytest.approx(both / either, 0.02)
    assert row.chance > 2 * analysis.mask_overlap(first, second).chance


def test_masks_with_another_lineage_are_not_overlapped_and_given_ones_have_no_chance():
    for name, data in {"static": "a", "rigl": "b"}.items():
        invent(f"apart/{name}", 0, method(name, 0.5) | {"inputs.data": data}, sparsity=0.5)
    with pytest.raises(UsageError, match="no table 'overlap'"):
        analysis.load_report("apart").frame("overlap")
    for seed in (0, 1):
        invent(f"given/{seed}", seed, {"inputs.masks": "abc"}, sparsity=0.5)
    assert "chance" not in analysis.load_report("given").frame("overlap")


@pytest.mark.slow
def test_a_one_shot_report_claims_no_training_and_draws_no_empty_curves():
    run(*QUICK, out="dense")
    for name in ("magnitude", "wanda"):
        scored = ("train.steps=0", "start.run=dense", f"method={name}", "method.sparsity=0.5")
        run(*QUICK, *scored, out=f"runs/{name}")
    assert report.main(["runs"]) == 0
    page = Path("runs/report.html").read_text()
    assert "Scored without training: lenet_300_100" in page
    assert "Trained" not in page
    assert sorted(path.stem for path in Path("runs/report").glob("*.png")) == ["layers", "sparsity"]
    rows = analysis.load_report("dense", "runs", baseline="dense").frame("differences")
    dense, magnitude, wanda = (
        analysis.load_runs(path)[0].result()["test_accuracy"]
        for path in ("dense", "runs/magnitude", "runs/wanda")
    )
    assert rows["difference"].tolist() == pytest.approx([magnitude - dense, wanda - dense])


@pytest.mark.slow
@pytest.mark.figures
@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on PATH")
def test_the_page_and_its_figures_in_chromium():
    for name, line in {"a": "method=dense", "b": "method=rigl", "c": "method=rigl seed=1"}.items():
        run(*TOY, *line.split(), out=f"<i>runs/{name}")
    invent("<i>runs/<script>alert(1)<", 0, {"method.note": HOSTILE})
    invent("<i>runs/plain", 0, {"method.note": "plain"})
    assert report.main(["<i>runs"]) == 0
    for name in ("sparsity", "flops", "training", "layers"):
        assert Path(f"<i>runs/report/{name}.pdf").read_bytes().startswith(b"%PDF")
        assert len(Image.open(f"<i>runs/report/{name}.png").getcolors(1 << 24)) > 100
    assert "'" + HOSTILE in [row["method.note"] for row in sheet("<i>runs/report/results.csv")]

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        for source, figures in (("<i>runs/b", 2), ("<i>runs", 4)):
            alone = Path(shutil.copy(Path(source, "report.html"), "alone.html")).absolute()
            page, events = browser.new_page(viewport={"width": 420, "height": 800}), []
            for event in ("request", "console", "pageerror", "dialog"):
                page.on(event, lambda happened, events=events: events.append(happened))
            page.goto(alone.as_uri())
            assert [event.url for event in events] == [alone.as_uri()]
            widths = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)")
            assert [width > 500 for width in widths] == [True] * figures
            assert page.evaluate("document.documentElement.scrollWidth") <= 420
        assert page.inner_text("h1") == "<i>runs"
        assert {HOSTILE, "<script>alert(1)<"} <= set(page.locator("td").all_inner_texts())
        titles = {"Results", "Structure", "Mask overlap", "Accuracy by class", "Runs"}
        assert titles <= set(page.locator("h2").all_inner_texts())


def test_a_sparsity_has_one_colour_in_every_panel_and_figure():
    row = json.loads((SAMPLE / "metrics.jsonl").read_text()) | {"stage": "train"}
    for name, percents in {"static": range(10, 70, 10), "rigl": range(50, 95, 8)}.items():
        for percent in percents:
            changes = method(name, percent / 100)
            invent(f"runs/{name}{percent}", 0, changes, sparsity=percent / 100)
            Path(f"runs/{name}{percent}/metrics.jsonl").write_text(json.dumps(row) + "\n")
    runs = analysis.load_runs("runs")
    groups, drawn = analysis.group_runs(runs), []
    for plot in (profiles.training_curves(groups, runs), profiles.layer_densities(groups)):
        plot.draw(figure := Figure(layout="constrained"))
        drawn += [(line.get_label(), line.get_color()) for a in figure.axes for line in a.lines]
    assert [name for name, _ in drawn].count("50% sparse") == 4
    assert len(set(drawn)) == len(dict(drawn)) == len({colour for _, colour in drawn}) == 11
