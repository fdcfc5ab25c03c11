"""Runs that share the simulated device, each with a graph of its own."""

from pathlib import Path

from sparsetrain import run as run_command
from sparsetrain.base import graphs
from sparsetrain.data import TensorSplit
from tests.support import run
from tests.support.own_problem import LANGUAGE
from tests.support.run_files import assert_same_run
from tests.support.trainers import MLP, RIGL


def assert_as_alone_and_eager(*overrides):
    line = (*overrides, "device=sim", "train.steps=12", "wandb.mode=disabled")
    assert run_command.main(["-m", *line, "seed=0,1", "launcher.side_by_side=2", "out=sweep"]) == 0
    (folder,) = Path("sweep").glob("*-seed1-*")
    assert_same_run(folder, run(*line, "seed=1", "train.replay=false"))


def test_replayed_runs_take_turns_on_one_copy_of_the_data(monkeypatch):
    replayed, copies, replay, to = [], [], graphs.Graph.replay, TensorSplit.to

    def noting_copies(split, device):
        copies.extend([len(split)] if split.images.device != device else [])
        return to(split, device)

    monkeypatch.setattr(graphs.Graph, "replay", lambda g: replayed.append(id(g)) or replay(g))
    monkeypatch.setattr(TensorSplit, "to", noting_copies)
    assert_as_alone_and_eager(*MLP, *RIGL, "method.interval=8", "train.drop_last=true")
    assert replayed[-1] == replayed[-3] != replayed[-2] == replayed[-4]
    assert copies == [200, 101] * 2  # Once for the two runs, and once for the one alone.


def test_each_run_has_its_own_dropout():
    assert_as_alone_and_eager(*LANGUAGE, "optim=sgd")
