import subprocess
import sys

import pytest
import torch
from hypothesis import given, strategies
from torch import nn

import sparsetrain as st
from sparsetrain.durations import Timeline
from sparsetrain.sparsity.parts import budgets, schedules
from sparsetrain.sparsity.parts.selection import streamed_top_count, top_count, top_per_row
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import batch, convnet, mlp, sgd, train

LENET = {"a": torch.Size([300, 784]), "b": torch.Size([100, 300]), "c": torch.Size([10, 100])}
TIED_SCORES = strategies.lists(
    strategies.sampled_from([-torch.inf, -1.0, 0.0, 2.0]), min_size=1, max_size=9
)


def kept(budget, sizes, sparsity):
    quotas = budgets.as_budget(budget).quotas(sizes, sparsity)
    return [quotas[name,] for name in sizes]


def mask_of(weight, sparsity, pattern, **options):
    weight = torch.as_tensor(weight, dtype=torch.float32)
    layer = nn.Linear(1, 1, bias=False) if weight.dim() == 2 else nn.Conv2d(1, 1, 1, bias=False)
    layer.weight = nn.Parameter(weight.clone())
    method = st.methods.magnitude(sparsity, "uniform", pattern=pattern, **options)
    return st.sparsify(layer, None, method).masks["weight"].int()


@given(strategies.lists(TIED_SCORES, min_size=1, max_size=4), strategies.data())
def test_selection_is_a_stable_sort(lists, data):
    flat = [score for each in lists for score in each]
    count = data.draw(strategies.integers(0, len(flat)))
    best = sorted(range(len(flat)), key=lambda index: -flat[index])[:count]
    expected = [index in best for index in range(len(flat))]
    assert torch.cat(top_count([torch.tensor(each) for each in lists], count)).tolist() == expected
    assert top_per_row(torch.tensor([flat, flat]), count).tolist() == [expected, expected]


def test_ties_break_the_same_in_any_memory_format():
    scores = torch.randint(3, (4, 3, 2, 2)).float()
    reordered = scores.contiguous(memory_format=torch.channels_last)
    assert torch.equal(top_count([scores], 20)[0], top_count([reordered], 20)[0])


@pytest.mark.filterwarnings("ignore:Every score is 1", "ignore:No weight is left")
@pytest.mark.parametrize("sparsity", [0, 0.3, 0.9, 1])
@pytest.mark.parametrize("fill", ["random", "equal"])
def test_counts_are_exact_under_ties(sparsity, fill):
    layer = nn.Linear(500, 200).bfloat16()
    if fill == "equal":
        nn.init.ones_(layer.weight)
    mask = st.sparsify(layer, None, st.methods.magnitude(sparsity)).masks["weight"]
    assert mask.sum() == round(100_000 * (1 - sparsity))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_scores_name_the_layer(value):
    model = mlp()
    model[2].weight.data[1, 1] = value
    with pytest.raises(st.UsageError, match=r"'2\.weight' are not finite"):
        st.sparsify(model, None, st.methods.magnitude(0.5))
    assert type(model[0]) is nn.Linear


def test_budgets_by_hand():
    assert kept("erk", LENET, 0.9) == [18_714, 6_906, 1_000]
    assert kept("erk", LENET, 0.95) == pytest.approx([9051.5, 3340.0, 918.5], abs=0.51)
    assert kept("uniform", LENET, 0.9) == [23_520, 3_000, 100]
    assert kept(
        {"first": 0.0, "c": 0.5}, {f"{k}.w" if k == "a" else k: v for k, v in LENET.items()}, 0.9
    ) == [235_200, 3_000, 500]
    convs = {"a": torch.Size([10, 10, 3, 3]), "b": torch.Size([10, 10, 1, 1])}
    assert kept("er", convs, 0.9) == [90, 10]
    assert kept("erk", convs, 0.952) == [26, 22]


@given(
    strategies.lists(
        strategies.lists(strategies.integers(1, 30), min_size=2, max_size=4), min_size=1, max_size=6
    ),
    strategies.floats(0, 1),
    strategies.sampled_from(["er", "erk"]),
)
def test_erdos_renyi_meets_its_total_and_never_overfills(shapes, sparsity, budget):
    sizes = {str(index): torch.Size(shape) for index, shape in enumerate(shapes)}
    counts, total = kept(budget, sizes, sparsity), sum(size.numel() for size in sizes.values())
    assert sum(counts) == total - round(sparsity * total)
    assert all(
        0 <= count <= size.numel() for count, size in zip(counts, sizes.values(), strict=True)
    )


def test_n_of_m_groups_run_along_the_input_channels():
    assert mask_of([[1, 2, 3, 4, -9, 1, 8, 2]], 0.5, "2:4").tolist() == [[0, 0, 1, 1, 1, 0, 1, 0]]
    assert (mask_of(torch.randn(3, 4, 3, 3), 0.75, "1:4").sum(1) == 1).all()


def test_blocks_go_by_their_mean_over_real_entries():
    weight = [[1, 1, 5], [1, 9, 5], [2, 2, 0]]  # The means are 3, 5, 2 and 0.
    assert mask_of(weight, 7 / 9, "block2x2").tolist() == [[0, 0, 1], [0, 0, 1], [0, 0, 0]]
    assert mask_of(weight, 3 / 9, "block2x2").tolist() == [[1, 1, 1], [1, 1, 1], [0, 0, 0]]


def test_constant_fan_in_rounds_down_and_refuses_zero():
    assert mask_of([[9, 8, 7], [1, 3, 2]], 0.5, "fan_in").tolist() == [[1, 0, 0], [0, 1, 0]]
    with pytest.raises(st.UsageError, match="too few for a constant fan-in"):
        mask_of([[9, 8, 7], [1, 3, 2]], 0.9, "fan_in")


@pytest.mark.parametrize("method", [st.methods.magnitude, st.methods.gmp])
def test_a_pruned_channel_is_silent(method):
    model = convnet()
    optimizer = sgd(model)
    train(model, optimizer, 3)
    method, inputs = method(0.5, "uniform", pattern="rows"), batch(model)[0]
    with pytest.raises(st.UsageError, match="example="):
        st.sparsify(model, optimizer, method, exclude=["last"], total_steps=8)
    with pytest.warns(UserWarning, match=r"9\.weight \(its channels are the model's outputs"):
        sparsifier = st.sparsify(model, optimizer, method, example=inputs, total_steps=8)
    train(model, optimizer, 8)
    live = sparsifier.masks["0.weight"].flatten(1).all(1)
    assert live.sum() == 4
    for mode in (True, False):
        assert torch.equal(model.train(mode)[:2](inputs).abs().sum((0, 2, 3)) > 0, live)
    assert sparsifier.report().masked_sparsity == 0.5


def test_global_channel_pruning_keeps_one_channel_in_each_layer():
    model = convnet()
    model[0].weight.data *= 1e-3
    method = st.methods.magnitude(0.5, pattern="rows")
    masks = st.sparsify(model, None, method, example=batch(model)[0], exclude=["last"]).masks
    assert (masks["1.weight"].sum(), masks["5.weight"].sum()) == (1, 6)


@pytest.mark.parametrize(
    ("pattern", "valid"),
    [
        ("2:4", lambda mask: (mask.reshape(-1, 4).sum(1) == 2).all()),
        ("block2x2", lambda mask: (mask.reshape(6, 2, 4, 2).sum((1, 3)) % 4 == 0).all()),
        ("fan_in", lambda mask: (mask.sum(1) == 4).all()),
    ],
)
@pytest.mark.parametrize(
    "name", ["gmp", "rigl", "set", "acdc", "dpf", "granet", "movement", "topkast"]
)
def test_methods_combine_with_patterns(name, pattern, valid):
    model = mlp()
    optimizer = sgd(model)
    method = getattr(st.methods, name)(0.5, "uniform", pattern=pattern)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=40)
    first = sparsifier.masks["0.weight"]
    train(model, optimizer, 40)
    mask = sparsifier.masks["0.weight"]
    assert valid(mask)
    assert mask.sum() == 48
    assert not torch.equal(mask, first)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.methods.rigl(0.9, pattern="rows"), "rows patterns cannot"),
        (lambda: st.methods.gmp(0.9, pattern="2:4"), "means sparsity=0.5"),
        (lambda: st.methods.rigl(0.5, pattern="2:4"), "budget=uniform"),
        (lambda: st.methods.magnitude(0.5, pattern="fan_in"), "budget for each layer"),
        (lambda: st.methods.snfs(0.5, pattern="2:4"), "between layers"),
        (lambda: st.methods.magnitude(90), "write 0.9"),
        (lambda: st.methods.magnitude(0.5, score="gradient"), "none before the first step"),
        (lambda: st.methods.gmp(0.5, score="snip"), "needs loss="),
        (lambda: st.methods.synflow(0.5), "needs example="),
        (lambda: st.methods.gmp(0.5, end=101), "the run ends at step 100"),
        (lambda: st.methods.gmp(0.5, end="2ep"), "steps_per_epoch"),
        (lambda: st.methods.rigl(0.5, interval=100), "no mask update comes"),
        (lambda: st.methods.topkast(0.5, backward_sparsity=0.8), "must not exceed"),
        (lambda: st.methods.static(0.5, {"nope": 0.1}), "matches no tensor"),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_changes(make, message):
    model = mlp()
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, sgd(model), make(), total_steps=100)
    assert_same_tensors(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize(
    ("written", "steps"), [(7, 7), ("7it", 7), ("1.5ep", 15), (0.25, 50), ("25%", 50), ("0", 0)]
)
def test_durations(written, steps):
    assert Timeline(200, 10).steps(written, "x") == steps


@pytest.mark.parametrize("written", [-1, 1.5, "2 epochs", "1.5it", True, None])
def test_wrong_durations(written):
    with pytest.raises(st.UsageError, match="is no duration"):
        Timeline(200, 10).steps(written, "x")


@given(strategies.integers(1, 3000))
def test_default_schedules_reach_their_target_in_a_run_of_any_length(total):
    for method in (st.methods.gmp(0.9), st.methods.acdc(0.9), st.methods.dpf(0.9)):
        plan = method.schedulers[0].schedule.plan(Timeline(total))
        assert [a for step in range(total + 1) if (a := plan(step)) is not None][-1] == 1


def test_the_default_interval_is_100_steps_in_a_long_run():
    plan = schedules.Cosine().plan(Timeline(10_000))
    assert [step for step in range(10_000) if plan(step) is not None] == list(range(100, 7500, 100))


@pytest.mark.slow
def test_the_fitted_budgets_have_their_names_whatever_was_imported():
    """It takes a new process, since in this one another test has imported `st.parts`."""
    program = "import sparsetrain as st; st.methods.wanda(0.5, 'owl'); st.methods.gmp(0.5, 'flops')"
    subprocess.run([sys.executable, "-c", program], check=True)


TIED = strategies.sampled_from([0.0, -0.0, 1.0, -1.0, float("-inf"), 1 + 2**-20])


VALUES = strategies.lists(
    TIED | strategies.floats(width=32, allow_nan=False), min_size=1, max_size=6
)


@given(
    strategies.lists(VALUES, min_size=1, max_size=4),
    strategies.sampled_from([torch.float32, torch.float64]),
    strategies.integers(0, 24),
)
def test_selecting_a_layer_at_a_time_keeps_what_a_stable_sort_keeps(layers, dtype, count):
    flat = [value for layer in layers for value in layer]
    best = sorted(range(len(flat)), key=lambda index: -flat[index])[:count]
    masks = streamed_top_count(
        lambda: (torch.tensor(each, dtype=dtype) for each in layers), len(best)
    )
    assert torch.cat(list(masks)).nonzero().flatten().tolist() == sorted(best)
