"""Pruned entries stay 0 and frozen ones keep their bits, whatever steps them."""

import copy
import inspect
import io

import pytest
import torch
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from torch import optim

import sparsetrain as st
from tests.support.comparisons import same_bits
from tests.support.small_models import coin_flips, loss_of, mlp, sgd, stored, train
from tests.support.torch_probes import needs_muon

DENSE_OPTIMIZERS = [
    kind
    for kind in vars(optim).values()
    if inspect.isclass(kind) and issubclass(kind, optim.Optimizer)
    if kind not in (optim.Optimizer, optim.SparseAdam)
]
FORMS = [
    pytest.param(kind, form, id=f"{kind.__name__}-{form}")
    for kind in DENSE_OPTIMIZERS
    for form in ("plain", "foreach", "fused")
    if form == "plain" or form in inspect.signature(kind).parameters
]


def build(kind, form, model):
    takes = inspect.signature(kind).parameters
    wanted = {"lr": 0.02, "weight_decay": 0.1, "momentum": 0.9, "max_iter": 3, form: True}
    wanted["line_search_fn"] = "strong_wolfe"
    return kind(model.parameters(), **{k: v for k, v in wanted.items() if k in takes})


def scaled_accumulating_steps(model, optimizer, scaler, steps):
    for step in range(steps):
        optimizer.zero_grad()
        for micro in range(2):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, 2 * step + micro)
            scaler.scale(loss * (float("inf") if step == 1 else 0.5)).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_pruned_and_frozen_entries_hold(kind, form, scaled):
    if scaled and kind is optim.LBFGS:
        pytest.skip("GradScaler takes no closure")
    model = mlp(bias=kind.__name__ != "Muon")
    optimizer = build(kind, form, model)
    train(model, optimizer, 3)  # Warm state.
    weight = model[0].weight
    kept, frozen = coin_flips(weight, 1), coin_flips(weight, 2)
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    sparsifier = st.sparsify(model, optimizer, st.methods.fixed({"0.weight": kept}), scaler=scaler)
    st.freeze(model, optimizer, frozen={"0.weight": frozen})
    before, state = weight.detach().clone(), copy.deepcopy(optimizer.state[weight])

    if scaled:
        scaled_accumulating_steps(model, optimizer, scaler, 5)
    else:
        train(model, optimizer, 4, first=3)

    assert sparsifier.step == 4
    assert not weight[~kept].any()
    assert same_bits(weight[frozen], before[frozen])
    assert (weight != before)[kept & ~frozen].float().mean() > 0.9
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.shape == weight.shape:
            assert same_bits(optimizer.state[weight][key][frozen], value[frozen]), key


@pytest.mark.parametrize(("kind", "form"), FORMS)
def test_an_all_ones_mask_trains_like_dense(kind, form):
    dense, masked = (mlp(bias=kind.__name__ != "Muon") for _ in range(2))
    dense[0].weight.data[0] = masked[0].weight.data[0] = 0  # Zero by value is not pruned.
    optimizers = [build(kind, form, model) for model in (dense, masked)]
    st.sparsify(masked, optimizers[1], st.methods.magnitude(0.0))
    for model, optimizer in zip((dense, masked), optimizers, strict=True):
        train(model, optimizer, 5)
    assert same_bits(dense[0].weight, masked[0].weight)
    assert masked[0].weight[0].all()


@pytest.mark.parametrize(
    "kind", [optim.Adafactor, pytest.param(getattr(optim, "Muon", None), marks=needs_muon)]
)
def test_pruned_values_do_not_sway_the_kept_ones(kind):
    results = []
    for leftover in (0.0, 50.0):
        model = mlp(bias=False)
        kept = coin_flips(model[0].weight)
        model[0].weight.data[~kept] = leftover
        optimizer = kind(model.parameters(), lr=0.02)
        st.sparsify(model, optimizer, st.methods.fixed({"0.weight": kept}))
        train(model, optimizer, 4)
        results.append(model[0].weight)
    assert same_bits(*results)


@needs_muon
def test_held_momentum_does_not_push_the_other_entries_under_muon():
    results = []
    for resting in (0.0, 9.0):
        model = mlp(bias=False)
        optimizer = optim.Muon(model.parameters(), lr=0.02)
        train(model, optimizer, 1)
        frozen = coin_flips(model[0].weight)
        optimizer.state[model[0].weight]["momentum_buffer"][frozen] = resting
        st.freeze(model, optimizer, frozen={"0.weight": frozen})
        train(model, optimizer, 3)
        results.append(model[0].weight)
    assert same_bits(*results)


def test_a_line_search_only_sees_held_values():
    model = mlp()
    optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    train(model, optimizer, 2)
    frozen, seen = coin_flips(model[0].weight), []
    st.freeze(model, optimizer, frozen={"0.weight": frozen})
    model.register_forward_pre_hook(lambda *_: seen.append(model[0].weight[frozen].detach()))
    train(model, optimizer, 2)
    assert len(seen) > 4
    assert all(same_bits(values, seen[0]) for values in seen)


def test_methods_that_update_masks_refuse_lbfgs():
    model = mlp()
    with pytest.raises(st.UsageError, match="LBFGS"):
        st.sparsify(model, optim.LBFGS(model.parameters()), st.methods.rigl(0.5), total_steps=99)
    assert list(model.state_dict()) == list(mlp().state_dict())


def test_state_goes_by_name_although_masking_reorders_parameters():
    def norm():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.LayerNorm(4))

    method = st.methods.fixed({"1.weight": torch.tensor([True, False, True, True])})
    first = norm()
    early = sgd(first)
    st.sparsify(first, early, method)
    train(first, early, 2)
    second = norm()
    sparsifier = st.sparsify(second, None, method)
    late = sgd(second)  # Sees the norm's bias before its weight, and their shapes agree.
    sparsifier.attach(late)
    late.load_state_dict(early.state_dict())
    for pick in (stored, lambda module: module.bias):
        saved, loaded = early.state[pick(first[1])], late.state[pick(second[1])]
        assert same_bits(saved["momentum_buffer"], loaded["momentum_buffer"])


def test_a_subclass_that_calls_super_counts_one_step_also_after_one_that_raised():
    class Base(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    class Twice(Base):
        def step(self, closure=None):
            super().step(closure)
            return super().step()

    model = mlp()
    optimizer = Twice(model.parameters(), lr=0.1)
    optim.lr_scheduler.StepLR(optimizer, 1)  # It keeps the `step` that it finds.
    sparsifier = st.sparsify(model, optimizer, st.methods.magnitude(0.5))
    train(model, optimizer, 1)
    sgd(model)  # PyTorch hooks a class's step when the first instance is made.
    base = Base(model.parameters(), lr=0.1)
    for count, stepped in ((3, optimizer), (5, base)):
        sparsifier.attach(stepped)
        with pytest.raises(ZeroDivisionError):
            stepped.step(lambda: 1 / 0)
        train(model, stepped, 2)
        assert sparsifier.step == count


def test_a_step_that_raised_does_not_stop_the_clock():
    model = mlp()
    optimizer = sgd(model)
    sparsifier = st.sparsify(model, optimizer, st.methods.magnitude(0.5))
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    train(model, optimizer, 2)
    assert sparsifier.step == 2


@needs_muon
def test_several_optimizers_make_one_step_together():
    model = mlp()
    matrices = optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.02)
    biases = optim.AdamW([p for p in model.parameters() if p.dim() == 1])
    sparsifier = st.sparsify(model, [matrices, biases], st.methods.rigl(0.5), total_steps=20)
    first = sparsifier.masks
    for step in range(10):
        model.zero_grad()
        loss_of(model, step).backward()
        matrices.step()
        biases.step()
    assert sparsifier.step == 10
    assert not torch.equal(first["0.weight"], sparsifier.masks["0.weight"])
    assert not stored(model[0])[~sparsifier.masks["0.weight"]].any()


class Sequences(RuleBasedStateMachine):
    """Against a plain record of which entries are pruned, and of what the frozen ones hold."""

    @initialize(form=strategies.sampled_from([form.values for form in FORMS]))
    def begin(self, form):
        self.form, self.steps = form, 0
        self.kept = torch.ones(12, 8, dtype=torch.bool)
        self.frozen = ~self.kept
        self.assemble(seed=0)
        self.values = self.model[0].weight.detach().clone()

    def assemble(self, seed):
        self.model = mlp(seed, bias=False)
        self.optimizer = build(*self.form, self.model)
        self.sparsifier = st.sparsify(self.model, self.optimizer, st.methods.magnitude(0.0))
        nothing = {"0.weight": torch.zeros_like(self.kept)}
        self.freezer = st.freeze(self.model, self.optimizer, frozen=nothing)

    @rule(seed=strategies.integers(0, 99))
    def freeze(self, seed):
        self.frozen = coin_flips(self.kept, seed)
        self.freezer.set(frozen={"0.weight": self.frozen})

    @rule()
    def invert(self):
        self.frozen = ~self.frozen
        self.freezer.invert()

    @rule(seed=strategies.integers(100, 199))
    def prune(self, seed):
        self.kept = coin_flips(self.kept, seed)
        self.values = self.values * self.kept + 0.0
        self.sparsifier.set_masks({"0.weight": self.kept})

    @rule()
    def step(self):
        train(self.model, self.optimizer, 1, first=self.steps)
        self.steps += 1
        learning = self.kept & ~self.frozen
        self.values = torch.where(learning, self.model[0].weight.detach(), self.values)

    @rule()
    def save_and_load(self):
        file = io.BytesIO()
        torch.save(
            [part.state_dict() for part in (self.model, self.optimizer, self.sparsifier)], file
        )
        self.assemble(seed=1)
        states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for part, state in zip((self.model, self.optimizer, self.sparsifier), states, strict=True):
            part.load_state_dict(state)

    @invariant()
    def agrees_with_the_record(self):
        assert same_bits(stored(self.model[0]), self.values)
        assert torch.equal(self.sparsifier.masks["0.weight"], self.kept)
        assert torch.equal(self.freezer.frozen["0.weight"], self.frozen)
        assert self.sparsifier.step == self.steps


TestSequences = Sequences.TestCase
TestSequences.settings = settings(max_examples=60, stateful_step_count=16)
