"""A model whose default targets have changed. Run under release 2, this wrote the sample states."""

import io
import lzma
import sys
from pathlib import Path

import torch
from torch import nn

import sparsetrain as st

TOKENS = torch.arange(24).view(4, 6) * 5 % 6
EARLIER = ["attention.out_proj", "gate", "experts", "head"]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.memory = nn.Embedding(6, 4), nn.RNN(4, 4)
        self.attention, self.gate = nn.MultiheadAttention(4, 1), nn.Linear(4, 2)
        self.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.head = nn.Linear(4, 6)

    def forward(self, tokens):
        features, _ = self.memory(self.tokens(tokens))
        features, _ = self.attention(features, features, features)
        outputs = torch.stack([expert(features) for expert in self.experts], -1)
        return self.head((outputs * self.gate(features).softmax(-1)[..., None, :]).sum(-1))


def started(method, seed=0, **options):
    torch.manual_seed(seed)
    optimizer = torch.optim.Adam((model := Routed()).parameters(), 0.01)
    return model, optimizer, st.sparsify(model, optimizer, method, total_steps=12, **options)


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(TOKENS).square().mean().backward()
        optimizer.step()


if __name__ == "__main__":
    states = {}
    for name in ("snfs", "movement"):
        parts = started(getattr(st.methods, name)(0.5, interval=2))
        train(*parts[:2], 5)
        states[name] = [part.state_dict() for part in parts]
    torch.save(states, file := io.BytesIO())
    Path(sys.argv[1]).write_bytes(lzma.compress(file.getvalue()))
