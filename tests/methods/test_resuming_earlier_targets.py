"""A run goes on with the tensors that it masked, though the default has changed since."""

import copy
import lzma
import pickle

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.integrations.transformers import SparsityCallback
from tests.ecosystem.test_callbacks import hugging_face
from tests.support import ROOT
from tests.support.comparisons import assert_same_tensors
from tests.support.earlier_targets import EARLIER, started, train
from tests.support.language_models import language_model

pytestmark = pytest.mark.filterwarnings("ignore:No weight is left")
#: Of the states of the model, the optimizer and the Sparsifier.
ORDERS = [(0, 1, 2), (2, 0, 1), (1, 0)]


def saved(parts):
    return [copy.deepcopy(part.state_dict()) for part in parts]


def resumed(method, states, order, **options):
    parts = started(method, seed=1, **options)
    for index in order:
        parts[index].load_state_dict(copy.deepcopy(states[index]))
    return parts


def assert_train_alike(first, second):
    for model, optimizer, _ in (first, second):
        train(model, optimizer, 7)
    assert_same_tensors(first[2].masks, second[2].masks)
    assert_same_tensors(st.bake(first[0]).state_dict(), st.bake(second[0]).state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    "method",
    [
        *(getattr(st.methods, n)(0.5, interval=2) for n in ("gmp", "snfs", "sste", "movement")),
        st.methods.rigl(0.5, interval=2, supar=True),
    ],
)
def test_its_states_load_whole_in_any_order_and_train_on_as_it_would_have(method, order):
    whole = started(method, include=EARLIER)
    train(*whole[:2], 5)
    assert_train_alike(resumed(method, saved(whole), order), whole)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
@pytest.mark.parametrize("name", ["snfs", "movement"])
def test_so_do_those_of_the_last_release(name, order):
    with lzma.open(ROOT / "tests/samples/release_2_targets.pt.xz") as file:
        states = torch.load(file)[name]
    method = getattr(st.methods, name)(0.5, interval=2)
    found = resumed(method, states, order)
    assert_same_tensors(found[2].masks, states[2]["masks"])
    assert torch.equal(found[0].memory.weight_hh_l0, states[0]["memory.weight_hh_l0"])
    assert_train_alike(found, resumed(method, states, order, include=EARLIER))


def test_plain_weights_that_came_before_their_masks_are_whole():
    whole = started(method := st.methods.rigl(0.5, interval=2), include=EARLIER)
    train(*whole[:2], 5)
    states = [st.plain_state_dict(whole[0]), whole[1].state_dict()]
    assert_train_alike(resumed(method, states, (0, 1)), whole)


def test_a_copy_and_a_bare_attention_module_follow_a_state_too():
    earlier, model = nn.MultiheadAttention(4, 1), nn.MultiheadAttention(4, 1)
    st.sparsify(earlier, None, st.methods.magnitude(0.5), include="out_proj")
    st.sparsify(model, None, st.methods.magnitude(0.5))
    for version in (copy.deepcopy(model), model):
        version.load_state_dict(earlier.state_dict())
        assert_same_tensors(version.state_dict(), earlier.state_dict())


def test_weights_alone_and_a_rewind_take_no_mask_away():
    earlier = started(st.methods.magnitude(0.1), include=EARLIER)[0]
    model, optimizer, sparsifier = started(st.methods.magnitude(0.5))
    masks = sparsifier.masks
    model.load_state_dict(st.plain_state_dict(earlier))
    train(model, optimizer, 1)
    model.load_state_dict(earlier.state_dict())
    assert torch.equal(sparsifier.masks["memory.weight_hh_l0"], masks["memory.weight_hh_l0"])


def test_a_run_that_cannot_change_its_targets_says_how_to_name_them():
    options = {"calibration": [torch.arange(6)[:, None]]}
    method = st.methods.gmp(0.5, "owl")
    states = saved(started(method, include=EARLIER, **options))
    with pytest.raises(st.UsageError, match=r"masks 'gate\.weight'.*include="):
        resumed(method, states, (0,), **options)
    resumed(method, states, (0, 1, 2), include=list(states[2]["masks"]), **options)


def test_a_starting_mask_on_the_head_is_still_only_held():
    method = st.methods.gmp(0.8).under({"head.weight": torch.arange(24).view(6, 4) % 2 == 0})
    model, optimizer, sparsifier = resumed(method, saved(started(method)), (0, 1, 2))
    train(model, optimizer, 12)
    assert sparsifier.masks["head.weight"].sum() == 12


@pytest.mark.slow
def test_a_trainers_checkpoint_brings_the_heads_mask():
    method = st.methods.movement(0.8)
    whole, again = SparsityCallback(method, include=["*_proj", "last"]), SparsityCallback(method)
    hugging_face(language_model("llama"), [whole]).train()
    hugging_face(language_model("llama", seed=1), [again], "b").train("out/checkpoint-5")
    assert_same_tensors(again.sparsifier.masks, whole.sparsifier.masks)


def test_a_dense_head_leaves_no_trace_on_a_stock_model():
    model, _, sparsifier = started(st.methods.magnitude(0.5))
    assert b"sparsetrain" not in pickle.dumps(st.bake(model))
    sparsifier.remove()
    assert b"sparsetrain" not in pickle.dumps(model)
