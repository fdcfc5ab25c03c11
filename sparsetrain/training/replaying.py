"""Deciding whether a trainer's steps are replayed as a CUDA graph, and saying why not."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from sparsetrain.base import graphs, ranks
from sparsetrain.base.declarations import foreign_code, is_declared, is_known, name_of
from sparsetrain.base.torch_internals.modules import global_hooks, hooks_on
from sparsetrain.data.dataset import Split
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.replay.python_state import PythonState
from sparsetrain.sparsity.replay.watching import obstacle_in
from sparsetrain.sparsity.stepping.hooks import listeners_of
from sparsetrain.tasks.protocol import Task, TaskWrapper
from sparsetrain.training.callback_list import CallbackList, names_its_steps
from sparsetrain.training.updater import Updater


@dataclass(frozen=True)
class StepParts:
    """Everything whose code runs in a step, or may change what the next one does."""

    model: nn.Module
    task: Task
    split: Split | None
    method: Method
    engine: MaskEngine
    updater: Updater
    callbacks: CallbackList

    def obstacle(self, device: torch.device) -> str | None:
        """Say why steps cannot be replayed, as far as that is known before the first."""
        if not graphs.has_graphs(device):
            return f"the device {device.type} has no CUDA graphs"
        if ranks.world_size() > 1:
            return "the run has several ranks"
        if (obstacle := self.updater.replay_obstacle() or obstacle_in(self.model)) is not None:
            return obstacle
        if undeclared := [
            f"{name_of(c)} in {role}" for role, c in self.foreign() if not is_declared(c)
        ]:
            names = list(dict.fromkeys(undeclared))
            verb = "is" if len(names) == 1 else "are"
            return f"{', '.join(names[:4])} {verb} not declared safe to replay, by st.replayable"
        for callback in self.callbacks.watching_steps:
            if not names_its_steps(callback):
                return f"{name_of(callback)}.on_step runs in every step, as it has no needs_step"
        if self.engine.scheduling.eager_share() == 1:
            return "every step has a mask update that needs the host"
        return None

    def foreign(self) -> Iterator[tuple[str, object]]:
        """Yield the code that is neither ours nor PyTorch's, each with the part that it is in."""
        rule, seen = self.method.rule, set[int]()
        if is_declared(rule) or not is_known(rule):  # It answers for the masks that it makes.
            seen |= {id(tensor.parametrization) for tensor in self.engine.targets.values()}
        optimizers = self.updater.optimizers
        listeners = [found for optimizer in optimizers for found in listeners_of(optimizer)]
        parts: dict[str, list[object]] = {
            "the model": [self.model],
            "the task": list(_with_inner(self.task)),
            "the data": [] if self.split is None else [type(self.split).assembled],
            "the method": [rule, *self.engine.scheduling.code_in_steps()],
            "the backend": [*self.engine.mask_set.kernels()],
            "the optimizer": [
                *optimizers,
                *(hook for optimizer in optimizers for hook in hooks_on(optimizer)),
                *(listener for listener in listeners if listener is not self.engine),
            ],
            "the callbacks": self.callbacks.callbacks,
            "PyTorch's global hooks": global_hooks(),
        }
        for role, held in parts.items():
            for part in held:
                for code in foreign_code(part, seen):
                    yield role, code

    def python_state(self) -> PythonState:
        """Read the Python values that a step uses, and that foreign code may change."""
        # A callback's own values change as it counts and logs, and no step reads them.
        foreign = [code for role, code in self.foreign() if role != "the callbacks"]
        roots = [self.model, *_with_inner(self.task), *self.updater.optimizers, *foreign]
        return PythonState(roots, varying=["lr"])


def _with_inner(task: Task) -> Iterator[object]:
    yield task
    if isinstance(task, TaskWrapper):
        yield from _with_inner(task.inner)


def note_of(obstacle: str, is_required: bool) -> str:
    """Return the line that says why steps run eagerly, or raise if they must be replayed."""
    if is_required:
        raise UsageError(
            f"train.replay=true, but steps cannot be replayed, since {obstacle}. To run them "
            "eagerly instead, set train.replay=auto."
        )
    return f"Steps run eagerly and not as a CUDA graph, which can be far slower, since {obstacle}."
