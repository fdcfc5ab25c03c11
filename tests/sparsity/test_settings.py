"""A setting acts or is refused, and a Sparsifier shows only what the manual does."""

import copy

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.errors import repeating_saved_run
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import adamw, mlp, sgd, train


def test_a_sparsifier_has_the_attributes_of_the_manual_and_no_others():
    sparsifier = st.sparsify(mlp(), None, st.methods.magnitude(0.5))
    assert {name for name in dir(sparsifier) if not name.startswith("_")} == {
        *(
            "masks",
            "set_masks",
            "step",
            "last_update",
            "attach",
            "load_with_masks",
            "remove",
            "report",
        ),
        *("state_dict", "load_state_dict"),
    }
    for name in ("tensors", "targets", "revision"):
        assert not hasattr(sparsifier, name)
    with pytest.raises(AttributeError):
        sparsifier.step = 5


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (st.methods.rigl(0.5, seed_moments=True), "seed_moments does nothing under SGD"),
        (st.methods.variational_dropout(), "would prune nothing. Use Adam"),
    ],
)
def test_a_method_that_needs_adam_refuses_sgd_and_leaves_the_model_as_it_was(method, message):
    model = mlp()
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, sgd(model), method, total_steps=20, training_examples=100)
    assert_same_tensors(model.state_dict(), mlp().state_dict())


def test_an_optimizer_that_was_not_given_must_suit_the_method_too():
    st.sparsify(model := mlp(), None, st.methods.static(0.5, supar=True))
    with pytest.raises(st.UsageError, match="wrong for SGD"):
        train(model, sgd(model), 1)


@pytest.mark.parametrize(
    ("kind", "has_moments"),
    [("Adagrad", False), ("Adamax", False), ("Adafactor", False), ("RMSprop", True)],
)
def test_seeding_moments_needs_an_optimizer_that_has_them(kind, has_moments):
    optimizer = getattr(torch.optim, kind)((model := mlp()).parameters(), lr=0.01)
    method = st.methods.rigl(0.5, interval=2, seed_moments=True)
    sparsifier = st.sparsify(model, optimizer, method, total_steps=20)
    if has_moments:
        train(model, optimizer, 3)
        assert sparsifier.last_update.grown > 0
    else:
        with pytest.raises(st.UsageError, match=f"does nothing under {kind}"):
            train(model, optimizer, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_steps": "100"}, "total_steps must be a whole number"),
        ({"total_steps": float("inf")}, "total_steps must be a whole number"),
        ({"steps_per_epoch": True}, "steps_per_epoch must be a whole number"),
        ({"loss": torch.tensor(1.0)}, "loss must be a function"),
        ({"scaler": True}, "scaler must be a GradScaler"),
    ],
)
def test_an_option_of_the_wrong_kind_is_named_before_training(options, message):
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model := mlp(), adamw(model), st.methods.magnitude(0.5), **options)


def test_generators_that_a_side_pass_would_not_restore_are_refused():
    with (
        pytest.raises(st.UsageError, match="generators= does nothing"),
        st.side_pass(mlp(), 0.5, generators=[torch.Generator()]),
    ):
        pass


def test_a_state_that_lacks_the_mask_of_a_norm_is_refused():
    model = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 4))
    method = st.methods.magnitude(0.5, pattern="rows")
    sparsifier = st.sparsify(model, None, method, exclude="last", example=torch.ones(1, 8))
    state = sparsifier.state_dict()
    del state["masks"]["1.bias"]
    with pytest.raises(st.UsageError, match=r"no mask for '1\.bias'"):
        sparsifier.load_state_dict(state)


def test_a_state_from_before_layer_norms_were_pruned_goes_on_with_them_whole():
    """The first release masked only the layer and its bias, and its states name no method."""

    def start(method, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 6), nn.LayerNorm(6), nn.Linear(6, 4))
        return model, (optimizer := sgd(model)), st.sparsify(model, optimizer, method, **options)

    kept = torch.arange(6) < 3
    masks = {"0.weight": kept[:, None].expand(6, 8), "0.bias": kept}
    earlier, earlier_optimizer, earlier_sparsifier = start(st.methods.fixed(masks))
    train(earlier, earlier_optimizer, 3)
    method = st.methods.magnitude(0.5, pattern="rows")
    model, optimizer, sparsifier = start(method, exclude="last", example=torch.ones(1, 8))
    model.load_state_dict(earlier.state_dict())
    optimizer.load_state_dict(copy.deepcopy(earlier_optimizer.state_dict()))
    state = earlier_sparsifier.state_dict()
    del state["method"]
    sparsifier.load_state_dict(state)
    train(earlier, earlier_optimizer, 3, first=3)
    train(model, optimizer, 3, first=3)
    assert_same_tensors(st.bake(model).state_dict(), st.bake(earlier).state_dict())


def test_a_saved_run_that_met_one_of_these_refusals_still_goes_on():
    method = st.methods.rigl(0.5, interval=2, seed_moments=True)
    optimizer = sgd(model := mlp())
    with repeating_saved_run(), pytest.warns(UserWarning, match="seed_moments does nothing"):
        sparsifier = st.sparsify(model, optimizer, method, total_steps=20)
    with repeating_saved_run(), pytest.warns(UserWarning, match="seed_moments does nothing"):
        train(model, optimizer, 3)
    assert sparsifier.last_update.grown > 0
