"""Running a scheduler's calibration passes, and reading their statistics."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from sparsetrain.base import ranks
from sparsetrain.base.out_of_memory import if_memory_runs_out
from sparsetrain.base.precision import allowing_tf32
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.calibration import layer_inputs
from sparsetrain.sparsity.calibration.passes import CalibratedBlock, Passes
from sparsetrain.sparsity.calibration.statistics import InputStatistics
from sparsetrain.sparsity.calibration.streaming import streaming_to
from sparsetrain.sparsity.calibration.watching import eager_experts
from sparsetrain.sparsity.layers.names import find_slots
from sparsetrain.sparsity.masking.peft_layers import parameters_in_sight
from sparsetrain.sparsity.masking.preservation import preserved_buffers, preserved_generators
from sparsetrain.sparsity.parts.network import Network

Blocks = str | Sequence[str] | None
_MOST_LISTED = 8


@contextmanager
def passes_over(network: Network, blocks: Blocks, user: str) -> Iterator[Passes]:
    """Prepare the model for calibration passes: in eval mode and full precision, until leaving.

    `user` names the method or budget that needs them, for the error if there is no calibration
    data.
    """
    if network.calibration is None:
        raise UsageError(f"{user} needs calibration=, some batches of the model's inputs.")
    model, stored = network.model, network.as_stored or network
    slots = {name: slot for name, slot in find_slots(model).items() if name in stored.weights}
    with ExitStack() as stack:
        for manager in (torch.no_grad(), preserved_generators(), preserved_buffers(model)):
            stack.enter_context(manager)
        remedy = f"{network.calibration.how_to_shrink}, or exclude the layers with the most inputs."
        stack.enter_context(if_memory_runs_out(f"That was in {user}'s calibration. {remedy}"))
        # Casts that autocast has cached without gradients must not reach a training pass.
        stack.callback(torch.clear_autocast_cache)
        # TF32 would lose the Hessian's small eigenvalues. Attention's fast path calls none of its
        # layers, so their hooks would not fire.
        stack.enter_context(allowing_tf32(False))
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(eager_experts(slots))
        stack.enter_context(_without_rescaling(model))
        stack.enter_context(parameters_in_sight(model, {n: s.parameter for n, s in slots.items()}))
        streaming = stack.enter_context(streaming_to(model, network.calibration.device))
        yield Passes(model.eval(), slots, network.calibration, blocks, streaming)


@contextmanager
def _without_rescaling(model: nn.Module) -> Iterator[None]:
    """Keep transformers' RWKV from dividing its weights in place at its first pass in eval mode.

    They would be saved that way, and divided once more after loading.
    """
    with ExitStack() as stack:
        for module in model.modules():
            if vars(module).get("layers_are_rescaled") is False:
                config = vars(module)["config"]
                stack.callback(setattr, module, "layers_are_rescaled", False)
                stack.callback(setattr, config, "rescale_every", config.rescale_every)
                config.rescale_every = 0
        yield


def statistics_by_block(
    passes: Passes, products: torch.dtype | None = None, warns: bool = True
) -> Iterator[tuple[CalibratedBlock, dict[str, InputStatistics]]]:
    """Yield each block with the checked statistics of its layers' inputs.

    An expert that got no token is given inputs under which its weights rank by magnitude. A weight
    that is used in a function which hides its inputs is left out.
    """
    idle: list[str] = []
    for block, statistics in passes.block_by_block(
        partial(passes.empty_statistics, products=products)
    ):
        for name in block.weights:
            own, slot = statistics[name], passes.slots[name]
            is_expert = layer_inputs.is_routed(name, slot)
            if not any(own.counts) and any(ranks.gathered(passes.was_read(name))):
                del statistics[name]
                continue
            empty = [group for group, count in enumerate(own.counts) if not count]
            if empty and not (is_expert and (len(empty) < len(own.counts) or len(empty) == 1)):
                raise UsageError(
                    f"No calibration input reaches {name}, or only padding does. Give other "
                    "batches, or exclude the layer."
                )
            if not own.is_finite():
                raise UsageError(
                    f"The inputs of {name} are not finite (NaN or inf) on the calibration batches."
                )
            for group in empty:
                own.assume_unit_inputs(group)
                idle.append(f"{name}[{group}]" if len(own.counts) > 1 else name)
        del own  # It must not stay in memory while the next block is gathered.
        yield block, statistics
    if idle and warns:
        warn(
            f"No calibration token was routed to {listed(idle)}, so they were pruned by magnitude "
            "alone. More calibration data would help."
        )


def warn_of_few_rows(sizes: Mapping[str, tuple[int, int]]) -> None:
    """Warn once of all the refitted weights with fewer calibration rows than inputs, given both."""
    if not (short := [name for name, (rows, inputs) in sizes.items() if rows < inputs]):
        return
    worst = min(short, key=lambda name: sizes[name][0] / sizes[name][1])
    rows, inputs = sizes[worst]
    others = [name for name in short if name != worst]
    warn(
        f"{worst} has {inputs:,} inputs to refit, and calibration gives only {rows:,} rows to fit "
        f"them on.{f' There are too few for {listed(others)} as well.' if others else ''} Give "
        "more batches."
    )


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
