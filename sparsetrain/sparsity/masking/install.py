"""Putting a Mask on a module and taking it off again.

`torch.nn.utils.parametrize` gives each parametrized module a class of its own. The fixes that
masks need live on that class, so they vanish with it and leave a stock module behind.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn
from torch.ao.quantization.observer import PlaceholderObserver
from torch.nn.utils import parametrize

from sparsetrain.base.torch_internals.modules import (
    after_conversions,
    after_loads,
    is_fsdp_managed,
    own_modules,
    own_parameters,
    recurrent_caches,
    refresh_recurrent_caches,
    remove_forward_hook,
    set_state_loader,
)
from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import masked_attributes
from sparsetrain.sparsity.layers.sharding import (
    TENSOR_PARALLELISM,
)
from sparsetrain.sparsity.masking import attribute, saving
from sparsetrain.sparsity.masking.mask import Mask


class _Chain(parametrize.ParametrizationList):
    """Tells its mask when the stored parameter is replaced, as by a load with `assign=True`."""

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self.renew_guard()

    def renew_guard(self) -> None:
        mask, stored = own_modules(self)["0"], own_parameters(self).get("original")
        if stored is not None:
            mask.guard(stored)


# A conversion such as `.to()`, or a load, may swap the parameter's contents and lose its hooks.
after_conversions(_Chain, _Chain.renew_guard)
after_loads(_Chain, _Chain.renew_guard)


class _NotPicklableError(UsageError, RuntimeError):
    """It is also the RuntimeError that PyTorch raises for any parametrized module."""


def install(module: nn.Module, key: str, mask: Mask) -> None:
    """Put `mask` on the parameter `key` of `module`, which stays the same object."""
    order = getattr(type(module), "stock_order", tuple(own_parameters(module)))
    # Registering resets the parameter's gradient accumulator, on which an existing DDP waits. So
    # a stand-in is registered, and the real parameter is put in its place afterwards.
    parameter = module.get_parameter(key)
    own_parameters(module)[key] = nn.Parameter(parameter.detach(), requires_grad=False)
    parametrize.register_parametrization(module, key, mask, unsafe=True)
    chain = masked_attributes(module)[key]
    chain.__class__ = _Chain
    chain.original = parameter
    generated: Any = type(module)
    generated.stock_class, generated.stock_order = generated.__bases__[0], order
    generated.__deepcopy__, generated.__getstate__ = _independent_copy, _refuse_pickling
    generated.__setattr__, generated.__delattr__ = _set_attribute, _delete_attribute
    generated.register_parameter = _register_parameter
    generated.state_dict = saving.state_dict_of_masked
    set_state_loader(generated, saving.load_plain_or_masked)
    setattr(generated, key, property(lambda owner: attribute.read(owner, key)))
    if (after_layer := getattr(mask, "after_layer", None)) is not None:
        module.register_forward_hook(after_layer, with_kwargs=True)


def uninstall(module: nn.Module, key: str) -> None:
    """Hand the stored parameter back to the module, at its old place in `parameters()`.

    The module's class is exchanged and not edited, since a copy of the module may share it.
    """
    generated, chains = type(module), own_modules(module)["parametrizations"]
    remove_forward_hook(module, getattr(chains[key][0], "after_layer", None))
    order, stored = getattr(generated, "stock_order", ()), chains.pop(key).original
    if len(chains):
        members = {name: member for name, member in vars(generated).items() if name != key}
        module.__class__ = type(generated.__name__, generated.__bases__, members)
    else:
        del own_modules(module)["parametrizations"]
        module.__class__ = generated.__bases__[0]
    parameters = own_parameters(module)
    parameters[key] = stored
    for name in order:
        if name in parameters:
            parameters[name] = parameters.pop(name)
    refresh_recurrent_caches(module)


@contextmanager
def posing_as_stock(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside the block these masked modules have their stock class, and the stored weights."""
    changed = []
    try:
        for module in modules:
            generated, chains = type(module), own_modules(module)["parametrizations"]
            # Where the user has a parametrization of their own, the module stays as it is.
            links = [link for chain in chains.values() for link in own_modules(chain).values()]
            if all(isinstance(link, Mask) for link in links):
                changed.append((module, generated, list(chains)))
                own_parameters(module).update({k: chain.original for k, chain in chains.items()})
                object.__setattr__(module, "__class__", generated.__bases__[0])
        yield
    finally:
        for module, generated, keys in changed:
            object.__setattr__(module, "__class__", generated)
            for key in keys:
                del own_parameters(module)[key]


def check_removable(module: nn.Module, key: str) -> None:
    if key not in vars(type(module)) or is_fsdp_managed(masked_attributes(module)[key]):
        raise UsageError(
            "This model was sharded after it was masked, and FSDP2 holds on to its masked "
            "modules. For stock weights, use st.plain_state_dict(model)."
        )


def _is_masked(module: nn.Module, name: str) -> bool:
    is_computed = isinstance(getattr(type(module), name, None), property)
    return is_computed and name in masked_attributes(module)


def _set_attribute(module: Any, name: str, value: Any) -> None:
    if name == "qconfig" and _quantises_dynamically(value):
        raise UsageError("Dynamic quantisation takes only stock layers. Give it st.bake(model).")
    if _is_masked(module, name):
        attribute.assign(module, name, value)
    else:
        module.stock_class.__setattr__(module, name, value)


def _quantises_dynamically(qconfig: Any) -> bool:
    observer = qconfig.activation() if hasattr(qconfig, "activation") else None
    return isinstance(observer, PlaceholderObserver) and observer.is_dynamic


def _delete_attribute(module: Any, name: str) -> None:
    if _is_masked(module, name):
        raise UsageError(attribute.removal_refusal(name))
    module.stock_class.__delattr__(module, name)


def _register_parameter(module: Any, name: str, parameter: nn.Parameter | None) -> None:
    if name.startswith("parametrizations."):  # As parallelize_module does.
        raise UsageError(TENSOR_PARALLELISM)
    if name.endswith("_orig") and _is_masked(module, name.removesuffix("_orig")):
        raise UsageError(
            "torch.nn.utils.prune cannot take a masked weight. Use sparsifier.set_masks, or call "
            "sparsifier.remove() first."
        )
    if _is_masked(module, name):
        attribute.assign(module, name, parameter)
    else:
        module.stock_class.register_parameter(module, name, parameter)


def _refuse_pickling(module: nn.Module) -> NoReturn:
    raise _NotPicklableError(
        "A masked model cannot be pickled. Save st.bake(model), which is a stock module, or "
        "model.state_dict()."
    )


def _independent_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A deep copy with its own generated class, since PyTorch edits a module's class."""
    shared = type(module)
    own: Any = type(shared.__name__, shared.__bases__, dict(vars(shared)))
    replica: nn.Module = own.__new__(own)
    memo[id(module)] = replica
    # A recurrent module caches its masked weights, which may be graph nodes and cannot be copied.
    caches = recurrent_caches(module)
    state = {key: value for key, value in vars(module).items() if key not in caches}
    vars(replica).update(copy.deepcopy(state, memo))
    refresh_recurrent_caches(replica)
    return replica
