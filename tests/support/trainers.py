"""Trainers built from overrides, without a run folder, and runs that a signal stops."""

import functools
import os
import signal

from sparsetrain.config.composing import compose_config
from sparsetrain.job.binding import bind_job
from sparsetrain.run import main
from sparsetrain.training import batching
from sparsetrain.training.trainer import Trainer
from tests.support import TOY, run

MLP = (*TOY, "model.width=0.1")


RIGL = ("method=rigl", "method.sparsity=0.7", "method.interval=4")


@functools.cache
def composed(*overrides):
    """Composing takes longer than most tests' training. `bind_job` works on a copy."""
    return compose_config(overrides)


def trainer(*overrides):
    job = bind_job(composed(*overrides))
    bench = job.workbench()
    return bench.trainer(bench.initial_model(), bench.starting(job.method))


def start_for(name, *overrides):
    """The key that gives a method trained weights, if it needs them. They are trained now."""
    if not bind_job(composed(f"method={name}")).method.needs_trained_weights:
        return ()
    return (f"start.run={run(*overrides, out='trained')}",)


def finished(*overrides):
    made = trainer(*overrides)
    list(made.steps())
    return made


def data_of_steps(made):
    """What the trainer takes in each of its steps, from the first one on."""
    return batching.training_data(made.data.train, made.settings, made.data_seed, 0, made.end)


def interrupt(monkeypatch, overrides, at, number=signal.SIGTERM):
    """Run until a signal arrives in step `at`, and return the exit status."""
    take_step = Trainer.take_step

    def signalled(trainer, data):
        if trainer.step + 1 == at:
            os.kill(os.getpid(), number)
        take_step(trainer, data)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "take_step", signalled)
        return main([*overrides, "wandb.mode=disabled", "out=out"])
