"""Small networks for the block backend, and a comparison that allows for half precision."""

import torch
from torch import nn

BLOCKS = "block16x16"


def expanded(blocks, side=16):
    blocks = torch.as_tensor(blocks, dtype=torch.bool)
    return blocks.repeat_interleave(side, 0).repeat_interleave(side, 1)


def network(device="cpu", second=nn.Linear):
    """It takes 32 features. The blocks differ in size, so that rounding does not reorder them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 48), nn.Tanh(), second(48, 48))
    with torch.no_grad():
        for layer in model[::2]:
            sizes = 0.5 + torch.rand(len(layer.weight) // 16, layer.weight.shape[1] // 16)
            layer.weight.normal_(std=0.2).mul_(torch.kron(sizes, torch.ones(16, 16)))
            layer.bias.normal_(std=0.2)
    return model.to(device)


def assert_near(found, expected, dtype=torch.float16):
    """Allow a few roundings to `dtype` of the largest entry. The interpreter truncates bfloat16."""
    assert found.shape == expected.shape
    largest = float(expected.detach().abs().max()) if expected.numel() else 0
    tolerance = 4 * torch.finfo(dtype).eps * largest
    torch.testing.assert_close(
        found.cpu().double(), expected.cpu().double(), rtol=0, atol=tolerance
    )


def backends(sparsifier):
    return [layer.backend for layer in sparsifier.report().layers if layer.masked]


def reasons(sparsifier):
    return [layer.reason for layer in sparsifier.report().layers if layer.masked]
