"""The clock, and running the pruning schedulers when it says that they are due."""

import copy
import math
import random
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparsetrain.base import graphs
from sparsetrain.base.planned_numbers import PlannedNumbers
from sparsetrain.base.torch_internals.tensors import leaves_of
from sparsetrain.durations import Timeline
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.engine.first_masks import Setup
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.plans import Plans
from sparsetrain.sparsity.engine.resuming import forget_quotas, load_quotas, saved_quotas
from sparsetrain.sparsity.engine.update_counts import MaskUpdate, UncountedStep, UpdateCounts
from sparsetrain.sparsity.layers import batched
from sparsetrain.sparsity.layers.deferred_reads import DeferredReads
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.masking.masked_tensor import take_dense_gradients
from sparsetrain.sparsity.masking.peft_layers import products_in
from sparsetrain.sparsity.parts.network import Network, OnDemand, gathering, shapes_of
from sparsetrain.sparsity.parts.running import new_masks, view_for
from sparsetrain.sparsity.parts.schedulers import PruningScheduler

#: Checks that were put off are read once this many wait. An update adds at least one, so a
#: diverged run is noticed within as many updates.
_MOST_PENDING_READS = 200
_STEPS_SAMPLED = 500
_GRAPH_ADVICE = (
    "Use st.replayed(step, model, optimizer), which makes the graph and keeps the schedule."
)
_NO_HOOK_RUNS = (
    "This method needs the dense gradient, but the backward pass is in a CUDA graph, whose replays "
    f"run no hook. {_GRAPH_ADVICE}"
)


class Scheduling:
    """Counts the applied steps, and runs each scheduler when its update is due."""

    def __init__(self, masks: MaskSet, setup: Setup) -> None:
        self._masks, self.schedulers = masks, setup.schedulers
        self._base = replace(setup.network, weights={}, masks={}, calibration=None)
        self.step = 0
        self.latest: UpdateCounts | None = None
        self._reads = DeferredReads()
        self.armed = False
        """Whether the next step captures the dense gradient."""
        #: The step of an update that is due but not yet made, as when it waits for a gradient.
        self._postponed: int | None = None
        #: A step after which no update is due, once `has_updates_left` has found one.
        self._over_after = math.inf
        self._plans = Plans(self.schedulers, setup.network.timeline)
        self.is_counting = True
        """False inside `uncounted_step`, where nothing may wait for the device."""
        self.progress: dict[str, Any] | None = None
        """What a callback has seen of its run, as JSON. It is saved, and the timeline with it."""
        # A gradient's hook holds this, and the garbage collector cannot see into such hooks.
        weak = weakref.WeakMethod(self._may_arm_eagerly)
        self._wants_later_gradients = lambda: (ask := weak()) is not None and ask()
        self._follow_plans()

    @property
    def timeline(self) -> Timeline:
        return self._base.timeline

    @property
    def last_update(self) -> MaskUpdate | None:
        return None if self.latest is None else self.latest.result()

    def record(self) -> dict[str, Any]:
        # Only the runs that need these have them, since a distributed checkpoint's keys are fixed.
        extras: dict[str, Any] = {}
        if any(quotas := saved_quotas(self.schedulers)):
            extras["quotas"] = quotas
        if self.progress is not None:
            extras["progress"] = copy.deepcopy(
                [vars(self.timeline), self._plans.floors, self.progress]
            )
        return {
            **extras,
            "step": self.step,
            "seed": self._base.seed,
            "postponed": self._postponed,
            "spaces_updates": self._plans.spaces_updates,
            "last_update": None if self.last_update is None else dict(vars(self.last_update)),
        }

    def scheduler_states(self) -> list[dict[str, Tensor]]:
        """Return each scheduler's state, and then the initial weights if a score uses them."""
        states = [scheduler.state_dict() for scheduler in self.schedulers]
        if self._base.initial_weights:
            states.append(dict(self._base.initial_weights))
        return states

    def load(self, record: Mapping[str, Any], states: Sequence[Mapping[str, Tensor]]) -> None:
        if [saved.keys() for saved in states] != [own.keys() for own in self.scheduler_states()]:
            raise UsageError("The state was saved under another method.")
        for scheduler, saved in zip(self.schedulers, states, strict=False):
            scheduler.load_state_dict(saved)
        for name, initial in self._base.initial_weights.items():
            initial.copy_(states[-1][name])
        self.step, self._postponed = record["step"], record["postponed"]
        self._plans.spaces_updates = record["spaces_updates"]
        self._plans.keep_pace()
        load_quotas(self.schedulers, record["quotas"])
        if self.progress is not None and record["progress"] is not None:
            saved, floors, self.progress = copy.deepcopy(record["progress"])
            self._plans.fit(Timeline(**saved | {"epoch_ends": tuple(saved["epoch_ends"])}), floors)
        self._follow_plans()
        update = record["last_update"]
        self.latest = UpdateCounts(self._reads, **update) if update else None
        self._base = replace(self._base, seed=record["seed"])

    def refit(self, timeline: Timeline) -> None:
        """Fit the schedules to a run whose length has changed.

        If a schedule's end now lies behind us, its last update is made up for.
        """
        plans = self._plans
        unfinished = plans.unfinished(self.step, self._postponed)
        if timeline == self.timeline or not plans.fit(timeline, plans.reached(self.step)):
            return
        self._follow_plans()
        if self._postponed is not None and not plans.is_due(self._postponed):
            self._postponed = None
        still_unfinished = plans.unfinished(self.step, self._postponed)
        for scheduler in unfinished:
            if scheduler not in still_unfinished:
                self._make_up(scheduler, since=0)

    def skip(self, steps: int) -> None:
        """Count steps that went unnoticed, and make up for each schedule's last update in them."""
        self.step += steps
        for scheduler in self.schedulers:
            self._make_up(scheduler, since=self.step - steps + 1)

    def unreached_sparsity(self) -> float | None:
        """Return the sparsity of a schedule that is still on its way there, if there is one."""
        for scheduler in self._plans.unfinished(self.step, self._postponed):
            due = self._plans.last_due(scheduler, self.step)
            if due is None or due == self._postponed or scheduler.plan(due) != 1:
                return scheduler.sparsity
        return None

    def _follow_plans(self) -> None:
        """Drop what was worked out from the plans as they were."""
        self._base = replace(self._base, timeline=self._plans.timeline)
        self._over_after, end = math.inf, self.timeline.total_steps
        #: The steps for which the masks know their lifetime.
        self._lifetime_holds = range(0)
        self._numbers = PlannedNumbers(self._step_numbers, None if end is None else end + 1)

    def _make_up(self, scheduler: PruningScheduler, since: int) -> None:
        due = self._plans.last_due(scheduler, self.step, since)
        if scheduler.sparsity is None or due is None:
            return
        if scheduler.uses_gradients:
            self._postponed = due
        else:
            self._run_update([scheduler], due, {})

    def follow_targets(self) -> None:
        """Prepare the schedulers again for other tensors, before a state is loaded."""
        for capture in self._masks.captures:
            capture.armed = self.armed
        self._lifetime_holds = range(0)
        targets, initial = self._masks.targets.items(), self._base.initial_weights
        self._base = replace(
            self._base,
            parametrizations={name: tensor.parametrization for name, tensor in targets},
            initial_weights={
                name: initial[name] if name in initial else tensor.parameter.detach().clone()
                for name, tensor in targets
                if initial
            },
        )
        forget_quotas(self.schedulers)
        for scheduler in self.schedulers:
            if scheduler.updates_masks:
                plan = scheduler.plan  # It may have been loaded already.
                scheduler.prepare(view_for(scheduler, self.network(0, {})))
                scheduler.plan = plan

    def arm(self) -> None:
        """Have the next step capture the dense gradient if any scheduler will want it."""
        was_armed = self.armed
        self.armed = bool(self._masks.captures) and any(
            scheduler.wants_gradients(step)
            for scheduler in self.schedulers
            for step in (self.step + 1, self._postponed)
            if step is not None
        )
        for capture in self._masks.captures:
            capture.armed, capture.is_wanted_later = self.armed, self._wants_later_gradients
        if self.armed != was_armed:
            for kernel in self._masks.kernels():
                kernel.follow_capture(self.armed)
        if self.step not in self._lifetime_holds and self._masks.has_backend:
            lifetime, self._lifetime_holds = self._plans.lifetime(self.step)
            for tensor in self._masks.targets.values():
                is_derived = tensor.latent is not None and tensor.latent.is_derived
                tensor.parametrization.lifetime = 1 if is_derived else lifetime

    def has_updates_left(self) -> bool:
        if self._postponed is not None:
            return True
        if self.step < self._over_after:
            if any(map(self._plans.is_due, self._plans.steps_after(self.step))):
                return True
            self._over_after = self.step
        return False

    def check_for_foreign_graph(self, device: torch.device, varies: Callable[[], bool]) -> None:
        """Refuse a step that someone else's CUDA graph would get wrong.

        `varies()` says whether later steps will differ from this one.
        """
        if self.is_counting and graphs.is_capturing(device) and varies():
            raise UsageError(
                "This optimizer step is being captured in a CUDA graph. A replay runs no Python, "
                f"so the masks' schedule would stand still. {_GRAPH_ADVICE}"
            )
        if any(capture.is_stuck_in_graph for capture in self._masks.captures):
            for capture in self._masks.captures:
                capture.is_stuck_in_graph = False  # The loop may go on without that graph.
            raise UsageError(_NO_HOOK_RUNS)

    def _may_arm_eagerly(self) -> bool:
        return self.is_counting and self.has_updates_left()

    def tick(self) -> bool:
        """Count a step. Returns whether `run` has anything to do."""
        self.step += 1
        if self._plans.is_due(self.step):
            self._postponed = self.step
        return self.armed or self._postponed is not None

    def run(self, loss_scale: float) -> UpdateCounts | None:
        """Show the schedulers this step's dense gradient, and make the update if one is due."""
        gradients = take_dense_gradients(self._masks.targets, loss_scale) if self.armed else {}
        if self.armed and not gradients and self._postponed is not None:
            self._wait_for_gradients()
            return None
        if gradients:
            for scheduler in self.schedulers:
                scheduler.observe(view_for(scheduler, self.network(self.step, gradients)))
        if (due := self._postponed) is None:
            return None
        if not batched.are_finite(list(gradients.values())).all():
            warn("A mask update waits for the next step, since the dense gradient is not finite.")
            return None
        self._postponed = None
        self._run_update(self.schedulers, due, gradients)
        return self.latest

    def _run_update(
        self, schedulers: Sequence[PruningScheduler], due: int, gradients: dict[str, Tensor]
    ) -> None:
        with self._reads.collecting():
            self.latest = self._update(schedulers, due, gradients)
        self._flush_if_needed()

    def kind_of_next_step(self) -> Hashable:
        """Return what the next step's operations depend on, or None if it needs the host."""
        return self._kind_of(self.step + 1) if self._postponed is None else None

    def _kind_of(self, step: int) -> Hashable:
        kinds = tuple(scheduler.kind_of_step(step) for scheduler in self.schedulers)
        # Unless pruned weights keep their values, a check must be read before any mask is written.
        return (
            None
            if None in kinds or (self._plans.is_due(step) and not self._masks.latent)
            else kinds
        )

    def eager_share(self) -> float:
        """Estimate the share of the run's steps that a graph cannot take, from a sample of them."""
        total = self._base.timeline.total_steps or 1
        steps = random.Random(0).sample(range(1, total + 1), min(total, _STEPS_SAMPLED))
        return sum(self._kind_of(step) is None for step in steps) / len(steps)

    def code_in_steps(self) -> list[object]:
        """List the schedulers and scores of the user's whose work a graph would hold."""
        return [code for scheduler in self.schedulers for code in scheduler.code_in_steps()]

    def next_step_moves_masks(self) -> bool:
        return bool(self._masks.derived) or self._plans.is_due(self.step + 1)

    def numbers_of_next_step(self, device: torch.device) -> Tensor | None:
        has_numbers = bool(self._step_numbers(self.step + 1))
        return self._numbers.at(self.step + 1, device) if has_numbers else None

    def _step_numbers(self, step: int) -> list[float]:
        return [number for scheduler in self.schedulers for number in scheduler.step_numbers(step)]

    def tensors(self) -> list[Tensor]:
        """List the tensors that the schedulers hold, which a step may write to."""
        held = leaves_of([vars(scheduler) for scheduler in self.schedulers])
        return [leaf for leaf in held if isinstance(leaf, Tensor)]

    @contextmanager
    def uncounted_step(self, numbers: Tensor | None) -> Iterator[UncountedStep]:
        """Let a step do its work on the device, and then put the host's state back.

        The block may be recorded as a graph. After it, and after each replay, call `count`.
        """
        step, latest, reads, writes = self.step, self.latest, self._reads, self._masks.writes
        self._reads, self.is_counting, uncounted = DeferredReads(), False, UncountedStep()
        if numbers is not None:
            lengths = [len(scheduler.step_numbers(step + 1)) for scheduler in self.schedulers]
            for scheduler, own in zip(self.schedulers, numbers.split(lengths), strict=True):
                scheduler.planned = own
        try:
            yield uncounted
            if self.step != step + 1:
                raise UsageError(
                    f"A replayed step must step each optimizer once, not {self.step - step} times."
                )
            uncounted.writes = self._masks.writes - writes
            if self.latest is not latest:
                pending, uncounted.update = self._reads.pending, self.latest
                uncounted.values = torch.cat([values for values, _ in pending])
                uncounted.readers = [(len(values), read) for values, read in pending]
        finally:
            self.step, self.latest, self._reads, self._masks.writes = step, latest, reads, writes
            self._postponed, self.is_counting = None, True
            for scheduler in self.schedulers:
                scheduler.planned = None

    def count(self, uncounted: UncountedStep) -> None:
        self.step += 1
        self._masks.writes += uncounted.writes
        if uncounted.values is not None:
            self.latest = UpdateCounts(self._reads, self.step)
            # The next replay overwrites the values, and they are read later.
            read = partial(uncounted.read_into, self.latest)
            self._reads.pending.append((uncounted.values.clone(), read))
            self._flush_if_needed()

    def _flush_if_needed(self) -> None:
        """Run the checks that were put off, such as for finite scores, unless they can wait.

        They can wait where pruned weights keep their values, since a bad mask destroys nothing
        there. Such methods may update at every step, and must not stall the accelerator each time.
        """
        is_due = not self._masks.latent or len(self._reads.pending) >= _MOST_PENDING_READS
        if is_due and self.is_counting:
            self._reads.flush()

    def _wait_for_gradients(self) -> None:
        """Warn that an update must wait for a dense gradient, or raise if none will come.

        A loop may skip a batch, as Lightning's does. But if the very first step has no gradient, or
        no masked weight needs one, the loop is set up wrongly.
        """
        cause = "no backward() reached the masked weights since the last step."
        if any(capture.was_skipped for capture in self._masks.captures):
            raise UsageError(_NO_HOOK_RUNS)
        learns = any(tensor.parameter.requires_grad for tensor in self._masks.targets.values())
        if self.step == 1 or not learns:
            raise UsageError(f"A mask update needs the dense gradient, but {cause}")
        warn(f"A mask update waits for the next step, since {cause}")

    def _update(
        self, schedulers: Sequence[PruningScheduler], due: int, gradients: dict[str, Tensor]
    ) -> UpdateCounts:
        """Run the schedulers that are `due`, write their masks, and count the changes.

        To save memory, a layer's old mask and its gradient are dropped as soon as it is done.
        """
        targets, counts = self._masks.targets, UpdateCounts(self._reads, self.step)
        present = {name: tensor.mask for name, tensor in targets.items()}
        plans = [
            (scheduler, amount)
            for scheduler in schedulers
            if (amount := scheduler.plan(due)) is not None
        ]
        before: Masks = {}
        for number, (scheduler, amount) in enumerate(plans, 1):
            updates = new_masks(scheduler, self.network(due, gradients), amount)
            for batch in batched.in_batches(updates):
                self._flush_if_needed()
                masks = self._masks.checked(batch)
                names = [name for name in masks if name in targets]
                new = [name for name in names if name not in before]
                before |= zip(new, batched.copies([present[name] for name in new]), strict=True)
                # Ranks that share shards have gathered the same values, and so agree.
                self._masks.write(masks, agreed=self._masks.is_sharded)
                if number == len(plans):
                    counts.count({name: before.pop(name) for name in names}, present)
                    for name in names:
                        gradients.pop(name, None)
        counts.count(before, present)
        return counts

    def _weights(self) -> Mapping[str, Tensor]:
        """The weights to score. One that does not learn counts with its adapters' products."""
        targets = self._masks.targets
        stored = gathering({name: tensor.parameter.detach() for name, tensor in targets.items()})
        all_learn = all(tensor.parameter.requires_grad for tensor in targets.values())
        if all_learn or not (products := products_in(self._base.model)):
            return stored

        def merged(name: str) -> Tensor:
            add = products.get(targets[name].parametrization)
            return stored[name] if add is None else add(stored[name])

        return OnDemand(shapes_of(stored), merged)

    def network(self, step: int, gradients: Mapping[str, Tensor]) -> Network:
        targets = self._masks.targets.items()
        return replace(
            self._base,
            weights=self._weights(),
            masks=gathering({name: tensor.mask for name, tensor in targets}),
            step=step,
            gradients=gathering(gradients),
            kept_gradients=gathering(
                {n: g for n, t in targets if (g := t.parameter.grad) is not None}
            ),
            is_sharded=self._masks.is_sharded,
        )
