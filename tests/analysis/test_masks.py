import pytest
import torch
from hypothesis import given, strategies
from torch import nn

from sparsetrain import UsageError, analysis


def mask(*rows):
    return torch.tensor([[letter == "1" for letter in row] for row in rows])


# Hidden unit 0 is whole. Unit 1 has inputs but no output, and unit 2 an output but no input.
NETWORK = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 2))
MASKS = {"0.weight": mask("110", "011", "000"), "2.weight": mask("101", "001")}


def test_weights_off_every_path_count_as_pruned_and_their_units_as_dead():
    example = torch.zeros(1, 3)
    # 7 of 15 weights are kept. Only unit 0's two inputs and one output are connected.
    assert analysis.effective_sparsity(NETWORK, MASKS, example) == pytest.approx(12 / 15)
    assert analysis.dead_units(NETWORK, MASKS, example) == {"0.weight": 2, "2.weight": 1}
    assert analysis.collapsed_layers(MASKS) == []


def test_one_collapsed_layer_cuts_off_everything():
    masks = MASKS | {"2.weight": mask("000", "000")}
    assert analysis.collapsed_layers(masks) == ["2.weight"]
    assert analysis.effective_sparsity(NETWORK, masks, torch.zeros(1, 3)) == 1


def test_a_model_whose_paths_cannot_be_traced_is_refused():
    with pytest.raises(UsageError, match="recurrence"):
        analysis.dead_units(nn.RNN(3, 3), {}, torch.zeros(1, 1, 3))


def test_overlap_by_hand():
    first = {"a": mask("1100"), "b": mask("10"), "dense": mask("111")}
    second = {"a": mask("0110"), "b": mask("11"), "dense": mask("111")}
    # 2 shared of 5 in either. By chance 2·2/4 + 1·2/2 = 2 are shared too.
    assert analysis.mask_overlap(first, second) == pytest.approx((2 / 5, 2 / 5))
    # With itself: by chance 2·2/4 + 1·1/2 = 1.5 are shared, of 6 − 1.5.
    assert analysis.mask_overlap(first, first) == pytest.approx((1, 1 / 3))
    with pytest.raises(UsageError, match="differ in 'b'"):
        analysis.mask_overlap(first, second | {"b": mask("111")})


@given(strategies.integers(0, 999), strategies.floats(0.1, 0.9), strategies.floats(0.1, 0.9))
def test_random_masks_overlap_by_chance(seed, one, other):
    generator = torch.Generator().manual_seed(seed)
    first, second = (
        {"a": torch.rand(20_000, generator=generator) < density} for density in (one, other)
    )
    overlap = analysis.mask_overlap(first, second)
    assert overlap.observed == pytest.approx(overlap.chance, abs=0.015)
    assert overlap == analysis.mask_overlap(second, first)


def test_ever_active_by_hand():
    history = [{"a": mask(a), "b": mask("0")} for a in ("1000", "0100", "1001")]
    assert analysis.ever_active(iter(history)) == 3 / 5
    assert history[0]["a"].sum() == 1


def test_the_barrier_between_two_orders_of_the_same_units_by_hand():
    """Both compute x as relu(x) − relu(−x). Halfway between them every weight is 0."""
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.ReLU(), nn.Linear(2, 1, bias=False))
    first = {"0.weight": torch.tensor([[1.0], [-1.0]]), "2.weight": torch.tensor([[1.0, -1.0]])}
    second = {name: -weight for name, weight in first.items()}

    def error(weights):
        model.load_state_dict(weights)
        return (1 - model(torch.ones(1, 1))).item()

    errors = analysis.errors_between(first, second, error, points=5)
    assert errors == [0, 0.75, 1, 0.75, 0]
    assert analysis.instability(errors) == 1
    assert analysis.instability([0.1, 0.5, 0.3]) == pytest.approx(0.3)


def test_integer_buffers_are_not_interpolated():
    counts = ({"n": torch.tensor(n)} for n in (1, 9))
    assert analysis.errors_between(*counts, lambda weights: weights["n"].item(), 3) == [1, 1, 1]
