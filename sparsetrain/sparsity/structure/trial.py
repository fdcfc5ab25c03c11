"""Trying out whether a forward pass follows when its layers get narrower.

In a captured graph, the 400 of `view(-1, 400)` looks just like a size that the code has read from a
tensor. So some units of every group are removed from a skeleton, which then runs on fake tensors.
It must make the same calculations as before, on tensors of the shapes that the graph predicts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.fake_tensors import value_of_constant
from sparsetrain.base.torch_internals.operators import Operator, routing_operators
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.sparsity.structure import layout_rules
from sparsetrain.sparsity.structure.capture import Capture, passes_without_effects, shape_of
from sparsetrain.sparsity.structure.couplings import Step, Value
from sparsetrain.sparsity.structure.grouping import Grouping
from sparsetrain.sparsity.structure.groups import Reason
from sparsetrain.sparsity.structure.rules import INSPECTIONS
from sparsetrain.sparsity.structure.skeleton import FakeModel

Shapes = tuple[tuple[int, ...], ...]
#: Arguments that are meant to change with a layer's width, or that do not change what is coupled.
_FREE_ARGUMENTS = ("size", "groups", "num_groups", "enable_gqa", "train")
#: The operators that take sizes, and so are the likely cause if a later one gets a wrong shape.
_SIZED = ("view", "reshape", "unflatten", "expand", "slice", "narrow", "split", "split_with_sizes")


@dataclass(frozen=True)
class Call:
    """One call of an operator in a rehearsal."""

    name: str
    #: Those of the inputs, and then those of the results.
    shapes: Shapes
    settings: tuple[Any, ...]


@dataclass
class Rehearsal:
    """What a pass on fake tensors did. That is many times quicker to find than an export."""

    calls: list[Call] = field(default_factory=list)
    #: For each output, the number of the call that made it.
    outputs: list[int | None] = field(default_factory=list)
    error: Exception | None = field(default=None, compare=False)

    def stretches(self) -> list[list[int]]:
        """The calls' numbers, in runs of rearrangements that each end with one calculation."""
        runs: list[list[int]] = [[]]
        for number, call in enumerate(self.calls):
            runs[-1].append(number)
            if _calculates(call.name):
                runs.append([])
        return runs[:-1]


def _calculates(name: str) -> bool:
    return name not in layout_rules.RULES and name not in INSPECTIONS


def rehearse(fake: FakeModel) -> Rehearsal:
    """Run the model in its present mode. An error ends the rehearsal, and is part of it."""
    rehearsal = Rehearsal()
    makers: dict[Tensor, int] = {}
    entered: list[nn.Module] = []

    def record(operator: Operator, arguments: dict[str, Any], proceed: Callable[[], Any]) -> Any:
        name = operator.name
        if entered or name.startswith("prim::"):
            return proceed()
        # PyTorch takes long to work out that these give a tensor like their input.
        if name == "batch_norm":
            result = fake.faker.like(arguments["input"])
        elif operator.is_pointwise and operator.written and len([*tensors_in(arguments)]) == 1:
            result = arguments["self"]
        else:
            result = proceed()
        settings = [v for k, v in arguments.items() if k not in _FREE_ARGUMENTS and _is_plain(v)]
        if name == "group_norm":  # It may lose groups, but each must stay as it is.
            settings.append(arguments["input"].shape[1] // arguments["num_groups"])
        if name == "lift_fresh" and arguments["self"].numel() == 1:  # As in torch.tensor(width).
            name, settings = "tensor", [value_of_constant(arguments["self"])]
        shapes = tuple(map(shape_of, tensors_in([arguments, result])))
        makers.update(dict.fromkeys(tensors_in(result), len(rehearsal.calls)))
        rehearsal.calls.append(Call(name, shapes, tuple(map(repr, settings))))
        return result

    def leave(*_: Any) -> None:
        entered.pop()

    with ExitStack() as stack:
        # With fewer heads this layer becomes one of ours, which takes other steps to the same end.
        for module in fake.modules():
            if isinstance(module, nn.MultiheadAttention):
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, _: entered.append(m))
                )
                stack.enter_context(module.register_forward_hook(leave))
        stack.enter_context(passes_without_effects())
        # In inference mode operators arrive whole, as in an export: `linear`, and not `addmm`.
        stack.enter_context(torch.inference_mode())
        stack.enter_context(fake.faker.as_if_exporting())
        stack.enter_context(routing_operators(record))
        try:
            outputs = fake(*fake.inputs)
        except Exception as error:
            rehearsal.error = error
        else:
            rehearsal.outputs = [makers.get(output) for output in outputs]
            rehearsal.calls.append(Call("output", tuple(map(shape_of, outputs)), ()))
    return rehearsal


def _is_plain(argument: Any) -> bool:
    items = argument if isinstance(argument, list | tuple) else [argument]
    return all(isinstance(item, int | float | str) for item in items)


class Trial:
    """A choice of units to remove, and the shapes that should follow from it."""

    def __init__(self, grouping: Grouping) -> None:
        self._grouping = grouping
        self.removed: dict[str, Tensor] = {}
        #: For each unit that goes, the number of its group, and otherwise -1.
        self._losers = np.full(grouping.units.count, -1)
        for number, group in enumerate(grouping.graph.removable()):
            rows, width = group.parts.shape
            # Neighbours lose different numbers, in case the code takes them to be equally wide.
            count = min(1 + number % 3, max(width - 2, 1), width - 1)
            removed = torch.zeros(group.size, dtype=torch.bool)
            removed[group.parts[:, :count]] = True
            placement = grouping.placements[group.name]
            if placement.shared is not None and rows > 1:
                removed[group.parts[0]] = True
                self._losers[placement.shared[0]] = number
            self._losers[placement.units[removed.numpy()]] = number
            self.removed[group.name] = removed

    def _losses(self, value: Value) -> list[Any]:
        """For each axis, the group of each position that it loses."""
        losers = (self._losers[self._grouping.units.of[a.atoms] if a else []] for a in value.axes)
        return [groups[groups >= 0] for groups in losers]

    def _groups_in(self, values: Iterable[Value]) -> set[str]:
        names = list(self.removed)
        return {names[n] for v in values for lost in self._losses(v) for n in set(lost.tolist())}

    def _is_misshapen(self, step: Step, call: Call) -> bool:
        values = [*step.inputs, *step.results]
        if [value.ndim for value in values] != [len(shape) for shape in call.shapes]:
            return True
        return any(
            new != old - len(lost)
            for value, shape in zip(values, call.shapes, strict=True)
            # Stored tensors were cut by the graph itself, a grouped weight in a way of its own.
            if not any(axis and axis.stored for axis in value.axes)
            for axis, old, new, lost in zip(
                value.axes, value.shape, shape, self._losses(value), strict=True
            )
            # How often a key is repeated follows from the heads, which are checked.
            if not (axis and axis.is_repeat)
        )

    def failures(self, capture: Capture, before: Rehearsal, after: Rehearsal) -> dict[str, Reason]:
        """Name the groups to blame for the first thing that went wrong, if anything did."""
        steps, places, last = capture.steps, _aligned(capture.steps, before.calls), -1
        for olds, news in zip_longest(before.stretches(), after.stretches()):
            at = places.get(olds[-1]) if olds else None
            if news is None:
                return self._blame_for_error(steps, last, len(steps) - 1 if at is None else at)
            old, new = before.calls[olds[-1]] if olds else None, after.calls[news[-1]]
            if old is None or (old.name, old.settings) != (new.name, new.settings):
                return self._blame(steps, last if at is None else at)
            for number, call in _paired(before, olds, after, news):
                if number in places and self._is_misshapen(steps[places[number]], call):
                    return self._blame(steps, places[number])
            if old.name == "output" and old.shapes != new.shapes:
                return self._blame(steps, len(steps) - 1)
            last = last if at is None else at
        return {}

    def _blame_for_error(self, steps: Sequence[Step], last: int, at: int) -> dict[str, Reason]:
        """The pass failed after the step `last`, and at the step `at` or before."""
        sized = [i for i in range(last + 1, at) if steps[i].name in _SIZED]
        suspects = [i for i in sized if self._groups_in(steps[i].inputs)]
        if suspects:
            return self._blame(steps, suspects[0])
        narrowed = [value for value in steps[at].inputs if self._groups_in([value])]
        return self._blame(steps, _cause_of(steps, at, narrowed[0]) if narrowed else at)

    def _blame(self, steps: Sequence[Step], at: int) -> dict[str, Reason]:
        """Blame the groups in a step, or else in the nearest one before it that has any.

        The same step in the other modules of its class is blamed too, to save a trial for each.
        """
        for culprit in reversed(steps[: max(at, 0) + 1]):
            if self._groups_in(_touched(culprit)):
                return {
                    name: step.reason("size")
                    for step in _counterparts(steps, culprit)
                    for name in self._groups_in(_touched(step))
                }
        return dict.fromkeys(self.removed, Reason("size", "the forward pass", ""))


def _touched(step: Step) -> list[Value]:
    return step.inputs or step.results


def _paired(
    before: Rehearsal, olds: Sequence[int], after: Rehearsal, news: Sequence[int]
) -> list[tuple[int, Call]]:
    """Pair the numbers of one stretch's calls with those calls in the narrower model.

    Rearrangements may come and go with the sizes: keys that are no longer shared need no repeating.
    So an operator's calls are paired only if there are still as many.
    """
    pairs: list[tuple[int, Call]] = []
    for name in {before.calls[number].name for number in olds}:
        numbers = [number for number in olds if before.calls[number].name == name]
        calls = [after.calls[number] for number in news if after.calls[number].name == name]
        if len(numbers) == len(calls):
            pairs += zip(numbers, calls, strict=True)
    return sorted(pairs, key=lambda pair: pair[0])


def _aligned(steps: Sequence[Step], calls: Sequence[Call]) -> dict[int, int]:
    """Map the number of each call to that of the same step in the export, where that is certain."""
    exported: dict[tuple[str, Shapes], list[int]] = defaultdict(list)
    rehearsed: dict[tuple[str, Shapes], list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        if not issubclass(step.module_class, nn.MultiheadAttention):
            shapes = tuple(value.shape for value in (*step.inputs, *step.results))
            exported[step.name, shapes].append(number)
    for number, call in enumerate(calls):
        rehearsed[call.name, call.shapes].append(number)
    matches: dict[int, int] = {}
    for key, numbers in rehearsed.items():
        if len(numbers) == len(exported[key]):
            matches.update(zip(numbers, exported[key], strict=True))
    return matches


def _cause_of(steps: Sequence[Step], at: int, value: Value) -> int:
    """The last step that gave `value` a size by number, or else the step `at`, which uses it."""
    for number in reversed(range(at)):
        if value in (step := steps[number]).results:
            if step.name in _SIZED:
                return number
            if _calculates(step.name) or len(step.inputs) != 1:
                break
            value = step.source
    return at


def _counterparts(steps: Sequence[Step], culprit: Step) -> Iterator[Step]:
    """The step itself, and those at its place in the other modules of its class.

    PyTorch's own modules follow their sizes, so what goes wrong in one says nothing of the others.
    """
    if culprit.module_class.__module__.startswith("torch."):
        yield culprit
        return
    by_module: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        if step.module_class is culprit.module_class:
            by_module[step.module].append(step)
    own = by_module[culprit.module]
    for others in by_module.values():
        if [step.name for step in others] == [step.name for step in own]:
            yield others[own.index(culprit)]
