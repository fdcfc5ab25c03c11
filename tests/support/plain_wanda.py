"""Wanda at 50% by whole forward passes of unpadded examples, with hooks and no shortcuts."""

from collections import defaultdict
from functools import partial

import torch
from torch import nn


def _see_layer(seen, name, _layer, args):
    seen[f"{name}.weight", None].append(args[0].reshape(-1, args[0].shape[-1]))


def _see_experts(seen, name, experts, args):
    first = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
    for number, weight in enumerate(getattr(experts, first)):
        if len(args) == 1:  # Llama 4 scales the tokens, by 0 where they are not routed.
            rows = args[0].view(experts.num_experts, -1, args[0].shape[-1])[number]
            gate, up = (rows @ weight).chunk(2, -1)
            hidden = up * experts.act_fn(gate)
        else:
            rows = args[0][(args[1] == number).any(-1)]
            hidden = rows @ (weight if experts.is_transposed else weight.T)
            if experts.has_bias:
                hidden = hidden + getattr(experts, f"{first}_bias")[number]
            activation = getattr(experts, "_apply_gate" if experts.has_gate else "act_fn")
            hidden = activation(hidden)
        seen[f"{name}.{first}", number].append(rows)
        seen[f"{name}.down_proj", number].append(hidden)


@torch.no_grad()
def plain_wanda(model, blocks, examples, masks):
    """Prune the weights that `masks` names, and return the masks that were worked out here.

    Those that no hook can serve take the given mask, and are not returned.
    """
    found = {}
    for prefix in blocks:
        seen, hooks = defaultdict(list), []
        for name, module in model.get_submodule(prefix).named_modules(prefix=prefix):
            if isinstance(module, nn.Linear) or hasattr(module, "nf"):
                hooks.append(module.register_forward_pre_hook(partial(_see_layer, seen, name)))
            elif f"{name}.down_proj" in masks and "Shared" not in type(module).__name__:
                hooks.append(module.register_forward_pre_hook(partial(_see_experts, seen, name)))
        for example in examples:
            model(**example)
        for hook in hooks:
            hook.remove()
        for (name, expert), rows in seen.items():
            if name not in masks:
                continue
            module, weight = model.get_submodule(name.rpartition(".")[0]), model.get_parameter(name)
            mask = found.setdefault(name, torch.zeros_like(weight, dtype=torch.bool))
            if expert is not None:
                weight, mask = weight[expert], mask[expert]
            if getattr(module, "is_transposed", not isinstance(module, nn.Linear)):
                weight, mask = weight.T, mask.T
            norms = torch.cat(rows).double().norm(dim=0)
            scores = weight.abs() * (norms if norms.any() else 1)
            order = scores.argsort(dim=1, descending=True, stable=True)
            mask.scatter_(1, order[:, : weight.shape[1] // 2], True)
        for name in masks:
            if name.startswith(f"{prefix}."):
                model.get_parameter(name).mul_(found.get(name, masks[name]))
    return found
