"""Training one small network on a backend, to compare it with the masked one."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import sparsetrain as st

STEPS = 5


def sparsified(method, backend, optimizer=None, channels_last=False, steps=STEPS, **options):
    """A network with each kind of layer that kernels take, for inputs of (batch, 4, 6, 6)."""
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(4, 8, 3, padding=1), nn.Tanh()),
        *(nn.Conv2d(8, 8, 2, stride=2, groups=2, bias=False), nn.ELU(inplace=True)),
        *(nn.Flatten(), nn.Linear(72, 16), nn.ELU(inplace=True), Conv1D(8, 16)),
    )
    nn.init.normal_(model[-1].weight, std=0.2)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    optimizer = (optimizer or (lambda p: torch.optim.SGD(p, 0.05, 0.9)))(model.parameters())
    options |= {"total_steps": steps, "backend": backend, "seed": 0}
    return model, optimizer, st.sparsify(model, optimizer, method, **options)


def passes(method, backend, batch=5, wrap=None, **options):
    """Return the outputs, gradients and masks of every step, and the Sparsifier."""
    model, optimizer, sparsifier = sparsified(method, backend, **options)
    forward, seen = model if wrap is None else wrap(model), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        inputs = torch.randn(batch, 4, 6, 6, requires_grad=True)
        outputs = forward(inputs)
        (outputs - torch.randn_like(outputs)).square().mean().backward()
        gradients = {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}
        optimizer.step()
        with torch.no_grad():
            model.eval()
            seen.append((outputs, inputs.grad, gradients, sparsifier.masks, forward(inputs)))
            model.train()
    return seen, sparsifier


def assert_same_passes(method, backend="sparse", wrap=None, **options):
    expected, _ = passes(method, "masked", **options)
    seen, sparsifier = passes(method, backend, wrap=wrap, **options)
    torch.testing.assert_close(seen, expected, rtol=1e-4, atol=1e-5)
    return sparsifier


def ran_on(sparsifier):
    return {(row.backend, row.reason) for row in sparsifier.report().layers if row.masked}
