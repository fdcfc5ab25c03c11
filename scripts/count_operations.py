"""Count the operations and the waits of a ResNet-20 step, on the tests' simulated accelerator."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import simulated_device
from tests.support.step_counts import METHODS, step_counts

simulated_device.register()
cases = {name: (name, 2) for name in METHODS}
cases |= {f"a {name} update": (name, 3) for name in ("gmp", "rigl")}
for label, case in cases.items():
    counts = step_counts(*case)
    print(f"{label}: {counts.operations.total()} operations, {counts.waits.total()} waits")
