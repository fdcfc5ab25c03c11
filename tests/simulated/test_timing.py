"""The timing behind `reproduce`'s estimate, on the simulated device."""

from sparsetrain.config.composing import compose_config
from sparsetrain.papers import timing
from sparsetrain.training.trainer import Trainer
from tests.support import TOY


def test_every_timed_step_of_runs_side_by_side_is_a_replayed_one(monkeypatch):
    steps, replayed = Trainer.steps, {}

    def noting(trainer):
        for step in steps(trainer):
            replayed.setdefault(id(trainer), {})[step] = trainer.replayed_steps
            yield step

    monkeypatch.setattr(Trainer, "steps", noting)
    keys = ("model.width=0.05", "method=static", "train.steps=15", "train.drop_last=true")
    pace = timing.time_job(compose_config([*TOY, *keys]), None, ranks=1, together=2)
    assert pace.step_seconds > 0
    assert [counts[15] - counts[10] for counts in replayed.values()] == [5, 5]
