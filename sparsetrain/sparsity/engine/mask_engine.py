"""The one owner of a model's masks, the optimizer state that goes with them, and the clock."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW, Optimizer

from sparsetrain.base import ranks
from sparsetrain.base.torch_internals.optimizers import fused_gradient_scale
from sparsetrain.errors import UsageError, refuse_in_new_runs, warn
from sparsetrain.records import migrations
from sparsetrain.sparsity.engine import added_parameters, packed_state
from sparsetrain.sparsity.engine.first_masks import Setup, check_works_on_shards
from sparsetrain.sparsity.engine.followed_optimizers import (
    Attachment,
    FollowedOptimizers,
    check_has_second_moments,
    check_suits_method,
    checked_attachment,
)
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.options import Framework, Options
from sparsetrain.sparsity.engine.packed_state import PackedState, StateDictHooks
from sparsetrain.sparsity.engine.saved_targets import SavedTargets
from sparsetrain.sparsity.engine.scheduling import MaskUpdate, Scheduling, UncountedStep
from sparsetrain.sparsity.inspection.layer_report import Report
from sparsetrain.sparsity.layers.names import wrappers
from sparsetrain.sparsity.layers.sharding import check_parallelism, reshard
from sparsetrain.sparsity.masking import interop
from sparsetrain.sparsity.masking.baking import restore_forward
from sparsetrain.sparsity.masking.masked_tensor import MaskedTensor
from sparsetrain.sparsity.masking.stand_ins import refresh_stand_ins
from sparsetrain.sparsity.masking.target_watch import stop_watching_targets
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.stepping import optimizer_state
from sparsetrain.sparsity.stepping.hooks import (
    Step,
    StepListener,
    stop_watching_optimizers,
    watch_all_optimizers,
)
from sparsetrain.sparsity.stepping.optimizer_state import groups_by_parameter
from sparsetrain.sparsity.stepping.state_names import in_released_order
from sparsetrain.sparsity.stepping.wrappers import Optimizers, as_optimizers, scaler_around

_PASS_IT = "Pass it to st.sparsify or sparsifier.attach, or use a SparsityCallback."


class MaskEngine(StepListener):
    """The working parts behind a `Sparsifier`. The runner's meters read them; users do not."""

    priority = 1  # A method's penalties come after the user's edits.

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        method: Method,
        setup: Setup,
        options: Options,
        framework: Framework | None = None,
    ) -> None:
        self._model, self._method, self._options = model, method, options
        self._root = setup.network.model
        self._followed = FollowedOptimizers(self, partial(in_released_order, model))
        self._checked_attachment = partial(
            checked_attachment, self._root, method, setup.network.timeline, self._followed
        )
        self._removed = False
        #: Frameworks shard and replace layers just before they train, so the next step looks.
        self._must_check_model = True
        #: The optimizers that have yet to step before the present step counts.
        self._waiting: set[Optimizer] = set()
        #: How many parameter groups we added that the optimizer's state dict must not show.
        self._hidden_groups = 0
        self._penalties = [scheduler for scheduler in setup.schedulers if scheduler.edits_gradients]
        self._step_factors = setup.step_factors
        added = {
            setup.slots[name].parameter: parameters
            for name, mask in setup.network.parametrizations.items()
            if (parameters := list(mask.parameters()))
        }
        if added and any(isinstance(w, DistributedDataParallel) for w in wrappers(model)):
            raise UsageError(
                "This method adds parameters, which an existing DistributedDataParallel would "
                "not average. Call sparsify before you wrap the model."
            )
        masked = {name: slot.parameter for name, slot in setup.slots.items()}
        attachment = self._checked_attachment(optimizer, masked, added, framework)
        # Every check is above this line and every change below it, so an error changes nothing.
        self._stopped = [
            parameter
            for parameter in self._root.parameters()
            if parameter.requires_grad and not method.rule.trains_weights
        ]
        for parameter in self._stopped:
            parameter.requires_grad_(False).grad = None
        self.mask_set = MaskSet(
            setup, self, self._followed.optimizer_groups, saves_plain=framework is not None
        )
        self.scheduling = Scheduling(self.mask_set, setup)
        self.mask_set.loads.remembers_weights = method.updates_masks or bool(attachment.optimizers)
        # If the optimizer has loaded a checkpoint's masks, the first masks are skipped. They would
        # zero weights that the checkpoint keeps.
        saved = attachment.loaded_state
        if saved is None or not packed_state.record_of(saved)["has_masks"]:
            for name, values in setup.redrawn.items():
                setup.slots[name].parameter.copy_(values)
            self.mask_set.write(setup.masks, agreed=setup.network.is_sharded)
        self.mask_set.loads.is_under_way = False
        interop.refresh_ddp_exclusions(model)
        interop.support_later_wrappers()
        refresh_stand_ins(self._root)
        self._saved_targets = SavedTargets(
            setup, method, self.mask_set, self.scheduling, self._follow_targets
        )
        self._attach(attachment, framework)

    @property
    def tensors(self) -> dict[str, MaskedTensor]:
        return self.mask_set.tensors

    @property
    def targets(self) -> dict[str, MaskedTensor]:
        return self.mask_set.targets

    @property
    def step(self) -> int:
        return self.scheduling.step

    @property
    def last_update(self) -> MaskUpdate | None:
        return self.scheduling.last_update

    @property
    def revision(self) -> object:
        """A value that differs whenever the masks, or the gradients needed next, may differ."""
        step = self.step if self.mask_set.derived else None
        return self.mask_set.writes, self.scheduling.armed, step

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Prepare for a call from outside a step, such as `set_masks`.

        It selects our ranks, turns gradients off, and catches up with any sharding or move to a
        device.
        """
        if self._removed:
            raise UsageError("This Sparsifier was removed. Call st.sparsify again.")
        with ranks.using(self._options.process_group), torch.no_grad():
            self._follow_placement()
            yield

    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        with self.in_use():
            if self.mask_set.derived:
                raise UsageError(
                    "This method's masks follow from its weights, so they cannot be set."
                )
            self.mask_set.write(self.mask_set.checked(masks))

    def load_with_masks(self, state: Mapping[str, Any], strict: bool) -> None:
        loads = self.mask_set.loads
        with self.in_use():
            loads.forget()
            remembers, loads.remembers_weights = loads.remembers_weights, True
            try:
                self._root.load_state_dict(state, strict)
                loads.take_all()
            finally:
                loads.remembers_weights = remembers

    def attach(self, optimizer: Optimizers, framework: Framework | None = None) -> None:
        with self.in_use():
            masked, added = self._masked(), self.mask_set.added()
            self._attach(self._checked_attachment(optimizer, masked, added, framework), framework)

    def remove(self) -> None:
        if self._removed:
            return
        reshard(self._root)
        for tensor in self.tensors.values():
            tensor.check_removable()
        added = [parameter for own in self.mask_set.added().values() for parameter in own]
        for optimizer in self._followed.optimizers:
            added_parameters.withdraw(optimizer, added)
        self._followed.stop()
        stop_watching_optimizers(self)
        self.mask_set.remove()
        for parameter in self._stopped:
            parameter.requires_grad_(True)
        restore_forward(self._root)
        stop_watching_targets(self._root)
        interop.refresh_ddp_exclusions(self._model)
        refresh_stand_ins(self._root)
        self._removed = True

    def report(self, example: Any = None) -> Report:
        return self.mask_set.report(self._options.example if example is None else example)

    def state_dict(self) -> dict[str, Any]:
        return {
            **self._record(),
            "masks": {name: tensor.mask.clone() for name, tensor in self.tensors.items()},
            "schedulers": self.scheduling.scheduler_states(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self.in_use():
            packed_state.check_format(state)
            masks = migrations.sparsifier_masks(state, self.mask_set.unpruned_followers)
            state = migrations.sparsifier_state(state)
            packed_state.check_method(state, self._method)
            self._saved_targets.match(masks)
            masks = self.mask_set.checked_and_complete(masks)
            self.scheduling.load(state, state["schedulers"])
            self.mask_set.restore(masks)
            self.mask_set.loads.note_resume(True, self.step)
            self._start_waiting()

    @contextmanager
    def rewound_afterwards(self) -> Iterator[None]:
        """Take steps that do not count: the clock, masks and scheduler state return on leaving."""
        state, waiting = self.state_dict(), set(self._waiting)
        totals = [capture.total for capture in self.mask_set.captures]
        try:
            yield
        finally:
            self.load_state_dict(state)
            self._waiting = waiting
            for capture, total in zip(self.mask_set.captures, totals, strict=True):
                capture.total = total

    def kind_of_next_step(self) -> Hashable:
        """Return what the next step's operations depend on, or None if it must run eagerly."""
        is_half_taken = len(self._waiting) != len(self._followed.clock)
        if self._must_check_model or self.step == 0 or is_half_taken or self._seeds_moments():
            return None
        if (kind := self.scheduling.kind_of_next_step()) is None:
            return None
        # Our own writes reach the cached forms of a mask in place. Any other write
        # raises its version, and only an eager step may bring those up to date.
        return kind, sum(tensor.parametrization.revision()[1] for tensor in self.tensors.values())

    @contextmanager
    def uncounted_step(self, numbers: Tensor | None) -> Iterator[UncountedStep]:
        """Let a step do its work on the device alone, so that the block can be a graph."""
        try:
            with self.scheduling.uncounted_step(numbers) as uncounted:
                yield uncounted
        finally:
            self._start_waiting()

    def count(self, uncounted: UncountedStep) -> None:
        """Do the host's part of a step that `uncounted_step` or its graph has just taken."""
        self.mask_set.forget_saves_and_loads()
        self.scheduling.count(uncounted)
        self._start_waiting()

    def on_new_optimizer(self, optimizer: Optimizer) -> bool:
        """Start following an optimizer that steps masked weights, if we were not given it.

        It drives the schedule if no other optimizer does, and otherwise only keeps the masks.
        Returns False to be asked again at its next step, which is so while the tensors of ours that
        it holds need no gradient.
        """
        if self._followed.knows(optimizer):
            self._must_check_model = True  # It may have been given a new layer's parameters.
            return True
        drives_schedule = self._method.updates_masks and not self._followed.optimizers
        candidates = set(self._masked().values())
        if self._method.updates_masks:
            # A schedule must run even if only unmasked parameters, such as adapters, learn.
            timed = {p for other in self._followed.clock for p in groups_by_parameter(other)}
            candidates |= {p for p in self._root.parameters() if drives_schedule or p in timed}
        held = groups_by_parameter(optimizer)
        ours = [parameter for parameter in candidates if parameter in held]
        if not any(parameter.requires_grad for parameter in ours):
            return not ours
        new = [inner for inner in as_optimizers(optimizer) if not self._followed.knows(inner)]
        if not new:
            return True
        name = type(optimizer).__name__
        if drives_schedule:
            if any(packed_state.loaded_into(o, self._followed.label_in(o)) for o in new):
                raise UsageError(
                    f"{name} resumes a run, but was not followed when it loaded. {_PASS_IT}"
                )
            self.attach(optimizer)
        else:
            if not self._followed.optimizers:
                check_suits_method(new, self._method)
            with self.in_use():
                for inner in new:
                    self._followed.follow_uncounted(inner)
                self.mask_set.reset_pruned_state()
            self._must_check_model = True
        outcome = "drive the schedule from now on" if drives_schedule else "do not count"
        warn(
            f"{name} was not given to the Sparsifier. The masks hold, and its steps {outcome}. "
            f"{_PASS_IT}"
        )
        return True

    def edits_gradients(self) -> bool:
        if self._penalties or self._seeds_moments():
            return True
        return any(mask.edits_gradient for _, mask in self.mask_set.latent)

    def begin(self, step: Step) -> None:
        stepped = step.optimizer.param_groups[0]["params"]
        if stepped and not stepped[0].is_cpu:
            self.scheduling.check_for_foreign_graph(stepped[0].device, self._varies_with_step)
        if self._must_check_model:
            self._follow_placement()
            self.mask_set.batch_zeroing()
            self.mask_set.check_for_replaced_layers(self._method.updates_masks)
            self._must_check_model = False
        if self._followed.is_overtaking(step.optimizer) and self._may_still_update():
            refuse_in_new_runs(
                f"{type(step.optimizer).__name__} trains this model, but the mask schedule "
                "counts the steps of another optimizer, and so stands still. If this one replaces "
                "the other, call sparsifier.attach(optimizer). If both train, attach both."
            )
        for tensor, mask in self.mask_set.latent:
            if (held := mask.held()) is not None:
                step.hold(tensor.parameter, held)
        for name, factor in self._step_factors.items():
            step.scale(self.tensors[name].parameter, factor)

    def edit_gradients(self, step: Step) -> None:
        for name, tensor in self.tensors.items():
            parameter, mask = tensor.parameter, tensor.latent
            if parameter.grad is None or parameter not in step.groups:
                continue
            for penalty in self._penalties:
                penalty.edit_gradient(name, parameter, tensor.parametrization, self.step)
            if mask is not None and mask.edits_gradient:
                # Before torch 2.7, AdamW's groups do not say how it decays.
                decay = {"decoupled_weight_decay": isinstance(step.optimizer, AdamW)}
                mask.edit_gradient(
                    parameter.detach(), parameter.grad, decay | step.groups[parameter]
                )
            if self._seeds_moments():
                optimizer_state.seed_second_moments(step.optimizer, parameter, tensor.mask)

    def restrict_gradients(self, step: Step) -> None:
        for tensor in self.tensors.values():
            tensor.restrict_gradient()

    def update_early(self, step: Step) -> None:
        if fused_gradient_scale(step.optimizer) is not None:
            return
        for tensor in self.targets.values():
            kernel, weight = tensor.parametrization.kernel, tensor.parameter
            if kernel is not None and weight in step.groups and kernel.update(step, weight):
                step.skip(weight)

    def project(self, step: Step) -> None:
        self.mask_set.project(step.skipped)

    def finish(self, step: Step) -> None:
        if step.optimizer not in self._waiting:
            return
        self._waiting.discard(step.optimizer)
        if self._waiting:
            return
        if self._method.seed_moments and self.step == 0:
            check_has_second_moments(self._followed.clock, self._masked().values())
        self.mask_set.after_step()
        if self.scheduling.tick():
            scaler = self._options.scaler or scaler_around(step.optimizer)
            with ranks.using(self._options.process_group), torch.no_grad():
                update = self.scheduling.run(1.0 if scaler is None else scaler.get_scale())
            if update is not None and self._method.restart_momentum and update.result().grown:
                for optimizer, _ in self._followed.optimizer_groups():
                    optimizer_state.clear_momentum(optimizer)
        self._start_waiting()

    def _masked(self) -> dict[str, Tensor]:
        return {name: tensor.parameter for name, tensor in self.tensors.items()}

    def _may_still_update(self) -> bool:
        return self._method.updates_masks and (
            self._method.rule.learns_masks or self.scheduling.has_updates_left()
        )

    def _varies_with_step(self) -> bool:
        return self._may_still_update() or self._seeds_moments()

    def _start_waiting(self) -> None:
        """Start the next step. It counts once every optimizer of the clock has stepped."""
        self._waiting = set(self._followed.clock)
        self.scheduling.arm()

    def _follow_placement(self) -> None:
        """Catch up with weights that were sharded or moved since they were masked."""
        check_parallelism(self._model)
        reshard(self._root)
        for name, tensor in self.tensors.items():
            tensor.check_placement(name)
        if any(tensor.needs_sharding() for tensor in self.tensors.values()):
            check_works_on_shards(self._method)
            self.mask_set.follow_sharding()

    def _attach(self, attachment: Attachment, framework: Framework | None) -> None:
        optimizers, groups = attachment.optimizers, attachment.new_groups
        added_parameters.add_groups(
            groups, optimizers, framework.lr_schedulers if framework else ()
        )
        if optimizers != self._followed.optimizers:
            # On a resume, a framework loads the optimizer before we have added our groups. So the
            # state that it saves must not list them.
            hidden = [g for g in groups if framework and g.optimizer is attachment.clock[0]]
            self._hidden_groups = len(hidden)
        hooks = StateDictHooks(
            attachment.label, self._packed, self._fits, self._load_packed, self._hidden_groups
        )
        self._followed.start(optimizers, attachment.clock, hooks)
        self.mask_set.loads.remembers_weights |= bool(optimizers)
        if attachment.loaded_state is not None:
            hooks.restore(attachment.clock[0], attachment.loaded_state)
        if attachment.clock:
            packed_state.discard_loaded(attachment.clock[0], attachment.label)
        self.mask_set.reset_pruned_state()
        self._must_check_model = True
        self._start_waiting()
        watch_all_optimizers(self)

    def _record(self) -> dict[str, Any]:
        return {
            "format": packed_state.STATE_FORMAT,
            "method": self._method.description(),
            **self.scheduling.record(),
        }

    def _packed(self) -> PackedState:
        record = self._record() | {
            "updates_masks": self._method.updates_masks,
            "targets": list(self.targets),
        }
        return packed_state.pack(record, self.scheduling, self.mask_set)

    def _follow_targets(self) -> None:
        interop.refresh_ddp_exclusions(self._model)
        self._start_waiting()

    def _fits(self, packed: PackedState) -> bool:
        self._saved_targets.match_packed(packed)
        return packed_state.is_to_be_loaded(packed, self._method, self._masked())

    def _load_packed(self, packed: PackedState) -> None:
        with self.in_use():
            self._saved_targets.match_packed(packed)
            packed_state.unpack(packed, self.scheduling, self.mask_set)
            self._start_waiting()

    def _seeds_moments(self) -> bool:
        """Whether to seed second moments now, which is only in the step after a mask update."""
        update = self.scheduling.latest
        return self._method.seed_moments and update is not None and update.step == self.step
