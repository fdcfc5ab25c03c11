"""An accelerator named `sim`, whose tensors hold real values on the CPU.

Like CUDA, it refuses to mix with CPU tensors and generators, and it has a generator of its own. It
counts its operations, and the times that the host would have to wait for it. It has CUDA's
functions for graphs and streams. It says nothing of real kernels, their speed or NCCL. Registering
it changes PyTorch for the rest of the process.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types as _batched_by_optimizers
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

from tests.support import simulated_graphs
from tests.support.simulated_graphs import mapped, tensors_in

aten = torch.ops.aten
NAME = "sim"
_CPU = torch.device("cpu")
#: Their results, or the sizes of those, are read by the host.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select"),
    *("bincount", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FACTORIES = {
    "empty": ["memory_format"],
    "arange": ["default", "start", "start_step"],
    "randint": ["default", "low", "generator", "low_generator"],
    **{name: ["default", "generator"] for name in ("rand", "randn", "randperm")},
    **{name: ["default"] for name in ("empty_strided", "zeros", "ones", "full", "scalar_tensor")},
    **{"eye": ["default", "m"], "linspace": ["default"]},
}


@dataclass
class Counts:
    operations: Counter = field(default_factory=Counter)
    """Views and bare allocations start nothing on a device, and do not count."""
    waits: Counter = field(default_factory=Counter)


_counting = []
_library = []


@contextmanager
def counted():
    _counting.append(counts := Counts())
    try:
        yield counts
    finally:
        _counting.pop()


class SimulatedTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=torch.device(NAME, 0),
        )
        tensor.on_host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **(kwargs or {}))

    # With these two, `Module.to` keeps each parameter's identity, as it does for CUDA.
    def __tensor_flatten__(self):
        return ["on_host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return SimulatedTensor(inner["on_host"])

    @property
    def data(self):
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.on_host = other.on_host

    def untyped_storage(self):
        return self.on_host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{NAME}({self.on_host!r})"


def _run(func, *args, **kwargs):
    name = func.overloadpacket.__name__
    tensors = tensors_in((args, kwargs))
    from_host = [each for each in tensors if not isinstance(each, SimulatedTensor) and each.dim()]
    if from_host and name != "copy_" and name not in _INDEXING:
        raise RuntimeError(f"{func} expected all tensors on one device, not on {NAME} and cpu.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{func} expected a generator of {NAME}, not of cpu.")
    target = kwargs.get("device")
    leaves = (target is not None and target.type != NAME) or (
        name == "copy_" and not isinstance(args[0], SimulatedTensor)
    )
    if target is not None and not leaves:
        kwargs["device"] = _CPU
    by_mask = name in _INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
    # A copy from ordinary host memory also waits for the work that is queued.
    waits = name in _WAITING or by_mask or from_host or (leaves and "copy" in name)
    waits = waits or (name == "copy_" and not all(isinstance(t, SimulatedTensor) for t in tensors))
    _count(name, starts=not func.is_view and name != "empty", waits=bool(waits))
    if waits:
        simulated_graphs.note_wait(func)

    wrappers = {id(t.on_host): t for t in tensors if isinstance(t, SimulatedTensor)}
    inner, options = mapped(SimulatedTensor, lambda t: t.on_host, (args, kwargs))
    on_host = [tensor for tensor in tensors if not isinstance(tensor, SimulatedTensor)]
    result = simulated_graphs.run(func, inner, options, on_host)
    if leaves:
        return result
    if not func._schema.is_mutable:
        return mapped(Tensor, SimulatedTensor, result)
    result = mapped(
        Tensor, lambda t: wrappers[id(t)] if id(t) in wrappers else SimulatedTensor(t), result
    )
    if torch.Tag.inplace_view in func.tags:
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


def _count(name, starts, waits=False):
    for counts in _counting:
        counts.operations[name] += starts
        if waits:
            counts.waits[name] += 1


class _Module(backend_registration._DummyBackendModule, simulated_graphs.Functions):
    """What `torch.cuda` is to CUDA."""

    class CUDAGraph(simulated_graphs.Graph):
        def replay(self):
            _count("graph", starts=True)
            super().replay()

    def get_amp_supported_dtype(self):
        """Activation checkpointing enters an autocast block, though one that is switched off."""
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        self.default_generators[0].state.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.default_generators[0].get_state()

    def set_rng_state(self, state, device=None):
        self.default_generators[0].set_state(state)


def register():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    for name in dir(torch.optim.Optimizer):
        if name.endswith("graph_capture_health_check"):
            setattr(torch.optim.Optimizer, name, simulated_graphs.check_is_capturable)
    # oneDNN corrupts memory in a layout that the runner avoids only on the CPU.
    torch.backends.mkldnn.enabled = False
    _library.append(library := torch.library.Library("aten", "IMPL"))
    for name, overloads in _FACTORIES.items():
        for overload in overloads:
            func = getattr(getattr(aten, name), overload)
            library.impl(func, partial(_run, func), "PrivateUse1")
    # `torch.tensor(…, device=)` copies its values without asking the subclass.
    library.impl(aten._copy_from.default, _copy_from, "PrivateUse1")
    # Optimizers take their batched operations only for the types that they know.
    _foreach_utils._foreach_supported_types.append(SimulatedTensor)
    _batched_by_optimizers.append(SimulatedTensor)


def _copy_from(source, target, non_blocking=False):
    return _run(aten.copy_.default, target, source)
