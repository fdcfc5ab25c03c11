import random
from contextlib import suppress

import numpy as np
import pytest
import torch

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors, same_bits
from tests.support.small_models import convnet, loss_of, mlp, sgd, train


def course(interlude, method=None):
    """Training with `interlude` between two micro-batches and before a later step."""
    random.seed(0)
    np.random.seed(0)
    model = convnet()
    optimizer = sgd(model)
    st.sparsify(model, optimizer, method or st.methods.dense(), total_steps=8)
    loss_of(model, 1).backward()
    interlude(model)
    loss_of(model, 2).backward()
    optimizer.step()
    interlude(model)
    train(model, optimizer, 3)
    return {**model.state_dict(), "draws": torch.tensor([random.random(), np.random.rand()])}


def extra_pass(model):
    loss_of(model, 9).backward()
    random.random()
    np.random.rand()


def test_clearing_the_gradients_is_not_enough():
    def zero_scaled(model):
        (0 * loss_of(model, 9)).backward()

    naive, untouched = course(zero_scaled), course(lambda _: None)
    assert not same_bits(naive["1.running_mean"], untouched["1.running_mean"])
    assert not same_bits(naive["0.weight"], untouched["0.weight"])


@pytest.mark.parametrize("method", [None, st.methods.rigl(0.5), st.methods.snfs(0.5)])
@pytest.mark.parametrize("raises", [False, True])
def test_at_zero_later_training_is_bit_identical(raises, method):
    def undone(model):
        with suppress(KeyError), st.side_pass(model):
            extra_pass(model)
            model.eval().zero_grad(set_to_none=False)
            if raises:
                raise KeyError

    assert_same_tensors(course(undone, method), course(lambda _: None, method))


def test_none_stays_none_even_after_a_nan():
    model = mlp()
    with st.side_pass(model, grad_scale=0):
        (loss_of(model) * float("nan")).backward()
    assert [parameter.grad for parameter in model.parameters()] == [None] * 4


def test_a_graph_from_before_the_pass_still_runs_backward():
    model, plain = convnet(), convnet()
    torch.manual_seed(1)
    loss = loss_of(model)
    with st.side_pass(model):
        extra_pass(model)
    loss.backward()
    torch.manual_seed(1)
    loss_of(plain).backward()
    assert same_bits(model[0].weight.grad, plain[0].weight.grad)


def test_only_the_gradients_made_inside_are_scaled():
    model, plain = mlp(), mlp()
    loss_of(model, 1).backward()
    with st.side_pass(model, grad_scale=0.25):
        loss_of(model, 2).backward()
        with st.side_pass(model, grad_scale=-2):
            loss_of(model, 3).backward()
    loss_of(model, 4).backward()
    sum(share * loss_of(plain, i) for i, share in enumerate([1, 0.25, -0.5, 1], 1)).backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


def test_the_captured_dense_gradient_is_scaled_too():
    def scaled_inside(model):
        with st.side_pass(model, grad_scale=8):
            loss_of(model, 9).backward()

    method = st.methods.rigl(0.5)
    by_hand = course(lambda model: (8 * loss_of(model, 9)).backward(), method)
    assert_same_tensors(course(scaled_inside, method), by_hand)


def test_own_generators_and_renormalised_embeddings_return():
    table, generator = torch.nn.Embedding(3, 9, max_norm=0.1), torch.Generator().manual_seed(3)
    before = table.weight.detach().clone()
    with st.side_pass(table, generators=[generator]):
        table(torch.arange(3))
        drawn = torch.rand(2, generator=generator)
    assert same_bits(table.weight, before)
    assert same_bits(torch.rand(2, generator=generator), drawn)
