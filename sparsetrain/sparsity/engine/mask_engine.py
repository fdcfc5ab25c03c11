"""The one owner of a model's masks, the optimizer state that goes with them, and the clock."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sparsetrain.base import ranks
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, refuse_in_new_runs, warn
from sparsetrain.sparsity.backends import registry
from sparsetrain.sparsity.backends.binding import bind_layers
from sparsetrain.sparsity.engine import added_parameters, packed_state
from sparsetrain.sparsity.engine.first_masks import Setup, check_works_on_shards
from sparsetrain.sparsity.engine.followed_optimizers import (
    Attachment,
    FollowedOptimizers,
    check_has_second_moments,
    checked_attachment,
)
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.masked_step import MaskedStep
from sparsetrain.sparsity.engine.options import Framework, Options
from sparsetrain.sparsity.engine.packed_state import PackedState, StateDictHooks
from sparsetrain.sparsity.engine.resuming import Resumed
from sparsetrain.sparsity.engine.saved_state import SavedState
from sparsetrain.sparsity.engine.saved_targets import SavedTargets
from sparsetrain.sparsity.engine.scheduling import Scheduling
from sparsetrain.sparsity.engine.update_counts import MaskUpdate, UncountedStep
from sparsetrain.sparsity.inspection.layer_report import Report
from sparsetrain.sparsity.layers.names import named_tensors, wrappers
from sparsetrain.sparsity.layers.sharding import check_parallelism, has_offloaded_weights, reshard
from sparsetrain.sparsity.masking import interop, peft_layers
from sparsetrain.sparsity.masking.baking import restore_forward
from sparsetrain.sparsity.masking.stand_ins import refresh_stand_ins
from sparsetrain.sparsity.masking.target_watch import stop_watching_targets
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.stepping import optimizer_state
from sparsetrain.sparsity.stepping.hooks import (
    Step,
    stop_watching_optimizers,
    watch_all_optimizers,
)
from sparsetrain.sparsity.stepping.state_names import in_released_order
from sparsetrain.sparsity.stepping.wrappers import Optimizers, scaler_around


class MaskEngine(MaskedStep):
    """The working parts behind a `Sparsifier`. The runner's meters read them; users do not."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        method: Method,
        setup: Setup,
        options: Options,
        framework: Framework | None = None,
        resumed: Resumed | None = None,
    ) -> None:
        super().__init__(method, setup)
        self._wrapped, self.options = model, options
        self.model = setup.network.model
        self.followed = FollowedOptimizers(self, partial(in_released_order, model))
        self.is_removed = False
        #: A parameter from each group that we added, and that the optimizer's state must not show.
        self._hidden_groups: list[Tensor] = []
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
        if setup.network.is_sharded and options.backend not in (registry.MASKED, registry.AUTO):
            raise UsageError('The sparse kernels do not run under FSDP2. Use backend="masked".')
        masked = {name: slot.parameter for name, slot in setup.slots.items()}
        peft_layers.check_tuners(self.model, masked.values())
        timeline = setup.network.timeline
        attachment = checked_attachment(
            self.model, method, timeline, self.followed, optimizer, masked, added, framework
        )
        # A user's backend can fail only once it has seen the masks, so that has to be undone.
        undo = [
            (weight, weight.detach().to("cpu", copy=True))
            for weight in masked.values()
            if not (registry.is_ours(options.backend) or weight.is_meta)
        ]
        # Every check is above this line and every change below it, so an error changes nothing.
        self._stopped = [
            parameter
            for name, parameter in named_tensors(self.model).items()
            if parameter.requires_grad and not method.rule.trains(name)
        ]
        for parameter in self._stopped:
            parameter.requires_grad_(False).grad = None
        self.mask_set = MaskSet(
            setup, self, self.followed.optimizer_groups, framework is not None, method.updates_masks
        )
        self.scheduling = Scheduling(self.mask_set, setup)
        self.scheduling.progress = None if framework is None else {}
        self.mask_set.loads.remembers_weights = method.updates_masks or bool(attachment.optimizers)
        # If the optimizer has loaded a checkpoint's masks, the first masks are skipped. They would
        # zero weights that the checkpoint keeps.
        inherited = None if framework is None else framework.inherited
        saved = attachment.loaded_state or inherited
        if saved is None or not packed_state.record_of(saved)["has_masks"]:
            for name, values in setup.redrawn.items():
                setup.slots[name].parameter.copy_(values)
            self.mask_set.write(setup.masks, agreed=setup.network.is_sharded)
        self.mask_set.loads.is_under_way = False
        try:
            self._bind_kernels()
        except BaseException:
            if undo:
                self.remove()
            for weight, values in undo:
                weight.detach().copy_(values)
            raise
        interop.refresh_ddp_exclusions(model)
        interop.support_later_wrappers()
        refresh_stand_ins(self._wrapped)
        targets = SavedTargets(setup, method, self.mask_set, self.scheduling, self._follow_targets)
        self.saved = SavedState(
            self.model, method, self.mask_set, self.scheduling, self.followed, targets
        )
        self._attach(attachment, framework)
        if inherited is not None and self.saved.fits(inherited):
            self._load_packed(inherited)
        if resumed is not None and resumed.masks is None and saved is not None:
            self.saved.awaited_count = sum(packed_state.record_of(saved)["kept"])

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
        if self.is_removed:
            raise UsageError("This Sparsifier was removed. Call st.sparsify again.")
        with ranks.using(self.options.process_group), torch.no_grad():
            self._follow_placement()
            yield

    def set_masks(self, masks: Mapping[str, Tensor]) -> None:
        with self.in_use():
            if self.mask_set.derived:
                raise UsageError(
                    "This method's masks follow from its weights, so they cannot be set."
                )
            self.mask_set.write(self.mask_set.checked(masks))
            self.mask_set.loads.note_setting()

    def load_with_masks(self, state: Mapping[str, Any], strict: bool) -> None:
        with self.in_use():
            self.mask_set.loads.forget()
            self.model.load_state_dict(state, strict)
            self.mask_set.take_loaded()

    def attach(self, optimizer: Optimizers, framework: Framework | None = None) -> None:
        with self.in_use():
            masked, added = self._masked(), self.mask_set.added()
            timeline = self.scheduling.timeline
            attachment = checked_attachment(
                self.model,
                self.method,
                timeline,
                self.followed,
                optimizer,
                masked,
                added,
                framework,
            )
            self._attach(attachment, framework)

    def refit(self, timeline: Timeline) -> None:
        """Fit the schedules to a run whose length has changed."""
        with self.in_use():
            self.scheduling.refit(timeline)
            self.scheduling.arm()
            if self.step == 0 and self.followed.optimizers:
                own_options = partial(self.method.rule.group_options, timeline=timeline)
                added_parameters.refit_groups(
                    self.followed.optimizers, self.mask_set.added(), own_options
                )

    def remove(self) -> None:
        if self.is_removed:
            return
        reshard(self.model)
        for tensor in self.tensors.values():
            tensor.check_removable()
        added = [parameter for own in self.mask_set.added().values() for parameter in own]
        for optimizer in self.followed.optimizers:
            added_parameters.withdraw(optimizer, added)
        self.followed.stop()
        stop_watching_optimizers(self)
        self.mask_set.remove()
        for parameter in self._stopped:
            parameter.requires_grad_(True)
        restore_forward(self.model)
        stop_watching_targets(self.model)
        interop.refresh_ddp_exclusions(self._wrapped)
        refresh_stand_ins(self._wrapped)
        self.is_removed = True

    def report(self, example: Any = None) -> Report:
        if example is None and not has_offloaded_weights(self.model):
            example = self.options.example
        return self.mask_set.report(example)

    def state_dict(self) -> dict[str, Any]:
        return self.saved.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self.in_use():
            self.saved.load_state_dict(state)
            self._start_step()

    @contextmanager
    def rewound_afterwards(self) -> Iterator[None]:
        """Take steps that do not count: the clock, masks and scheduler state return on leaving."""
        state, turns = self.state_dict(), self.followed.turns.record()
        totals = [capture.total for capture in self.mask_set.captures]
        try:
            yield
        finally:
            self.load_state_dict(state)
            self.followed.turns.load(turns)
            for capture, total in zip(self.mask_set.captures, totals, strict=True):
                capture.total = total

    def kind_of_next_step(self) -> Hashable:
        """Return what the next step's operations depend on, or None if it must run eagerly."""
        is_half_taken = not self.followed.turns.is_between_steps
        if (
            self.mask_set.must_be_checked
            or self.step == 0
            or is_half_taken
            or self._seeds_moments()
        ):
            return None
        if (kind := self.scheduling.kind_of_next_step()) is None:
            return None
        # Our own writes reach the cached forms of a mask in place. Any other write
        # raises its version, and only an eager step may bring those up to date.
        versions = sum(tensor.parametrization.revision()[1] for tensor in self.tensors.values())
        return kind, versions, *(kernel.kind_of_pass() for kernel in self.mask_set.kernels())

    @contextmanager
    def uncounted_step(self, numbers: Tensor | None) -> Iterator[UncountedStep]:
        """Let a step do its work on the device alone, so that the block can be a graph."""
        try:
            with self.scheduling.uncounted_step(numbers) as uncounted:
                yield uncounted
        finally:
            self._start_step()

    def count(self, uncounted: UncountedStep) -> None:
        """Do the host's part of a step that `uncounted_step` or its graph has just taken."""
        self.mask_set.forget_saves_and_loads()
        self.scheduling.count(uncounted)
        self._start_step()

    def on_new_optimizer(self, optimizer: Optimizer) -> bool:
        """Start following an optimizer that steps masked weights, if we were not given it.

        Returns False to be asked again at its next step, which is so while the tensors of ours that
        it holds need no gradient.
        """
        if self.followed.knows(optimizer):
            self.mask_set.must_be_checked = True  # It may have been given a new layer's parameters.
            return True
        ours = self.followed.ours_in(optimizer, self.method, self.model, self._masked().values())
        if not any(parameter.requires_grad for parameter in ours):
            return not ours
        with self.in_use():
            self.followed.take_on(optimizer, self.method, self.attach)
            self.mask_set.reset_pruned_state()
        self.mask_set.must_be_checked = True
        return True

    def begin(self, step: Step) -> None:
        stepped = step.optimizer.param_groups[0]["params"]
        if stepped and not stepped[0].is_cpu:
            self.scheduling.check_for_foreign_graph(stepped[0].device, self._varies_with_step)
        if self.mask_set.must_be_checked:
            self._follow_placement()
            self.mask_set.batch_zeroing()
            self.mask_set.check_for_replaced_layers(self.method.updates_masks)
            self.saved.check_masks_came()
            if self.step == 0:
                self._warn_of_leaving_the_grid()
            self.mask_set.must_be_checked = False
        if self.followed.is_overtaking(step.optimizer) and self._may_still_update():
            refuse_in_new_runs(
                f"{type(step.optimizer).__name__} trains this model, but the mask schedule "
                "counts the steps of another optimizer, and so stands still. If this one replaces "
                "the other, call sparsifier.attach(optimizer). If both train, attach both."
            )
        super().begin(step)

    def finish(self, step: Step) -> None:
        clock, turns = self.followed.clock, self.followed.turns
        if step.optimizer not in clock:
            return
        steps = turns.take(
            clock.index(step.optimizer), self.step, self.scheduling.timeline.total_steps
        )
        if steps > 1:
            self._go_on_without_stopped(steps - 1)
        elif not steps:
            return
        if self.method.seed_moments and self.step == 0:
            check_has_second_moments(self.followed.clock, self._masked().values())
        self.mask_set.after_step()
        if self.scheduling.tick():
            scaler = self.options.scaler or scaler_around(step.optimizer)
            with ranks.using(self.options.process_group), torch.no_grad():
                update = self.scheduling.run(1.0 if scaler is None else scaler.get_scale())
            if update is not None and self.method.restart_momentum and update.result().grown:
                for optimizer, _ in self.followed.optimizer_groups():
                    optimizer_state.clear_momentum(optimizer)
        self.scheduling.arm()

    def _warn_of_leaving_the_grid(self) -> None:
        if any(scheduler.quantises_weights for scheduler in self.method.schedulers) and any(
            parameter.grad is not None for parameter in self._masked().values()
        ):
            warn(
                "Training moves the weights off the grid that bits= rounded them to. The masks "
                "hold, but the trained model is no longer quantised."
            )

    def _go_on_without_stopped(self, missed: int) -> None:
        # Under a callback the schedule follows the run, whichever optimizers step.
        if self.scheduling.progress is None and self._may_still_update():
            names = [type(self.followed.clock[n]).__name__ for n in self.followed.turns.stopped]
            warn(
                f"{' and '.join(names)} stopped stepping after step {self.step}. The mask schedule "
                "has caught up, and counts the other optimizers' steps until it steps again."
            )
        with self.in_use():
            self.scheduling.skip(missed)

    def _masked(self) -> dict[str, Tensor]:
        return {name: tensor.parameter for name, tensor in self.tensors.items()}

    def _may_still_update(self) -> bool:
        return self.method.updates_masks and (
            self.method.rule.learns_masks or self.scheduling.has_updates_left()
        )

    def _varies_with_step(self) -> bool:
        return self._may_still_update() or self._seeds_moments()

    def _start_step(self) -> None:
        self.followed.turns.start_step()
        self.scheduling.arm()

    def _follow_placement(self) -> None:
        """Catch up with weights that were sharded or moved since they were masked."""
        check_parallelism(self._wrapped)
        reshard(self.model)
        for name, tensor in self.tensors.items():
            tensor.check_placement(name)
        if any(tensor.needs_sharding() for tensor in self.tensors.values()):
            check_works_on_shards(self.method)
            self.mask_set.follow_sharding()

    def _attach(self, attachment: Attachment, framework: Framework | None) -> None:
        optimizers, groups = attachment.optimizers, attachment.new_groups
        added_parameters.add_groups(
            groups, optimizers, framework.lr_schedulers if framework else ()
        )
        if optimizers != self.followed.optimizers:
            # On a resume, a framework loads the optimizer before we have added our groups. So the
            # state that it saves must not list them.
            hidden = [g for g in groups if framework and g.optimizer is attachment.clock[0]]
            self._hidden_groups = [group.options["params"][0] for group in hidden]
        hooks = StateDictHooks(
            attachment.label,
            self.saved.pack,
            self.saved.fits,
            self._load_packed,
            self._hidden_groups,
        )
        self.followed.start(optimizers, attachment.clock, hooks)
        self.mask_set.loads.remembers_weights |= bool(optimizers)
        if attachment.loaded_state is not None:
            hooks.restore(attachment.clock[0], attachment.loaded_state)
        if attachment.clock:
            packed_state.discard_loaded(attachment.clock[0], attachment.label)
        self.mask_set.reset_pruned_state()
        self.mask_set.must_be_checked = True
        self.scheduling.arm()
        watch_all_optimizers(self)

    def _bind_kernels(self) -> None:
        if self.options.backend != registry.MASKED:
            pattern = registry.pattern_of(self.method)
            bind_layers(self.model, self.targets, pattern, self.options.backend)
            is_offered = any(t.parametrization.binding for t in self.targets.values())
            self.updates_early = self.mask_set.has_backend = is_offered

    def _follow_targets(self) -> None:
        self._bind_kernels()
        interop.refresh_ddp_exclusions(self._wrapped)
        self._start_step()

    def _load_packed(self, packed: PackedState) -> None:
        with self.in_use():
            self.saved.unpack(packed)
            self.scheduling.arm()
