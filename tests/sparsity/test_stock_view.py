"""A stock model on the memory of a masked one."""

import pytest
import torch
from torch import nn

import sparsetrain as st
from sparsetrain.sparsity.masking.baking import stock_view
from tests.support.comparisons import assert_same_tensors


@pytest.mark.parametrize("keeps_values", [False, True])
def test_a_view_is_the_baked_model_and_shares_what_is_stored_as_it_is_used(keeps_values):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    method = st.methods.dpf(0.5, end=0) if keeps_values else st.methods.magnitude(0.5)
    st.sparsify(model, None, method, exclude="last")
    stored = next(model.parameters())
    stored.data.add_(1)
    view, values = stock_view(model), stored.detach().clone()
    assert type(view[0]) is nn.Linear
    assert_same_tensors(dict(view.state_dict()), dict(st.bake(model).state_dict()))
    assert (view[0].weight.data_ptr() == stored.data_ptr()) != keeps_values
    assert view[2].weight.data_ptr() == model[2].weight.data_ptr()
    view.double()(torch.randn(4, 8, dtype=torch.float64))
    assert torch.equal(stored, values)
    assert not model[1].num_batches_tracked


def test_a_mask_is_kept_as_numbers_only_once_its_weight_trains():
    layer = nn.Linear(8, 8).bfloat16()
    st.sparsify(layer, None, st.methods.magnitude(0.5))
    mask, inputs = layer.parametrizations.weight[0], torch.ones(8, dtype=torch.bfloat16)
    next(layer.parameters()).data.fill_(torch.nan)
    assert torch.equal(layer.weight.isnan(), mask.mask)
    assert mask.integer_gate(layer.weight) is mask.mask
    layer(inputs).sum().backward()
    assert torch.equal(layer.weight.grad != 0, mask.mask)
    assert mask.integer_gate(layer.weight).dtype == torch.int16
