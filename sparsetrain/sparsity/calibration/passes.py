"""Running calibration batches through a model, one block at a time.

The model's own forward pass runs each time, so each block gets every argument that it would. The
pass ends after the block in question, and finished blocks hand back a saved output without running.
"""

import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base import ranks
from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.base.precision import without_autocast
from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.calibration.layer_inputs import as_matrices, input_rows, real_rows
from sparsetrain.sparsity.calibration.statistics import InputStatistics
from sparsetrain.sparsity.calibration.undoing import Undo
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.examples import run_example, tensors_in
from sparsetrain.sparsity.layers.fused import FusedProducts, Product
from sparsetrain.sparsity.layers.names import Slot

_Rows = Tensor | list[Tensor]
_PADDING_MASKS = ("attention_mask", "decoder_attention_mask")


@dataclass(frozen=True)
class Calibration:
    """The calibration batches, with the options for running them."""

    batches: Sequence[Any]
    """Inputs of the model, or functions that call the model that they are given."""
    undo: Undo = field(default_factory=Undo)
    is_quiet: bool = False
    is_rehearsal: bool = False
    """Whether only to check the setup, with one pass and no pruning."""
    how_to_shrink: str = "Give calibration= smaller batches, or fewer"
    """What to advise if memory runs out, in the words of whoever chose the batches."""

    @classmethod
    def of(cls, given: Any) -> "Calibration":
        if isinstance(given, Calibration):
            return given
        if isinstance(given, str) or not isinstance(given, Iterable):
            raise UsageError(
                f"calibration= must hold batches, and {type(given).__name__} does not."
            )
        batches = [given] if isinstance(given, Tensor | Mapping) else list(given)
        if not batches:
            raise UsageError("calibration= is empty. If it is a generator, it may be used up.")
        return cls(batches)


@dataclass
class CalibratedBlock:
    """A block of the model, or a layer that lies in none."""

    name: str
    module: nn.Module
    weights: list[str]
    calls: int = 0
    """How often the module is called in one forward pass."""


class _PassEnded(Exception):
    pass


class Passes:
    """Runs the calibration batches, and gathers the statistics of each layer's inputs."""

    def __init__(
        self,
        model: nn.Module,
        slots: Mapping[str, Slot],
        calibration: Calibration,
        globs: str | Sequence[str] | None,
    ) -> None:
        self._model, self._slots, self._calibration = model, slots, calibration
        self._padding: dict[str, Tensor] = {}
        self._attentions = {
            m.out_proj.weight: m for m in model.modules() if isinstance(m, nn.MultiheadAttention)
        }
        #: The real tokens of the latest self-attention that was told them, in its own layout.
        self._attended: Tensor | None = None
        #: For each batch, the output of the last of the blocks that need not run again.
        self._saved: dict[int, Any] = {}
        #: How many blocks, from the first on, need not run again.
        self._done = 0
        self.blocks = self._in_order_of_use(_blocks_of(model, slots, globs))

    def block_by_block(
        self, is_full: bool
    ) -> Iterator[tuple[CalibratedBlock, dict[str, InputStatistics]]]:
        """Yield each block with the statistics of its layers' inputs.

        The caller may change a block's weights, and later blocks are then measured on its new
        outputs.
        """
        for number, block in enumerate(self.blocks):
            if not self._calibration.is_quiet and ranks.is_main():
                print(
                    f"Calibrating {number + 1} of {len(self.blocks)}: {block.name}", file=sys.stderr
                )
            if self._done and not self._can_skip(number):
                self._done = 0
            statistics = {name: self._empty(name, is_full) for name in block.weights}
            with self._watching(block.weights, partial(_add_to, statistics)):
                for index in range(len(self._calibration.batches)):
                    self._run_through(number, index, self._done, saves=True)
            self._done = number if len(self._saved) == len(self._calibration.batches) else 0
            yield block, _finished(statistics)
            statistics.clear()

    def all_at_once(self) -> dict[str, InputStatistics]:
        """Gather the diagonal statistics of every layer, in one pass over each batch."""
        statistics = {name: self._empty(name, False) for name in self._slots}
        with self._watching(self._slots, partial(_add_to, statistics)):
            for index in range(len(self._calibration.batches)):
                self._run_through(len(self.blocks) - 1, index, 0, saves=False)
        return _finished(statistics)

    def _empty(self, name: str, is_full: bool) -> InputStatistics:
        weight = as_matrices(self._slots[name].parameter.detach(), self._slots[name])
        products = torch.promote_types(weight.dtype, torch.float32) if is_full else None
        return InputStatistics(len(weight), weight.shape[2], weight.device, products)

    def _in_order_of_use(self, blocks: list[CalibratedBlock]) -> list[CalibratedBlock]:
        called: list[int] = []

        def note_call(number: int, *_: object) -> None:
            called.append(number)

        with ExitStack() as stack:
            for number, block in enumerate(blocks):
                stack.enter_context(block.module.register_forward_hook(partial(note_call, number)))
            self._run(0)
        for number, block in enumerate(blocks):
            block.calls = called.count(number)
        # Blocks that the first batch skips go last. Other batches may reach them, as with experts.
        return [blocks[number] for number in dict.fromkeys([*called, *range(len(blocks))])]

    def _can_skip(self, number: int) -> bool:
        """Whether saved outputs give this block the inputs that a whole pass does.

        They do not where it needs an earlier block's output too, as a decoder or a U-Net does.
        """
        seen: list[list[Tensor]] = []
        for skipped in (0, self._done):
            seen.append([])
            note = lambda _, rows: seen[-1].append(_sums(rows))  # noqa: E731
            with self._watching(self.blocks[number].weights, note):
                try:
                    self._run_through(number, 0, skipped, saves=False)
                except UsageError:
                    return False
        return len(seen[0]) == len(seen[1]) > 0 and all(map(torch.equal, *seen))

    def _run_through(self, number: int, index: int, skipped: int, saves: bool) -> None:
        """Run batch `index` up to the end of block `number`, without the first `skipped` blocks.

        With `saves`, the output of the block before it is kept, so that later passes can skip that.
        """
        block, calls = self.blocks[number], 0
        before: list[Any] = []

        def end_after_last_call(*_: object) -> None:
            nonlocal calls
            calls += 1
            if calls == block.calls:
                raise _PassEnded

        def keep(_module: nn.Module, _inputs: object, output: Any) -> None:
            before.append(_copied(output))

        with ExitStack() as stack:
            for done in self.blocks[:skipped]:
                stack.enter_context(_returning(done.module, self._saved[index]))
            if saves and number:
                stack.enter_context(self.blocks[number - 1].module.register_forward_hook(keep))
            stack.enter_context(block.module.register_forward_hook(end_after_last_call))
            self._run(index)
        if before:
            self._saved[index] = before[-1]
        elif saves:
            self._saved.pop(index, None)

    def _run(self, index: int) -> None:
        batch = self._calibration.batches[index]
        if not callable(batch) and not any(tensor.numel() for tensor in tensors_in(batch)):
            raise UsageError(f"Calibration batch {index} is empty, or holds no tensor.")
        try:
            with (
                self._model.register_forward_pre_hook(self._note_padding, with_kwargs=True),
                suppress(_PassEnded),
            ):
                if callable(batch):
                    batch(self._model)
                else:
                    run_example(self._model, batch)
        except Exception as error:  # It is the user's model on the user's data.
            if isinstance(error, UsageError) or is_out_of_memory(error):
                raise
            raise UsageError(
                f"The model cannot take calibration batch {index}: {described(error)}. A batch is "
                "a tensor, a tuple of arguments or a mapping of keywords, without the labels."
            ) from None

    def _note_padding(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
        masks = {
            k: m for k in _PADDING_MASKS if isinstance(m := given.get(k), Tensor) and m.dim() == 2
        }
        if not all(((mask == 0) | (mask == 1)).all() for mask in masks.values()):
            raise UsageError(
                "A calibration batch gives the model an attention_mask with values other than 0 "
                "and 1. If those are labels, leave them out."
            )
        self._padding, self._attended = {key: mask.bool() for key, mask in masks.items()}, None

    def _real_tokens(self, name: str, inputs: Tensor) -> Tensor | None:
        """Return the attention mask that fits this layer's inputs, if the batch has one."""
        keys = _PADDING_MASKS[::-1] if "decoder" in name else _PADDING_MASKS
        masks = (self._padding[key] for key in keys if key in self._padding)
        fitting = (m for m in masks if inputs.shape[:-1] in (m.shape, (m.numel(),)))
        return next((mask.to(inputs.device) for mask in fitting), None)

    @contextmanager
    def _watching(
        self, names: Collection[str], see: Callable[[str, _Rows], object]
    ) -> Iterator[None]:
        """Inside the block, call `see(name, rows)` with the inputs of each named weight."""
        by_weight = {self._slots[name].parameter: name for name in names}

        def see_inputs(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
            inputs, real = next(tensors_in([args, kwargs])), self._attended
            if real is None or real.shape != inputs.shape[:-1]:
                real = self._real_tokens(name, inputs)
            with without_autocast(inputs.device):
                for rows in input_rows(layer, inputs, real):
                    see(name, rows)

        def see_product(product: Product) -> None:
            if product.is_self_attention and (attention := self._attentions.get(product.weight)):
                # The layers after it see the same tokens, and are not told which are padding.
                real = product.real
                self._attended = real if real is None or attention.batch_first else real.t()
            if (name := by_weight.get(product.weight)) is None:
                return
            groups = [
                real_rows(p.values, self._real_tokens(name, p.values) if p.real is None else p.real)
                for p in product.inputs()
            ]
            with without_autocast(product.weight.device):
                see(name, groups)

        with ExitStack() as stack:
            for name in names:
                if self._slots[name].kind.is_fused:
                    continue
                for layer, _ in self._slots[name].owners:
                    hook = partial(see_inputs, name)
                    stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            if self._attentions or any(self._slots[name].kind.is_fused for name in names):
                stack.enter_context(FusedProducts(see_product))
            yield


def _add_to(statistics: Mapping[str, InputStatistics], name: str, rows: _Rows) -> None:
    for group, own in enumerate([rows] if isinstance(rows, Tensor) else [r[None] for r in rows]):
        statistics[name].add(own, group)


def _sums(rows: _Rows) -> Tensor:
    return rows.sum(1) if isinstance(rows, Tensor) else torch.cat([own.sum(0) for own in rows])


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


@contextmanager
def _returning(module: nn.Module, output: Any) -> Iterator[None]:
    """Inside the block, `module` returns a copy of `output` without running."""
    own_forward, copy = vars(module).get("forward"), _copied(output)
    module.forward = lambda *_, **__: copy
    try:
        yield
    finally:
        del module.forward
        if own_forward is not None:
            module.forward = own_forward


def _copied(output: Any) -> Any:
    """Clone the tensors of a block's output, since later code may change them in place."""
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, output)


def _finished(statistics: dict[str, InputStatistics]) -> dict[str, InputStatistics]:
    """Check the statistics, and turn their sums into means over the rows of all ranks."""
    for name, own in statistics.items():
        own.finish()
        if not min(own.counts):
            raise UsageError(
                f"No calibration input reaches {name}, or only padding does. Give other batches, "
                "or exclude the layer."
            )
        if not own.is_finite():
            raise UsageError(
                f"The inputs of {name} are not finite (NaN or inf) on the calibration batches."
            )
    return statistics
