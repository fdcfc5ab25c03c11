"""Taking training steps through one graph, for the runner's trainer and for a user's loop alike.

A step has three parts. The host plans it, the device does its work, and the host counts it. Only
the middle part is recorded. Steps that run the same operations on inputs of the same shapes are of
one kind, and the graph is made for the kind that keeps coming back.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparsetrain.base import graphs
from sparsetrain.base.torch_internals.tensors import copy_each, flattened, leaves_of, map_leaves
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.engine.update_counts import UncountedStep
from sparsetrain.sparsity.replay import comparison
from sparsetrain.sparsity.replay.python_state import CONSTANTS, PythonState
from sparsetrain.sparsity.replay.watching import TensorWatch, host_draws
from sparsetrain.sparsity.stepping.hooks import forget_capture

#: Steps of one kind go through stages. First they warm up: they make caches, plans and compiled
#: code, and it takes two to see which tensors foreign code keeps. The next step is watched for
#: waits. The one after is captured and then run eagerly, and the one after that checks the graph.
#: Since that is a later step, the check also sees any number that the graph has frozen.
_WARM_UPS, _FOREIGN_WARM_UPS = 1, 2
#: Foreign code is checked again after this many replays, since it may change its ways later.
_REPLAYS_BETWEEN_CHECKS = 500
#: Replay is given up if this many steps in a row could have been replayed, and none was.
_PATIENCE = 50
#: It is also given up after this many captures, if they have had fewer replays each than this.
_CAPTURES_ON_TRIAL = 8
#: A checkpoint waits for a check for this many steps at most, since they may all be eager ones.
_MOST_REQUESTS = 4

Work = Callable[[Any], Any]


class UnfaithfulReplayError(UsageError):
    """Foreign code was declared safe to replay, and a replay differs from an eager step."""

    def __init__(self, doubtful_steps: int) -> None:
        affected = f" The last {doubtful_steps} steps may be wrong." if doubtful_steps else ""
        super().__init__(
            "A replayed step differs from the same step run eagerly, so code that was declared "
            f"safe to replay is not.{affected} It probably reads a Python value that changes from "
            "step to step. Keep that value in a tensor on the device and write it in place, or "
            "remove the declaration. If it has a kernel that is not repeatable, turn deterministic "
            "kernels off, and the check allows for rounding."
        )
        self.doubtful_steps = doubtful_steps


@dataclass(frozen=True)
class _Outcome:
    """What the device's part of a step leaves for the host."""

    result: Any
    uncounted: list[UncountedStep]

    def tensors(self) -> list[Tensor]:
        reads = [step.values for step in self.uncounted]
        return [leaf for leaf in (*leaves_of(self.result), *reads) if isinstance(leaf, Tensor)]


@dataclass
class _Captured:
    kind: Hashable
    graph: graphs.Graph
    inputs: list[Tensor]
    outcome: _Outcome
    gradients: list[tuple[Tensor, Tensor | None]]
    state: list[Tensor]
    """Aliases of the state at the capture. They also keep its memory from being freed."""
    watch: TensorWatch
    python: PythonState | None
    """The values that foreign code had at the capture."""
    steps_since_check: int | None = None

    def replay(self, inputs: list[Tensor]) -> _Outcome:
        copy_each(self.inputs, inputs)
        self.graph.replay()
        return self.outcome


class Replayer:
    """Takes a model's steps on one device, by a graph wherever it can.

    Args:
        model: The model, whose parameters and buffers a step may write to.
        optimizers: Each steps once in a step.
        engines: The mask engines that follow those optimizers.
        more_state: Lists any other tensors that a step writes to.
        on_obstacle: Is told why steps cannot be replayed after all. If it returns, they go on
            eagerly.
        python_state: If a step runs code that is not ours, this reads the values that it uses. Such
            steps are watched more closely.
        has_own_stream: Whether no other model's graph is captured on the current stream.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        engines: Sequence[MaskEngine],
        device: torch.device,
        *,
        more_state: Callable[[], list[Tensor]],
        on_obstacle: Callable[[str], None],
        python_state: Callable[[], PythonState] | None,
        has_own_stream: bool,
    ) -> None:
        self._model, self._optimizers, self._engines = model, optimizers, engines
        self._device, self._more_state = device, more_state
        self._on_obstacle, self._is_foreign = on_obstacle, python_state is not None
        self._read_python = python_state
        self._latest_change = "the shape of the batch, or a number in it,"
        is_usable = has_own_stream and not graphs.is_on_default_stream(device)
        self._on_capture_stream = nullcontext if is_usable else graphs.CaptureStream(device).current
        self._captured: _Captured | None = None
        #: How often each kind of step has come since the graph was last used.
        self._arrivals: Counter[Hashable] = Counter()
        self._watches: dict[Hashable, TensorWatch] = {}
        self._eager_steps = self._captures = 0
        self._obstacle: str | None = None
        self._is_undisturbed = self._wants_check = False
        #: The steps since the first replay that no later check has vouched for.
        self._doubtful_steps = self._requests = 0
        self.replayed_steps = 0

    def note_disturbance(self) -> None:
        """Say that something other than a step has happened, which may have changed anything."""
        self._is_undisturbed, self._wants_check = False, True

    def step(self, work: Work, inputs: Any, kind: Hashable, wants_check: bool = False) -> Any:
        """Take one step as `work(inputs)` would, and return the result.

        `work` must start without gradients, and leave nothing behind on the host. `kind` holds
        whatever its operations depend on, besides the shapes of `inputs`. A kind of None runs
        eagerly. Tensors in the result are overwritten by the next step.
        """
        kinds = [engine.kind_of_next_step() for engine in self._engines]
        if self._obstacle is not None or kind is None or None in kinds:
            self._is_undisturbed = False
            self._doubtful_steps += bool(self._doubtful_steps)
            return work(inputs)
        inputs = (
            inputs,
            [engine.scheduling.numbers_of_next_step(self._device) for engine in self._engines],
        )
        leaves, structure = flattened(inputs)
        kind = kind, *kinds, structure, *map(self._form_of, leaves)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        captured = self._graph_for(kind)
        if captured is None:
            self._is_undisturbed = False
            self._doubtful_steps += bool(self._doubtful_steps)
            with self._on_capture_stream():
                outcome = self._prepare(work, inputs, kind, tensors)
        elif self._is_due_for_check(captured, wants_check):
            outcome = self._check(captured, work, inputs, tensors)
        else:
            outcome = self._replay(captured, tensors)
        for engine, uncounted in zip(self._engines, outcome.uncounted, strict=True):
            engine.count(uncounted)
        if self._obstacle is not None:
            self.give_up(self._obstacle)
        return outcome.result

    def is_vouched_for(self) -> bool:
        """Whether a check has followed all replays of foreign code. If not, the next is checked.

        It is also true once it has been asked a few times in vain, so that nothing waits for long.
        """
        if not (self._is_foreign and self._captured is not None and self._doubtful_steps):
            return True
        self._wants_check, self._requests = True, self._requests + 1
        return self._requests > _MOST_REQUESTS

    def give_up(self, obstacle: str) -> None:
        """Run every step eagerly from now on."""
        self._obstacle, self._captured = obstacle, None
        self._watches.clear()
        self._on_obstacle(obstacle)

    def _form_of(self, leaf: object) -> Hashable:
        if isinstance(leaf, Tensor):
            if leaf.device != self._device or leaf.layout != torch.strided or leaf.requires_grad:
                self._obstacle = (
                    f"a batch holds a tensor that is not on {self._device}, is sparse or needs a "
                    "gradient"
                )
            return leaf.shape, leaf.dtype, leaf.layout == torch.strided and leaf.stride()
        if isinstance(leaf, CONSTANTS):
            return repr(leaf)
        self._obstacle = f"a batch holds a {type(leaf).__name__}, which is no tensor or number"
        return None

    def _graph_for(self, kind: Hashable) -> _Captured | None:
        captured = self._captured
        if captured is None or captured.kind != kind or self._obstacle is not None:
            return None
        if captured.python is not None and (change := captured.python.first_change()) is not None:
            self._latest_change = change
            self.drop_graph()
            return None
        if self._is_foreign or not self._is_undisturbed:
            is_in_place = _addresses(self._state()) == _addresses(captured.state)
            if not is_in_place or captured.watch.has_lost_any():
                self.drop_graph()
                return None
        self._arrivals.clear()
        self._watches.clear()
        self._eager_steps = 0
        return captured

    def drop_graph(self) -> None:
        """Free the graph and its memory. Later steps make a new one."""
        if self._captured is not None:
            self._arrivals.pop(self._captured.kind, None)
            self._watches.pop(self._captured.kind, None)
        self._captured = None

    def _replay(self, captured: _Captured, tensors: list[Tensor]) -> _Outcome:
        outcome = captured.replay(tensors)
        if self._is_foreign or not self._is_undisturbed:
            for parameter, gradient in captured.gradients:
                parameter.grad = gradient
        self._is_undisturbed = True
        captured.steps_since_check = (captured.steps_since_check or 0) + 1
        self.replayed_steps += 1
        self._doubtful_steps += 1
        return outcome

    def _prepare(self, work: Work, inputs: Any, kind: Hashable, tensors: list[Tensor]) -> _Outcome:
        """Run a step eagerly, and get one stage further towards a graph of its kind."""
        self._arrivals[kind] += 1
        self._eager_steps += 1
        is_in_vain = self._captures > max(
            _CAPTURES_ON_TRIAL, self.replayed_steps / _CAPTURES_ON_TRIAL
        )
        if self._eager_steps > _PATIENCE or is_in_vain:
            self._obstacle = f"too few steps are alike, as {self._latest_change} keeps changing"
        if self._obstacle is not None:
            return self._run(work, inputs)
        watch = self._watches.setdefault(kind, TensorWatch())
        stage = self._arrivals[kind] - (_FOREIGN_WARM_UPS if self._is_foreign else _WARM_UPS)
        if stage == 1:
            return self._run_watched(work, inputs, watch)
        if stage == 2:
            self._capture(work, inputs, kind)
        # Some operations avoid their waits while tensors are watched, so the two are kept apart.
        with watch.step(tensors) if stage <= 0 and self._is_foreign else nullcontext():
            return self._run(work, inputs)

    def _run(self, work: Work, inputs: Any) -> _Outcome:
        """Do the device's part of a step, and leave the engines' clocks where they were."""
        own, numbers = inputs
        with ExitStack() as stack:
            uncounted = [
                stack.enter_context(engine.uncounted_step(vector))
                for engine, vector in zip(self._engines, numbers, strict=True)
            ]
            result = map_leaves(_detached, work(own))
        return _Outcome(result, uncounted)

    def _run_watched(self, work: Work, inputs: Any, watch: TensorWatch) -> _Outcome:
        """Run a step eagerly, and look for whatever would spoil a capture."""
        draws = host_draws()
        python = None if self._read_python is None else self._read_python()
        before = [tensor.detach() for tensor in self._state()]
        with graphs.noting_waits(self._device) as waits:
            outcome = self._run(work, inputs)
        state = self._state()
        if waits:
            self._obstacle = f"a step makes the host wait for the device, as at {waits[0]}"
        elif host_draws() != draws:
            self._obstacle = "a step draws random numbers on the host"
        elif watch.has_written_inputs:
            self._obstacle = (
                "a step writes to a tensor that it is given, of which a graph has a copy"
            )
        elif _addresses(state) != _addresses(before) or watch.has_lost_any():
            self._obstacle = (
                "a step replaces a tensor that it keeps, instead of writing it in place"
            )
        elif python is not None and (change := python.first_change()) is not None:
            self._obstacle = f"a step changes a Python value ({change}), and a replay would not"
        elif not graphs.has_room_for_graph(self._device, sum(tensor.nbytes for tensor in state)):
            self._obstacle = "a graph would need a step's memory a second time, which is not free"
        return outcome

    def _capture(self, work: Work, inputs: Any, kind: Hashable) -> None:
        self.drop_graph()  # Its memory is needed for the new one.
        self._captures += 1
        fixed = map_leaves(_copied, inputs)
        try:
            graph = graphs.Graph(self._device)
            with _capturable(self._optimizers), graph.capturing():
                outcome = self._run(work, fixed)
        except RuntimeError as error:
            self._obstacle = f"the capture failed ({described(error)})"
        else:
            self._captured = _Captured(
                kind,
                graph,
                [leaf for leaf in leaves_of(fixed) if isinstance(leaf, Tensor)],
                outcome,
                [(parameter, parameter.grad) for parameter in self.parameters()],
                [tensor.detach() for tensor in self._state()],
                self._watches[kind],
                None if self._read_python is None else self._read_python(),
            )
        for optimizer in self._optimizers:
            forget_capture(optimizer)
        for parameter in self.parameters():
            parameter.grad = None  # Nothing ran, so these hold no values.

    def _is_due_for_check(self, captured: _Captured, wants_check: bool) -> bool:
        if captured.steps_since_check is None:
            return True
        is_overdue = captured.steps_since_check >= _REPLAYS_BETWEEN_CHECKS
        return self._is_foreign and (wants_check or self._wants_check or is_overdue)

    def _check(
        self, captured: _Captured, work: Work, inputs: Any, tensors: list[Tensor]
    ) -> _Outcome:
        """Take the step by the graph, undo it, and take it eagerly. The two must agree."""
        outcomes = []

        def run_eagerly() -> list[Tensor]:
            outcomes.append(self._run(work, inputs))
            return outcomes[0].tensors()

        self._is_undisturbed = self._wants_check = False
        state = self._state()
        state += captured.watch.written_besides(state)
        with self._on_capture_stream():
            agrees = comparison.agree(
                lambda: captured.replay(tensors).tensors(), run_eagerly, state, self._device
            )
        if not agrees or _constants(outcomes[0].result) != _constants(captured.outcome.result):
            self._captured = None
            if self._is_foreign:  # It has now been called too often, which may have changed it.
                raise UnfaithfulReplayError(self._doubtful_steps)
            self._obstacle = "the first replay differed from an eager step, and was undone"
        captured.steps_since_check = self._doubtful_steps = self._requests = 0
        return outcomes[0]

    def parameters(self) -> list[Tensor]:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        stepped = [parameter for group in groups for parameter in group["params"]]
        return list(dict.fromkeys([*self._model.parameters(), *stepped]))

    def _state(self) -> list[Tensor]:
        """List the tensors on the device that we know a step may write to."""
        held = [
            *self.parameters(),
            *self._model.buffers(),
            *leaves_of([list(optimizer.state.values()) for optimizer in self._optimizers]),
            *(tensor for engine in self._engines for tensor in engine.scheduling.tensors()),
            *self._more_state(),
        ]
        tensors = [
            leaf for leaf in held if isinstance(leaf, Tensor) and leaf.device == self._device
        ]
        return list(dict(zip(_addresses(tensors), tensors, strict=True)).values())


@contextmanager
def _capturable(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Fused Adam asks for this flag in a capture, and warns of it at any other time."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    fused = [group for group in groups if group.get("fused") and group.get("capturable") is False]
    for group in fused:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in fused:
            group["capturable"] = False


def _addresses(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [
        (tensor.untyped_storage().data_ptr(), int(tensor.storage_offset())) for tensor in tensors
    ]


def _constants(result: Any) -> list[Hashable]:
    return [repr(leaf) for leaf in leaves_of(result) if isinstance(leaf, CONSTANTS)]


def _detached(leaf: object) -> object:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _copied(leaf: object) -> object:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
