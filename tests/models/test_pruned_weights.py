"""Pruned models load with zeros in place, in whichever form they were saved."""

import pytest
import torch
from torch.nn.utils import prune

import sparsetrain as st
from sparsetrain import UsageError, deploy, models
from sparsetrain.models.weights import fitted, read_weights
from tests.support import refusal, run
from tests.support.comparisons import assert_same_tensors
from tests.support.run_files import tensors

NARROW = ("model.width=0.05", "train.steps=1", "train.backend=masked", "model.weights=file")


def network():
    return models.lenet_300_100(width=0.05)


def save_with_torch_prune(model):
    prune.l1_unstructured(model.fc1, "weight", 0.7)
    torch.save({f"module.{name}": tensor for name, tensor in model.state_dict().items()}, "file")
    prune.remove(model.fc1, "weight")
    return {name: tensor + 0.0 for name, tensor in model.state_dict().items()}  # No -0.0.


def save_masked(model):
    st.sparsify(model, None, st.methods.magnitude(0.7))
    st.freeze(
        model,
        torch.optim.SGD(model.parameters()),
        frozen={"fc2.weight": torch.rand_like(model.fc2.weight) < 0.5},
    )
    torch.save(model.state_dict(), "file")
    return st.plain_state_dict(model)


def save_packed(model):
    st.sparsify(model, None, st.methods.magnitude(0.7))
    deploy.save_packed(model, "file")
    return st.plain_state_dict(model)


@pytest.mark.slow
@pytest.mark.parametrize("save", [save_with_torch_prune, save_masked, save_packed])
def test_the_zeros_are_in_place_and_can_be_kept(save, capsys):
    expected = dict(save(network()))
    assert_same_tensors(fitted(read_weights("file"), network()), expected)
    assert "start.zeros=keep" in refusal(capsys, *NARROW)
    masks = tensors(run(*NARROW, "method=fixed"), kind="masks")
    assert torch.equal(masks["fc1.weight"], expected["fc1.weight"] != 0)


def test_a_model_that_is_itself_pruned_by_torch_takes_its_own_names():
    model = network()
    prune.l1_unstructured(model.fc1, "weight", 0.7)
    assert_same_tensors(fitted(dict(model.state_dict()), model), dict(model.state_dict()))


def test_a_weight_that_is_more_than_a_product_with_its_mask_is_refused():
    model = network()
    st.sparsify(model, None, st.methods.magnitude(0.7))
    state = {**model.state_dict(), "fc1.parametrizations.weight.0.logit": torch.zeros(1, 1)}
    state["fc1.parametrizations.weight.original"] = state.pop("fc1.weight")  # As 0.1 saved it.
    with pytest.raises(UsageError, match=r"'fc1\.weight' takes more than a mask.*plain_state_dict"):
        fitted(state, network())


@pytest.mark.parametrize(
    "words", ["method=rigl method.sparsity=0.1 method.budget=global", "+exp=curve"]
)
def test_the_remedy_for_kept_zeros_that_are_in_the_way_is_to_fill_them(words, capsys):
    save_packed(network())
    assert "start.zeros=fill" in refusal(capsys, *words.split(), *NARROW, "start.zeros=keep")
