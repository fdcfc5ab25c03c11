"""Count the operations and the waits of a ResNet-20 step, on the tests' simulated accelerator.

A small network on a large GPU is bound by these two counts. Views do not count, and launching a
graph counts as one operation. The optimizer is SGD with batched operations. The trainer's counts
include gathering and augmenting the batch.

Masks add one operation for each gradient, as it arrives, so that DDP can still send gradients
during the backward pass. Two more zero all the weights, before the forward pass and after the step.
Tensors of a million entries or more are zeroed one by one, as all are if a submodule has a forward
hook.

An ordinary step waits only in fp16, or to count the tokens of padded text. Logged rows,
checkpoints, the start of an epoch and the check of the loss every 100 steps wait too. A mask update
waits a few times for each 33 million weights, or for each layer under FSDP2. On several ranks,
`snfs` waits at every step. Methods that keep pruned values update without waiting, so they report
scores that are not finite up to 200 updates late, or when `last_update` or the state is read.
"""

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
