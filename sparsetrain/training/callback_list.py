"""Calling a stage's callbacks, and holding what they return until it is logged."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from sparsetrain.base.declarations import is_declared, is_known
from sparsetrain.base.seeds import derive_seed, seeded
from sparsetrain.callbacks import Callback, Moment
from sparsetrain.data.dataset import Dataset
from sparsetrain.errors import UsageError, suggest
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.training.checkpoints import as_reloaded
from sparsetrain.training.evaluation import as_plain, without_nan

MakeCallback = Callable[[], object]
HOOKS = ("on_step", "on_mask_update", "on_evaluation")


def check_is_callback(callback: object) -> None:
    name = type(callback).__name__
    if misspelt := [n for n in dir(callback) if n.startswith("on_") and n not in HOOKS]:
        raise UsageError(
            f"{name}.{misspelt[0]} would never be called. {suggest(misspelt[0], HOOKS)}"
        )
    if not any(_has_own(callback, hook) for hook in HOOKS):
        raise UsageError(f"{name} is no callback: it has none of {', '.join(HOOKS)}.")
    if _has_own(callback, "state_dict") != _has_own(callback, "load_state_dict"):
        raise UsageError(f"{name} needs both state_dict and load_state_dict, or neither.")
    as_reloaded(_state_of(callback), f"the state of {name}")


class CallbackList:
    """A stage's callbacks. The trainer calls its `see_` methods, which call their hooks."""

    def __init__(
        self,
        makers: Sequence[MakeCallback],
        model: nn.Module,
        data: Dataset,
        engine: MaskEngine,
        seed: int,
    ) -> None:
        self._seed = seed
        with seeded(derive_seed(self._seed, "callbacks")):
            self.callbacks: list[Any] = [make() for make in makers]
        self._model, self._data, self._engine = model, data, engine
        self._hooks = {
            hook: [
                getattr(callback, hook) for callback in self.callbacks if _has_own(callback, hook)
            ]
            for hook in HOOKS
        }
        self.watching_steps = [c for c in self.callbacks if _has_own(c, "on_step")]
        self.pending: dict[str, Any] = {}
        """What the callbacks have returned since the last row of metrics was logged."""
        self.latest: dict[str, Any] = {}
        """The last value under each name."""
        self.note_masks()

    def note_masks(self) -> None:
        """Remember the present masks, which are `previous_masks` at the next update."""
        self._writes = self._engine.mask_set.writes
        self._previous = self._engine.mask_set.copies() if self._hooks["on_mask_update"] else {}

    def need_step(self, step: int) -> bool:
        """Whether `on_step` has anything to do in this step, which is then not replayed."""
        return any(_needs_step(callback, step) for callback in self.watching_steps)

    def see_gradients(self, step: int, may_overflow: bool) -> None:
        """Call `on_step`, unless the gradients overflowed in fp16 and the step will be retried."""
        if not self.need_step(step):
            return
        gradients = (weight.grad for weight in self._model.parameters() if weight.grad is not None)
        if not may_overflow or all(gradient.isfinite().all() for gradient in gradients):
            self._call("on_step", step, self._model)

    def see_masks(self, step: int) -> None:
        masks = self._engine.mask_set
        if self._hooks["on_mask_update"] and (masks.writes != self._writes or masks.derived):
            self._call("on_mask_update", step, self._model, previous_masks=self._previous)
            self.note_masks()

    def see_scores(self, step: int, model: nn.Module, scores: Mapping[str, float]) -> None:
        self._call("on_evaluation", step, model, scores=dict(scores))

    def take(self) -> dict[str, Any]:
        """Return the pending values, and forget them."""
        taken, self.pending = self.pending, {}
        return taken

    def state_dict(self) -> dict[str, Any]:
        own = [_state_of(callback) for callback in self.callbacks]
        return {"latest": self.latest, "pending": self.pending, "own": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest, self.pending = dict(state["latest"]), dict(state["pending"])
        for callback, saved in zip(self.callbacks, state["own"], strict=True):
            if _has_own(callback, "load_state_dict"):
                callback.load_state_dict(saved)
        self.note_masks()

    def __len__(self) -> int:
        return len(self.callbacks)

    def _call(self, hook: str, step: int, model: nn.Module, **more: Any) -> None:
        if not self._hooks[hook]:
            return
        masks = {name: tensor.mask for name, tensor in self._engine.tensors.items()}
        moment = Moment(step, model, self._data, masks, **more)
        returned: dict[str, Any] = {}
        # A callback's random draws repeat after a resume, and leave those of training alone.
        with seeded(derive_seed(self._seed, hook, step)):
            for method in self._hooks[hook]:
                values = _loggable(method(moment), method)
                if twice := values.keys() & returned.keys():
                    raise UsageError(f"Two callbacks return {min(twice)!r}. Rename one of them.")
                returned |= values
        self.pending |= returned
        self.latest |= returned


def _has_own(callback: object, name: str) -> bool:
    """Whether the callback has this method, other than the empty one of `Callback`."""
    method = getattr(callback, name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(Callback, name)


def names_its_steps(callback: object) -> bool:
    """Whether its `needs_step` counts. A subclass may have changed `on_step` without knowing."""
    return hasattr(callback, "needs_step") and (is_known(callback) or is_declared(callback))


def _needs_step(callback: Any, step: int) -> bool:
    return not names_its_steps(callback) or bool(callback.needs_step(step))


def _state_of(callback: Any) -> Any:
    return callback.state_dict() if _has_own(callback, "state_dict") else {}


def _loggable(returned: object, method: Callable[..., Any]) -> dict[str, Any]:
    name = getattr(method, "__qualname__", "A callback")
    if returned is not None and not isinstance(returned, Mapping):
        raise UsageError(f"{name} must return values by name, or None, not {returned!r:.60}.")
    values = {}
    for key, value in (returned or {}).items():
        is_scalar = isinstance(value, Tensor) and value.numel() == 1
        values[str(key)] = plain = without_nan(as_plain(value.reshape(()) if is_scalar else value))
        if not _is_plain(plain):
            raise UsageError(
                f"{name} returns a {type(value).__name__} as {key!r}, which cannot be logged."
            )
    return values


def _is_plain(value: object) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)
