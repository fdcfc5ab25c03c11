"""A researcher's own data, models, tasks, optimizers and callbacks. Configs name them."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from sparsetrain import data, tasks
from sparsetrain.base import ranks

#: Overrides for a run of each task, of about twenty steps.
LANGUAGE = (
    *("data._target_=tests.support.own_problem.sentences", "model=gpt", "model.features=16"),
    *(
        "model.heads=2",
        "model.dropout=0.1",
        "train.batch_size=8",
        "train.epochs=3",
        "optim.lr=0.02",
    ),
)
REGRESSION = (
    *("data._target_=tests.support.own_problem.curves", "model.width=0.1", "optim.lr=0.02"),
    *("train.batch_size=32", "train.epochs=3"),
)
OWN_TASK = (*REGRESSION, "task._target_=tests.support.own_problem.Pinball")
VOCABULARY, LONGEST = 12, 10


class NoisyCurves(Dataset):
    """Each reading is augmented by all three of the global generators."""

    def __init__(self, count, seed):
        self.inputs = np.random.default_rng(seed).normal(size=(count, 6))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        noise = torch.randn(()).item() + random.gauss(0, 1) + np.random.normal()
        return self.inputs[index] + 0.01 * noise, self.inputs[index, 0] - self.inputs[index, 1]


def curves(seed: int = 0):
    return NoisyCurves(200, seed), NoisyCurves(51, seed + 1)


def counting(count, seed):
    """Sentences of unequal length, in which each token is the one before it plus one."""
    draw = random.Random(seed)
    starts = [(draw.randrange(VOCABULARY), draw.randint(2, LONGEST)) for _ in range(count)]
    return [[(start + i) % VOCABULARY for i in range(size)] for start, size in starts]


def padded(texts):
    tokens = torch.tensor([text + [0] * (LONGEST - len(text)) for text in texts])
    lengths = torch.tensor([len(text) for text in texts])
    return {"input_ids": tokens, "attention_mask": torch.arange(LONGEST) < lengths[:, None]}


def sentences():
    return data.from_torch(counting(56, 0), counting(21, 1), collate=padded)


def blobs(classes: int = 3):
    labels = torch.arange(90) % classes
    return TensorDataset(torch.randn(90, 5) + 3 * functional.one_hot(labels, 5), labels)


class Pinball:
    """A task written from the protocol alone. It calls the model twice, and draws from NumPy."""

    measures = (
        tasks.Measure("pinball", "pinball loss", ".3f", higher_is_better=False),
        tasks.Measure("coverage", format=".1%"),
    )

    def example(self):
        return torch.zeros(1, 6)

    def count(self, batch):
        return len(batch[0])

    def loss(self, model, batch):
        inputs, targets = batch
        shift = 1e-3 * np.random.normal() if model.training else 0
        errors = targets - (model(inputs + shift) + model(inputs - shift))[:, 0] / 2
        return torch.maximum(0.9 * errors, -0.1 * errors).sum()

    def evaluator(self):
        def sums(model, batch):
            covered = model(batch[0])[:, 0] >= batch[1]
            return {"pinball": self.loss(model, batch), "coverage": covered.sum()}

        return tasks.Evaluator(sums)


class Net(nn.Sequential):
    def __init__(self, input_shape, classes, hidden: int = 16):
        size = int(np.prod(input_shape))
        super().__init__(
            nn.Flatten(), nn.Linear(size, hidden), nn.Tanh(), nn.Linear(hidden, classes)
        )


def squares(model):
    return 0.01 * model.fc1.weight.square().sum()


class Failing(Net):
    """Raises in its third training step, on one rank."""

    def __init__(self, input_shape, classes, rank: int = 0):
        super().__init__(input_shape, classes)
        self.rank, self.steps = rank, 0

    def forward(self, inputs):
        self.steps += self.training
        if self.steps == 3 and ranks.rank() == self.rank:
            raise ArithmeticError(f"It broke on rank {self.rank}.")
        return super().forward(inputs)
