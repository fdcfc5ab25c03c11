"""A paper that is reproduced in parts, in any order and on several machines."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import given, strategies

from sparsetrain import reproduce
from sparsetrain.base import files
from sparsetrain.config.composing import composer
from sparsetrain.experiments.stage_log import StageLog
from sparsetrain.papers import claims, commands
from sparsetrain.papers.overrides import Command
from sparsetrain.papers.parts import smallest_lottery
from sparsetrain.records import provenance, sources
from sparsetrain.sweeps import execution
from sparsetrain.sweeps.whole_sweep import Sweep
from sparsetrain.training.trainer import DivergedError

PAPER = """
params:
  +exp: lottery
  data._target_: tests.support.toy_data
  model.width: 0.05
  train.steps: 3
  train.backend: masked
  lottery.rounds: 2
  seed: 0,1
paper:
  title: A toy
  source: its table 1
  cost: none
  tolerance: 1
  claims:
    - {text: Dense, of: {stage: round_00}, published: 0.5}
    - {text: "Ticket, minus reinit", of: {stage: round_01}, minus: {stage: round_01_reinit},
       published: 5}
"""
RECORD = Path("results/toy")


@pytest.fixture(autouse=True)
def paper(monkeypatch):
    files.write_text(Path("mine/sweep/papers/toy.yaml"), PAPER)
    monkeypatch.setattr(execution, "conclude_run", lambda *_: None)  # Their reports are slow.
    monkeypatch.setattr(Sweep, "_report", lambda *_: None)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `reproduce`. Returns its output, and the stages that it has trained."""
    finish, trained = StageLog.finish, []

    def noting(log):
        result = finish(log)
        trained.append(result["name"])
        return result

    def call(*words, status=0):
        trained.clear()
        usual = ["-cd", "mine", "toy", "launcher=basic", "wandb.mode=disabled"]
        assert reproduce.main([*usual, *words]) == status
        return "".join(capsys.readouterr()), list(trained)

    monkeypatch.setattr(StageLog, "finish", noting)
    return call


def record(folder=RECORD):
    return json.loads((folder / "values.json").read_text())


def page(folder=RECORD):
    return (folder / "README.md").read_text()


def move_to_another_machine(monkeypatch):
    """Only the record's text travels."""
    shutil.rmtree("results/runs")
    for name in (".sparsetrain-files.json", "figure.png"):  # A blank figure would not pass as ours.
        (RECORD / name).unlink()
    monkeypatch.setattr(provenance, "processor_name", lambda: "Another processor")


@pytest.mark.slow
def test_parts_train_only_what_they_need_and_add_up_to_the_whole(command, capsys):
    output, trained = command("--claims", "ticket, minus reinit", "--seeds", "1")
    assert trained == ["round_00", "round_01", "round_01_reinit"]
    assert output.index("Estimate: about") < output.index("round_00")
    assert not re.search("held|MISSED", output + page())
    assert re.search(r"Dense .* 1 of 2 .* open until seed 0", page())
    assert "| 1 | round_02, round_02_reinit |" in page()

    output, trained = command("--claims", "1")
    assert trained == ["round_00"]
    state = "IN PART: 1 of 1 complete claim held; claim 2 open; 2 of 2 runs unfinished"
    assert state in page()
    assert reproduce.main(["-cd", "mine"]) == 0
    assert state in capsys.readouterr().out

    assert len(command("seed=0")[1]) == 4
    assert command()[1] == ["round_02", "round_02_reinit"]
    assert command("--claims", "1", "--seeds", "0")[1] == []
    together = " launcher.side_by_side=2"
    output, _ = command("--results", "whole", "out=whole/runs", together.strip())
    assert "with up to 2 runs side by side" in output
    for name in ("values.json", "README.md"):
        whole = Path("whole/toy", name).read_text().replace(together, "")
        assert (RECORD / name).read_text() == whole
    assert "**1 of 2 claims held.**" in page()


@pytest.mark.slow
def test_a_record_is_continued_without_its_runs_and_names_both_machines(command, monkeypatch):
    command("--seeds", "0")
    command("--claims", "1")
    first = record()["values"]
    move_to_another_machine(monkeypatch)
    output, trained = command()
    assert len(trained) == 5  # Seed 1's dense round has no weights here.
    assert "The values of 1 run come from the record" in output
    assert record()["values"][:6] == first
    assert "These runs differ in: hardware." in page()
    assert re.search(r"\| Another processor \|.*\| seed=1 \|", page())
    assert "**1 of 2 claims held.**" in page()
    complete = record()
    assert command()[1] == []
    assert record() == complete

    # Whoever has only the complete record repeats it, and replaces it only as a whole.
    move_to_another_machine(monkeypatch)
    assert len(command("--seeds", "1")[1]) == 5
    assert record() == complete
    assert "open until seed 0" in page(Path("results/runs/toy/partial"))
    assert len(command()[1]) == 5
    assert [own["hardware"] for own in record()["environments"]] == ["Another processor"]
    assert not Path("results/runs/toy/partial/values.json").exists()
    assert "made again" not in page()


@pytest.mark.slow
def test_runs_of_other_code_or_data_are_not_mixed_in_silence(command, monkeypatch):
    command("--claims", "1", "--seeds", "0")
    before = record()
    shutil.rmtree("results/runs")
    with monkeypatch.context() as patch:
        patch.setattr("tests.support.toy_data.__defaults__", (200, 101, 1))
        output, _ = command("--claims", "1", "--seeds", "1", "on_code_change=keep", "out=other")
    assert "made with other data or settings" in output
    assert record() == before

    monkeypatch.setattr(sources, "own_digests", lambda: {"sparsetrain/training": "edited"})
    assert "made with other code" in command("--claims", "1", "--seeds", "1")[0]
    assert record() == before
    assert command("--claims", "1", "on_code_change=keep")[1] == []
    assert "made by 2 versions of the code" in page()


@pytest.mark.slow
def test_a_seed_that_diverged_or_was_tried_again_stays_in_the_record(command, monkeypatch):
    def diverging(log):
        raise DivergedError(1)

    with monkeypatch.context() as patch:
        patch.setattr(StageLog, "finish", diverging)
        command("--claims", "1", "--seeds", "0", status=1)
    shutil.rmtree("results/runs")
    command("--claims", "1", "--seeds", "1")
    assert "The run seed=0 diverged in round_00" in page()
    assert re.search(r"Dense .* not judged: seed 0 diverged \|", page())
    assert (
        "claims 1, 2 not judged; 1 of 2 runs diverged, at seed 0; 1 of 2 runs unfinished" in page()
    )
    assert "until seed 0" not in page()
    command("--claims", "1")
    assert "The run seed=0 was made again" in page()
    assert "seed=1 was made again" not in page()


def write_paper(*replacements):
    text = PAPER.replace("lottery.rounds: 2", "lottery.rounds: 1")
    for old, new in replacements:
        text = text.replace(old, new)
    files.write_text(Path("mine/sweep/papers/toy.yaml"), text)


@pytest.mark.slow
def test_a_complete_record_is_judged_only_for_its_sweep_and_replaced_openly(
    command, capsys, monkeypatch
):
    monkeypatch.setattr(commands, "paper_names", lambda _: ["toy"])  # The others take seconds.

    def states():
        words = ([], ["toy", "--recorded"], ["toy", "--list"])
        assert not any(reproduce.main(["-cd", "mine", *own]) for own in words)
        output = capsys.readouterr().out
        return "\n".join(re.findall(r"(?m)^.*(?:A toy|Dense|record was made).*$", output))

    one_seed = ("seed: 0,1", "seed: 0")
    write_paper(one_seed)
    command()
    assert "python -m sparsetrain.reproduce --config-dir mine toy launcher=basic" in page()
    write_paper(one_seed, ("tolerance: 1", "tolerance: 2"))
    assert states().count("held") == 3
    for change in (("seed: 0", "seed: 0,1"), ("steps: 3", "steps: 4"), ("rounds: 1", "rounds: 2")):
        write_paper(one_seed, change)
        assert "held" not in (output := states())
        assert output.count("changed since this record was made") == 3

    write_paper(one_seed)
    shutil.rmtree("results/runs")
    values = RECORD / "values.json"
    values.write_text(
        re.sub(r'"test_accuracy": [\d.]+', '"test_accuracy": 1.0', values.read_text())
    )
    (RECORD / ".sparsetrain-files.json").unlink()
    (RECORD / "figure.png").unlink()
    command()
    assert "The run seed=0 was made again" in page()


@pytest.mark.slow
def test_fewer_stages_with_the_same_values_are_no_other_outcome(command, monkeypatch):
    command("--claims", "2", "--seeds", "0")
    shutil.rmtree("results/runs")
    monkeypatch.setattr(sources, "own_digests", lambda: {"sparsetrain/training": "edited"})
    assert "made again" not in command("--claims", "1", "--seeds", "0")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("measure", "stages"), [("measure: test_loss", 3), ("layer: fc1.weight, measure: sparsity", 6)]
)
def test_a_claim_that_is_added_between_parts_gets_a_value_from_each_seed(
    measure, stages, command, monkeypatch
):
    write_paper()
    command("--seeds", "0")
    move_to_another_machine(monkeypatch)
    write_paper(("text: Dense,", f"text: Dense, {measure},"))
    assert len(command()[1]) == stages
    assert re.search(r"Dense.*\| 2 \|.*\| (held|MISSED) \|", page())


@pytest.mark.slow
def test_an_interrupted_part_records_its_finished_stages(command, monkeypatch):
    finish = StageLog.finish

    def signalled(log):
        os.kill(os.getpid(), signal.SIGTERM)
        return finish(log)

    monkeypatch.setattr(StageLog, "finish", signalled)
    command("--seeds", "0", status=128 + signal.SIGTERM)
    assert [row["stage"] for row in record()["values"]] == ["round_00"]

    values = RECORD / "values.json"
    values.write_text(values.read_text().replace('"run": 0', '"run": 1'))
    assert "is damaged: a row of seed 0 does not agree" in command(status=1)[0]


@pytest.mark.filterwarnings("ignore:.*[Nn]o weights? (is )?left")
def test_nothing_remains_of_a_lottery_that_has_run_out_of_weights(command):
    keys = "lottery.rounds: 6\n  lottery.rate: 0.99\n  lottery.control_rounds: '[1]'"
    text = PAPER.replace("lottery.rounds: 2", keys).replace("round_00", "round_04")
    files.write_text(Path("mine/sweep/papers/toy.yaml"), text)
    command("--claims", "1", "--seeds", "0")
    assert record()["runs"][0]["remaining"] == ["round_01_reinit"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--claims", "0,3"], "no claims 0, 3. Give numbers from 1 to 2"),
        (["--claims", "Dnese"], "Did you mean 'Dense'?"),
        (["--seeds", "one"], "--seeds takes whole numbers"),
        (["--seeds", ""], "--seeds takes whole numbers"),
        (["--seeds", "1,2"], "no seed 2, only seeds 0, 1"),
        (["--seeds", "1", "seed=0"], "not both"),
        (["--claims", "2", "lottery.rounds=0"], "no stage for the claim 'Ticket, minus reinit'"),
    ],
)
def test_a_wrong_choice_is_refused_before_training(words, message, command):
    assert message in command(*words, status=1)[0]
    assert not Path("results").exists()


def test_claims_are_listed_with_their_sizes_and_need_no_data(capsys):
    assert reproduce.main(["frankle2020_resnet20", "--list", "--seeds", "0,2"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"1 +Dense +0, 2 +2 +2 +320 epochs +not run", output)
    assert re.search(r"2 +Ticket .* +2 +18 +2,880 epochs", output)


def test_shards_are_no_change_only_to_a_paper_on_imagenet():
    with composer() as configs:
        assert Command.of("renda2020", ["data=shards"], configs).changes == []
        assert Command.of("cifar10_fast", ["data=shards"], configs).changes == ["data=shards"]


def test_the_best_stage_is_open_until_each_seed_has_every_candidate():
    claim = claims.Claim(
        text="", of={"stage": "*"}, best="v", measure="x", source="", published=1, tolerance=9
    )
    cells = [(0, "a", 1), (0, "b", 2), (1, "a", 9)]
    values = [{"seed": seed, "stage": stage, "v": v, "x": v} for seed, stage, v in cells]
    verdict = claims.judge(claim, values, remaining=[{"seed": 1, "stage": "b"}])
    assert (verdict.chosen, verdict.ours.count, verdict.open_seeds) == ("b", 1, [1])
    assert (verdict.is_judged, verdict.held, verdict.lacking_seeds) == (False, False, [])


STAGES = ["round_00", "round_01", "round_02", "round_02_reinit", "round_03", "round_04"]


@given(strategies.sets(strategies.sampled_from([*STAGES, "round_04_reinit"]), min_size=1))
def test_the_smallest_lottery_has_the_wanted_stages_and_the_rounds_before_them(wanted):
    whole = {"lottery": {"rounds": 4, "controls": ["reinit"], "control_rounds": [2, 4]}}
    last = max(int(stage[6:8]) for stage in wanted)
    expected = wanted | {f"round_{round:02d}" for round in range(last + 1)}
    assert set(smallest_lottery(whole, wanted).stage_names()) == expected
