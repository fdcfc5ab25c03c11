"""Pruning schedulers produce masks. This is what each must do, and the simplest one."""

from collections.abc import Hashable, Iterator, Mapping

from torch import Tensor

from sparsetrain.base.declarations import is_known
from sparsetrain.durations import Timeline
from sparsetrain.sparsity.layers.names import Masks
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.parts.budgets import (
    Budget,
    FittedBudget,
)
from sparsetrain.sparsity.parts.network import Network
from sparsetrain.sparsity.parts.patterns import Pattern
from sparsetrain.sparsity.parts.schedules import (
    Once,
    Plan,
    Schedule,
    is_only_at_start,
)
from sparsetrain.sparsity.parts.unit_groups import UnitGroups
from sparsetrain.sparsity.structure.groups import Group


class PruningScheduler:
    """The base of everything that produces masks. A subclass implements `update`.

    Each Sparsifier works on a shallow copy of the scheduler. So create any state in `prepare`, and
    not in the constructor, and save it through `state_dict` and `load_state_dict`.

    Set `revives` to True if a pruned weight can return. Set `uses_gradients` to True to get the
    dense gradient, which `observe` then sees at the steps that `wants_gradients` names.

    Args:
        schedule: Says at which steps `update` is called, and with what amount.

    Examples:
        >>> class KeepPositive(st.parts.PruningScheduler):
        ...     def update(self, network, amount):
        ...         return {name: weight > 0 for name, weight in network.weights.items()}
        >>> model = nn.Linear(4, 1)
        >>> model.weight.data = torch.tensor([[1.0, -4.0, 2.0, 3.0]])
        >>> sparsifier = st.sparsify(model, None, st.parts.Method(KeepPositive(st.parts.Once())))
        >>> model.weight.tolist()
        [[1.0, 0.0, 2.0, 3.0]]
    """

    pattern = Pattern()
    sparsity: float | None = None
    """The sparsity that it prunes to, if it has one. A scan varies it."""
    budget: Budget | None = None
    """How it shares the kept weights out, if by a budget. A lottery sets it for each round."""
    uses_gradients = False
    """Whether the dense gradient is ever needed."""
    uses_initial_weights = False
    """Whether it reads the network's `initial_weights`."""
    refits_weights = False
    """Whether it changes the values of the weights that it keeps."""
    #: Whether it rounds the weights that it keeps to a grid.
    quantises_weights = False
    #: Whether it fetches and writes back the weights that Accelerate has offloaded.
    reads_offloaded = False
    revives = False
    """Whether a pruned weight can return."""
    #: Whether it may call the network's `loss`.
    may_use_loss = True
    #: Whether it is given the view of `rows.by_rows`, or of `unit_view.by_units` under a pattern of
    #: units, and returns masks of that view.
    sees_rows = False
    edits_gradients = False
    """Whether `edit_gradient` is called in each step."""
    #: Whether it has `initial_values`, and so is for training from scratch.
    sets_initial_values = False
    #: While a step may be recorded for a graph, its `step_numbers` as a vector on the device.
    planned: Tensor | None = None

    @property
    def needs_calibration(self) -> bool:
        return isinstance(self.budget, FittedBudget) and self.budget.needs_calibration

    @property
    def needs_trained_weights(self) -> bool:
        """Whether it decides something from the starting weights that random ones cannot tell."""
        return self.needs_calibration

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.plan: Plan = lambda step: None

    @property
    def updates_masks(self) -> bool:
        """Whether it may act after the first step."""
        return not is_only_at_start(self.schedule)

    def obstacles(self, network: Network) -> Mapping[str, str | None]:
        """Map tensors that this scheduler cannot prune to the reason. They must be excluded."""
        return {}

    def group_obstacle(self, group: Group) -> str | None:
        """Say why it cannot prune a group of units, which then keeps them all, or return None."""
        return None

    def add_tensors(self, context: Network, units: UnitGroups) -> tuple[UnitGroups, list[str]]:
        """Add to the model any tensors that pruning its units needs, also on a resume.

        Returns the groups with those tensors, and the names of all that it will write to besides
        the weights. They get masks that keep everything, so that checkpoints hold their values.
        """
        return units, []

    def prepare(self, network: Network) -> None:
        """Create any state, and check all that can be checked before the first step.

        A subclass must call `super().prepare(network)`, which fits the schedule to the run.
        """
        self.fit_to(network.timeline)

    def fit_to(self, timeline: Timeline) -> None:
        """Work out all that depends on the run's length.

        It is called again if that length changes, as it can under a framework's callback.
        """
        self.plan = self.schedule.plan(timeline)

    def initial_values(self) -> Mapping[str, Tensor]:
        """New values for masked tensors, by name. Called after `prepare`."""
        return {}

    def edit_gradient(self, name: str, parameter: Tensor, mask: Mask, step: int) -> None:
        """Add a penalty's gradient to that of a masked tensor, after `step` applied steps."""

    def is_due(self, step: int) -> bool:
        return self.plan(step) is not None

    def wants_gradients(self, step: int) -> bool:
        """Whether the dense gradient of this step must be captured for the scheduler."""
        return self.uses_gradients and self.is_due(step)

    def kind_of_step(self, step: int) -> Hashable:
        """Return a value that is equal for steps in which the scheduler runs the same operations.

        A CUDA graph that was recorded in one of them is replayed for the others. None means that
        this step runs eagerly, as by default every update does.
        """
        return None if self.is_due(step) else self.wants_gradients(step)

    def step_numbers(self, step: int) -> list[float]:
        """Return the numbers that differ between steps of one kind. There are always as many."""
        return []

    def code_in_steps(self) -> list[object]:
        """List the user's code here whose work a graph would hold. Eager updates do not count."""
        observes = type(self).observe is not PruningScheduler.observe
        names_kinds = type(self).kind_of_step not in self._stock_kinds_of_step()
        acts = self.edits_gradients or observes or names_kinds
        return [self] if acts and not is_known(self) else []

    def _stock_kinds_of_step(self) -> list[object]:
        return [PruningScheduler.kind_of_step]

    def observe(self, network: Network) -> None:
        """See each dense gradient that was wanted, finite or not."""

    def update(self, network: Network, amount: float) -> Masks:
        """Return new masks for some or all tensors. `amount` comes from the schedule."""
        raise NotImplementedError

    @property
    def works_by_layer(self) -> bool:
        """Whether `updates` needs only one layer at a time, so that weights may be sharded."""
        return False

    def updates(self, network: Network, amount: float) -> Iterator[Masks]:
        """Yield the masks of `update`. A subclass may yield them in parts, to save memory."""
        yield self.update(network, amount)

    def description(self) -> list[object]:
        """List what must be the same for a saved state to fit. The schedule's times may differ.

        States store these names, so a part that is renamed needs a row in `records.migrations`.
        """
        return [type(self).__name__, type(self.schedule).__name__, repr(self.pattern)]

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that a resume needs, by name."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` returned."""


class Fixed(PruningScheduler):
    """A scheduler that applies the given masks once, at the start."""

    may_use_loss = False

    def __init__(self, masks: Mapping[str, Tensor]) -> None:
        super().__init__(Once())
        self.masks = masks

    def update(self, network: Network, amount: float) -> Masks:
        return dict(self.masks)

    @property
    def works_by_layer(self) -> bool:
        return True
