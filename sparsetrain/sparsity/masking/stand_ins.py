"""Other libraries' methods that are wrapped on one model, while it is masked or frozen."""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsetrain.base.torch_internals.modules import own_modules, own_parameters, remove_save_hook
from sparsetrain.errors import UsageError, warn
from sparsetrain.sparsity.layers.names import Masking, masked_attributes, unwrap, wrappers
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking import adapter_files, frozen_sets, peft_layers
from sparsetrain.sparsity.masking.install import posing_as_stock
from sparsetrain.sparsity.masking.pretrained import saving_pretrained
from sparsetrain.sparsity.masking.saving import plain_state_dict


class _StandIn:
    """An attribute of one module that takes the place of its class's method."""

    method: str

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    @classmethod
    def suits(cls, module: nn.Module) -> bool:
        return inspect.isfunction(getattr(type(module), cls.method, None))


class SavePretrained(_StandIn):
    """Makes `save_pretrained` write a stock model, without masks or frozen sets."""

    method = "save_pretrained"
    _has_warned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        save = getattr(type(self._model), self.method)
        call = inspect.signature(save).bind(self._model, *args, **kwargs)
        for arguments in (call.arguments, call.arguments.get("kwargs", {})):
            if arguments.get("state_dict") is not None:
                arguments["state_dict"] = plain_state_dict(self._model, arguments["state_dict"])
        if is_adapter := saves_only_adapters(self._model):
            self._say_what_is_left_out(Path(call.arguments.get("save_directory", "")))
        with (
            saving_pretrained(),
            adapter_files.marked(self._model) if is_adapter else nullcontext(),
        ):
            return save(*call.args, **call.kwargs)

    def _say_what_is_left_out(self, folder: Path) -> None:
        # In a checkpoint of transformers' Trainer, the pruning is in the optimizer's state.
        if self._has_warned or re.fullmatch(r"checkpoint-\d+", folder.name):
            return
        chains = (c for module in self._model.modules() for c in masked_attributes(module).values())
        if not all(chain.original.requires_grad for chain in chains):
            self._has_warned = True
            warn(
                "save_pretrained writes only the adapter, and not the pruned base that it needs. "
                "To ship the model, save model.merge_and_unload(). To keep the two apart, save "
                "copy.deepcopy(model).unload() too."
            )


def saves_only_adapters(model: nn.Module) -> bool:
    """Whether this is a model of PEFT's, or one of transformers' that was given an adapter."""
    return hasattr(type(model), "peft_config") or bool(vars(model).get("_hf_peft_config_loaded"))


class _AddAdapter(_StandIn):
    """Refuses an adapter of PEFT's that cannot train under a mask.

    That includes one which moves a part of a pruned weight into itself. What its initialiser leaves
    of the weight is dense, and the mask would cut into it.
    """

    method = "update_layer"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        chains = [c for module in self._model.modules() for c in masked_attributes(module).values()]
        before = {
            chain: chain.original.detach().clone()
            for chain in chains
            if not (chain.original.is_meta or is_sharded(chain.original) or chain[0].mask.all())
        }
        # PEFT makes a convolution's factors from the class of its base, which must be a stock one.
        convolutions = [m for m in self._model.modules() if hasattr(m, "kernel_size")]
        with posing_as_stock(filter(masked_attributes, convolutions)):
            result = getattr(type(self._model), self.method)(self._model, *args, **kwargs)
        for chain, values in before.items():
            kept = chain[0].mask
            if not torch.equal(chain.original.detach()[kept], values[kept]):
                chain.original.data = values
                raise UsageError(
                    "This adapter's initialiser rewrites the weight beneath it, as PiSSA and OLoRA "
                    "do, and a masked weight cannot hold the dense result. Use LoRA's default "
                    "initialiser, or give PEFT st.bake(model), whose zeros will then be filled."
                )
        if peft_layers.is_tuner_layer(self._model):
            peft_layers.check_tuner(self._model)
            peft_layers.forget_adapter(self._model, args[0] if args else kwargs["adapter_name"])
        return result


class _TunerForward(_StandIn):
    """Masks a LoRA's product in the forward pass."""

    method = "forward"

    @classmethod
    def suits(cls, module: nn.Module) -> bool:
        return peft_layers.is_tuner_layer(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._model
        if not any(map(masked_attributes, layer.modules())):
            return type(layer).forward(layer, *args, **kwargs)
        if torch.compiler.is_compiling():  # The pass edits a module, which a graph cannot hold.
            return torch.compiler.disable(peft_layers.forward)(layer, *args, **kwargs)
        return peft_layers.forward(layer, *args, **kwargs)


class _LoraProduct(_StandIn):
    """Masks a LoRA's product where PEFT merges it, or takes it out again."""

    method = "get_delta_weight"

    @classmethod
    def suits(cls, module: nn.Module) -> bool:
        return peft_layers.is_lora(module)

    def __call__(self, adapter: str) -> Any:
        return peft_layers.product(self._model, adapter)


class _LoraMerge(_StandIn):
    """Refuses to merge a LoRA that was trained without the mask."""

    method = "merge"

    @classmethod
    def suits(cls, module: nn.Module) -> bool:
        return peft_layers.is_lora(module)

    def __call__(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        peft_layers.check_can_merge(self._model, adapter_names)
        getattr(type(self._model), self.method)(self._model, safe_merge, adapter_names)


class _LoadAdapter(_StandIn):
    """Leaves an adapter that was saved without masks as it was trained, with a dense product."""

    method = "load_adapter"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model
        load = getattr(type(model), self.method)
        given = inspect.signature(load).bind(model, *args, **kwargs).arguments
        result = load(model, *args, **kwargs)
        source, name = given.get("model_id", given.get("peft_model_id")), given.get("adapter_name")
        config = getattr(model, "peft_config", {}).get(name := name or "default")
        if source is not None and config is not None:
            peft_layers.set_dense(model, not adapter_files.was_masked(source, config), name)
        return result


class _CombineAdapters(_StandIn):
    """Makes a weighted sum of adapters act under the masks as its parts did."""

    method = "add_weighted_adapter"

    def __call__(
        self, adapters: Any, weights: Any, adapter_name: str, *args: Any, **kw: Any
    ) -> Any:
        combine = getattr(type(self._model), self.method)
        with peft_layers.combining(self._model, adapters, adapter_name):
            return combine(self._model, adapters, weights, adapter_name, *args, **kw)


class _AdapterKeys(_StandIn):
    """PEFT lists the keys that an adapter's file must have for a layer that it trains in full."""

    method = "adapter_state_dict_load_map"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with saving_pretrained():
            return getattr(type(self._model), self.method)(self._model, *args, **kwargs)


class _MatchTarget(_StandIn):
    """Keeps `target_modules` from matching the modules that a mask adds below its layer."""

    method = "_check_target_module_exists"

    def __call__(self, config: Any, key: str) -> Any:
        if "parametrizations" in key.split("."):
            return False
        return getattr(type(self._model), self.method)(config, key)

    @classmethod
    def suits(cls, module: nn.Module) -> bool:
        return isinstance(inspect.getattr_static(type(module), cls.method, None), staticmethod)


class _InjectAdapter(_StandIn):
    """Lets PEFT build an adapter that was saved under masks, and one for `target_parameters`."""

    method = "inject_adapter"

    def __call__(self, model: nn.Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        config = vars(self._model).get("peft_config", {}).get(adapter_name)
        inject = partial(getattr(type(self._model), self.method), self._model, model, adapter_name)
        if config is None:
            return inject(*args, **kwargs)
        adapter_files.take_mark(config)
        result = self._with_full_names(model, config, partial(inject, *args, **kwargs))
        peft_layers.check_tuners(model, ())
        adapter_files.check_masks(model, adapter_name, config)
        return result

    @staticmethod
    def _with_full_names(model: nn.Module, config: Any, inject: Callable[[], Any]) -> Any:
        """In a masked module, PEFT finds a `target_parameters` entry only by its full name."""
        if not (given := getattr(config, "target_parameters", None)):
            return inject()
        endings = tuple(f".{name}" for name in given)
        config.target_parameters = [
            *given,
            *(
                name
                for path, module in model.named_modules()
                if masked_attributes(module)
                for name, _ in module.named_parameters(path, recurse=False)
                if name.endswith(endings)
            ),
        ]
        try:
            return inject()
        finally:
            config.target_parameters = given


class _StockFirst(_StandIn):
    """Lists what masks and frozen sets add last, so that a zip with a stock model fits."""

    def __call__(self, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        added = []
        for name, tensor in getattr(type(self._model), self.method)(
            self._model, prefix, *args, **kwargs
        ):
            if _is_added(self._model, name.removeprefix(prefix).lstrip(".")):
                added.append((name, tensor))
            else:
                yield name, tensor
        yield from added

    @property
    def __func__(self) -> Any:
        """torch.compile takes this for a bound method, and looks for the stock function in it."""
        return getattr(type(self._model), self.method)


class _Buffers(_StockFirst):
    method = "named_buffers"


class _Parameters(_StockFirst):
    method = "named_parameters"

    @classmethod
    def suits(cls, module: nn.Module) -> bool:
        return any(isinstance(part, Masking) and own_parameters(part) for part in module.modules())


def _put_added_keys_last(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix)]:
        if _is_added(model, key.removeprefix(prefix)):
            state[key] = state.pop(key)


def _is_added(model: nn.Module, name: str) -> bool:
    """Whether a tensor of this name is one that the stock model lacks."""
    if "parametrizations." not in name and not name.endswith("_frozen"):
        return False
    module, (*path, key) = model, name.split(".")
    for part in path:
        if isinstance(module := own_modules(module).get(part, nn.Module()), Masking):
            return True
    return key in frozen_sets.names_in(module) or isinstance(own_modules(module).get("0"), Masking)


_KINDS = (
    *(SavePretrained, _AddAdapter, _AdapterKeys, _InjectAdapter, _LoadAdapter),
    *(_MatchTarget, _TunerForward, _LoraProduct, _LoraMerge, _CombineAdapters),
)
#: Where Accelerate keeps a module's `forward`, once it has put a hook in its place.
_HOOKED_FORWARD = "_old_forward"
_KINDS_OF_THE_WHOLE = (_Buffers, _Parameters)


def needs_stand_ins(module: nn.Module) -> bool:
    return any(kind.suits(module) for kind in _KINDS)


def add_stand_ins(module: nn.Module, kinds: Sequence[Any] = _KINDS) -> None:
    for kind in kinds:
        if not kind.suits(module):
            continue
        if kind is _TunerForward and _HOOKED_FORWARD in vars(module):
            vars(module)[_HOOKED_FORWARD] = kind(module)
        elif kind is _TunerForward and inspect.ismethod(vars(module).get("forward")):
            vars(module)["forward"] = kind(module)  # A hook that was removed has left it there.
        elif kind.method not in vars(module):
            vars(module)[kind.method] = kind(module)


def pass_order_on(child: nn.Module, parent: nn.Module) -> None:
    """Make a wrapper list the tensors of a masked model in the order in which that does."""
    for kind in _KINDS_OF_THE_WHOLE:
        if isinstance(vars(child).get(kind.method), kind):
            vars(parent).setdefault(kind.method, kind(parent))


def refresh_stand_ins(model: nn.Module) -> None:
    """Wrap the model's methods while anything in it is masked or frozen, and unwrap them after."""
    is_needed = any(masked_attributes(m) or frozen_sets.names_in(m) for m in model.modules())
    for module in model.modules():
        if is_needed:
            add_stand_ins(module)
            continue
        remove_save_hook(module, _put_added_keys_last)
        for name in [name for name, value in vars(module).items() if isinstance(value, _StandIn)]:
            del vars(module)[name]
            if name == _HOOKED_FORWARD:
                vars(module)[name] = type(module).forward.__get__(module)
    if is_needed:
        if _Buffers.method not in vars(root := unwrap(model)):
            root.register_state_dict_post_hook(_put_added_keys_last)
        for wrapper in wrappers(model):
            add_stand_ins(wrapper, _KINDS_OF_THE_WHOLE)
