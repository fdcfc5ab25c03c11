"""Structured pruning to half the FLOPs, beside torch-pruning: the time to prune, and the result.

Both rank by group magnitude, give every group the same share and round widths to 8. For each, the
share is searched beforehand, so that the network comes nearest to half of the dense FLOPs. The
networks have random weights, and latency is measured in PyTorch on images of 224 pixels.
"""

import copy
import statistics
from collections.abc import Callable
from functools import partial

import timm
import torch
import torch_pruning
import torchvision
from timing import in_turn, median_ratio, run_chosen
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import sparsetrain as st
from sparsetrain import deploy

Prune = Callable[[nn.Module, Tensor, float], nn.Module]


def ours(model: nn.Module, example: Tensor, share: float) -> nn.Module:
    has_heads = any(hasattr(module, "num_heads") for module in model.modules())
    pattern = "channel8+head" if has_heads else "channel8"
    method = st.methods.magnitude(share, "uniform", pattern=pattern)
    st.sparsify(model, None, method, example=example)
    return deploy.shrink(model, example)


def theirs(model: nn.Module, example: Tensor, share: float) -> nn.Module:
    attentions = [module for module in model.modules() if hasattr(module, "num_heads")]
    classifier = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    # A transformer loses heads and MLP width, and keeps its residual stream, as it does in ours.
    kept = [model.patch_embed.proj] if attentions else []
    torch_pruning.pruner.BasePruner(
        model,
        example,
        torch_pruning.importance.GroupMagnitudeImportance(p=2),
        pruning_ratio=share,
        ignored_layers=[classifier, *kept],
        round_to=8,
        num_heads={module.qkv: module.num_heads for module in attentions},
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=share,
    ).step()
    for module in attentions:  # It leaves a model's attributes to its user.
        module.attn_dim = module.qkv.out_features // 3
        module.num_heads = module.attn_dim // module.head_dim
    return model


@torch.no_grad()
def flops(model: nn.Module, example: Tensor) -> int:
    with FlopCounterMode(display=False) as counter:
        model(example)
    return counter.get_total_flops()


def share_for_half(prune: Prune, dense: nn.Module, example: Tensor) -> float:
    low, high, misses = 0.2, 0.6, {}
    for _ in range(6):
        share = (low + high) / 2
        kept = flops(prune(copy.deepcopy(dense), example, share), example) / flops(dense, example)
        misses[share] = abs(kept - 0.5)
        low, high = (share, high) if kept > 0.5 else (low, share)
    return min(misses, key=misses.__getitem__)


def compare(name: str, dense: nn.Module) -> None:
    dense, example = dense.eval(), torch.randn(1, 3, 224, 224)
    libraries = {"sparsetrain": ours, "torch-pruning": theirs}
    shares = {key: share_for_half(prune, dense, example) for key, prune in libraries.items()}
    spares = {key: [copy.deepcopy(dense) for _ in range(3)] for key in libraries}
    networks = {"dense": dense}

    def pruning(key: str) -> Callable[[], None]:
        return lambda: networks.update(
            {key: libraries[key](spares[key].pop(), example, shares[key])}
        )

    to_prune = in_turn({key: pruning(key) for key in libraries}, 3, warmup=0)
    ratios: dict[str, list[str]] = {key: [] for key in libraries}
    for batch_size, rounds in ((1, 25), (8, 7)):
        inputs = torch.randn(batch_size, 3, 224, 224).contiguous(memory_format=torch.channels_last)
        passes = {
            key: partial(network.to(memory_format=torch.channels_last), inputs)
            for key, network in networks.items()
        }
        with torch.no_grad():
            times = in_turn(passes, rounds)
        for key in libraries:
            ratios[key].append(f"{median_ratio(times[key], times['dense']):.2f}× at {batch_size}")
    for key in libraries:
        print(
            f"{name}, {key}: {flops(networks[key], example) / flops(dense, example):.3f}× the "
            f"FLOPs, latency over dense {' and '.join(ratios[key])}, "
            f"pruned in {statistics.median(to_prune[key]):.2f} s"
        )


def resnet50() -> None:
    compare("ResNet-50", torchvision.models.resnet50())


def mobilenet_v2() -> None:
    compare("MobileNetV2", torchvision.models.mobilenet_v2())


def vit() -> None:
    compare("ViT-B/16", timm.create_model("vit_base_patch16_224"))


if __name__ == "__main__":
    run_chosen(__doc__, resnet50, mobilenet_v2, vit)
