"""Replaying the step of a user's own loop as one CUDA graph."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.base import graphs, ranks
from sparsetrain.base.declarations import replayable as replayable
from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.replay.python_state import PythonState
from sparsetrain.sparsity.replay.replayer import Replayer
from sparsetrain.sparsity.replay.watching import obstacle_in
from sparsetrain.sparsity.stepping.hooks import StepListener, listeners_of
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers


def replayed(step: Callable[..., Any], model: nn.Module, optimizer: Optimizers) -> "ReplayedStep":
    """Make a training step run as one CUDA graph, while the masks' schedule goes on.

    The first few calls run `step`, and then record it. Later calls replay the record and run no
    Python of yours. A mask update, or a batch of another shape, calls `step` again. On a device
    without graphs, such as the CPU, every call does. So does every call of a step that a graph
    would get wrong, after a warning that names the reason.

    The first replay is checked against `step`, and so is every 500th. Log and count outside
    `step`, which is not replayed if it changes a Python value. Pass whatever changes from step
    to step as a tensor argument, and give a learning rate that changes as a tensor too.

    Args:
        step: A function of tensors that takes exactly one step: the forward pass, `backward()` and
            `optimizer.step()`. It may return tensors, such as the loss. The gradients are set to
            None after each call.
        model: The model that it trains.
        optimizer: Its optimizer, or several. Adam needs `fused=True` or `capturable=True`.

    Returns:
        A function to call in place of `step`. Its `replayed_steps` counts the replays.

    Raises:
        UsageError: From a call, if a check finds that the graph has frozen a value which changes.

    Examples:
        >>> model = nn.Linear(10, 10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> sparsifier = st.sparsify(model, optimizer, st.methods.gmp(0.8), total_steps=40)
        >>> def step(inputs):
        ...     model(inputs).square().mean().backward()
        ...     optimizer.step()
        >>> step = st.replayed(step, model, optimizer)
        >>> for _ in range(40):
        ...     step(torch.randn(4, 10))
        >>> sparsifier.report().sparsity
        0.8
    """
    if not (optimizers := as_optimizers(optimizer)):
        raise UsageError("st.replayed needs the optimizer that the step uses.")
    return ReplayedStep(step, model, optimizers)


class ReplayedStep:
    """The function that `replayed` returns."""

    def __init__(
        self, step: Callable[..., Any], model: nn.Module, optimizers: list[Optimizer]
    ) -> None:
        self._step, self._model, self._optimizers = step, model, optimizers
        self._replayer: Replayer | None = None
        self._made_for: object = None

    @property
    def replayed_steps(self) -> int:
        return 0 if self._replayer is None else self._replayer.replayed_steps

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        stepped = [parameter for group in groups for parameter in group["params"]]
        parameters = [*self._model.parameters(), *stepped]
        if graphs.has_graphs(stepped[0].device):
            listeners = [found for own in self._optimizers for found in listeners_of(own)]
            replayer = self._replayer_for(parameters, list(dict.fromkeys(listeners)))
            # Gradients from outside are added to, which a graph would not do.
            has_gradients = any(parameter.grad is not None for parameter in parameters)
            kind = None if has_gradients else _modes(stepped[0].device.type)
            result = replayer.step(self._work, (args, kwargs), kind)
        else:
            result = self._work((args, kwargs))
        for parameter in parameters:
            parameter.grad = None
        return map_leaves(_own_copy, result)

    def _work(self, inputs: tuple[Any, Any]) -> Any:
        args, kwargs = inputs
        # Inside one long autocast block, a step would use the casts of the last step's weights.
        torch.clear_autocast_cache()
        return self._step(*args, **kwargs)

    def _replayer_for(self, parameters: list[Tensor], listeners: list[StepListener]) -> Replayer:
        """Return the replayer, which is made anew if the model was moved, masked or frozen."""
        devices = {parameter.device for parameter in parameters}
        if self._replayer is not None and self._made_for == (devices, listeners):
            return self._replayer
        engines = [listener for listener in listeners if isinstance(listener, MaskEngine)]
        others = [listener for listener in listeners if listener not in engines]
        acting = [part for engine in engines for part in engine.scheduling.code_in_steps()]
        roots = [self._step, self._model, *self._optimizers, *others, *acting]
        earlier, self._made_for = self.replayed_steps, (devices, listeners)
        self._replayer = Replayer(
            self._model,
            self._optimizers,
            engines,
            parameters[0].device,
            more_state=list,
            on_obstacle=_say_why,
            python_state=partial(PythonState, roots),
            has_own_stream=False,
        )
        self._replayer.replayed_steps = earlier
        if (obstacle := self._obstacle(devices)) is not None:
            self._replayer.give_up(obstacle)
        return self._replayer

    def _obstacle(self, devices: set[torch.device]) -> str | None:
        if len(devices) > 1 or ranks.world_size() > 1:
            return "it runs on several devices"
        for optimizer in self._optimizers:
            if any(map(_keeps_count_on_host, optimizer.param_groups)):
                return f"{type(optimizer).__name__} has neither fused=True nor capturable=True"
        return obstacle_in(self._model)


def _keeps_count_on_host(group: dict[str, Any]) -> bool:
    return group.get("capturable") is False and not group.get("fused")


def _own_copy(leaf: object) -> object:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _say_why(obstacle: str) -> None:
    warn(f"This step runs eagerly and not as a CUDA graph, since {obstacle}.")


def _modes(device_type: str) -> Hashable:
    """What PyTorch's switches are now, as far as a user may change them between two steps."""
    autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
    return autocast, torch.is_grad_enabled()
