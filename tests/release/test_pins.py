"""What the first release gave must stay. A failure here is never mended by editing a sample."""

import pytest
import torch

import sparsetrain as st
from tests.support.released import from_plain, pinned, sparsified
from tests.support.small_models import train


@pytest.mark.parametrize("method", pinned("state_dict_keys"))
def test_a_masked_model_keeps_the_keys_of_its_masks(method):
    model, optimizer, _ = sparsified(method)
    st.freeze(model, optimizer, frozen={"0.bias": torch.ones(12, dtype=torch.bool)})
    released, stock = pinned("state_dict_keys")[method], st.bake(model).state_dict()
    beside = model.state_dict().keys() - stock.keys()
    assert beside <= set(released)
    assert all(key in stock or key.endswith(".original") for key in set(released) - beside)


@pytest.mark.parametrize("method", pinned("states"))
def test_training_goes_on_from_released_states_as_it_did_then(method):
    """The sample has the three states after 8 steps, and the weights after 8 more."""
    saved = {key: from_plain(state) for key, state in pinned("states")[method].items()}
    model, optimizer, sparsifier = sparsified(method)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    sparsifier.load_state_dict(saved["sparsifier"])
    state = sparsifier.state_dict()
    for key, value in saved["sparsifier"].items():
        if key != "format":
            torch.testing.assert_close(state[key], value, rtol=0, atol=0)
    train(model, optimizer, 8, first=8)
    torch.testing.assert_close(st.bake(model).state_dict(), saved["later"], rtol=0, atol=1e-5)
