"""What a load does to the masks, and what a stock model makes of a masked one's state."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import batch, convnet, mlp, sgd, train

METHODS = {
    "gmp": st.methods.gmp(0.75, interval=2, end="50%"),
    "rigl": st.methods.rigl(0.5, "uniform", interval=2),
    "snfs": st.methods.snfs(0.5, interval=2),
    "dpf": st.methods.dpf(0.75, interval=2, end="50%"),
    "str": st.methods.str(logit=-2.0, logit_decay=0.1),
    "sste": st.methods.sste(),
    "movement": st.methods.movement(0.5, interval=2),
}


def started(name, steps=0, seed=0):
    optimizer = sgd(model := mlp(seed))
    sparsifier = st.sparsify(model, optimizer, METHODS[name], total_steps=20, seed=0)
    train(model, optimizer, steps)
    return model, optimizer, sparsifier


def outputs(model):
    return model(batch(model)[0]).detach()


@pytest.mark.parametrize("name", METHODS)
def test_a_stock_model_takes_the_weights_of_the_forward_pass(name):
    model, _, _ = started(name, 12)
    faults = (stock := mlp(1)).load_state_dict(model.state_dict(), strict=False)
    assert not faults.missing_keys
    assert torch.equal(outputs(stock), outputs(model))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_a_fresh_model_takes_a_state_whole(name, assign):
    (model, _, _), (fresh, _, _) = started(name, 12), started(name, seed=1)
    fresh.load_state_dict(copy.deepcopy(model.state_dict()), assign=assign)
    assert_same_tensors(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_edited_stock_keys_are_what_the_forward_pass_uses(name, is_plain):
    model, _, sparsifier = started(name, 12)
    masks, state = sparsifier.masks, st.plain_state_dict(model) if is_plain else model.state_dict()
    state["0.weight"] = state["0.weight"] * 1.5
    model.load_state_dict(state)
    torch.testing.assert_close(model[0].weight, state["0.weight"])
    assert_same_tensors(sparsifier.masks, masks)


@pytest.mark.parametrize("name", ["gmp", "dpf"])
def test_a_rewind_to_the_masked_models_first_state_keeps_the_ticket(name):
    model, optimizer, sparsifier = started(name)
    first = copy.deepcopy(model.state_dict())
    train(model, optimizer, 12)
    ticket = sparsifier.masks
    model.load_state_dict(first)
    assert_same_tensors(sparsifier.masks, ticket)
    assert torch.equal(model[0].weight, mlp()[0].weight * ticket["0.weight"])


def test_a_ticket_that_was_set_by_hand_outlasts_a_rewind_of_the_optimizer_too():
    sparsifier = st.sparsify(model := mlp(), optimizer := sgd(model), st.methods.magnitude(0.0))
    train(model, optimizer, 2)
    early = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    sparsifier.set_masks(ticket := started("rigl")[2].masks)
    model.load_state_dict(early[0])
    optimizer.load_state_dict(early[1])
    assert_same_tensors(sparsifier.masks, ticket)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("saved_at", [0, 4])
@pytest.mark.parametrize("name", ["gmp", "dpf", "rigl"])
def test_going_back_with_the_optimizer_repeats_the_run(name, saved_at, order):
    model, optimizer, _ = started(name, saved_at)
    states = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, 8)
    end = copy.deepcopy(model.state_dict())
    for index in order:
        (model, optimizer)[index].load_state_dict(states[index])
    train(model, optimizer, 8)
    assert_same_tensors(model.state_dict(), end)


@pytest.mark.parametrize("name", ["rigl", "snfs", "str", "sste"])
def test_an_earlier_best_state_comes_back_with_its_masks(name):
    model, optimizer, _ = started(name, 4)
    best, expected = copy.deepcopy(model.state_dict()), outputs(model)
    train(model, optimizer, 8, first=4)
    model.load_state_dict(best)
    assert torch.equal(outputs(model), expected)


def test_a_layer_that_only_lost_weights_goes_back_with_the_others():
    model, _, sparsifier = started("rigl", 1)
    saved, masks = copy.deepcopy(model.state_dict()), sparsifier.masks
    fewer = masks["0.weight"] & (torch.arange(8) > 1)
    sparsifier.set_masks({"0.weight": fewer, "2.weight": ~masks["2.weight"]})
    model.load_state_dict(saved)
    assert_same_tensors(model.state_dict(), saved)


def test_an_average_that_has_old_masks_leaves_the_present_ones():
    model, optimizer, sparsifier = started("rigl")
    average = copy.deepcopy(model.state_dict())
    for step in range(12):
        train(model, optimizer, 1, first=step)
        for key, value in st.plain_state_dict(model).items():
            average[key].lerp_(value, 0.5)
    masks = sparsifier.masks
    model.load_state_dict(average)
    assert_same_tensors(sparsifier.masks, masks)


@pytest.mark.parametrize(("name", "is_plain"), [("gmp", False), ("rigl", True)])
def test_another_sparse_network_is_named_and_loads_on_request(name, is_plain):
    model, optimizer, sparsifier = started(name, 7)
    saved = copy.deepcopy(st.plain_state_dict(model) if is_plain else model.state_dict())
    expected = outputs(model)
    train(model, optimizer, 8, first=7)
    masks = sparsifier.masks
    model.load_state_dict(saved)
    with pytest.warns(st.SparsetrainWarning, match="load_with_masks"):
        outputs(model)
    assert_same_tensors(sparsifier.masks, masks)
    sparsifier.load_with_masks(saved)
    assert torch.equal(outputs(model), expected)


@pytest.mark.parametrize("name", ["rigl", "dpf"])
def test_a_hand_written_average_needs_the_masks_too(name):
    model, optimizer, _ = started(name)
    whole, bare, untouched = (copy.deepcopy(model) for _ in range(3))
    for step in range(12):
        train(model, optimizer, 1, first=step)
        for mine, theirs in zip(
            whole.state_dict().values(), model.state_dict().values(), strict=True
        ):
            mine.copy_(theirs)
        for mine, theirs in zip(bare.parameters(), model.parameters(), strict=True):
            mine.data.copy_(theirs)
    assert torch.equal(outputs(whole), outputs(model))
    assert torch.equal(outputs(untouched), outputs(started(name)[0]))
    with pytest.raises(st.UsageError, match="masks from when it was made"):
        outputs(bare)


def test_weight_norm_is_refused_and_loses_nothing():
    model, _, _ = started("rigl")
    expected = outputs(model)
    with pytest.warns(FutureWarning), pytest.raises(st.UsageError, match="Weight norm"):
        nn.utils.weight_norm(model[0])
    assert torch.equal(outputs(model), expected)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickled])
@pytest.mark.parametrize("part", ["", "0", "2"])
def test_a_copy_of_either_of_two_tied_layers_stays_frozen(clone, part):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    freezer = st.freeze(model, None, frozen={"0.weight": (rows := torch.eye(8) > 0)})
    twin = clone(model.get_submodule(part))
    freezer.remove()
    train(twin, sgd(twin, weight_decay=0.1), 2)
    assert torch.equal(next(twin.parameters()) == model[0].weight, rows)
    train(plain := st.bake(twin), sgd(plain), 1)
    assert (next(plain.parameters()) != model[0].weight).all()


def test_a_freezer_answers_for_a_copy_that_was_put_into_its_model():
    freezer = st.freeze(model := mlp(), None, frozen={"2.bias": torch.arange(4) < 2})
    model.append(nn.Linear(4, 12)).append(copy.deepcopy(model[2]))
    assert list(freezer.frozen) == ["2.bias", "4.bias"]
    freezer.invert()
    train(model, sgd(model), 1)
    assert (model[4].bias == mlp()[2].bias).tolist() == [False, False, True, True]


def test_a_schedule_refuses_a_copy_of_a_layer_that_it_would_miss():
    model, _, sparsifier = started("gmp")
    model.append(nn.Linear(4, 12)).append(copy.deepcopy(model[2]))
    sparsifier.attach(optimizer := sgd(model))
    with pytest.raises(st.UsageError, match=r"4\.weight is a copy of a masked layer"):
        train(model, optimizer, 1)


def test_an_average_of_masks_is_refused_where_pruned_weights_have_values():
    model, optimizer, _ = started("dpf")
    average = copy.deepcopy(model)

    def train_and_average():
        for step in range(20):
            train(model, optimizer, 1, first=step)
            for key, value in average.state_dict().items():
                value.copy_(0.5 * value + 0.5 * model.state_dict()[key])

    with pytest.raises(st.UsageError, match="masks that were averaged"):
        train_and_average()


def test_a_new_sparsifier_rewinds_to_a_state_of_the_last_round():
    first = st.sparsify(model := mlp(), None, st.methods.magnitude(0.25))
    early = copy.deepcopy(model.state_dict())
    first.remove()
    second = st.sparsify(model, None, st.methods.magnitude(0.5))
    model.load_state_dict(early)
    assert second.report().sparsity == 0.5


def test_a_rollback_crosses_masks_that_were_set_by_hand():
    sparsifier = st.sparsify(model := mlp(), optimizer := sgd(model), st.methods.magnitude(0.25))
    train(model, optimizer, 2)
    early = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    sparsifier.set_masks({"0.weight": sparsifier.masks["0.weight"] & (torch.arange(8) > 1)})
    train(model, optimizer, 2)
    model.load_state_dict(early[0])
    optimizer.load_state_dict(early[1])
    assert_same_tensors(model.state_dict(), early[0])


def test_the_present_clock_does_not_turn_a_rewind_into_a_resume():
    model, optimizer, sparsifier = started("gmp")
    first = copy.deepcopy(model.state_dict())
    train(model, optimizer, 12)
    model.load_state_dict(first)
    optimizer.load_state_dict(optimizer.state_dict())
    assert sparsifier.report().sparsity == 0.75


def test_a_model_gets_its_own_denser_state_back_after_a_look_at_another():
    model, _, _ = started("gmp", 1)
    live = copy.deepcopy(model.state_dict())
    model.load_state_dict(started("gmp", 12)[0].state_dict())
    model.load_state_dict(live)
    model.to_empty(device="cpu").load_state_dict(live)
    assert_same_tensors(model.state_dict(), live)


@pytest.mark.parametrize("name", ["rigl", "dpf"])
def test_a_state_loads_key_by_key(name):
    (model, _, _), (fresh, _, _) = started(name, 12), started(name, seed=1)
    for key, value in model.state_dict().items():
        fresh.load_state_dict({key: value}, strict=False)
    assert_same_tensors(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", METHODS)
def test_dense_weights_revive_nothing(name):
    model, _, sparsifier = started(name, 12)
    masks = sparsifier.masks
    model.load_state_dict(mlp(1).state_dict())
    torch.testing.assert_close(model[0].weight, mlp(1)[0].weight * masks["0.weight"])


def test_what_masking_adds_comes_after_all_that_a_stock_model_has():
    st.sparsify(model := convnet(), None, METHODS["str"], total_steps=2)
    st.freeze(model, None, frozen={"1.bias": torch.arange(8) > 3})
    for listed in ("state_dict", "named_parameters", "named_buffers"):
        ours, stock = (list(dict(getattr(net, listed)())) for net in (model, convnet()))
        assert ours[: len(stock)] == stock != ours
        assert list(dict(getattr(nn.Sequential(model), listed)())) == [f"0.{n}" for n in ours]


@pytest.mark.parametrize("name", ["rigl", "dpf", "movement"])
def test_tied_weights_go_through_safetensors(name):
    models = [nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)]
    for model in models:
        model[1].weight = model[0].weight
        st.sparsify(model, None, METHODS[name], total_steps=20)
    save_model(models[0], "tied.safetensors")
    load_model(models[1], "tied.safetensors")
    assert_same_tensors(*(model.state_dict() for model in models))


def test_a_layer_that_is_replaced_in_the_middle_of_training_is_noticed():
    model, optimizer, _ = started("gmp", 3)
    model[2] = nn.Linear(12, 4)
    with pytest.raises(st.UsageError, match="left the model"):
        train(model, optimizer, 1)


def test_weights_that_were_loaded_before_sparsify_cannot_pass_for_a_resume():
    model, optimizer, _ = started("rigl", 8)
    (late := mlp(1)).load_state_dict(model.state_dict(), strict=False)
    st.sparsify(late, resumed := sgd(late), METHODS["rigl"], total_steps=20, seed=0)
    resumed.load_state_dict(optimizer.state_dict())
    with pytest.raises(st.UsageError, match="from a run with other masks"):
        train(late, resumed, 1)
