"""Methods of transformers and PEFT that are wrapped on one model, while it is masked or frozen."""

import inspect
from typing import Any

import torch
from torch import nn

from sparsetrain.errors import UsageError
from sparsetrain.sparsity.layers.names import masked_attributes
from sparsetrain.sparsity.layers.sharding import is_sharded
from sparsetrain.sparsity.masking import frozen_sets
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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        save = getattr(type(self._model), self.method)
        call = inspect.signature(save).bind(self._model, *args, **kwargs)
        for arguments in (call.arguments, call.arguments.get("kwargs", {})):
            if arguments.get("state_dict") is not None:
                arguments["state_dict"] = plain_state_dict(self._model, arguments["state_dict"])
        with saving_pretrained():
            return save(*call.args, **call.kwargs)


class _AddAdapter(_StandIn):
    """Refuses an adapter of PEFT's that moves a part of a pruned weight into itself.

    What such an initialiser leaves of the weight is dense, and the mask would cut into it.
    """

    method = "update_layer"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        chains = [c for module in self._model.modules() for c in masked_attributes(module).values()]
        before = {
            chain: chain.original.detach().clone()
            for chain in chains
            if not (chain.original.is_meta or is_sharded(chain.original) or chain[0].mask.all())
        }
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
        return result


_KINDS = (SavePretrained, _AddAdapter)


def needs_stand_ins(module: nn.Module) -> bool:
    return any(kind.suits(module) for kind in _KINDS)


def add_stand_ins(module: nn.Module) -> None:
    for kind in _KINDS:
        if kind.suits(module) and kind.method not in vars(module):
            vars(module)[kind.method] = kind(module)


def refresh_stand_ins(model: nn.Module) -> None:
    """Wrap the model's methods while anything in it is masked or frozen, and unwrap them after."""
    is_needed = any(masked_attributes(m) or frozen_sets.names_in(m) for m in model.modules())
    for module in model.modules():
        if is_needed:
            add_stand_ins(module)
            continue
        for kind in _KINDS:
            if isinstance(vars(module).get(kind.method), kind):
                del vars(module)[kind.method]
