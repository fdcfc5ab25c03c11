"""Prune a quarter of the units of many architectures, shrink them, and check the results.

For each model, the shrunk outputs must equal the masked ones on a new input, and the reported FLOPs
must equal PyTorch's count on the shrunk model. The weights are random, so nothing is downloaded.
Name models to check only those, as in `python scripts/check_shrinking.py timm:resnet26d`.
"""

import sys
import warnings
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

import sparsetrain as st
from sparsetrain import deploy
from sparsetrain.errors import SparsetrainWarning, UsageError
from sparsetrain.sparsity.layers.examples import tensors_in

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.random_networks import as_if_trained, counted_flops

MODELS = {
    "torchvision": "resnet50 mobilenet_v2 densenet121 efficientnet_b0 vit_b_32 alexnet resnet18 "
    "squeezenet1_1 googlenet resnext50_32x4d regnet_y_400mf mnasnet0_5 mobilenet_v3_small "
    "shufflenet_v2_x0_5 convnext_tiny swin_t lraspp_mobilenet_v3_large",
    "timm": "vit_tiny_patch16_224 deit_tiny_distilled_patch16_224 resnest14d seresnet18 "
    "ghostnet_050 repvgg_a0 dla34 cspresnet50 rexnet_100 xception41 ese_vovnet19b_dw "
    "mobilevit_xxs poolformer_s12 mixer_s32_224",
    "transformers": "bert gpt2 llama qwen3",
}
SIDE = 64
_TEXT_SIZES = {
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "vocab_size": 100,
}
_TEXT_MODELS = {
    "bert": {"intermediate_size": 512},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 2},
    "llama": {"intermediate_size": 384, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 384, "num_key_value_heads": 4, "head_dim": 16},
}


def build(library: str, name: str) -> tuple[nn.Module, Tensor]:
    """Make a model, and a batch of four inputs for it."""
    if library == "transformers":
        config = transformers.AutoConfig.for_model(
            name, **_TEXT_SIZES, **_TEXT_MODELS.get(name, {})
        )
        head = "SequenceClassification" if name == "bert" else "CausalLM"
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
        return model, torch.randint(3, 100, (4, 8))
    if library == "timm":
        has_fixed_size = timm.get_pretrained_cfg(name).fixed_input_size or "mixer" in name
        model = timm.create_model(name, **({"img_size": SIDE} if has_fixed_size else {}))
    else:
        options = {"vit": {"image_size": SIDE}, "googlenet": {"init_weights": False}}
        options["lraspp"] = {"weights_backbone": None}
        model = torchvision.models.get_model(name, **options.get(name.partition("_")[0], {}))
    return model, torch.randn(4, 3, SIDE, SIDE)


def parameters(model: nn.Module) -> int:
    return sum(tensor.numel() for tensor in model.parameters())


def check(library: str, name: str) -> bool:
    torch.manual_seed(0)
    model, inputs = build(library, name)
    example, other = inputs.chunk(2)
    dense = counted_flops(as_if_trained(model), example)
    method = st.methods.magnitude(0.25, "uniform", pattern="channel+head")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SparsetrainWarning)
        sparsifier = st.sparsify(model, None, method, example=example)
        smaller = deploy.shrink(model, example)
    with torch.no_grad():
        masked, shrunk = (next(tensors_in(each(other))) for each in (model, smaller))
    error = float((masked - shrunk).abs().max() / masked.abs().max())
    reported, counted = sparsifier.report().flops, counted_flops(smaller, example)
    is_right = error < 1e-4 and abs(reported - counted) < 1e-9 * dense
    print(
        f"{'ok  ' if is_right else 'FAIL'} {name:32} parameters "
        f"{parameters(smaller) / parameters(model):.3f}, FLOPs {counted / dense:.4f} "
        f"(reported {reported / dense:.4f}), relative error {error:.0e}",
        flush=True,
    )
    for warning in caught:
        if issubclass(warning.category, SparsetrainWarning):
            print(f"     {str(warning.message)[:200]}")
    return is_right


def main() -> int:
    everything = [f"{library}:{name}" for library in MODELS for name in MODELS[library].split()]
    failures = 0
    for chosen in sys.argv[1:] or everything:
        try:
            failures += not check(*chosen.split(":"))
        except UsageError as error:
            print(f"FAIL {chosen}: {error}")
            failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
