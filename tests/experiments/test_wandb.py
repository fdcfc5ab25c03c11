import json
import struct
import subprocess
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from sparsetrain import sweep
from sparsetrain.run import main
from tests.support import QUICK, TOY, run
from tests.support.own_problem import LANGUAGE
from tests.support.processes import RUN, served
from tests.support.run_files import file_contents, rows, stages

pytestmark = pytest.mark.slow

LOTTERY = ("+exp=lottery", *TOY, "model.width=0.1")


@pytest.fixture(autouse=True)
def fresh_wandb():
    yield
    wandb.teardown()


def records(folder):
    """The one offline run in `folder`. Its file is a LevelDB log of protocol buffers."""
    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    content, position, pending = file.read_bytes(), 7, b""
    while position < len(content):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pending)
            pending = b""


def started(folder):
    return [record.run for record in records(folder) if record.HasField("run")][-1]


def history(folder):
    return [
        {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records(folder)
        if record.HasField("history")
    ]


def test_the_offline_run_has_every_round_even_after_a_resume():
    run(*LOTTERY, "lottery.rounds=1", "wandb.mode=auto")
    run(*LOTTERY, "lottery.rounds=2", "wandb.mode=offline")
    logged = history("out")
    assert [row["_step"] for row in logged] == list(range(len(rows("out"))))
    finals = {row["stage"]: row for row in logged if "final/sparsity" in row}
    assert finals.keys() == stages("out").keys()
    for name, stage in stages("out").items():
        accuracy = "final/reinit_test_accuracy" if stage["control"] else "final/test_accuracy"
        assert (finals[name]["round"], finals[name]["final/sparsity"]) == (
            stage["round"],
            stage["sparsity"],
        )
        assert finals[name][accuracy] == stage["test_accuracy"]
    main_line = [row for row in logged if "test_accuracy" in row]
    assert [row["total_step"] for row in main_line] == list(range(7, 64, 7))
    assert {"lr", "train_loss", "sparsity", "layer_sparsity/fc1.weight"} <= main_line[-1].keys()
    axes = {r.metric.glob_name: r.metric.step_metric for r in records("out") if r.metric.glob_name}
    assert axes == {"*": "total_step", "final/*": "final/sparsity"}
    summary = {
        item.key or item.nested_key[0]: json.loads(item.value_json)
        for record in records("out")
        for item in record.summary.update
    }
    assert (summary["stage"], summary["round"]) == ("round_02", 2)
    assert summary["test_accuracy"] == stages("out")["round_02"]["test_accuracy"]
    assert list(Path("out/wandb").glob("offline-run-*/files/media/images/*.png"))


def test_charts_follow_the_tasks_measures_and_the_callbacks():
    run(*LANGUAGE, "callbacks=[sparsetrain.callbacks.GradientNorms]", "wandb.mode=offline")
    first, *_, last = history("out")
    assert first["gradient_norm/head.weight"] == rows("out")[0]["gradient_norm/head.weight"]
    assert last["final/test_perplexity"] == stages("out")["train"]["test_perplexity"]
    assert last["tokens_per_second"] > 0
    assert "final/test_accuracy" not in last


def test_three_jobs_give_three_runs_although_two_fail(capsys):
    assert main(["-m", "+exp=train", *TOY, "optim.lr=1e12,0.01,1e13", "out=sweep"]) == 1
    error = capsys.readouterr().err
    assert "2 of 3 jobs failed" in error
    assert error.count("non-finite") == 2
    runs = [list(records(folder)) for folder in Path("sweep").iterdir()]
    assert len({r.run.run_id for logged in runs for r in logged if r.HasField("run")}) == 3
    assert sorted(r.exit.exit_code for logged in runs for r in logged if r.HasField("exit")) == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("own_group", [None, "mine"])
def test_a_sweeps_jobs_are_one_group_and_are_named_for_their_values(own_group, monkeypatch):
    if own_group:
        monkeypatch.setenv("WANDB_RUN_GROUP", own_group)
    line = [*QUICK, "wandb.mode=offline", "optim.lr=0.1,0.2", "launcher=basic", "out=grid"]
    assert sweep.main(line) == 0
    runs = [started(folder) for folder in Path("grid").glob("train-*")]
    assert len({made.run_id for made in runs}) == 2
    assert {made.run_group for made in runs} == {own_group or "grid"}
    assert {made.display_name for made in runs} == {"optim.lr=0.1", "optim.lr=0.2"}


def test_wandbs_variables_hold_unless_a_key_is_typed(monkeypatch):
    def place(folder):
        made = started(folder)
        return made.project, made.entity, made.display_name, made.run_group, list(made.tags)

    for name, value in {"PROJECT": "p", "ENTITY": "e", "NAME": "n", "RUN_GROUP": "g"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("WANDB_TAGS", "a,b")
    assert place(run(*QUICK, "wandb.mode=auto")) == ("p", "e", "n", "g", ["a", "b"])
    keys = ("project=sparsetrain", "entity=E", "name=N", "group=G", "tags=[c]", "mode=auto")
    typed = run(*QUICK, *(f"wandb.{key}" for key in keys), out="typed")
    assert place(typed) == ("sparsetrain", "E", "N", "G", ["c"])
    monkeypatch.setenv("WANDB_DIR", "scratch")
    for _ in range(2):
        assert main(["typed/config.yaml", "--allow-import", "out=again"]) == 0
    assert place("scratch") == ("p", "e", "n", "g", ["a", "b"])


def test_under_an_agent_the_run_is_the_agents(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "search")
    monkeypatch.setenv("WANDB_RUN_ID", "trial7")
    run(*TOY, "data.validation=20", "wandb.mode=offline")
    assert (started("out").run_id, started("out").sweep_id) == ("trial7", "search")
    assert "validation_accuracy" in history("out")[-1]


@pytest.mark.filterwarnings("default:wandb failed")
@pytest.mark.parametrize(("owner", "broken"), [(wandb, "init"), (wandb.Run, "log")])
def test_a_wandb_failure_never_loses_a_run(owner, broken, monkeypatch, capsys):
    monkeypatch.setattr(owner, broken, lambda *_, **__: 1 / 0)
    run("+exp=train", *TOY, "wandb.mode=offline")
    assert capsys.readouterr().err.count("wandb failed") == 1
    assert len(rows("out")) == 3


def test_runs_side_by_side_each_have_their_own_run():
    line = ["-m", *QUICK, "wandb.mode=offline", "train.log_every=1it", "seed=0,1"]
    assert main([*line, "launcher.side_by_side=2", "out=sweep"]) == 0
    folders = sorted(Path("sweep").iterdir())
    assert [started(folder).display_name for folder in folders] == ["seed=0", "seed=1"]
    for folder in folders:
        losses = [row["train_loss"] for row in rows(folder)]
        assert [row["train_loss"] for row in history(folder)] == losses


def test_a_server_that_is_down_costs_only_the_timeout(monkeypatch):
    """The second run's failure comes while the first is logging offline in the same process."""

    class Down(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_error(503)

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    with served(Down) as url:
        monkeypatch.setenv("WANDB_BASE_URL", url)
        command = [*RUN, "-m", *TOY, "wandb.timeout=2", "seed=0,1", "launcher.side_by_side=2"]
        command += ["out=out"]
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )
    assert done.returncode == 0
    assert "logs offline instead" in done.stderr
    assert done.stderr.count("Warning: wandb failed") == 2, done.stderr
    assert [len(history(folder)) for folder in Path("out").iterdir()] == [3, 3]


def test_another_projects_offline_run_in_the_same_folder_is_untouched():
    with wandb.init(project="theirs", mode="offline") as theirs:
        theirs.log({"loss": 1})
    wandb.teardown()
    before, latest = file_contents("wandb"), Path("wandb/latest-run").resolve()
    for rounds in (0, 1):
        run(*LOTTERY, f"lottery.rounds={rounds}", "wandb.mode=offline", out=".")
    # The log of wandb's own service is a link to a file that all runs share.
    assert all(path.read_bytes() == before[path] for path in before if not path.is_symlink())
    assert Path("wandb/latest-run").resolve() == latest
    assert len(list(Path("wandb").glob("offline-run-*"))) == 2
