"""Loops of one's own with CUDA graphs. The same cases run on the simulated device and on CUDA."""

import copy
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import sparsetrain as st
from sparsetrain.sparsity.replay import replayer
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import batch, coin_flips, convnet, mlp, sgd, train

STEPS = 24
SCHEDULED = {
    "gmp": lambda: st.methods.gmp(0.75, interval=4),
    "rigl": lambda: st.methods.rigl(0.75, interval=5),
    "srste": st.methods.srste,
    "snfs": lambda: st.methods.snfs(0.75, interval=8),
}


def on_host(model):
    return {key: value.cpu() for key, value in model.state_dict().items()}


class Loop:
    def __init__(self, device, method, make_model=mlp, make_optimizer=sgd):
        self.model = make_model().to(device)
        self.optimizer = make_optimizer(self.model)
        self.sparsifier = st.sparsify(self.model, self.optimizer, method, total_steps=STEPS)
        self.criterion, self.options = (
            torch.nn.CrossEntropyLoss(),
            SimpleNamespace(weight=1, epoch=0),
        )

    def step(self, inputs, labels):
        loss = self.options.weight * self.criterion(self.model(inputs), labels)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def run(self, step, between=lambda loop, number: None):
        losses = []
        for number in range(STEPS):
            torch.manual_seed(number)
            losses.append(step(*batch(self.model, number)))
            self.options.epoch += 1  # No step reads it.
            between(self, number)
        return [loss.item() for loss in losses]


def replayed_as_eager(make_loop, between=lambda loop, number: None):
    """Return how many steps were replayed."""
    eager, graphed = make_loop(), make_loop()
    step = st.replayed(graphed.step, graphed.model, graphed.optimizer)
    assert graphed.run(step, between) == eager.run(eager.step, between)
    assert_same_tensors(on_host(graphed.model), on_host(eager.model))
    assert graphed.sparsifier.step == STEPS
    assert graphed.sparsifier.last_update == eager.sparsifier.last_update
    return step.replayed_steps


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, fused=True)


def lower_rate(loop):
    loop.optimizer.param_groups[0]["lr"] = 0.01


def load_other_masks(loop):
    other = Loop(next(loop.model.parameters()).device, st.methods.magnitude(0.3))
    loop.model.load_state_dict(other.model.state_dict())


def reload_optimizer(loop):
    loop.optimizer.load_state_dict(copy.deepcopy(loop.optimizer.state_dict()))


def invert_masks(loop):
    loop.sparsifier.set_masks({name: ~mask for name, mask in loop.sparsifier.masks.items()})


def freeze_some(loop):
    st.freeze(loop.model, loop.optimizer, frozen={"0.bias": coin_flips(loop.model[0].bias)})


def halve_gradients(loop):
    st.edit_grads(loop.model, loop.optimizer, lambda name, gradient: gradient / 2)


def stop_a_bias(loop):
    loop.model[0].bias.requires_grad_(False)


def add_a_hook(loop):
    loop.model[1].register_forward_hook(lambda layer, inputs, output: 2 * output)


def add_a_gradient(loop):
    loop.model(batch(loop.model)[0]).sum().backward()


def clear_momentum(loop):
    loop.optimizer.state.clear()


def smooth_labels(loop):
    loop.criterion.label_smoothing = 0.3


def weigh_the_loss(loop):
    loop.options.weight = 0.5


CHANGES = [
    *(smooth_labels, weigh_the_loss),
    *(lower_rate, load_other_masks, reload_optimizer, invert_masks, freeze_some),
    *(halve_gradients, stop_a_bias, add_a_hook, add_a_gradient, clear_momentum),
]


def captured(loop, device, work):
    """Follow PyTorch's recipe: three steps on a side stream, and then a capture."""
    module, inputs = torch.get_device_module(device), batch(loop.model)
    (side := module.Stream()).wait_stream(module.current_stream())
    with module.stream(side):
        train(loop.model, loop.optimizer, 3)
    module.current_stream().wait_stream(side)
    loop.optimizer.zero_grad()
    with module.graph(graph := module.CUDAGraph()):
        work(*inputs)
    return graph, inputs


class OwnLoops:
    """A test class inherits these, and sets `device`."""

    device: str

    @pytest.mark.parametrize("name", SCHEDULED)
    def test_a_replayed_step_keeps_the_schedule(self, name):
        assert replayed_as_eager(lambda: Loop(self.device, SCHEDULED[name]())) >= 10

    def test_dropout_batch_norm_and_fused_adam_are_replayed(self):
        rigl = SCHEDULED["rigl"]
        assert replayed_as_eager(lambda: Loop(self.device, rigl(), convnet, fused_adamw)) >= 10

    @pytest.mark.parametrize("change", CHANGES)
    def test_a_change_between_two_steps_is_never_missed(self, change):
        def between(loop, number):
            if number == 9:
                change(loop)

        assert replayed_as_eager(lambda: Loop(self.device, st.methods.static(0.5)), between) >= 8

    def test_a_check_counts_nothing_twice(self):
        loop, total = Loop(self.device, st.methods.static(0.5)), torch.zeros(2, device=self.device)

        def step(*arguments):
            total[1].add_(1)
            return loop.step(*arguments)

        loop.run(st.replayed(step, loop.model, loop.optimizer))
        assert total.tolist() == [0, STEPS]

    def test_a_step_that_writes_to_an_argument_is_not_replayed(self):
        loop, total = Loop(self.device, st.methods.static(0.5)), torch.zeros((), device=self.device)
        step = st.replayed(lambda t, *a: t.add_(1) * loop.step(*a), loop.model, loop.optimizer)
        with pytest.warns(st.SparsetrainWarning, match="writes to a tensor that it is given"):
            loop.run(lambda *arguments: step(total, *arguments))
        assert total.item() == STEPS

    def test_a_step_that_steps_a_scheduler_is_not_replayed(self):
        loop = Loop(self.device, st.methods.static(0.5))
        scheduler = torch.optim.lr_scheduler.MultiStepLR(loop.optimizer, [20])

        def step(*arguments):
            loss = loop.step(*arguments)
            scheduler.step()
            return loss

        with pytest.warns(st.SparsetrainWarning, match="changes a Python value"):
            loop.run(st.replayed(step, loop.model, loop.optimizer))
        assert scheduler.last_epoch == STEPS

    @pytest.mark.parametrize("is_tensor", [True, False])
    def test_a_rate_that_always_changes_is_replayed_as_a_tensor(self, is_tensor, monkeypatch):
        monkeypatch.setattr(replayer, "_PATIENCE", 10)

        def make_loop():
            rate = torch.tensor(0.1, device=self.device) if is_tensor else 0.1
            loop = Loop(self.device, SCHEDULED["gmp"](), mlp, lambda m: sgd(m, lr=rate, fused=True))
            loop.scheduler = torch.optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.9)
            return loop

        with (
            nullcontext()
            if is_tensor
            else pytest.warns(st.SparsetrainWarning, match="the lr of SGD")
        ):
            replays = replayed_as_eager(make_loop, lambda loop, number: loop.scheduler.step())
        assert (replays > 8) == is_tensor

    def test_a_function_that_takes_two_steps_is_refused(self):
        loop = Loop(self.device, st.methods.static(0.5))
        step = st.replayed(lambda *a: loop.step(*a) + loop.step(*a), loop.model, loop.optimizer)
        with pytest.raises(st.UsageError, match="once, not 2 times"):
            loop.run(step)

    def test_plain_adam_is_told_what_it_lacks(self):
        loop = Loop(
            self.device, st.methods.dense(), mlp, lambda m: torch.optim.Adam(m.parameters())
        )
        with pytest.warns(st.SparsetrainWarning, match="fused=True"):
            loop.run(st.replayed(loop.step, loop.model, loop.optimizer))

    @pytest.mark.parametrize("name", SCHEDULED)
    def test_a_graph_of_ones_own_around_a_schedule_is_refused(self, name):
        loop = Loop(self.device, SCHEDULED[name]())
        with pytest.raises(st.UsageError, match=r"CUDA graph.*st\.replayed"):
            captured(loop, self.device, loop.step)

    def test_a_graph_of_ones_own_keeps_fixed_masks(self):
        eager, graphed = (Loop(self.device, st.methods.static(0.5)) for _ in range(2))
        graph, inputs = captured(graphed, self.device, graphed.step)
        train(eager.model, eager.optimizer, 3)
        eager.optimizer.zero_grad()
        for change in (load_other_masks, invert_masks, load_other_masks):
            for loop in (eager, graphed):
                change(loop)
            graph.replay()
            eager.step(*inputs)
            assert_same_tensors(on_host(graphed.model), on_host(eager.model))
        with pytest.warns(st.SparsetrainWarning, match="Capture it again"):
            freeze_some(graphed)

    @pytest.mark.parametrize("name", SCHEDULED)
    def test_a_graph_of_the_backward_pass_is_right_or_refused(self, name):
        eager, graphed = (Loop(self.device, SCHEDULED[name]()) for _ in range(2))

        def backward(inputs, labels):
            functional.cross_entropy(graphed.model(inputs), labels).backward()

        graph, inputs = captured(graphed, self.device, backward)
        if name in ("rigl", "snfs"):
            graph.replay()
            with pytest.raises(st.UsageError, match="dense gradient"):
                graphed.optimizer.step()
            return
        train(eager.model, eager.optimizer, 3)
        eager.optimizer.zero_grad()
        for _ in range(10):
            graph.replay()
            graphed.optimizer.step()
            eager.step(*inputs)
        assert_same_tensors(on_host(graphed.model), on_host(eager.model))

    @pytest.mark.parametrize("name", SCHEDULED)
    def test_make_graphed_callables_works(self, name):
        eager, graphed = (Loop(self.device, SCHEDULED[name]()) for _ in range(2))
        module = torch.get_device_module(self.device)
        module.make_graphed_callables(graphed.model, (batch(graphed.model)[0],))
        assert graphed.run(graphed.step) == eager.run(eager.step)
        assert_same_tensors(on_host(graphed.model), on_host(eager.model))
