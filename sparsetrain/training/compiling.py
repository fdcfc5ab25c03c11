"""Putting a model under torch.compile, with one compilation for stages and runs side by side."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import nn

from sparsetrain.base.determinism import note_compilation
from sparsetrain.errors import UsageError, suggest
from sparsetrain.sparsity.backends.binding import shared_class
from sparsetrain.sparsity.backends.kernel import Kernel, Outcome
from sparsetrain.sparsity.engine.mask_set import MaskSet
from sparsetrain.sparsity.layers.names import masked_attributes
from sparsetrain.sparsity.masking.install import posing_as_stock
from sparsetrain.training.settings import TrainSettings

#: Each with the mode that makes the same kernels, and no graphs.
_MODES_WITH_CUDA_GRAPHS = {
    "reduce-overhead": "default",
    "max-autotune": "max-autotune-no-cudagraphs",
}
_MODES = ("default", *_MODES_WITH_CUDA_GRAPHS, "max-autotune-no-cudagraphs")
#: The model and settings whose graphs PyTorch's cache now holds. Another stage may reuse them.
_latest: list[object] = []
#: What those graphs run each layer on, by its weight's name. It is known only as they are traced.
_traced: dict[str, Outcome] = {}
_is_shared = ContextVar("is_shared", default=False)


@contextmanager
def shared() -> Iterator[None]:
    """A block for models that are in use at the same time, and that `is_shareable`.

    Only the first of them clears PyTorch's cache. A later one would take away the kernels that the
    others' captured steps refer to.
    """
    _latest.clear()
    token = _is_shared.set(True)
    try:
        yield
    finally:
        _is_shared.reset(token)


def is_shareable(settings: TrainSettings, keeps_pruned_values: bool) -> bool:
    """Whether runs of one model with these settings can use one compilation at the same time.

    Latent masks are compiled for each stage, and torch.compile's own CUDA graphs share one pool of
    memory, in which runs would overwrite each other. Only a run that is replayed has none.
    """
    may_have_graphs = settings.compile in _MODES_WITH_CUDA_GRAPHS and settings.replay is not True
    return not (keeps_pruned_values or may_have_graphs)


def compiled(
    model: nn.Module, masks: MaskSet, settings: TrainSettings, is_replayed: bool = False
) -> nn.Module:
    """Return the module to call in training: `model`, compiled if the settings ask for that."""
    if not settings.compile:
        return model
    options = _options(settings, is_replayed)
    # A rule that keeps pruned values computes its weights, and that belongs in the graph.
    shows_stock = not masks.latent
    shapes = sorted(parameter.shape for parameter in model.parameters())
    # The stages of a run share one object of settings. Holding it keeps its id from being reused.
    kernels = [kernel for kernel in masks.kernels() if isinstance(kernel, Kernel)]
    bound = [(kernel.layer.name, type(kernel)) for kernel in kernels]
    signature = [type(model), shapes, id(settings), settings, shows_stock, bound]
    may_reuse = shows_stock and all(kernel.shares_graphs for kernel in kernels)
    is_in_use = _is_shared.get() and _latest
    if not is_in_use and (not may_reuse or signature != _latest):
        # Other models' graphs would use up the recompile limit and leave this one uncompiled.
        torch.compiler.reset()
        _traced.clear()
    for kernel in kernels if may_reuse else ():
        kernel.traced = _traced.setdefault(kernel.layer.name, Outcome())
    _latest[:] = signature
    note_compilation(next(model.parameters()).device)
    wrapper = cast(nn.Module, torch.compile(model, dynamic=False, **options))
    if shows_stock:
        _hide_masks(wrapper, model, masks)
    return wrapper


def begin_step(settings: TrainSettings) -> None:
    """Tell CUDA graphs, if they are in use, that they may overwrite the last step's outputs."""
    if settings.compile in _MODES_WITH_CUDA_GRAPHS:
        torch.compiler.cudagraph_mark_step_begin()


def _options(settings: TrainSettings, is_replayed: bool) -> dict[str, Any]:
    name = "default" if settings.compile is True else str(settings.compile)
    if is_replayed:  # One graph cannot be replayed while another is captured.
        name = _MODES_WITH_CUDA_GRAPHS.get(name, name)
    if name in _MODES_WITH_CUDA_GRAPHS and settings.accumulate > 1:
        raise UsageError(
            f"train.compile={name} uses CUDA graphs, in which each micro-batch overwrites the "
            "gradients of the last. Use train.accumulate=1, or train.compile=true."
        )
    if name in _MODES:
        return {"mode": name}
    if name not in (backends := torch.compiler.list_backends(exclude_tags=())):
        advice = suggest(name, [*_MODES, *backends])
        raise UsageError(f"train.compile has no backend {name!r}, and no such mode. {advice}")
    return {"backend": name}


def _hide_masks(wrapper: nn.Module, model: nn.Module, masks: MaskSet) -> None:
    """Make the masked modules look like stock ones during each call of `wrapper`.

    Each masked module has a class of its own, for which PyTorch would compile afresh. So the graph
    gets stock modules with the stored weights, whose pruned entries are zeroed just before. Their
    gradients are masked by hooks, outside the graph. A layer that has a kernel keeps it.
    """
    stack = ExitStack()
    layers = [module for module in model.modules() if masked_attributes(module)]

    def before(*_: object) -> None:
        masks.project()
        stack.enter_context(posing_as_stock(layers, shared_class))

    wrapper.register_forward_pre_hook(before)
    wrapper.register_forward_hook(lambda *_: stack.close(), always_call=True)
