"""Putting a Mask on a module and taking it off again.

`torch.nn.utils.parametrize` gives each parametrized module a class of its own. The fixes that
masks need live on that class, so they vanish with it and leave a stock module behind.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import Tensor, nn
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
from sparsetrain.sparsity.layers.sharding import TENSOR_PARALLELISM, is_sharded
from sparsetrain.sparsity.masking import attribute, loading, saving
from sparsetrain.sparsity.masking.copies import StaleMaskCheck
from sparsetrain.sparsity.masking.latent_mask import LatentMask
from sparsetrain.sparsity.masking.mask import Mask
from sparsetrain.sparsity.masking.recomputing import recomputing_forward
from sparsetrain.sparsity.masking.write_through import WriteThrough


class _Chain(parametrize.ParametrizationList):
    """A chain of parametrizations whose parameter stays in its module, under the stock name."""

    #: The dict of the module's parameters, and the parameter's name in it.
    home: tuple[dict[str, Any], str]

    @property
    def original(self) -> Any:
        parameters, key = self.home
        return parameters.get(key)

    @original.setter
    def original(self, _value: Tensor) -> None:
        raise UsageError(
            "A masked weight is held by its module, under its stock name. Assign it there. For "
            "functional_call, take the tensors from named_parameters() and named_buffers()."
        )


class _NotPicklableError(UsageError, RuntimeError):
    """It is also the RuntimeError that PyTorch raises for any parametrized module."""


def install(module: nn.Module, key: str, mask: Mask) -> None:
    """Put `mask` on the parameter `key` of `module`, which stays the same object."""
    parameters = own_parameters(module)
    stock = dict(parameters)
    # Registering resets the parameter's gradient accumulator, on which an existing DDP waits. So
    # a stand-in is registered, and the real parameter goes back to its old place afterwards.
    parameters[key] = nn.Parameter(stock[key].detach(), requires_grad=False)
    parametrize.register_parametrization(module, key, mask, unsafe=True)
    parameters.clear()
    parameters.update(stock)
    chain = masked_attributes(module)[key]
    del chain.original
    chain.__class__, chain.home = _Chain, (parameters, key)
    mask.guard(stock[key])
    generated: Any = type(module)
    if "stock_class" not in vars(generated):
        _extend_class(generated)
    # The property comes before the parameter of that name, when the attribute is looked up.
    setattr(generated, key, property(lambda owner: attribute.read(owner, key)))
    if isinstance(mask, LatentMask) and mask.is_recomputed:
        generated.forward = recomputing_forward
    if (after_layer := getattr(mask, "after_layer", None)) is not None:
        module.register_forward_hook(after_layer, with_kwargs=True)


def _extend_class(generated: Any) -> None:
    generated.stock_class = generated.__bases__[0]
    generated.__deepcopy__, generated.__getstate__ = _independent_copy, _refuse_pickling
    generated.__setattr__, generated.__delattr__ = _set_attribute, _delete_attribute
    generated.register_parameter = _register_parameter
    generated.state_dict = saving.state_dict_of_masked
    set_state_loader(generated, loading.load_into_masked)
    # A conversion such as `.to()`, or a load, may swap a parameter's contents and lose its hooks.
    after_conversions(generated, _follow_conversion)
    after_loads(generated, _renew_guards)


def _renew_guards(module: nn.Module) -> None:
    for chain in masked_attributes(module).values():
        chain[0].guard(chain.original)


def _follow_conversion(module: nn.Module) -> None:
    _renew_guards(module)
    for chain in masked_attributes(module).values():
        chain[0].update_kernel()


def uninstall(module: nn.Module, key: str) -> None:
    """Take the mask off. The class is exchanged and not edited, since a copy may share it."""
    generated, chains = type(module), own_modules(module)["parametrizations"]
    remove_forward_hook(module, getattr(chains[key][0], "after_layer", None))
    # Quantisation-aware training moves a mask to a chain of PyTorch's, which holds the parameter.
    own_parameters(module)[key] = chains.pop(key).original
    if len(chains):
        members = {name: member for name, member in vars(generated).items() if name != key}
        module.__class__ = type(generated.__name__, generated.__bases__, members)
    else:
        del own_modules(module)["parametrizations"]
        module.__class__ = generated.__bases__[0]
    refresh_recurrent_caches(module)


@contextmanager
def posing_as_stock(
    modules: Iterable[nn.Module], class_for: Callable[[nn.Module], type] | None = None
) -> Iterator[None]:
    """Inside the block these masked modules have their stock class, and the stored weights.

    `class_for` may name a subclass of it for a module to have instead.
    """
    changed = []
    try:
        for module in modules:
            generated, chains = type(module), own_modules(module)["parametrizations"]
            # Where the user has a parametrization of their own, the module stays as it is.
            links = [link for chain in chains.values() for link in own_modules(chain).values()]
            is_ours = all(isinstance(chain, _Chain) for chain in chains.values())
            if is_ours and all(isinstance(link, Mask) for link in links):
                changed.append((module, generated))
                stock = generated.__bases__[0] if class_for is None else class_for(module)
                object.__setattr__(module, "__class__", stock)
        yield
    finally:
        for module, generated in changed:
            object.__setattr__(module, "__class__", generated)


def check_removable(module: nn.Module, key: str) -> None:
    if key not in vars(type(module)) or is_fsdp_managed(masked_attributes(module)[key]):
        raise UsageError(
            "This model was sharded after it was masked, and FSDP2 holds on to its masked "
            "modules. For stock weights, use st.plain_state_dict(model)."
        )


def _is_masked(module: nn.Module, name: str) -> bool:
    is_computed = isinstance(getattr(type(module), name, None), property)
    return is_computed and name in masked_attributes(module)


def _has_lost(module: nn.Module, name: str) -> bool:
    return name not in own_parameters(module)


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
    stem = name[:-2]
    if name[-2:] in ("_g", "_v") and _is_masked(module, stem) and _has_lost(module, stem):
        _refuse_weight_norm(module, name, parameter)
        return
    if name.endswith("_orig") and _is_masked(module, name.removesuffix("_orig")):
        raise UsageError(
            "torch.nn.utils.prune cannot take a masked weight. Use sparsifier.set_masks, or call "
            "sparsifier.remove() first."
        )
    if not _is_masked(module, name):
        module.stock_class.register_parameter(module, name, parameter)
    elif parameter is not None and is_sharded(parameter):  # As parallelize_module does.
        raise UsageError(TENSOR_PARALLELISM)
    else:
        attribute.assign(module, name, parameter)


def _refuse_weight_norm(module: nn.Module, name: str, parameter: Any) -> None:
    """The hook-based weight norm has deleted the weight, and gives its values back as `_v`."""
    if name.endswith("_v"):
        is_computed = isinstance(parameter, WriteThrough)
        own_parameters(module)[name[:-2]] = parameter.source.stored if is_computed else parameter
        raise UsageError(
            "Weight norm cannot take a masked weight. Call sparsifier.remove() first. It has "
            "replaced the parameter, so build the optimizer again."
        )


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
    for key, chain in masked_attributes(module).items():
        origin, copied = chain[0], masked_attributes(replica)[key]
        is_derived = isinstance(origin, LatentMask) and origin.is_derived
        if origin.owner is not None and not (origin.is_sharded or is_derived):
            copied[0].on_read = StaleMaskCheck(origin, copied[0], copied.original)
    return replica
