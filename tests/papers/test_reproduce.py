import json
import re
import shutil
import statistics
from pathlib import Path

import pytest

from sparsetrain import reproduce
from sparsetrain.analysis import load_runs
from sparsetrain.base import files
from sparsetrain.config.composing import compose_config, composer
from sparsetrain.deploy import measured_formats
from sparsetrain.job.binding import bind_job
from sparsetrain.papers import claims, record_files
from sparsetrain.papers.claims import Claim
from sparsetrain.papers.flop_counts import count_flops
from sparsetrain.papers.overrides import describe_job
from sparsetrain.sweeps.grid import make_grid, read_sweep_file
from sparsetrain.sweeps.planning import distinct_jobs
from tests.support import ROOT, TOY_CONVNET, run
from tests.support.run_files import stages

with composer() as shipped:
    PAPERS = {name: claims.load_paper(name, shipped) for name in claims.paper_names(shipped)}

TOY_PAPER = """
params:
  data._target_: tests.support.toy_data
  train.epochs: 1
  method: dense,static
  seed: 0,1
paper:
  title: A toy
  source: its table 1
  cost: none
  test_examples: 101
  tolerance: 0.001
  claims:
    - {text: Reaches 90%, measure: sparsity, of: {method: static}, published: 0.9}
    - {text: Gains, of: {method: static}, minus: {method: dense}, published: 2, finding: No wonder.}
"""
TOY_COMMAND = ["-cd", "mine", "toy", "launcher=basic", "wandb.mode=disabled"]


def claim(**fields):
    usual = {"text": "", "of": {}, "measure": "x", "source": "", "published": 0.5, "tolerance": 0.1}
    return Claim(**usual | fields)


def test_bounds_by_hand():
    held = {
        bound: [claim(bound=bound).holds(ours) for ours in (0.39, 0.4, 0.6, 0.61)]
        for bound in ("within", "at_least", "at_most")
    }
    assert held == {
        "within": [False, True, True, False],
        "at_least": [False, True, True, True],
        "at_most": [True, True, True, False],
    }


def test_stages_are_paired_by_seed():
    cells = [(0, "a", 2), (0, "b", 3), (0, "c", 9), (1, "b", 8), (1, "a", 4)]
    values = [dict(zip(("seed", "stage", "x"), cell, strict=True)) for cell in cells]
    difference = claims.judge(claim(of={"stage": "b"}, minus={"stage": "a"}), values).ours
    assert (difference.mean, difference.std) == (2.5, statistics.stdev([1, 4]))
    assert claims.judge(claim(of={"stage": "b"}, over={"stage": "a"}), values).ours.mean == 1.75
    assert claims.judge(claim(of={"stage": "c"}, minus={"stage": "a"}), values).ours.count == 1
    assert not claims.judge(claim(of={"stage": "d"}), values).held
    with pytest.raises(ValueError, match="several stages"):
        claims.judge(claim(), values)


def test_the_seeds_that_survived_neither_hold_a_claim_nor_win_a_stage():
    values = [
        {"seed": 0, "stage": "a", "x": 0.5, "v": 1},
        {"seed": 1, "stage": "a", "v": 1},
        {"seed": 0, "stage": "b", "x": 0.5, "v": 9},
    ]
    for stage in "ab":
        verdict = claims.judge(claim(of={"stage": stage}), values)
        assert (verdict.ours.mean, verdict.lacking_seeds, verdict.held) == (0.5, [1], False)
    assert claims.judge(claim(of={"stage": "*"}, best="v"), values).chosen == "a"


@pytest.mark.slow
def test_a_reproduction_is_recorded_and_a_shortened_one_never_counts(capsys):
    files.write_text(Path("mine/sweep/papers/toy.yaml"), TOY_PAPER)
    assert reproduce.main([*TOY_COMMAND, "train.steps=1", "out=short"]) == 0
    output = capsys.readouterr().out
    assert "no reproduction: train.steps=1" in output
    assert not re.search("held|MISSED", output)
    assert "SHORTENED" in Path("short/shortened/README.md").read_text()
    assert reproduce.main(["-cd", "mine"]) == 0
    assert re.search("A toy.*not run in full", capsys.readouterr().out)

    assert reproduce.main(TOY_COMMAND) == 0
    output = capsys.readouterr().out
    assert re.search(r"Reaches 90%.* held.*\n.*Gains.* MISSED(?s:.*)No wonder", output)
    values = json.loads(Path("results/toy/values.json").read_text())["values"]
    measured = [each.stages["train"]["test_accuracy"] for each in load_runs("results/runs/toy")]
    assert [row["test_accuracy"] for row in values] == measured

    shutil.rmtree("results/runs")
    record = Path("results/toy/values.json")
    record.write_text(re.sub(r'"sparsity": 0\.[89]\d*', '"sparsity": 0.5', record.read_text()))
    assert reproduce.main(["-cd", "mine", "toy", "--recorded"]) == 0
    assert "0 of 2 claims held" in capsys.readouterr().out


@pytest.mark.slow
def test_a_paper_can_ask_for_latencies(monkeypatch):
    paper = TOY_PAPER.replace("seed: 0,1", "seed: 0") + "  latency_batch_size: 7\n"
    files.write_text(Path("mine/sweep/papers/toy.yaml"), paper)
    timed = lambda exports, inputs: [len(inputs) / 1000 / (n + 1) for n in range(len(exports))]  # noqa: E731
    monkeypatch.setattr(measured_formats, "latencies", timed)
    assert reproduce.main(TOY_COMMAND) == 0
    count = sum(each.numel() for each in load_runs("results/runs/toy")[0].model().parameters())
    page = Path("results/toy/README.md").read_text()
    assert f"| method=dense seed=0 | {count:,} | 1.000 | 7.0 | 1.00 |" in page
    assert re.search(r"method=static .* 3\.5 \| 0\.50 ", page)
    assert record_files.record_in(Path("results/toy")).latencies[0].seconds == 0.007


@pytest.mark.slow
def test_a_stand_in_for_the_data_never_counts(capsys):
    files.write_text(Path("mine/sweep/papers/toy.yaml"), TOY_PAPER.replace("101", "10000"))
    assert reproduce.main(TOY_COMMAND) == 0
    assert "no reproduction: 101 of 10,000 test examples" in capsys.readouterr().out
    assert not Path("results/toy").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("published: 2", "published: many", "claims.1.published"),
        ("  tolerance: 0.001\n", "", "claims.0.tolerance: Field required"),
        ("measure: sparsity", "measure: sparse", "Did you mean 'sparsity'"),
        ("published: 2", "published: 2, best: test_accuracy", "would tune on the test split"),
        ("minus:", "less:", "claims.1.less"),
        ("minus: {method: dense}", "minus: {method: set}", "'Gains' names no stage"),
        ("of: {method: static}, minus", "of: {}, minus", "several stages"),
    ],
)
def test_a_wrong_claim_is_refused_before_training(old, new, message, capsys):
    files.write_text(Path("mine/sweep/papers/toy.yaml"), TOY_PAPER.replace(old, new))
    assert reproduce.main(TOY_COMMAND) == 1
    assert message in capsys.readouterr().err
    assert not Path("results").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        "dense",
        "static",
        "rigl",
        "set",
        "gmp",
        "gmp method.pattern=channel method.sparsity=0.5",
        "gmp method.pattern=2:4 method.sparsity=0.5",
    ],
)
@pytest.mark.filterwarnings("ignore:These cannot take the pattern")
def test_counted_flops_are_those_of_a_real_run(method):
    overrides = (
        *TOY_CONVNET,
        *f"method={method}".split(),
        "train.steps=12",
        "train.drop_last=true",
    )
    counted = count_flops(bind_job(compose_config(overrides)), (4, 8, 8), 4)
    result = stages(run(*overrides, "train.backend=masked"))["train"]
    for key in ("inference_flops", "training_flops"):
        assert counted[key] == result[key]


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPERS)
def test_a_shipped_paper_composes_and_each_claim_names_a_stage(name):
    with composer() as configs:
        jobs = distinct_jobs(make_grid([f"+sweep=papers/{name}", "seed=0"], configs), configs)
    planned = [
        claims.describe_stage(describe_job(own, 0), stage)
        for own, job in jobs
        for stage in job.settings.stage_names()
    ]
    claims.check_selectors(PAPERS[name], planned)
    assert planned


RECORDED = sorted(path.parent.name for path in ROOT.glob("results/*/values.json"))


@pytest.mark.parametrize("name", RECORDED)
def test_a_committed_page_follows_from_its_values_and_explains_every_miss(name):
    folder, paper = ROOT / "results" / name, PAPERS[name]
    record = record_files.read_record(name, Path("nowhere"))
    assert record.changes == []
    page = (folder / "README.md").read_text(encoding="utf-8")
    if paper.claims:
        assert record_files.as_markdown(record_files.claims_table(record, paper)) in page
    for verdict in record.verdicts(paper):
        assert verdict.ours.count == (1 if paper.untrained or name.startswith("oneshot") else 3)
        assert verdict.held or record_files.markdown_text(verdict.claim.finding) in page


def test_a_shipped_record_is_not_judged_for_other_seeds(capsys):
    text = (ROOT / "conf/sweep/papers/zhou2019.yaml").read_text(encoding="utf-8")
    assert reproduce.main(["zhou2019", "--recorded"]) == 0
    assert "1 of 1 claims held" in capsys.readouterr().out
    files.write_text(Path("mine/sweep/papers/zhou2019.yaml"), text.replace("0,1,2", "0,1,2,3"))
    assert reproduce.main(["-cd", "mine", "zhou2019", "--recorded"]) == 0
    assert "no reproduction: the paper's seeds have changed" in capsys.readouterr().out


def test_a_record_replaces_no_file_of_the_users(capsys):
    files.write_text(Path("mine/sweep/papers/toy.yaml"), TOY_PAPER)
    files.write_text(Path("results/toy/README.md"), "# My notes\n")
    assert reproduce.main(TOY_COMMAND) == 1
    assert "results/toy/README.md" in capsys.readouterr().err
    assert [str(path) for path in Path("results").rglob("*.*")] == ["results/toy/README.md"]


def test_a_claim_chooses_its_stage_on_validation_and_reports_test():
    cells = [("a_1", 0.5, 9), ("a_1", 0.7, 9), ("a_2", 0.6, 1), ("a_2", 0.8, 3), ("b", 1.0, 0)]
    values = [{"seed": n % 2, "stage": s, "v": v, "x": x} for n, (s, v, x) in enumerate(cells)]
    verdict = claims.judge(claim(of={"stage": "a_*"}, best="v"), values)
    assert (verdict.chosen, verdict.ours.mean) == ("a_2", 2)
    assert (
        claims.judge(claim(of={"stage": "a_*"}, best="v", best_is_highest=False), values).ours.mean
        == 9
    )


@pytest.mark.slow
def test_a_claim_on_a_layer_is_recorded_and_judged(capsys):
    about = (
        "{text: Second, of: {method: static}, layer: fc2.weight, measure: sparsity, published: 0.9}"
    )
    text = TOY_PAPER.replace("seed: 0,1", "method.budget: uniform") + f"    - {about}\n"
    files.write_text(Path("mine/sweep/papers/toy.yaml"), text)
    assert reproduce.main(TOY_COMMAND) == 0
    assert re.search(r"Second \(%\) +90.00 +90.00 .* held", capsys.readouterr().out)


def corrected(name):
    with composer() as configs:
        grid = make_grid([f"+sweep=papers/{name}", "seed=0"], configs)
        return [job.config for _, job in distinct_jobs(grid, configs)]


def test_the_gpu_recipes_are_their_authors():
    for config in corrected("evci2020_wrn22"):
        assert not config["optim"]["decay_all"]
        assert (config["masks"]["exclude"] == "first") == (config["method"]["budget"] == "uniform")
    for config in corrected("gale2019"):
        epochs = config["train"]["steps"] * config["train"]["batch_size"] / 1_281_167
        drops = [
            round(float(each[:-1]) / 100 * epochs) for each in config["schedule"]["milestones"]
        ]
        assert (drops, config["method"]["interval"]) == ([30, 60, 80], 2000)
    (config,) = corrected("frankle2020_resnet50")
    assert (config["lottery"]["rewind"], config["optim"]["nesterov"]) == ("10%", True)
    assert config["model"]["options"] == {"zero_init_residual": True}


#: What a paper's sweep may say: its axes, and the exceptions of single cases.
AXES = {"exp", "seed", "model", "method", "method.sparsity", "method.budget", "method.pattern"}
EXCEPTIONS = {
    "evci2020_resnet50": {"masks.exclude"},
    "evci2020_wrn22": {"masks.exclude"},
    "gale2019": {"method.end"},
    "lee2019_batches": {"train.score_examples"},
}


@pytest.mark.parametrize("name", [n for n in PAPERS if not re.match("cifar10|oneshot|.*_flops", n)])
def test_a_papers_recipe_is_in_its_experiment_and_not_in_its_sweep(name):
    with composer() as configs:
        content = read_sweep_file(f"papers/{name}", configs)
    mappings = (content["params"], *content.get("cases", ()))
    assert all(own["+exp"].startswith("papers/") for own in mappings if "+exp" in own)
    keys = {key.lstrip("+") for mapping in mappings for key in mapping}
    assert keys - AXES == EXCEPTIONS.get(name, set())


@pytest.mark.slow
def test_an_experiment_alone_brings_the_settings_of_its_method_or_model():
    def composed(name, *overrides):
        return compose_config([f"+exp=papers/{name}", *overrides])

    resnet50 = composed("frankle2020_resnet50")
    assert (resnet50["lottery"]["rewind"], resnet50["optim"]["decay_all"]) == ("10%", False)
    assert not composed("evci2020_wrn22", "method=rigl")["optim"]["decay_all"]
    assert composed("evci2020_resnet50", "method=set")["method"]["end"] == "78.125%"
    assert "end" not in composed("evci2020_resnet50", "method=static")["method"]
    assert composed("kusupati2020_resnet50")["optim"]["weight_decay"] == 2.251757813e-5
    assert composed("han2015_lenet")["lottery"]["layer_rates"]["fc3.weight"] == 0.74
    assert composed("frankle2020_vgg16")["lottery"]["rewind"] == "1.6%"
