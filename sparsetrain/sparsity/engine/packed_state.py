"""Saving a Sparsifier's state inside its optimizer's, which every framework saves and restores.

It is stored as an option of the first parameter group. Unlike a key at the top, that survives
`torch.distributed.checkpoint`, and stays in an optimizer that loads it before it is followed.

The packed state is one flat mapping. A JSON string, the record, holds all that is no tensor, and
each tensor is under the key `section|name`. The structure must not vary, since
`torch.distributed.checkpoint` loads only into a state of the same structure.
"""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from sparsetrain.errors import UsageError
from sparsetrain.records import migrations
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.engine.scheduling import Scheduling
from sparsetrain.sparsity.parts.method import Method
from sparsetrain.sparsity.parts.network import shapes_of
from sparsetrain.sparsity.stepping.wrappers import savers

STATE_FORMAT = 1
KEY = "sparsetrain"
PackedState = dict[str, Any]
_RECORD = "record"
_SEPARATOR = "|"


def pack(record: Mapping[str, Any], scheduling: Scheduling, masks: MaskSet) -> PackedState:
    """Pack the state, with the masks if the model is saved without them, as by a callback."""
    # Where only adapters learn, the model may be saved without its masked weights.
    is_left_out = record["updates_masks"] and not masks.has_learning_weights
    has_masks = masks.is_saved_without_masks or is_left_out
    sections = {f"scheduler {n}": state for n, state in enumerate(scheduling.scheduler_states())}
    if has_masks:
        sections |= masks.hidden_from_plain_state()
    tensors: PackedState = {}
    for section, held in sections.items():
        tensors |= as_section(section, held)
    return {_RECORD: json.dumps({**record, "has_masks": has_masks}), **tensors}


def unpack(packed: PackedState, scheduling: Scheduling, masks: MaskSet) -> None:
    record, count = record_of(packed), len(scheduling.scheduler_states())
    scheduling.load(record, [section_of(packed, f"scheduler {n}") for n in range(count)])
    if record["has_masks"]:
        masks.restore(section_of(packed, "masks"), section_of(packed, "latent"))
    masks.loads.note_resume(record["step"], record["kept"])


def record_of(packed: PackedState) -> dict[str, Any]:
    record = json.loads(packed[_RECORD])
    check_format(record)
    return migrations.sparsifier_state(record)


def as_section(section: str, tensors: Mapping[str, Tensor]) -> PackedState:
    return {f"{section}{_SEPARATOR}{name}": tensor for name, tensor in tensors.items()}


def section_of(packed: PackedState, section: str) -> dict[str, Tensor]:
    start = section + _SEPARATOR
    return {
        key.removeprefix(start): value for key, value in packed.items() if key.startswith(start)
    }


def check_format(state: Mapping[str, Any]) -> None:
    if state.get("format") != STATE_FORMAT:
        raise UsageError(
            f"This is no Sparsifier state of format {STATE_FORMAT}: its format is "
            f"{state.get('format')!r}. If a newer sparsetrain wrote it, upgrade."
        )


def check_method(state: Mapping[str, Any], method: Method, remedy: str = "") -> None:
    """Refuse a state from another method. One whose method is unknown passes."""
    if (saved := state["method"]) not in (None, method.description()):
        raise UsageError(
            f"The state was saved under another method or sparsity: ({saved}) there, and "
            f"({method.description()}) now. {remedy}".strip()
        )


def is_to_be_loaded(packed: PackedState, method: Method, masked: Mapping[str, Tensor]) -> bool:
    """Decide whether to load or to ignore the Sparsifier's state that an optimizer carries.

    State from the same method is loaded. State from another is ignored, so that one optimizer can
    go from method to method. It is refused where ignoring it would lose saved masks, or restart a
    schedule in the middle of a run.
    """
    record = record_of(packed)
    if record["method"] == method.description():
        masks = section_of(packed, "masks")
        if record["has_masks"] and shapes_of(masks) != shapes_of(masked):
            differing = shapes_of(masks).items() ^ shapes_of(masked).items()
            raise UsageError(f"The saved masks are for other tensors: see {min(differing)[0]!r}.")
        return True
    if record["has_masks"] or (record["updates_masks"] and method.updates_masks):
        remedy = f"To keep only the optimizer's own state, delete {KEY!r} from its first group."
        check_method(record, method, remedy)
    return False


@dataclass
class StateDictHooks:
    """The state dict hooks that save and load one Sparsifier's state with an optimizer's."""

    label: str
    """Tells apart the Sparsifiers that share an optimizer."""
    save: Callable[[], PackedState]
    fits: Callable[[PackedState], bool]
    """Says whether to load a saved state or to ignore it, and raises for one that is refused."""
    load: Callable[[PackedState], None]
    hidden: Collection[Tensor] = ()
    """A parameter from each group that we added, and save inside our own state.

    A framework can then load the optimizer before those groups exist.
    """
    _loading: list[PackedState] = field(default_factory=list)

    def hook(self, optimizer: Optimizer) -> list[RemovableHandle]:
        return [
            handle
            for saver in savers(optimizer)
            for handle in (
                saver.register_state_dict_post_hook(self._pack),
                saver.register_load_state_dict_pre_hook(self._unpack),
                saver.register_load_state_dict_post_hook(self._finish_loading),
            )
        ]

    def _pack(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        groups = state["param_groups"]
        packed = self.save()
        for number, position in reversed(list(enumerate(self._hidden_in(optimizer)))):
            group = groups.pop(position)
            packed[f"group {number} lr"] = group["lr"]
            packed[f"group {number} position"] = position
            for place, index in enumerate(group["params"]):
                own = state["state"].pop(index, {})
                packed |= {f"group {number} {place} {key}": value for key, value in own.items()}
        groups[0][KEY] = {**groups[0].get(KEY, {}), self.label: packed}

    def _unpack(self, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        first, *others = state["param_groups"]
        by_label = dict(first.get(KEY, {}))
        ours = by_label.pop(self.label, None)
        self._loading[:] = [ours] if ours is not None and self.fits(ours) else []
        first = {key: value for key, value in first.items() if key != KEY}
        if by_label:
            first[KEY] = by_label
        # The indices of the hidden groups need only be unused, since their state is in ours.
        for position, group in self._hidden_in(optimizer).items():
            indices = [(position, n) for n in range(len(group["params"]))]
            others.insert(position - 1, {**group, "params": indices})
        return {**state, "param_groups": [first, *others]}

    def _finish_loading(self, optimizer: Optimizer) -> None:
        if self._loading:
            self.restore(optimizer, self._loading.pop())

    def restore(self, optimizer: Optimizer, packed: PackedState) -> None:
        groups = optimizer.param_groups
        for number, (position, group) in enumerate(self._hidden_in(optimizer).items()):
            # A learning-rate scheduler's state lists the groups in the order that they had.
            groups.insert(packed.get(f"group {number} position", position), groups.pop(position))
            group["lr"] = packed[f"group {number} lr"]
            for place, parameter in enumerate(group["params"]):
                start = f"group {number} {place} "
                own = {k.removeprefix(start): v for k, v in packed.items() if k.startswith(start)}
                optimizer.state[parameter] = {
                    # Scalars such as the step count stay on their device, as in PyTorch's own load.
                    key: value.to(parameter.device) if getattr(value, "ndim", 0) else value
                    for key, value in copy.deepcopy(own).items()
                }
        self.load(packed)

    def _hidden_in(self, optimizer: Optimizer) -> dict[int, dict[str, Any]]:
        """Find our groups by their positions. The user may have added others after them."""
        groups, hidden = enumerate(optimizer.param_groups), set(self.hidden)
        return {place: group for place, group in groups if not hidden.isdisjoint(group["params"])}


def loaded_into(optimizer: Optimizer, label: str) -> PackedState | None:
    """Return the Sparsifier's state that the optimizer loaded before it was followed, if any."""
    packed: PackedState | None = optimizer.param_groups[0].get(KEY, {}).get(label)
    return packed


def groups_before_ours(optimizer: Optimizer) -> int | None:
    """Count the groups that the optimizer had when we added ours, in the run that it has loaded."""
    states = optimizer.param_groups[0].get(KEY, {}).values()
    return next(filter(None, (packed.get("group 0 position") for packed in states)), None)


def masked_in_loaded(optimizers: Iterable[Optimizer], method: Method) -> set[str]:
    """Name the masked tensors in this method's state, if an optimizer loaded one unfollowed."""
    return {
        name
        for optimizer in optimizers
        for packed in optimizer.param_groups[0].get(KEY, {}).values()
        if record_of(packed)["method"] == method.description()
        for name in section_of(packed, "masks")
    }


def discard_loaded(optimizer: Optimizer, label: str) -> None:
    group = optimizer.param_groups[0]
    if rest := {key: state for key, state in group.pop(KEY, {}).items() if key != label}:
        group[KEY] = rest
