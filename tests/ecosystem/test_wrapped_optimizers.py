"""Masks and frozen entries hold under wrappers, and optimizers that we were not given."""

from contextlib import nullcontext

import accelerate
import lightning
import madgrad
import pytest
import pytorch_optimizer
import schedulefree
import timm.optim
import torch
from torch import nn

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors, same_bits
from tests.support.small_models import adamw, coin_flips, loss_of, mlp, sgd, train

GRANET = st.methods.granet(0.75, interval=2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda optimizer: accelerate.Accelerator(cpu=True).prepare(optimizer),
        lambda optimizer: lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer),
    ],
)
@pytest.mark.parametrize("method", [GRANET, st.methods.movement(0.5)])
def test_a_frameworks_wrapper_changes_nothing(wrap, method):
    ends = []
    for wrapping in (wrap, lambda optimizer: optimizer):
        optimizer = wrapping(adamw(model := mlp()))
        sparsifier = st.sparsify(model, optimizer, method, total_steps=12)
        st.freeze(model, optimizer, frozen={"0.bias": model[0].bias > 0})
        train(model, optimizer, 12)
        optimizer.load_state_dict(optimizer.state_dict())
        assert sparsifier.step == 12
        ends.append(model.state_dict())
    assert_same_tensors(*ends)


class OwnAverage(torch.optim.Optimizer):
    """It keeps a copy of the weights under a name that no table knows."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            fast = self.state[parameter].setdefault("hidden", parameter.clone())
            parameter.lerp_(fast.sub_(0.01 * parameter.grad), 0.5)

    @torch.no_grad()
    def eval(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.copy_(self.state[parameter]["hidden"])


OPTIMIZERS = {
    "timm's Lookahead": lambda model: timm.optim.Lookahead(adamw(model), k=2),
    "Lookahead": lambda model: pytorch_optimizer.Lookahead(adamw(model), k=2),
    "SAM": lambda model: pytorch_optimizer.SAM(model.parameters(), torch.optim.AdamW, lr=0.01),
    "schedule-free": lambda model: schedulefree.AdamWScheduleFree(
        model.parameters(), 0.01, weight_decay=0.1
    ),
    "MADGRAD": lambda model: madgrad.MADGRAD(model.parameters(), 0.01),
    "unknown": lambda model: OwnAverage(model.parameters()),
}


def take_steps(model, optimizer, count):
    getattr(optimizer, "train", lambda: None)()
    for step in range(count):
        if hasattr(optimizer, "first_step"):
            for half in (optimizer.first_step, optimizer.second_step):
                loss_of(model, step).backward()
                half(zero_grad=True)
        else:
            train(model, optimizer, 1, first=step)
    getattr(optimizer, "eval", lambda: None)()


@pytest.mark.parametrize("warm_up", [0, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_schedule_runs_and_frozen_entries_hold_and_thaw_where_they_were(name, warm_up):
    optimizer = OPTIMIZERS[name](model := mlp())
    if warm_up:
        take_steps(model, optimizer, warm_up)
    frozen, before = coin_flips(model[2].weight), model[2].weight.detach().clone()
    sparsifier = st.sparsify(model, optimizer, GRANET, total_steps=12, exclude="last")
    freezer = st.freeze(model, optimizer, frozen={"2.weight": frozen})
    take_steps(model, optimizer, 12)
    assert (sparsifier.step, sparsifier.report().masked_sparsity) == (12, 0.75)
    assert not next(model.parameters())[~sparsifier.masks["0.weight"]].any()
    assert same_bits(model[2].weight[frozen], before[frozen])
    assert (model[2].weight != before)[~frozen].any()
    freezer.remove()
    take_steps(model, optimizer, 2)
    assert (model[2].weight - before)[frozen].abs().max() < 0.06  # The weights reach 0.29.


def test_an_optimizer_that_was_not_given_is_followed_with_a_warning():
    given, other = mlp(), mlp()
    for model, optimizer in ((given, known := adamw(given)), (other, None)):
        st.sparsify(model, optimizer, st.methods.rigl(0.5, interval=1), total_steps=12)
        st.freeze(model, optimizer, frozen={"0.bias": model[0].bias > 0})
    train(given, known, 12)
    train(unrelated := mlp(), sgd(unrelated), 1)
    with pytest.warns(UserWarning, match="AdamW was not given") as seen:
        train(other, adamw(other), 12)
    assert len(seen) == 1
    assert_same_tensors(other.state_dict(), given.state_dict())


def test_a_second_optimizer_keeps_the_masks_and_does_not_count():
    model = mlp()
    train(model, second := sgd(model), 3)
    sparsifier = st.sparsify(model, sgd(model), st.methods.static(0.5))
    with pytest.warns(UserWarning, match="its steps do not count"):
        train(model, second, 3)
    assert sparsifier.step == 0
    assert not second.state[model[0].weight]["momentum_buffer"][~sparsifier.masks["0.weight"]].any()


@pytest.mark.parametrize(
    ("method", "total_steps"),
    [
        (st.methods.gmp(0.75, interval=2), 12),
        (st.methods.magnitude(0.75, at=500), None),
        (st.methods.str(), 12),
    ],
)
def test_a_rebuilt_optimizer_cannot_leave_the_schedule_standing(method, total_steps):
    first = adamw(model := mlp())
    sparsifier = st.sparsify(model, first, method, total_steps=total_steps)
    train(model, first, 2)
    second = adamw(model)
    with pytest.warns(UserWarning, match="do not count"):
        train(model, second, 1)
    with pytest.raises(st.UsageError, match=r"stands still.*sparsifier\.attach"):
        train(model, second, 1)
    sparsifier.attach(second)
    train(model, second, 3)
    assert sparsifier.step == 5


@pytest.mark.filterwarnings("ignore:.*do not count")
def test_a_rebuilt_optimizer_is_noticed_where_only_unmasked_parameters_learn():
    biases = [(model := mlp())[0].bias, model[2].bias]
    first, second = torch.optim.SGD(biases, 0.1), torch.optim.SGD(biases, 0.1)
    st.sparsify(model, first, st.methods.gmp(0.75, interval=2), total_steps=12)
    train(model, first, 2)
    with pytest.raises(st.UsageError, match="stands still"):
        train(model, second, 2)


@pytest.mark.filterwarnings("ignore:.*do not count")
def test_an_optimizer_that_is_rebuilt_for_every_step_is_noticed():
    st.sparsify(model := mlp(), sgd(model), st.methods.gmp(0.75, interval=2), total_steps=12)
    train(model, sgd(model), 1)
    with pytest.raises(st.UsageError, match="stands still"):
        train(model, sgd(model), 1)


@pytest.mark.parametrize(("period", "last"), [(1, 0), (1, 3), (1, 13), (3, 5), (5, 20)])
def test_the_clock_goes_on_at_its_pace_when_one_optimizer_stops(period, last):
    first, second = sgd((model := mlp())[0]), sgd(model[2])
    method = st.methods.gmp(0.75, "uniform", interval=1, end="100%")
    sparsifier = st.sparsify(model, [first, second], method, total_steps=20)
    with pytest.warns(UserWarning, match="SGD stopped stepping") if last < 20 else nullcontext():
        for step in range(20):
            train(model, first, period)
            if step < last:
                second.step()
    assert (sparsifier.step, sparsifier.report().sparsity) == (20, 0.75)


@pytest.mark.parametrize("total_steps", [12, None])
def test_another_optimizer_may_train_on_once_the_schedule_has_ended(total_steps):
    first = sgd(model := mlp())
    st.sparsify(model, first, st.methods.magnitude(0.75, "uniform", at=2), total_steps=total_steps)
    train(model, first, 2)
    with pytest.warns(UserWarning, match="do not count"):
        train(model, adamw(model), 5)
    assert model[0].weight.count_nonzero() == 24


@pytest.mark.filterwarnings("ignore:.*do not count")
def test_another_optimizer_may_take_turns_with_the_one_that_counts():
    first, second = sgd(model := mlp()), adamw(model)
    st.sparsify(model, first, st.methods.gmp(0.75, "uniform", interval=1), total_steps=6)
    for step in range(6):
        train(model, first, 1, first=step)
        train(model, second, 1, first=step)
    assert model[0].weight.count_nonzero() == 24


@pytest.mark.parametrize("name", ["Lookahead", "schedule-free"])
def test_a_freeze_holds_alike_whether_or_not_it_was_given_the_optimizer(name):
    ends = []
    for is_given in (True, False):
        optimizer = OPTIMIZERS[name](model := mlp())
        getattr(optimizer, "train", lambda: None)()
        train(model, optimizer, 3)
        frozen = {"2.weight": coin_flips(model[2].weight)}
        st.freeze(model, optimizer if is_given else None, frozen=frozen)
        take_steps(model, optimizer, 5)
        ends.append(model.state_dict())
    assert_same_tensors(*ends)


def test_a_refused_optimizer_leaves_the_model_as_it_was():
    class Hookless(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.param_groups = [{"params": list(parameters)}]

    model = mlp()
    for optimizer, message in (
        (Hookless(model.parameters()), "no step hooks"),
        (sgd(mlp()), "none of"),
    ):
        with pytest.raises(st.UsageError, match=message):
            st.sparsify(model, optimizer, st.methods.magnitude(0.5))
        with pytest.raises(st.UsageError, match=message):
            st.freeze(model, optimizer, frozen={"0.bias": model[0].bias > 0})
        with pytest.raises(st.UsageError, match=message):
            st.edit_grads(model, optimizer, lambda _, gradient: gradient)
    assert_same_tensors(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_micro_batch_that_is_zero_on_every_kept_entry_still_counts(set_to_none):
    layer = nn.Linear(4, 1, bias=False)
    optimizer = sgd(layer, lr=0)
    method = st.methods.rigl(0.75, drop_fraction=1, interval=1, end=10**12)
    sparsifier = st.sparsify(layer, optimizer, method)
    sparsifier.set_masks({"weight": torch.tensor([[True, False, False, False]])})
    layer(torch.tensor([0.0, 0, 0, 9])).backward()
    optimizer.zero_grad(set_to_none)
    for inputs in ([0.0, 5, 0, 0], [0.0, 0, 1, 0]):
        layer(torch.tensor(inputs)).backward()
    optimizer.step()
    assert sparsifier.masks["weight"].tolist() == [[False, True, False, False]]
