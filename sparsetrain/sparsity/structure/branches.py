"""Taking each way through a forward pass that branches on the values in its tensors."""

import dis
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

#: Each route costs an export. This also ends a loop that runs until a tensor says so.
_MOST_BRANCHES = 4
_RAISE = dis.opmap["RAISE_VARARGS"]
_STEERING: ContextVar["Steering | None"] = ContextVar("steering", default=None)


@dataclass(frozen=True)
class Route:
    #: For each `if` on a tensor, in the order in which a pass meets them, whether it is true.
    answers: tuple[bool, ...] = ()
    #: The independent parts that were found to raise on it. Later passes leave them out, since an
    #: export cannot go on after an error.
    rejected_by: set[str] = field(default_factory=set, compare=False)


class TooManyBranchesError(Exception):
    def __init__(self) -> None:
        super().__init__(f"it branches on the values in a tensor more than {_MOST_BRANCHES} times")


class Steering(TorchFunctionMode):
    """Answers each `if` on a tensor as `route` says, and with False once that has ended."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        self._route, self._asked, self._most_asked = route, 0, 0
        #: The tensors that were asked. Their values must stay, just as those of outputs must.
        self.conditions: list[Tensor] = []

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _STEERING.set(self)
        try:
            with self:
                yield
        finally:
            _STEERING.reset(token)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.item:  # It stays a tensor, so that a comparison with it is seen too.
            return args[0].reshape(())
        if func is not Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        if (asked := self._asked) == _MOST_BRANCHES:
            raise TooManyBranchesError
        self._asked += 1
        self._most_asked = max(self._most_asked, self._asked)
        self.conditions.append(args[0])
        return asked < len(self._route.answers) and self._route.answers[asked]

    def other_routes(self) -> list[Route]:
        """The routes that turn off from the one taken, after the part of it that was given."""
        given = self._route.answers
        turns = range(self._most_asked - len(given))
        return [Route((*given, *[False] * turn, True)) for turn in turns]

    def run_from_start(self, name: str, part: Callable[[], Any]) -> Any:
        self._asked = 0
        try:
            return None if name in self._route.rejected_by else part()
        except Exception as error:
            if not self._asked or not is_raised_by_model(error):
                raise
            self._route.rejected_by.add(name)
            return None


def run_independently(name: str, part: Callable[[], Any]) -> Any:
    """Run a part that shares no tensor with the others, and so can take the route from its start.

    Many such parts then need no more routes than one does.
    """
    steering = _STEERING.get()
    return part() if steering is None else steering.run_from_start(name, part)


def is_raised_by_model(error: Exception) -> bool:
    """Whether an error comes from a `raise` or an `assert` in the model's own code."""
    last = error.__traceback__
    assert last is not None
    while last.tb_next is not None:
        last = last.tb_next
    code = last.tb_frame.f_code
    return is_model_code(code.co_filename) and code.co_code[last.tb_lasti] == _RAISE


def is_model_code(filename: str) -> bool:
    packages = (Path(torch.__file__).parent, Path(__file__).parents[2])
    return not any(map(Path(filename).is_relative_to, packages))
