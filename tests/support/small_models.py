"""Two small networks, and a loop of one's own to train them with."""

import torch
from torch import nn
from torch.nn import functional


def mlp(seed=0, bias=True):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 12, bias=bias), nn.Tanh(), nn.Linear(12, 4, bias=bias))


def convnet(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        *(nn.Conv2d(4, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)),
    )


def batch(model, step=0):
    generator = torch.Generator().manual_seed(step)
    convolutional = any(isinstance(module, nn.Conv2d) for module in model.modules())
    inputs = torch.randn((16, 4, 5, 5) if convolutional else (16, 8), generator=generator)
    weight = next(model.parameters())
    return inputs.to(weight), torch.randint(4, (16,), generator=generator).to(weight.device)


def loss_of(model, step=0):
    inputs, labels = batch(model, step)
    return functional.cross_entropy(model(inputs), labels)


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):

        def closure(step=step):
            optimizer.zero_grad()
            loss = loss_of(model, step)
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.1, "momentum": 0.9, **options})


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def stored(module, key="weight"):
    return module.parametrizations[key].original


def coin_flips(tensor, seed=0):
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < 0.5
