"""All the masked tensors of one Sparsifier, and every write to their masks."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparsetrain.base import ranks
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.engine.first_masks import Setup
from sparsetrain.sparsity.engine.loaded_weights import LoadedWeights
from sparsetrain.sparsity.engine.shrunk_sizes import with_shrunk_sizes
from sparsetrain.sparsity.inspection.connectivity import connected_masks
from sparsetrain.sparsity.inspection.flops import weight_uses
from sparsetrain.sparsity.inspection.layer_report import Report, build_report
from sparsetrain.sparsity.layers.batched import in_batches, is_batchable, kept_counts
from sparsetrain.sparsity.layers.names import (
    Masks,
    Slot,
    aliases_of,
    checked_masks,
    find_slots,
    present_names,
)
from sparsetrain.sparsity.layers.sharding import check_not_offloaded, is_sharded
from sparsetrain.sparsity.masking.mask import Kernel, Mask, mask_of
from sparsetrain.sparsity.masking.masked_tensor import MaskedTensor, OptimizerGroups
from sparsetrain.sparsity.masking.zeroing import has_hooks, watch_forward_passes, zero_together


class MaskSet:
    """The masked tensors of one Sparsifier.

    `targets` are those that the method prunes. `tensors` also holds those that only follow pruned
    channels or keep a starting mask. Both go by the names that the tensors had when they were
    masked, though a wrapper such as PEFT may have renamed them since.
    """

    def __init__(
        self,
        setup: Setup,
        engine: object,
        optimizer_groups: Callable[[], OptimizerGroups],
        saves_plain: bool,
        is_scheduled: bool,
    ) -> None:
        # The model refers to this set through its masks. This reference then keeps the engine and
        # its schedule alive, even if the user drops the Sparsifier.
        self._engine = engine
        self._model, self.optimizer_groups = setup.network.model, optimizer_groups
        self._followers, self._follower_bounds = setup.followers, setup.follower_bounds
        self._chosen = setup.targets
        self._aliases = aliases_of(setup.slots)
        self._first_modules = weakref.WeakSet(self._model.modules())
        self.saves_plain = saves_plain
        self.loads = LoadedWeights(self._note_write, is_scheduled)
        self._was_saved_plain = False
        self._projecting: RemovableHandle | None = None
        self._inner_modules: list[nn.Module] = []
        self.writes = 0
        self.has_backend = False
        """Whether any layer was offered to a backend, and so may have a kernel."""
        self.must_be_checked = True
        """Frameworks shard and replace layers just before they train, so the next step looks."""
        self._captures_gradients = any(scheduler.uses_gradients for scheduler in setup.schedulers)
        self.targets = {
            name: MaskedTensor(setup.slots[name], mask, self, self._captures_gradients)
            for name, mask in setup.network.parametrizations.items()
        }
        self.tensors = self.targets | {
            name: MaskedTensor(slot, Mask(slot.parameter), self, False)
            for name, slot in setup.slots.items()
            if name not in self.targets
        }
        self._follow_targets()

    def add_target(self, name: str, slot: Slot, mask: Mask) -> None:
        """Mask one more tensor, whose mask a saved state is about to bring."""
        tensor = MaskedTensor(slot, mask, self, self._captures_gradients)
        self.targets[name] = self.tensors[name] = tensor
        self._aliases[name] = name

    def drop_target(self, name: str) -> None:
        """Unmask a tensor that a saved state leaves dense, and those that follow its channels."""
        del self.targets[name]
        for gone in (name, *(n for n, leader in self._followers.items() if leader == name)):
            tensor = self.tensors.pop(gone)
            self._followers.pop(gone, None)
            loaded = self.loads.release(tensor.parametrization)
            parameter = tensor.parameter
            values = parameter.clone() if loaded is None else loaded
            tensor.remove()
            parameter.copy_(values)

    def sort_targets(self, order: Sequence[str]) -> None:
        """Finish adding and dropping. Ties in a ranking go by the order of the tensors."""
        self.targets = {
            name: self.targets[name] for name in order if name in self.targets
        } | self.targets
        self.tensors = self.targets | self.tensors
        self.writes += 1
        self._follow_targets()

    def _follow_targets(self) -> None:
        self.latent = [(t, t.latent) for t in self.targets.values() if t.latent is not None]
        self.derived = [(tensor, mask) for tensor, mask in self.latent if mask.is_derived]
        self.captures = [c for t in self.targets.values() if (c := t.parametrization.capture)]
        self.loads.masks = [tensor.parametrization for tensor in self.tensors.values()]
        self.follow_sharding()

    @property
    def is_sharded(self) -> bool:
        return self._projecting is not None

    @property
    def is_saved_without_masks(self) -> bool:
        return self.saves_plain or self._was_saved_plain

    @property
    def has_learning_weights(self) -> bool:
        return bool(self.latent) or any(t.parameter.requires_grad for t in self.targets.values())

    def added(self) -> dict[Tensor, Sequence[Tensor]]:
        """Map each weight to the parameters that the method adds beside it, if there are any."""
        return {t.parameter: own for t, mask in self.latent if (own := list(mask.parameters()))}

    def kernels(self) -> list[Kernel]:
        return [k for tensor in self.targets.values() if (k := tensor.parametrization.kernel)]

    def present_names(self) -> dict[str, str]:
        """Map the original name of each tensor still in the model to its present name."""
        return present_names(self._model, {n: t.parametrization for n, t in self.tensors.items()})

    def copies(self) -> Masks:
        now = self.present_names()
        return {now.get(name, name): tensor.mask.clone() for name, tensor in self.tensors.items()}

    def report(self, example: Any) -> Report:
        now = self.present_names()
        masks = {new: self.tensors[name].mask for name, new in now.items()}
        targets = [now[name] for name in self.targets if name in now]
        for name, slot in find_slots(self._model).items():
            # PEFT replaces a layer that it trains in full by a copy, which keeps its mask.
            if (copied := mask_of(slot)) is not None and copied.owner is None:
                masks[name] = copied.mask
                if slot.is_layer_weight:
                    targets.append(name)
        uses, connected = None, {}
        if example is not None:
            connected = connected_masks(self._model, masks, example)
            uses = weight_uses(self._model, example)
        return self.with_groups(build_report(self._model, masks, targets, uses, connected))

    def with_groups(self, report: Report) -> Report:
        """Add to a report the groups of units, and the sizes that `shrink` will leave."""
        masks = {name: tensor.mask for name, tensor in self.tensors.items()}
        return with_shrunk_sizes(report, self._model, self._chosen, masks, self.present_names)

    def unpruned_followers(self) -> Masks:
        """Return masks that keep every entry, for the biases and norms that follow channels."""
        return {name: torch.ones_like(self.tensors[name].mask) for name in self._followers}

    def checked(self, masks: Mapping[str, Tensor]) -> Masks:
        check_not_offloaded(self._model, "Masks cannot be changed")
        parameters = {name: tensor.parameter for name, tensor in self.tensors.items()}
        aliases = self._aliases
        if isinstance(masks, Mapping) and not masks.keys() <= aliases.keys():
            aliases = {now: name for name, now in self.present_names().items()} | aliases
        return checked_masks(masks, parameters, aliases)

    def checked_and_complete(self, masks: Mapping[str, Tensor]) -> Masks:
        masks = self.checked(masks)
        if missing := self.tensors.keys() - masks.keys():
            raise UsageError(f"The state has no mask for {', '.join(map(repr, sorted(missing)))}.")
        return masks

    def write(self, masks: Masks, agreed: bool = False) -> None:
        """Change masks, and reset the values and optimizer state of the entries that change.

        Rank 0's masks are sent to the other ranks, unless all are known to have `agreed` on them.
        """
        masks = self._with_followers(masks)
        self.writes += 1
        self.loads.forget()
        optimizer_groups = self.optimizer_groups()
        for batch in in_batches({name: masks[name]} for name in sorted(masks)):
            if not agreed:
                sent = [name for name, mask in batch.items() if not is_sharded(mask)]
                batch |= zip(sent, ranks.tensors_from_main([batch[n] for n in sent]), strict=True)
            for name, mask in batch.items():
                self.tensors[name].write(mask, optimizer_groups)

    def _with_followers(self, masks: Masks) -> Masks:
        leaders = masks
        if self._chosen.units is not None:
            if masks.keys().isdisjoint(self.targets):
                return masks
            leaders = {name: tensor.mask for name, tensor in self.targets.items()} | masks
        return self._chosen.follower_masks(leaders, self._follower_bounds) | masks

    def restore(self, masks: Masks, latent: Mapping[str, Tensor] | None = None) -> None:
        """Take saved masks, and leave the optimizer's state alone, which is saved beside them."""
        self.writes += 1
        for name, tensor in self.tensors.items():
            self.loads.restore(tensor.parametrization, masks[name])
        self.project()
        if latent is not None:
            for name, values in self._latent_tensors().items():
                values.copy_(latent[name])

    def hidden_from_plain_state(self) -> dict[str, dict[str, Tensor]]:
        """Return what a state dict with stock keys lacks: masks, and latent masks' state."""
        masks = {name: tensor.mask for name, tensor in self.tensors.items()}
        return {"masks": masks, "latent": self._latent_tensors()}

    def stored_weights(self) -> Iterator[tuple[Mask, Tensor]]:
        """Yield the mask and the stored weight wherever pruned entries must be zero."""
        plain = (tensor for tensor in self.tensors.values() if tensor.latent is None)
        return ((tensor.parametrization, tensor.parameter) for tensor in plain)

    def project(self, skipped: Collection[Tensor] = ()) -> None:
        """Zero the pruned entries of every stored weight that is not among the `skipped`."""
        weights = self.stored_weights()
        zero_together((pair for pair in weights if pair[1] not in skipped) if skipped else weights)

    def kept_counts(self, stride: int = 1) -> list[int] | None:
        """Count each mask's kept entries, unless that would need the other ranks."""
        masks = [tensor.mask for tensor in self.tensors.values()]
        if self.is_sharded or not masks or any(mask.is_meta for mask in masks):
            return None
        counts: list[int] = kept_counts([mask.flatten()[::stride] for mask in masks]).tolist()
        return counts

    def note_replacement(self) -> None:
        self.must_be_checked = True

    def note_plain_save(self) -> None:
        self._was_saved_plain = True

    def take_loaded(self) -> None:
        """Make the model exactly what was loaded into it since the last step, with its masks."""
        self.loads.take_all()

    def _note_write(self) -> None:
        self.writes += 1

    def forget_saves_and_loads(self) -> None:
        self._was_saved_plain = False
        self.loads.forget()

    def after_step(self) -> None:
        self.forget_saves_and_loads()
        for tensor, mask in self.derived:
            mask.refresh(tensor.parameter.detach())

    def reset_pruned_state(self) -> None:
        for optimizer, groups in self.optimizer_groups():
            for tensor in self.tensors.values():
                tensor.reset_pruned_state(optimizer, groups)

    def follow_sharding(self) -> None:
        for tensor in self.tensors.values():
            if tensor.needs_sharding():
                tensor.follow_sharding()
        if not self.is_sharded and any(t.parametrization.is_sharded for t in self.tensors.values()):
            # FSDP2 gathers the shards without reading `weight`, so they are zeroed beforehand.
            self._projecting = self._model.register_forward_pre_hook(self._project, prepend=True)

    def batch_zeroing(self) -> None:
        """On an accelerator, have each forward pass zero all pruned entries in one operation.

        That takes hooks on the model, which `torch.cuda.make_graphed_callables` would refuse. So
        it starts only with the first step.
        """
        if any(is_batchable(stored) for _, stored in self.stored_weights()):
            watch_forward_passes(self._model)
            self._inner_modules = list(self._model.modules())[1:]

    def has_inner_hooks(self) -> bool:
        return any(map(has_hooks, self._inner_modules))

    def check_for_replaced_layers(self, updates_masks: bool) -> None:
        """Refuse to train on if a masked layer has left the model, and that spoils the sparsity.

        It does if a dense layer has come in its place, or if later updates would still share the
        budget with it. Under masks that stay as they are, a layer may simply be deleted.
        """
        new = {
            name: slot
            for name, slot in find_slots(self._model).items()
            if slot.is_layer_weight and slot.module not in self._first_modules
        }
        for name, slot in new.items():
            is_copy = (mask := mask_of(slot)) is not None and mask.owner is None
            if is_copy and updates_masks and self._is_stepped(slot.parameter):
                raise UsageError(
                    f"{name} is a copy of a masked layer, whose mask the schedule would miss. "
                    "Call st.sparsify after the layer is copied, as by PEFT's modules_to_save."
                )
        if not (gone := self.tensors.keys() - self.present_names().keys()):
            return
        has_new_dense_layer = any(slot.mask is None for slot in new.values())
        if has_new_dense_layer or updates_masks:
            raise UsageError(
                f"{', '.join(sorted(gone))} left the model after st.sparsify, so the model would "
                "not have the sparsity that you asked for. Replace or resize layers first, or "
                "exclude those that you replace later."
            )

    def remove(self) -> None:
        if self._projecting is not None:
            self._projecting.remove()
        for tensor in self.tensors.values():
            tensor.remove()

    def _is_stepped(self, parameter: Tensor) -> bool:
        held = any(parameter in groups for _, groups in self.optimizer_groups())
        return held and parameter.grad is not None

    def _project(self, *_: object) -> None:
        self.project()

    def _latent_tensors(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": values
            for name, tensor in self.targets.items()
            if tensor.latent is not None
            for key, values in {
                "stored": tensor.parameter.detach(),
                **tensor.latent.state_dict(),
            }.items()
        }
