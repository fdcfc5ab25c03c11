"""Small networks and loops for the block backend, and comparisons that allow for half precision."""

import math

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

import sparsetrain as st
from sparsetrain.kernels.blocks import costs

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


def let_small_layers_win(monkeypatch):
    """Make `auto` take any layer from 40% of sparsity on."""
    monkeypatch.setattr(costs, "wins", lambda side, weights, sparsity: sparsity >= 0.4)
    monkeypatch.setattr(costs, "fewest_tokens", lambda weights: 0)


class Loop:
    """A user's own loop on `network`, whose batches follow from the step."""

    def __init__(
        self, model, method, backend, dtype=torch.float16, micro_batches=1, is_scaled=False, steps=6
    ):
        self.model = self.forward = model
        self.device, self.stored = model[0].weight.device, model[0].weight.dtype
        self.dtype, self.micro_batches, self.seed = dtype, micro_batches, 0
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        self.scaler = torch.amp.GradScaler(self.device.type, 64, enabled=is_scaled)
        self.sparsifier = st.sparsify(
            model, self.optimizer, method, total_steps=steps, backend=backend, scaler=self.scaler
        )

    def backward(self):
        """Return the last micro-batch's outputs, and all gradients."""
        self.optimizer.zero_grad()
        for _ in range(self.micro_batches):
            self.seed += 1
            inputs = torch.randn(3, 7, 32, generator=torch.Generator().manual_seed(self.seed))
            inputs = inputs.to(self.device, self.stored).requires_grad_()
            with torch.autocast(self.device.type, self.dtype, enabled=self.stored != self.dtype):
                outputs = self.forward(inputs)
            self.scaler.scale((outputs.float() - 1).square().mean()).backward()
        gradients = [leaf.grad.clone() for leaf in (inputs, *self.model.parameters())]
        return [outputs.detach().clone(), *gradients]

    def step(self):
        results = self.backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return results


def assert_train_alike(ours, theirs, steps):
    for _ in range(steps):
        for found, expected in zip(ours.step(), theirs.step(), strict=True):
            assert found.dtype == expected.dtype
            assert_near(found, expected, ours.dtype)
        for name, mask in theirs.sparsifier.masks.items():
            assert torch.equal(ours.sparsifier.masks[name], mask)


def classifier(input_shape, classes):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(math.prod(input_shape), 16), nn.ReLU(), nn.Linear(16, classes)
    )


def train_alike_under_ddp():
    """Run on each rank. The ranks have other batches, and must end with the same weights."""
    distributed.init_process_group("gloo")
    method = st.methods.rigl(0.5, pattern=BLOCKS, interval=2, drop_fraction=0.9, end="100%")
    loops = [Loop(network(), method, backend) for backend in ("sparse", "masked")]
    for loop in loops:
        loop.forward, loop.seed = DistributedDataParallel(loop.model), 100 * distributed.get_rank()
    assert_train_alike(*loops, steps=3)
    assert backends(loops[0].sparsifier) == ["block", "block"]
    assert loops[0].sparsifier.last_update.grown
    weight = loops[0].model[2].weight.detach().clone()
    distributed.broadcast(weight, 0)
    assert torch.equal(weight, loops[0].model[2].weight)
    distributed.destroy_process_group()
