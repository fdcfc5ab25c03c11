"""The networks and steps that bench_kernels.py times. Convnets are channels_last, in fp32."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision
from timing import sgd, stepper
from torch import Tensor, nn

import sparsetrain as st
from sparsetrain import models


def own_vgg16() -> nn.Sequential:
    """As a user would write it, with ReLUs that are not in place."""
    layers, channels = [], 3
    for width in (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512):
        if width:
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
        else:
            layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(512, 10))


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1536, "vocab_size": 256}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, num_attention_heads=8, **sizes))


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    batch: int
    example: tuple[int, ...]
    """The shape of an image, or the length of a text."""
    timings: int
    steps: int = 1
    """How many make one timing."""


OWN_VGG = "VGG-16, own nn.Sequential"
WORKLOADS = {
    "VGG-16": Workload(models.vgg, 128, (3, 32, 32), 5),
    OWN_VGG: Workload(own_vgg16, 128, (3, 32, 32), 5),
    "ResNet-20": Workload(models.resnet, 128, (3, 32, 32), 15),
    "ResNet-50": Workload(torchvision.models.resnet50, 32, (3, 160, 160), 5),
    "Llama": Workload(llama, 8, (128,), 9),
    "LeNet-300-100": Workload(models.lenet_300_100, 128, (1, 28, 28), 30, steps=20),
}


def built(name: str, batch: int | None = None) -> tuple[nn.Module, Tensor]:
    workload, layout = WORKLOADS[name], torch.channels_last
    shape = batch or workload.batch, *workload.example
    if name == "Llama":
        return workload.build(), torch.randint(256, shape)
    inputs = torch.randn(shape).contiguous(memory_format=layout)
    return workload.build().to(memory_format=layout), inputs


def training(
    name: str, method: st.parts.Method | None, backend: str = "sparse", batch: int | None = None
) -> Callable[[], None]:
    """Llama trains with AdamW, and the others with SGD and momentum."""
    model, inputs = built(name, batch)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4) if name == "Llama" else sgd(model)
    if method is not None:
        st.sparsify(model, optimizer, method, backend=backend)
    if name != "Llama":
        return stepper(model, optimizer, inputs, WORKLOADS[name].steps)

    def step() -> None:
        tokens = torch.randint_like(inputs, 256)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()

    return step


def decoding(model: Any, tokens: int = 32) -> Callable[[], object]:
    """Greedy, one token at a time, with the cache of keys and values."""
    length = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return partial(model.generate, torch.ones(1, 1, dtype=torch.long), pad_token_id=0, **length)
