"""A researcher's code that changes with the step, in ways that a graph can and cannot follow."""

import random

import torch
from torch import nn

import sparsetrain as st
from sparsetrain import tasks
from sparsetrain.callbacks import Callback

#: State that no attribute shows.
hidden = {"calls": 0, "factor": 1.0}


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
    def summed_loss(self, outputs, targets):
        hidden["calls"] += 1
        return super().summed_loss(outputs, targets) * (1 + hidden["calls"] / 4)


@st.replayable
class ReadingASecret(tasks.Classification):
    def summed_loss(self, outputs, targets):
        return super().summed_loss(outputs, targets) * hidden["factor"]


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
        hidden["factor"] = 1 / moment.step
