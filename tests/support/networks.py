"""Networks written as users write theirs."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import sparsetrain as st


class Tutorial(nn.Module):
    """Functional calls, `view`, dropout, a concatenation, and layers that must stay dense."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, padding="same")
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.mirrored = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
        self.norm = nn.GroupNorm(2, 16)
        self.last = nn.Conv2d(16, 4, (3, 1), stride=(2, 1))
        self.fc = nn.Linear(4 * 3 * 8, 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.first(x)), 2)
        x = functional.dropout(x + self.mirrored(x), 0.3, self.training)
        x = self.last(self.norm(torch.cat([x, self.depthwise(x).sigmoid()], 1)))
        return self.fc(x.view(x.size(0), -1))


def flat(file=None):
    """For the toy data. Given a file, it loads its weights as a pretrained model does."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.ReLU(), nn.Linear(8, 4))
    if file is not None:
        model.load_state_dict(torch.load(file))
    return model


def drawn_by_numpy():
    model = flat()
    model[1].weight.data = torch.tensor(np.random.randn(8, 256) / 16).float()
    return model


def two_of_four():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 32), nn.Linear(32, 10))
    st.sparsify(model, None, st.methods.magnitude(0.5, pattern="2:4"), exclude=["1"])
    return model
