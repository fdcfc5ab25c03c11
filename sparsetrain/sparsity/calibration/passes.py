"""Running calibration batches through a model, one block at a time.

The model's own forward pass runs each time, so each block gets every argument that it would. The
pass ends after the block in question, and finished blocks hand back a saved output without running.
"""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsetrain.base import ranks
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.calibration import offloading
from sparsetrain.sparsity.calibration.batches import Batch, Calibration, end_pass
from sparsetrain.sparsity.calibration.gathering import Gathering
from sparsetrain.sparsity.calibration.layer_inputs import as_matrices, is_routed, real_rows
from sparsetrain.sparsity.calibration.padding import DataFlow, Placement, Tokens
from sparsetrain.sparsity.calibration.skipping import SavedOutput, returning
from sparsetrain.sparsity.calibration.statistics import Gatherer, InputStatistics
from sparsetrain.sparsity.calibration.streaming import Streaming
from sparsetrain.sparsity.calibration.watching import Use, Watcher
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.examples import tensors_in
from sparsetrain.sparsity.layers.names import Slot
from sparsetrain.sparsity.masking.peft_layers import trained_products

_Gatherer = TypeVar("_Gatherer", bound=Gatherer)
#: For one batch, the saved outputs by the number of their block.
_Saved = dict[int, SavedOutput]


@dataclass
class CalibratedBlock:
    """A block of the model, or a layer that lies in none."""

    name: str
    module: nn.Module
    weights: list[str]
    calls: int = 0
    """How often the module is called in one forward pass."""


class Passes:
    """Runs the calibration batches, and shows each block's inputs to whatever gathers them.

    Use `weight` and `overwrite` for the weights, which may be offloaded or on another device.
    """

    def __init__(
        self,
        model: nn.Module,
        slots: Mapping[str, Slot],
        calibration: Calibration,
        globs: str | Sequence[str] | None,
        streaming: Streaming | None,
    ) -> None:
        self._model, self.slots, self._calibration = model, slots, calibration
        self._streaming, self._watcher = streaming, Watcher(model)
        products = trained_products(model)
        #: They go by name, since Accelerate replaces an offloaded parameter in each pass.
        self._products = {
            n: products[s.parameter] for n, s in slots.items() if s.parameter in products
        }
        self._saves_off_device = bool(streaming) or any(p.is_meta for p in model.parameters())
        #: The running batch with its tokens, and how often each weight has been used on it.
        self._running: tuple[Batch, Tokens] | None = None
        self._uses: Counter[str] = Counter()
        self._batches = [Batch(number, given) for number, given in enumerate(calibration.batches)]
        self.blocks = _blocks_of(model, slots, globs)
        self._put_in_order_of_use()
        self._place_padding()

    def device_of(self, name: str) -> torch.device:
        """Return the device on which a weight's layer runs."""
        slot = self.slots[name]
        if offloading.is_offloaded(slot):
            return offloading.execution_device(slot)
        return slot.parameter.device if self._streaming is None else self._streaming.device

    def weight(self, name: str) -> Tensor:
        """Return a weight on the device of its layer, with the products of its adapters.

        It must not be changed in place.
        """
        stored, product = self._stored(name), self._products.get(name)
        return stored if product is None else stored + product().to(stored.device)

    def _stored(self, name: str) -> Tensor:
        slot = self.slots[name]
        values = offloading.read(slot) if offloading.is_offloaded(slot) else slot.parameter.detach()
        return values.to(self.device_of(name))

    def overwrite(self, name: str, values: Tensor) -> None:
        """Change a weight, so that later passes see it and an error puts it back."""
        slot, undo = self.slots[name], self._calibration.undo
        if (product := self._products.get(name)) is not None:
            # The layer adds the product again. Entries that stay as they were keep their bits.
            stored, added = self._stored(name), product().to(values.device)
            values = torch.where(values == stored + added, stored, values - added)
        if offloading.is_offloaded(slot):
            offloading.overwrite(slot, values, undo)
        else:
            undo.overwrite(slot.parameter, values)
        if self._streaming is not None:
            self._streaming.note_write(slot.parameter)

    def empty_statistics(self, name: str, products: torch.dtype | None = None) -> InputStatistics:
        """Make the usual gatherer for a weight. It sums x xᵀ in `products` or a wider dtype."""
        slot = self.slots[name]
        groups, _, columns = as_matrices(slot.parameter.detach().to("meta"), slot).shape
        dtype = products and torch.promote_types(slot.parameter.dtype, products)
        return InputStatistics(groups, columns, self.device_of(name), dtype)

    def was_read(self, name: str) -> bool:
        """Whether a pass has used the weight outside its layer, perhaps in an unknown function."""
        return name in self._watcher.read

    def block_by_block(
        self,
        gatherer_for: Callable[[str], _Gatherer],
        see_ends: Callable[[CalibratedBlock, Tensor, Tensor], None] | None = None,
    ) -> Iterator[tuple[CalibratedBlock, dict[str, _Gatherer]]]:
        """Yield each block with a finished gatherer for each of its weights.

        Layers that read the same tensor share one. `see_ends` gets the rows of the block's first
        input and first output at each call, without padding. The caller may change a block's
        weights, and later blocks are then measured on its new outputs.
        """
        needs = self._find_needed_outputs()
        saved: list[_Saved] = [{} for _ in self._batches]
        for number, block in enumerate(self.blocks):
            if not self._calibration.is_quiet and ranks.is_main():
                print(
                    f"Calibrating {number + 1} of {len(self.blocks)}: {block.name}", file=sys.stderr
                )
            usable = [_only(own, needs[number]) for own in saved]
            # Every rank must sum the same tensors, so several ranks share no gatherers.
            gathering = Gathering(gatherer_for, may_share=ranks.world_size() == 1)
            with self._watching_ends(block, see_ends):
                self._gather(number, usable, gathering)
            if not gathering.is_sound():
                gathering = Gathering(gatherer_for, may_share=False)
                self._gather(number, usable, gathering)
            gatherers = gathering.finished(block.weights)
            del usable, gathering
            yield block, gatherers
            gatherers.clear()
            wanted = set().union(*needs[number + 1 :])
            for index, batch in enumerate(self._batches):
                if number in wanted:
                    before = _only(saved[index], needs[number])
                    saved[index] |= self._run_through(number, batch, before, saves=True)
                saved[index] = {n: output for n, output in saved[index].items() if n in wanted}

    def _gather(self, number: int, saved: list[_Saved], gathering: Gathering[Any]) -> None:
        def see(use: Use) -> None:
            real = self._real(use.name, use.inputs) if use.real is None else use.real
            gathering.add(use, real)

        with self._watching(self.blocks[number].weights, see):
            for batch, own in zip(self._batches, saved, strict=True):
                self._run_through(number, batch, own)

    def _real(self, name: str, inputs: Tensor) -> Tensor | None:
        if self._running is None:  # The batch calls a part of the model, and not the whole.
            return None
        batch, tokens = self._running
        self._uses[name] += 1
        return batch.placement.real(name, self._uses[name] - 1, inputs, tokens)

    def _watching(self, names: Collection[str], see: Callable[[Use], None]) -> Any:
        return self._watcher.watching({name: self.slots[name] for name in names}, see)

    @contextmanager
    def _watching_ends(
        self, block: CalibratedBlock, see: Callable[[CalibratedBlock, Tensor, Tensor], None] | None
    ) -> Iterator[None]:
        if see is None:
            yield
            return
        entered: list[Tensor] = []

        def keep(_module: nn.Module, args: Any, kwargs: Any) -> None:
            entered.append(next(tensors_in([args, kwargs])).clone())  # It may be changed in place.

        def show(_module: nn.Module, _inputs: object, output: Any) -> None:
            ends = (entered.pop(), next(tensors_in(output)))
            if ends[0].shape[:-1] != ends[1].shape[:-1]:
                raise UsageError(f"The input and output of {block.name} have different tokens.")
            real = self._real(block.name, ends[1])
            see(block, *(real_rows(end.to(ends[1].device), real) for end in ends))

        module = block.module
        with (
            module.register_forward_pre_hook(keep, with_kwargs=True),
            module.register_forward_hook(show),
        ):
            yield

    def _put_in_order_of_use(self) -> None:
        called = self._run_whole(self._batches[0])
        for number, block in enumerate(self.blocks):
            block.calls = called.count(number)
        # Blocks that the first batch skips go last. Other batches may reach them.
        order = dict.fromkeys([*called, *range(len(self.blocks))])
        self.blocks = [self.blocks[number] for number in order]

    def _place_padding(self) -> None:
        """Give each batch its `Placement`, and split those whose padding must be cut off."""
        placements: dict[object, Placement] = {}
        batches: list[Batch] = []
        found: list[Tokens] = []

        def keep_and_end(tokens: Tokens) -> None:
            found.append(tokens)
            end_pass()

        for batch in self._batches:
            found.clear()
            batch.run(self._model, keep_and_end)
            if not found or not found[0].masks:
                batches.append(batch)
                continue
            if (kind := found[0].kind) not in placements:
                placements[kind] = self._placement_of(batch)
            examples = found[0].examples() if placements[kind].unplaced else [None]
            batches += [replace(batch, placement=placements[kind], example=e) for e in examples]
        if not batches:
            raise UsageError("The calibration batches hold only padding.")
        self._batches = batches

    def _placement_of(self, batch: Batch) -> Placement:
        placement, flow = Placement(), DataFlow()

        def note(name: str, inputs: Tensor, has_rows: bool) -> None:
            assert self._running is not None
            placement.note(name, inputs, has_rows, flow, self._running[1])

        def see(use: Use) -> None:
            if use.real is None:
                has_rows = use.window is None and not is_routed(use.name, self.slots[use.name])
                note(use.name, use.inputs, has_rows)

        def see_output(name: str, _module: nn.Module, _inputs: object, output: Any) -> None:
            if (first := next(tensors_in(output), None)) is not None:
                note(name, first, has_rows=True)

        with ExitStack() as stack:
            for block in self.blocks:
                hook = partial(see_output, block.name)
                stack.enter_context(block.module.register_forward_hook(hook))
            stack.enter_context(self._watching(self.slots, see))
            stack.enter_context(flow.following())
            self._run_whole(batch, lambda tokens: tokens.converted(flow.marked))
        return placement

    def _find_needed_outputs(self) -> list[set[int]]:
        """For each block, find the earlier ones whose saved outputs can replace all before it.

        As a rule that is the previous block. A decoder's also needs the last of the encoder's list.
        The set is empty if neither gives what a whole pass does, as in a U-Net.
        """
        batch, blocks = self._batches[0], self.blocks
        homes = {name: number for number, block in enumerate(blocks) for name in block.weights}

        @contextmanager
        def summing(numbers: Sequence[int]) -> Iterator[dict[int, list[Tensor]]]:
            """Note checksums of these blocks' layers' inputs, and of their outputs."""
            sums: dict[int, list[Tensor]] = {number: [] for number in numbers}

            def add(number: int, _module: object, _inputs: object, values: Any) -> None:
                sums[number] += map(_checksum, tensors_in(values))

            with ExitStack() as stack:
                for n in numbers:
                    stack.enter_context(blocks[n].module.register_forward_hook(partial(add, n)))
                names = [name for n in numbers for name in blocks[n].weights]
                see = lambda use: add(homes[use.name], None, None, use.inputs)  # noqa: E731
                stack.enter_context(self._watching(names, see))
                yield sums

        with summing(range(len(blocks))) as expected:
            self._run_whole(batch)
        lists = [block.name.rpartition(".")[0] for block in blocks]
        ends = {number for number in range(len(blocks) - 1) if lists[number] != lists[number + 1]}
        saved: _Saved = {}
        needs: list[set[int]] = []
        for number in range(len(blocks)):
            for tried in ({number - 1}, {number - 1, *saved}):
                if not tried <= saved.keys():
                    continue
                with suppress(UsageError), summing([number]) as sums:
                    output = self._run_through(number, batch, _only(saved, tried), saves=True)
                    got, want = sums[number], expected[number]
                    if len(got) == len(want) > 0 and all(map(torch.equal, got, want)):
                        break
            else:
                tried, output = set(), self._run_through(number, batch, {}, saves=True)
            needs.append(tried)
            saved = {n: kept for n, kept in saved.items() if n in ends} | output
        return needs

    def _run_through(self, number: int, batch: Batch, saved: _Saved, saves: bool = False) -> _Saved:
        """Run a batch to the end of block `number`, and return that block's output if it `saves`.

        Given `saved` outputs, each earlier block returns the next of those without running.
        """
        block, calls, output = self.blocks[number], 0, _Saved()

        def end_after_last_call(_module: nn.Module, _inputs: object, result: Any) -> None:
            nonlocal calls
            calls += 1
            if calls == block.calls:
                if saves:
                    output[number] = SavedOutput(result, self._saves_off_device)
                end_pass()

        with ExitStack() as stack:
            restored = {n: saved[n].restored() for n in saved}
            for earlier, done in enumerate(self.blocks[:number] if saved else ()):
                given = restored[min(n for n in restored if n >= earlier)]
                stack.enter_context(returning(done.module, given))
                if self._streaming is not None:
                    self._streaming.skipped.add(done.module)
                    stack.callback(self._streaming.skipped.discard, done.module)
            stack.enter_context(block.module.register_forward_hook(end_after_last_call))
            self._run(batch)
        return output

    def _run_whole(self, batch: Batch, convert: Callable[[Tokens], Any] | None = None) -> list[int]:
        """Run every block, and list the calls. A language model's logits are not computed."""
        called: list[int] = []

        def note_call(number: int, *_: object) -> None:
            called.append(number)

        def end_if_done(*_: object) -> None:
            if len(set(called)) == len(self.blocks):
                end_pass()

        with ExitStack() as stack:
            for number, block in enumerate(self.blocks):
                stack.enter_context(block.module.register_forward_hook(partial(note_call, number)))
            if (head := _output_embeddings(self._model)) is not None:
                stack.enter_context(head.register_forward_pre_hook(end_if_done))
            self._run(batch, convert)
        return called

    def _run(self, batch: Batch, convert: Callable[[Tokens], Any] | None = None) -> None:
        def start(tokens: Tokens) -> Any:
            self._running = batch, tokens
            self._uses.clear()
            self._watcher.start_pass()
            return convert and convert(tokens)

        try:
            batch.run(self._model, start)
        finally:
            self._running = None


def _only(saved: _Saved, needed: set[int]) -> _Saved:
    """Return the needed outputs, or none if this batch has not reached one of their blocks."""
    return {number: saved[number] for number in needed} if needed <= saved.keys() else {}


def _checksum(values: Tensor) -> Tensor:
    """Sum each feature. Masks hold -inf, and sums of that could be NaN, which equals nothing."""
    rows = values.reshape(-1, values.shape[-1]) if values.numel() and values.dim() else values
    return rows.sum(0, dtype=torch.float32).nan_to_num().cpu()


def _output_embeddings(model: Any) -> nn.Module | None:
    with suppress(AttributeError, NotImplementedError):
        if isinstance(head := model.get_output_embeddings(), nn.Module):
            return head
    return None


def _blocks_of(
    model: nn.Module, slots: Mapping[str, Slot], globs: str | Sequence[str] | None
) -> list[CalibratedBlock]:
    blocks = [
        CalibratedBlock(name, model.get_submodule(name), []) for name in block_names(model, globs)
    ]
    homes = {module: block for block in reversed(blocks) for module in block.module.modules()}
    for name, slot in slots.items():
        layer = _attention_around(slot.module, model) or slot.module
        if (home := homes.get(slot.module) or homes.get(layer)) is None:
            home = homes[layer] = CalibratedBlock(name.rpartition(".")[0] or name, layer, [])
            blocks.append(home)
        home.weights.append(name)
    return [block for block in blocks if block.weights]


def _attention_around(layer: nn.Module, model: nn.Module) -> nn.Module | None:
    """Find the `nn.MultiheadAttention` whose output projection is `layer`, if there is one.

    Such a module uses the projection's weight and never calls it, so a hook on it would not fire.
    """
    found = (
        m for m in model.modules() if isinstance(m, nn.MultiheadAttention) and m.out_proj is layer
    )
    return next(found, None)
