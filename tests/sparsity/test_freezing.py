import gc

import pytest
import torch
from torch import nn

import sparsetrain as st
from tests.support.comparisons import same_bits
from tests.support.small_models import coin_flips, convnet, loss_of, mlp, sgd, train


@pytest.mark.parametrize("way", ["naive", "set", "invert", "freeze again"])
def test_swapping_the_frozen_and_trained_parts(way):
    model = mlp()
    optimizer, weight = sgd(model, weight_decay=0.01), model[0].weight
    frozen = coin_flips(weight)
    if way == "naive":
        weight.register_hook(lambda gradient: gradient * ~frozen)
    else:
        handle = st.freeze(model, optimizer, frozen={"0.weight": frozen})
    train(model, optimizer, 3)
    frozen = ~frozen
    if way == "set":
        handle.set(frozen={"0.weight": frozen})
    elif way == "invert":
        handle.invert()
    elif way == "freeze again":
        st.freeze(model, optimizer, frozen={"0.weight": frozen})
        handle.remove()
    before = weight.detach().clone()
    train(model, optimizer, 3)
    assert same_bits(weight[frozen], before[frozen]) == (way != "naive")
    assert (weight != before)[~frozen].all()


def test_biases_and_norm_scales_hold_until_removed():
    model = convnet()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    frozen = {name: coin_flips(model.get_parameter(name)) for name in ("1.weight", "9.bias")}
    handle = st.freeze(model, optimizer, frozen=frozen)
    for expected in (True, False):
        train(model, optimizer, 2)
        for name, entries in frozen.items():
            start = convnet().get_parameter(name)[entries]
            assert same_bits(model.get_parameter(name)[entries], start) == expected
        handle.remove()
    assert list(model.state_dict()) == list(convnet().state_dict())


def test_a_bare_tensor_keeps_even_its_negative_zero():
    tensor = torch.tensor([-0.0, 2.0, 3.0], requires_grad=True)
    optimizer = torch.optim.SGD([tensor], lr=0.5, weight_decay=1.0)
    st.freeze({"t": tensor}, optimizer, frozen={"t": torch.tensor([True, True, False])})
    tensor.sum().backward()
    optimizer.step()
    assert same_bits(tensor, torch.tensor([-0.0, 2.0, 3 - 0.5 * (1 + 3)]))


def test_a_temporary_is_refused():
    with pytest.raises(st.UsageError, match="'t' is not a leaf"):
        st.freeze({"t": torch.ones(4, requires_grad=True)[:2]}, None, frozen={})


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_rows(sparse):
    table = nn.Embedding(4, 3, sparse=sparse)
    optimizer = (torch.optim.SparseAdam if sparse else torch.optim.AdamW)(table.parameters(), 0.1)
    frozen = torch.tensor([True, False, True, False])[:, None].expand(4, 3)
    st.freeze(table, optimizer, frozen={"weight": frozen})
    before = table.weight.detach().clone()
    table(torch.tensor([0, 1, 1, 2, 3])).square().sum().backward()
    assert not table.weight.grad.to_dense()[frozen].any()
    optimizer.step()
    assert torch.equal(table.weight == before, frozen)


@pytest.mark.parametrize("after_backward", [False, True])
def test_frozen_entries_do_not_count_in_clipping(after_backward):
    tensor = torch.zeros(3, requires_grad=True)
    frozen = {"t": torch.tensor([False, False, True])}
    if not after_backward:
        st.freeze({"t": tensor}, None, frozen=frozen)
    (tensor * torch.tensor([3.0, 4.0, 100.0])).sum().backward()
    if after_backward:
        st.freeze({"t": tensor}, None, frozen=frozen)
    assert nn.utils.clip_grad_norm_([tensor], 1.0) == 5


def test_entries_released_after_backward_learn_from_the_next_one():
    tensor = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([tensor], lr=1.0)
    handle = st.freeze({"t": tensor}, optimizer, frozen={"t": torch.tensor([True, False])})
    tensor.sum().backward()
    handle.invert()
    optimizer.step()
    assert tensor.tolist() == [0, 0]
    tensor.sum().backward()
    optimizer.step()
    assert tensor.tolist() == [-1, 0]


def test_a_freeze_is_a_pause_for_that_entry():
    def course(pause):
        tensor = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.SGD([tensor], lr=0.1, momentum=0.9, weight_decay=0.1)
        handle = st.freeze({"t": tensor}, optimizer, frozen={})
        for paused in [*pause, False, False, *pause, False, False]:
            handle.set(frozen={"t": torch.tensor([paused, False])})
            optimizer.zero_grad()
            tensor.square().sum().backward()
            optimizer.step()
        return tensor[0].item()

    assert course([True] * 3) == course([])


def test_a_parameter_that_starts_to_learn_later_is_still_frozen():
    model = mlp().requires_grad_(False)
    frozen = coin_flips(model[0].weight)
    st.freeze(model, None, frozen={"0.weight": frozen})
    assert not model[0].weight.requires_grad
    loss_of(model.requires_grad_(True).double()).backward()
    assert torch.equal(model[0].weight.grad == 0, frozen)


def test_a_freeze_outlives_its_handle_and_the_parameter_that_it_began_on():
    layer = torch.nn.Linear(2, 1, bias=False)
    st.freeze(layer, None, frozen={"weight": torch.tensor([[True, False]])})
    layer.weight = torch.nn.Parameter(torch.ones(1, 2))  # As sharding does.
    gc.collect()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    assert layer.weight.tolist() == [[1.0, 0.5]]
