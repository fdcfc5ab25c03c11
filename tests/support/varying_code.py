"""A researcher's code that changes with the step, in ways that a graph can and cannot follow."""

import os
import random
from types import SimpleNamespace

import torch
from torch import nn

import sparsetrain as st
from sparsetrain import tasks
from sparsetrain.callbacks import Callback

#: The environment variable of a factor. No walk through Python's objects finds its value.
SECRET = "SPARSETRAIN_TEST_FACTOR"


class Annealed(tasks.Classification):
    """Its loss grows with each call in training."""

    calls = 0

    def summed_loss(self, outputs, targets):
        self.calls += outputs.requires_grad
        return super().summed_loss(outputs, targets) * (1 + self.calls / 10)


@st.replayable
class WronglyDeclared(Annealed):
    pass


class HeirOfDeclared(WronglyDeclared):
    pass


@st.replayable
class CountingInSecret(tasks.Classification):
    def __init__(self, data):
        super().__init__(data)
        self.factors = (1 + calls / 4 for calls in range(1000))

    def summed_loss(self, outputs, targets):
        return super().summed_loss(outputs, targets) * next(self.factors)


@st.replayable
class SwitchingLater(tasks.Classification):
    """Its count is in an object of its own, and matters only long after the first check."""

    def __init__(self, data):
        super().__init__(data)
        self.options = SimpleNamespace(calls=0)

    def summed_loss(self, outputs, targets):
        self.options.calls += 1
        return super().summed_loss(outputs, targets) * (1 if self.options.calls < 15 else 3)


@st.replayable
class ReadingASecret(tasks.Classification):
    def summed_loss(self, outputs, targets):
        return super().summed_loss(outputs, targets) * float(os.environ[SECRET])


@st.replayable
class CountingOnTheDevice(tasks.Classification):
    calls = None

    def summed_loss(self, outputs, targets):
        if self.calls is None or self.calls.device != outputs.device:
            self.calls = outputs.new_zeros(())
        self.calls += 1
        return super().summed_loss(outputs, targets) * (1 + self.calls / 10)


@st.replayable
class ReplacingItsCount(tasks.Classification):
    calls = None

    def summed_loss(self, outputs, targets):
        if self.calls is None or self.calls.device != outputs.device:
            self.calls = outputs.new_zeros(())
        self.calls = self.calls + 1
        return super().summed_loss(outputs, targets) * (1 + self.calls / 10)


@st.replayable
class GivenTheStep(tasks.Classification):
    """`augmented` runs on the host, so it can put the step into the batch."""

    def augmented(self, batch, seed, step):
        images, labels = batch
        return images * torch.full((), 1 / (step + 1), device=images.device), labels


@st.replayable
class Waiting(tasks.Classification):
    def summed_loss(self, outputs, targets):
        return super().summed_loss(outputs, targets) / max(outputs.detach().max().item(), 1)


@st.replayable
class DrawingOnTheHost(tasks.Classification):
    def summed_loss(self, outputs, targets):
        return super().summed_loss(outputs, targets) * (1 + random.random() / 10)


class Net(nn.Sequential):
    def __init__(self, input_shape, classes):
        size = torch.Size(input_shape).numel()
        super().__init__(nn.Flatten(), nn.Linear(size, 8), nn.Dropout(0.1), nn.Linear(8, classes))


@st.replayable
class DeclaredNet(Net):
    pass


def stock_layers(input_shape, classes):
    return nn.Sequential(*Net(input_shape, classes))


def hooked_layers(input_shape, classes):
    model = stock_layers(input_shape, classes)
    model[1].register_forward_hook(lambda layer, inputs, output: 2 * output)
    return model


def hooked_gradient(input_shape, classes):
    model = stock_layers(input_shape, classes)
    model[1].bias.register_hook(lambda gradient: 2 * gradient)
    return model


def patched_layers(input_shape, classes):
    model = stock_layers(input_shape, classes)
    model[2].forward = lambda features: features.tanh()
    return model


def squares(model):
    return 0.01 * model.fc1.weight.square().sum()


@st.replayable
def declared_squares(model):
    return squares(model)


class Descent(torch.optim.Optimizer):
    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(group["lr"] * parameter.grad)


@st.replayable
class DeclaredDescent(Descent):
    pass


class Leaky(st.parts.LatentMask):
    def effective(self, weight):
        return st.parts.straight_through(self.select(weight.detach()), 0.5 * weight)


class LeakyRule(st.parts.GradientRule):
    keeps_pruned_values = True

    def parametrization(self, weight, generator):
        return Leaky(weight)


def leaky(sparsity: float = 0.5, declared: bool = False):
    schedule = st.parts.Cubic(interval=1, continues=True)
    rule = st.replayable(LeakyRule()) if declared else LeakyRule()
    return st.parts.Method(st.parts.Prune(sparsity, schedule=schedule, revives=True), rule=rule)


class Quiet(Callback):
    def on_evaluation(self, moment):
        return {"seen": moment.step}


@st.replayable
class EveryStep(Callback):
    def on_step(self, moment):
        return {"norm": moment.gradients["1.weight"].norm()}


@st.replayable
class MoreDropout(Callback):
    def needs_step(self, step):
        return step == 8

    def on_step(self, moment):
        if moment.step == 8:
            moment.model[2].p = 0.5


@st.replayable
class ChangingTheSecret(Callback):
    def on_evaluation(self, moment):
        os.environ[SECRET] = str(1 / moment.step)


@st.replayable
class FreezingABias(Callback):
    def on_evaluation(self, moment):
        moment.model[1].bias.requires_grad_(False)


def noisy(features):
    return features * random.Random(len(features)).random()


torch.fx.wrap("noisy")


def traced(input_shape, classes):
    class Noisy(Net):
        def forward(self, inputs):
            return noisy(super().forward(inputs))

    return torch.fx.symbolic_trace(Noisy(input_shape, classes))


def scripted(input_shape, classes):
    return stock_layers(input_shape, classes).append(torch.jit.script(nn.Identity()))


def squared(network):
    return {name: weight.square() for name, weight in network.weights.items()}


@st.replayable
def declared_squared(network):
    return squared(network)


def by_squares(sparsity: float = 0.5, declared: bool = False):
    score, always = declared_squared if declared else squared, st.parts.Cubic(0, 0, 1, 0, True)
    prune = st.parts.Prune(sparsity, score, schedule=always, revives=True)
    return st.parts.Method(prune, rule=st.parts.StraightThrough())


class OwnCopyOfMask(st.parts.Kernel):
    """It replaces a tensor at each mask update, which an earlier graph would not see."""

    applies_mask = True

    def refresh(self):
        self.gate = self.layer.mask.float()

    def forward(self, inputs, weight, bias):
        return nn.functional.linear(inputs, weight * self.gate, bias)


@st.replayable
class DeclaredCopyOfMask(OwnCopyOfMask):
    pass
