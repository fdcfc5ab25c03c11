"""Running a model on a device that has room for only one of its blocks at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsetrain.base.torch_internals.dispatch import without_function_modes
from sparsetrain.base.torch_internals.modules import own_buffers, own_parameters
from sparsetrain.base.torch_internals.tensors import map_leaves
from sparsetrain.errors import UsageError, described
from sparsetrain.sparsity.layers.blocks import block_names
from sparsetrain.sparsity.layers.names import unwrap
from sparsetrain.sparsity.layers.sharding import is_sharded


class _Copies:
    """Puts copies on a device in the place of some modules' tensors, until `put_back`."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        self.by_original: dict[Tensor, Tensor] = {}
        self._places = [
            (tensors, key, original)
            for module in modules
            for tensors in (own_parameters(module), own_buffers(module))
            for key, original in tensors.items()
            if original is not None
        ]
        # All are copied before any is put in place, since the device's memory may run out.
        with without_function_modes(), torch.inference_mode(False):
            for _, _, original in self._places:
                if original not in self.by_original:
                    copy = original.detach().to(device)
                    is_parameter = isinstance(original, nn.Parameter)
                    self.by_original[original] = nn.Parameter(copy, False) if is_parameter else copy
        for tensors, key, original in self._places:
            tensors[key] = self.by_original[original]

    def put_back(self) -> None:
        for tensors, key, original in self._places:
            tensors[key] = original
        self._places, self.by_original = [], {}


class Streaming:
    """Keeps what lies outside the blocks on a device, with the block that was called last."""

    def __init__(self, model: nn.Module, device: torch.device, stack: ExitStack) -> None:
        self.device = device
        self.skipped: set[nn.Module] = set()
        """The modules whose calls need no weights, since they hand back a saved output."""
        blocks = dict.fromkeys(model.get_submodule(name) for name in block_names(model))
        holders = Counter(module for block in blocks for module in block.modules())
        self._block: list[nn.Module] = []
        self._inside = _Copies([], device)
        self._outside = _Copies((m for m in model.modules() if holders[m] != 1), device)
        stack.callback(self._outside.put_back)
        stack.callback(lambda: self._inside.put_back())
        for block in blocks:
            members = [module for module in block.modules() if holders[module] == 1]
            # Every member has the hook, since a model may call a part of a block by itself.
            for module in members:
                fetch = partial(self._fetch, members)
                stack.enter_context(module.register_forward_pre_hook(fetch, prepend=True))
        stack.enter_context(
            model.register_forward_pre_hook(self._send_arguments, with_kwargs=True, prepend=True)
        )

    def note_write(self, original: Tensor) -> None:
        """Bring the device's copy of a tensor up to date, if it has one."""
        for copies in (self._outside, self._inside):
            if original in copies.by_original:
                copies.by_original[original].copy_(original)

    def _fetch(self, members: list[nn.Module], called: nn.Module, _inputs: object) -> None:
        if members is not self._block and called not in self.skipped:
            self._inside.put_back()
            self._block = []
            self._inside, self._block = _Copies(members, self.device), members

    def _send_arguments(self, _model: nn.Module, args: Any, kwargs: Any) -> Any:
        send = lambda leaf: leaf.to(self.device) if isinstance(leaf, Tensor) else leaf  # noqa: E731
        return map_leaves(send, (args, kwargs))


@contextmanager
def streaming_to(model: nn.Module, device: str | torch.device | None) -> Iterator[Streaming | None]:
    """Stream the model's blocks inside the block. It gives None if there is nothing to move."""
    if device is None:
        yield None
        return
    try:
        target = torch.empty(0, device=device).device  # With its index, as tensors name it.
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UsageError(f"The device {device!r} cannot be used: {described(error)}") from None
    if any(tensor.is_meta or is_sharded(tensor) for tensor in model.parameters()):
        raise UsageError(
            f"The blocks of an offloaded or sharded model cannot be moved to {device}. Name no "
            "device, and it runs where Accelerate or FSDP2 has put it."
        )
    is_there = all(tensor.device == target for tensor in model.parameters())
    with ExitStack() as stack:
        yield None if is_there else Streaming(model, target, stack)


@contextmanager
def streamed(model: nn.Module, device: str | torch.device) -> Iterator[None]:
    """Evaluate a model on a device that is too small for it, one block at a time.

    Inside the block, the model's arguments go to `device`, and its outputs are there. What lies
    outside its blocks, such as the embeddings and the head, stays there throughout. Each block is
    copied there when it is called, so large batches are faster. Gradients are off, and changes to
    weights and buffers do not last.

    Args:
        model: A stock or masked model, which stays where it is.
        device: Where to compute.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).eval()
        >>> with st.streamed(model, "cuda" if torch.cuda.is_available() else "cpu"):
        ...     model(torch.ones(3, 4)).shape
        torch.Size([3, 2])
    """
    with torch.no_grad(), streaming_to(unwrap(model), device):
        yield
