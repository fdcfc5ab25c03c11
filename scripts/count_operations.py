"""Count the operations and the waits of a ResNet-20 step, on the tests' simulated accelerator."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import simulated_device
from tests.support.step_counts import METHODS, step_counts, trainer_step_counts


def show(label: str, counts: simulated_device.Counts) -> None:
    print(f"{label}: {counts.operations.total()} operations, {counts.waits.total()} waits")


simulated_device.register()
for name in METHODS:
    show(f"{name}, in your own loop", step_counts(name, 2))
    show(f"{name}, in the trainer, eager", trainer_step_counts(name, is_replayed=False))
    show(f"{name}, in the trainer, replayed", trainer_step_counts(name, is_replayed=True))
for name in ("gmp", "rigl"):
    show(f"a {name} update, in your own loop", step_counts(name, 3))
