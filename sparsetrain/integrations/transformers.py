"""Pruning and freezing under transformers' Trainer. Needs the `transformers` extra."""

import functools
import math
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from sparsetrain.errors import UsageError, advice_for_extra, warn
from sparsetrain.integrations.callback import BaseCallback, engines_on
from sparsetrain.integrations.progress import Outlook
from sparsetrain.integrations.restarts import Restart
from sparsetrain.models.hf_source import checkpoint_files
from sparsetrain.models.hf_tensors import is_of_transformers, under_todays_names
from sparsetrain.sparsity.engine import packed_state
from sparsetrain.sparsity.engine.mask_engine import MaskEngine
from sparsetrain.sparsity.engine.options import Framework
from sparsetrain.sparsity.engine.saved_state import rewrites_weights
from sparsetrain.sparsity.layers.names import reject_data_parallel
from sparsetrain.sparsity.layers.sharding import DEEPSPEED, count_kept
from sparsetrain.sparsity.masking.stand_ins import saves_only_adapters

try:
    from transformers import Trainer, TrainerCallback
    from transformers.modeling_utils import load_state_dict
    from transformers.trainer import OPTIMIZER_NAME
    from transformers.trainer_callback import CallbackHandler
except ModuleNotFoundError as error:
    advice = advice_for_extra("transformers", "transformers", "This callback", error)
    raise ModuleNotFoundError(advice, name=error.name) from None


class SparsityCallback(BaseCallback, TrainerCallback):
    """Prune or freeze a model while the Trainer of transformers trains it.

    The masks are made when training starts, and the callback's `sparsifier` and `freezer` are set
    then. It logs `sparsity` and `masked_sparsity`. The Trainer's ordinary checkpoints have a stock
    model's keys and hold the masks in the optimizer's state, so a run resumes from them.

    Under `metric_for_best_model`, the best checkpoint is chosen among those at the sparsity that
    the schedule ends on, and early stopping starts to count afresh whenever the sparsity changes.
    Under a method that learns its sparsity, such as `str`, all checkpoints compete. The one that
    `load_best_model_at_end` loads comes with its own masks.

    The schedule is fitted again whenever the run's length changes, unless you give `total_steps` or
    `steps_per_epoch`. If `auto_find_batch_size` runs out of memory, a run with a method starts
    again from a temporary copy of its first state, which waits in `output_dir`.

    If the model is trained again, the masks and the count of steps carry on, also under a new
    callback with the same method. An unfinished schedule then spans both runs, and a finished one
    stays over. Another method starts from the pruned weights. If it starts denser, as `gmp(0.9)`
    does after `gmp(0.8)`, the earlier masks hold until its schedule passes them.

    Args:
        method: The method to prune by, if any.
        frozen: The entries to hold still, as for `st.freeze`, if any.
        **options: The keywords of `st.sparsify`. The run's length and the GradScaler are taken from
            the Trainer unless you give them.

    Raises:
        UsageError: If there is neither a method nor `frozen`, or an option is unknown or needs a
            method.

    Examples:
        >>> from sparsetrain.integrations.transformers import SparsityCallback
        >>> callback = SparsityCallback(st.methods.gmp(0.9), exclude="last")

        Then pass it to the Trainer.

        ```python
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()
        ```
    """

    _restart: Restart | None = None
    _batch_size: int | None = None
    _has_dropped_best = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, optimizer, rates = (
            _wrapped(kwargs["model"], args),
            kwargs["optimizer"],
            kwargs["lr_scheduler"],
        )
        batches = _length_of(kwargs["train_dataloader"])
        length = None if batches is None else math.ceil(batches / args.gradient_accumulation_steps)
        whole_run = Outlook(state.max_steps, 0, length, length)
        is_smaller = state.train_batch_size < (self._batch_size or 0) or state.global_step > 0
        restart, self._batch_size = self._restart, state.train_batch_size
        if restart is not None and is_smaller and restart.is_for(optimizer, state.global_step):
            restart.go_back(rates)
        else:
            self._drop_restart()
        was_masked, self._has_dropped_best = bool(engines_on(kwargs["model"])), False
        self._start(model, [optimizer], Framework([rates], state.global_step > 0), whole_run)
        if (engine := self._engine) is None:
            return
        if state.global_step > 0:
            _check_base(engine, was_masked)
            epoch, done = divmod(state.global_step, length or state.max_steps + 1)
            self._follow(_outlook(state, epoch, None if length is None else length - done, length))
        if args.auto_find_batch_size and self._restart is None:
            self._restart = Restart(engine, optimizer, rates, state.global_step, args.output_dir)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._look_ahead(args, state, kwargs["train_dataloader"], is_over=False)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not control.should_training_stop:
            self._look_ahead(args, state, kwargs["train_dataloader"], is_over=True)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["logs"].update(self._sparsities())
        if state.log_history:
            state.log_history[-1].update(self._sparsities())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._drop_restart()
        if (engine := self._engine) is None:
            return
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            _take_checkpoint(engine, Path(state.best_model_checkpoint))
        sparsity = self._sparsities()["sparsity"]
        if args.load_best_model_at_end and sparsity < self._trained_to - 1e-3:
            warn(
                f"The best checkpoint, which is now loaded, is {sparsity:.1%} sparse. Training "
                f"reached {self._trained_to:.1%}."
            )
        is_wanted = self._has_dropped_best and args.save_strategy != "no"
        if is_wanted and state.best_model_checkpoint is None:
            self._say_there_is_no_best()
        self._say_if_short()

    def _look_ahead(self, args: Any, state: Any, loader: Any, is_over: bool) -> None:
        """Keep the schedule in line with the run. `is_over` says that the epoch is."""
        epoch, left, length = max(math.ceil(state.epoch or 0) - 1, 0), None, None
        if (batches := _length_of(loader)) is not None:
            done = round(((state.epoch or 0) - epoch) * batches)
            if is_over and done:
                self._progress["epoch"] = [batches, done]
            # Epochs are taken to be cut short as the last one was, until one outlasts that.
            declared, seen = self._progress.get("epoch", (None, None))
            if declared == batches and done <= seen:
                batches = seen
            length = math.ceil(batches / args.gradient_accumulation_steps)
            left = 0 if is_over else math.ceil((batches - done) / args.gradient_accumulation_steps)
        self._follow(_outlook(state, epoch, left, length))
        if args.metric_for_best_model is not None and self._has_outdated_scores():
            self._has_dropped_best |= state.best_metric is not None
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def _drop_restart(self) -> None:
        if self._restart is not None:
            self._restart.close()
        self._restart = None


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:  # The data is a stream.
        return None


def _outlook(state: Any, epoch: int, left_in_epoch: int | None, length: int | None) -> Outlook:
    """Trainer stops at `max_steps`, or sooner if epochs were cut short."""
    left = state.max_steps - state.global_step
    if left_in_epoch is not None and length is not None:
        left = min(left, left_in_epoch + length * (state.num_train_epochs - epoch - 1))
    return Outlook(max(left, 0), epoch, left_in_epoch, length)


def _check_base(engine: MaskEngine, was_masked: bool) -> None:
    """See what a resume has lost, if the checkpoint holds an adapter and nothing of its base."""
    lacking = [engine.tensors[name] for name in engine.saved.unsaved]
    if not lacking or not saves_only_adapters(engine.model):
        return
    cause = "This checkpoint, of an earlier release, lacks the weights of the adapter's base"
    if engine.method.refits_weights:
        warn(f"{cause}. They were fitted again, so this is not exactly the saved model.")
    elif rewrites_weights(engine.method):
        warn(
            f"{cause}. Those that the method had reset, as when it revived them, have the values "
            "of the base that you loaded, so this is not the saved model."
        )
    elif was_masked and any(count_kept(t.mask & (t.parameter == 0)) for t in lacking):
        raise UsageError(f"{cause}, and some have been pruned since. Resume on a fresh model.")


def _take_checkpoint(engine: MaskEngine, folder: Path) -> None:
    """Give the weights that Trainer has loaded from `folder` their own masks.

    Their zeros nearly tell those, but a weight that has just been grown is 0 as well.
    """
    with engine.in_use():
        engine.mask_set.take_loaded()
        if (file := folder / OPTIMIZER_NAME).is_file() and engine.followed.clock:
            state = torch.load(file, "cpu", weights_only=True, mmap=True)
            by_label = state["param_groups"][0].get(packed_state.KEY, {})
            if packed := by_label.get(engine.followed.label_in(engine.followed.clock[0])):
                engine.saved.take_masks(packed)


# A callback is handed neither the wrapper that Trainer puts around the model, nor the list of
# callbacks, nor the checkpoint. The rest of this module sees each where it is made or used.
_replicas: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = (
    weakref.WeakKeyDictionary()
)


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, DistributedDataParallel) and name == "module" and child is not None:
        _replicas[child] = weakref.ref(parent)


def _wrapped(model: nn.Module, args: Any) -> nn.Module:
    """Return the model as Trainer runs it, and refuse the wrappers that masks cannot follow."""
    if args.deepspeed or getattr(args, "deepspeed_plugin", None) is not None:
        raise UsageError(DEEPSPEED)
    if args.n_gpu > 1:  # For a model that is spread over its devices, Trainer has set this to 1.
        reject_data_parallel()
    wrapper = _replicas[model]() if model in _replicas else None
    return model if wrapper is None else wrapper


def _with_ours_first(begin: Any) -> Any:
    """Loggers are callbacks too, and see only what those before them have added to the logs."""

    @functools.wraps(begin)
    def on_train_begin(handler: Any, *args: Any, **kwargs: Any) -> Any:
        control = begin(handler, *args, **kwargs)
        handler.callbacks.sort(key=lambda callback: not isinstance(callback, BaseCallback))
        return control

    return on_train_begin


def _with_renamed_weights(load: Any) -> Any:
    """Trainer saves some weights under the hub's older names, and passes over those as it loads."""

    @functools.wraps(load)
    def load_all(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = load(trainer, *args, **kwargs)
        is_ours = any(isinstance(c, BaseCallback) for c in trainer.callback_handler.callbacks)
        if is_ours and not trainer.is_fsdp_enabled:  # FSDP's own files have the model's names.
            named = args[0] if args else kwargs.get("resume_from_checkpoint")
            _load_renamed(trainer.model, Path(named or trainer.state.best_model_checkpoint))
        return loaded

    return load_all


def _load_renamed(model: nn.Module, folder: Path) -> None:
    if not is_of_transformers(model) or not (folder / "config.json").is_file():
        return
    stored: dict[str, torch.Tensor] = {}
    for path in checkpoint_files(str(folder)):
        stored |= load_state_dict(str(path))
    own = model.state_dict(keep_vars=True)
    if stored.keys() <= own.keys():
        return
    renamed = under_todays_names(stored, model)
    if unknown := sorted(renamed.keys() - own.keys()):
        if not (lacking := sorted(own.keys() - renamed.keys())):
            return
        raise UsageError(
            f"The weights in {folder} do not fit this model, so it would not resume as it was "
            f"saved: they have {unknown[0]}, and lack {lacking[0]}."
        )
    model.load_state_dict(renamed, strict=False)


for _loader in ("_load_from_checkpoint", "_load_best_model"):
    setattr(Trainer, _loader, _with_renamed_weights(getattr(Trainer, _loader)))
register_module_module_registration_hook(_note_wrapper)
_handler: Any = CallbackHandler
_handler.on_train_begin = _with_ours_first(_handler.on_train_begin)
