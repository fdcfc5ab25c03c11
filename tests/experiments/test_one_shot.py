import signal
from pathlib import Path

import pytest
import torch
import transformers
from matplotlib.figure import Figure

import sparsetrain as st
from sparsetrain import analysis, export, report
from sparsetrain.analysis.runs_report import RunsReport
from sparsetrain.records.recorder import Recorder
from sparsetrain.run import main
from tests.support import TOY, refusal, run, toy_data
from tests.support.comparisons import assert_same_tensors
from tests.support.hub_folders import saved_gpt2
from tests.support.own_problem import LANGUAGE
from tests.support.run_files import assert_same_run, sheet, stages, tensors
from tests.support.trainers import MLP

pytestmark = pytest.mark.filterwarnings("ignore:.*rows to fit them on")
FROM_DENSE = ("start.run=dense", "train.epochs=0")


def test_the_runner_calibrates_on_the_first_training_examples_and_records_that():
    model = analysis.load_runs(run(*MLP, out="dense"))[0].model()
    protocol = ("train.calibration_examples=64", "train.calibration_order=first")
    result = stages(run(*MLP, *FROM_DENSE, "method=sparsegpt", *protocol))["train"]
    batches = [inputs for inputs, _ in toy_data().train.batches(torch.arange(64).split(32))]
    with pytest.warns(UserWarning, match="only 64 rows"):
        st.sparsify(model, None, st.methods.sparsegpt(0.5), calibration=batches)
    assert_same_tensors(tensors("out"), dict(st.bake(model).state_dict()))
    assert result["calibration"] == {
        "data": "toy",
        "split": "training",
        "examples": 64,
        "order": "first",
        "input_shape": [4, 8, 8],
    }
    assert "the first 64 training examples of toy" in Path("out/report.html").read_text()


@pytest.mark.slow
def test_distillation_can_follow_under_the_masks():
    run(*LANGUAGE, out="dense")
    once = run(
        *LANGUAGE,
        *FROM_DENSE,
        "method=wanda",
        "method.budget=owl",
        "method.sparsity=0.8",
        out="once",
    )
    run(
        *LANGUAGE,
        "start.run=dense",
        "distill.teacher=dense",
        "method=wanda",
        "method.budget=owl",
        "method.sparsity=0.8",
    )
    assert_same_tensors(tensors("out", kind="masks"), tensors(once, kind="masks"))
    assert stages("out")["train"]["test_perplexity"] < stages(once)["train"]["test_perplexity"]


@pytest.mark.slow
def test_a_pruned_model_of_transformers_becomes_a_folder_for_from_pretrained(capsys):
    saved_gpt2()
    Path("a.txt").write_text("very good film , not so bad plot so " * 30)
    text = ("data=text", "data.test=a.txt", "data.length=8", "model=hf", "model.name=gpt2")
    assert "never looks at the test split" in refusal(
        capsys, *text, "method=wanda", "train.epochs=0"
    )
    Path("b.txt").write_text("not very bad , good plot film " * 30)
    run(*text, "data.train=b.txt", "method=sparsegpt", "train.epochs=0")
    for _ in "ab":  # It may replace what it wrote itself.
        assert export.main(["out", "--format", "hf", "--out", "pruned"]) == 0
    loaded = transformers.AutoModelForCausalLM.from_pretrained("pruned")
    assert_same_tensors(dict(loaded.state_dict()), tensors("out"))
    assert transformers.AutoTokenizer.from_pretrained("pruned")("bad film")["input_ids"] == [3, 4]
    assert export.main(["out", "--format", "hf", "--out", "gpt2"]) == 1
    assert "Nothing was written" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["magnitude", "sparsegpt"])
def test_a_curve_has_what_separate_runs_give_and_saves_one_copy_of_the_weights(method, capsys):
    run(*MLP, out="dense")
    run("+exp=curve", *MLP, *FROM_DENSE, f"method={method}", "scan.sparsities=[0.9,0.5]")
    shown, points = capsys.readouterr().out, stages("out")["dense"]["scan"]
    for point in points:
        sparsity = f"method.sparsity={point['target']}"
        alone = stages(run(*MLP, *FROM_DENSE, f"method={method}", sparsity, out=sparsity[-3:]))[
            "train"
        ]
        assert (point["sparsity"], point["inference_flops"]) == (
            alone["sparsity"],
            alone["inference_flops"],
        )
        assert point["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-5)
        assert f"{point['test_accuracy']:.2%}" in shown
    assert len(list(Path("out").rglob("weights*"))) == 1
    RunsReport(analysis.load_runs("out"), "").curve.draw(figure := Figure(layout="constrained"))
    assert list(figure.axes[0].lines[0].get_xdata()) == [0, 50, 90]


@pytest.mark.slow
def test_a_sensitivity_scan_prunes_one_layer_at_a_time_and_survives_a_signal(monkeypatch):
    scan = ("+exp=sensitivity", *MLP, "scan.sparsities=[0.9]", "masks.exclude=[first]")
    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "show_point", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert main([*scan, "wandb.mode=disabled", "out=out"]) == 128 + signal.SIGTERM
    assert_same_run(run(*scan), run(*scan, out="dense"))
    points = stages("out")["dense"]["scan"]
    assert [point["layer"] for point in points] == ["fc2.weight", "fc3.weight"]
    alone = run(*MLP, *FROM_DENSE, "method=magnitude", "masks.include=fc3", out="alone")
    assert points[1]["test_loss"] == pytest.approx(stages(alone)["train"]["test_loss"], rel=1e-5)
    assert report.main(["out"]) == 0
    assert [row["layer"] for row in sheet("out/report/scan.csv")] == ["fc2.weight", "fc3.weight"]


def test_a_lottery_scores_supermasks_by_its_rewind_weights():
    run(
        "+exp=lottery",
        *MLP,
        "lottery.rounds=1",
        "lottery.controls=[]",
        "method.score=same_sign",
        "optim.lr=0.3",
        "lottery.rate=0.5",
    )
    initial, final = (
        tensors("out", "round_00", kind)["fc1.weight"] for kind in ("rewind", "weights")
    )
    flipped = initial.sign() != final.sign()
    assert flipped.any()
    assert not tensors("out", "round_01", "masks")["fc1.weight"][flipped].any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("+exp=curve", "train.epochs=0"), "needs a trained network"),
        (("+exp=curve", "method.budget=flops", "masks.exclude=[first]"), "Exclude fewer layers"),
        (("+exp=curve", "method=gmp"), "prunes in one shot"),
        (("+exp=curve", "scan.sparsities=[50]"), "write 0.5"),
        (("+exp=lottery", "method=gmp"), "from a one-shot method"),
        (("+exp=lottery", "method=sparsegpt"), "rewinding would discard its weight updates"),
        (
            ("+exp=lottery", "method=sparsegpt", "method.pattern=2:4", "lottery.retrain=lr_rewind"),
            "no rounds",
        ),
        (("+exp=curve", "method.pattern=1:4"), "has only one sparsity"),
        (("method=slimming", "masks.exclude=[last]"), "no norm with a scale"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message, capsys):
    assert message in refusal(capsys, *TOY, *overrides, "out=out")
    assert not Path("out").exists()
