import pytest
import torch

import sparsetrain as st
from tests.support.comparisons import same_bits
from tests.support.small_models import loss_of, mlp, sgd, stored, train


@pytest.mark.parametrize("naive", [True, False])
def test_an_edit_made_after_backward_acts_on_the_next_step(naive):
    model = mlp()
    optimizer = sgd(model)
    loss_of(model).backward()
    if naive:
        model[0].weight.register_hook(torch.zeros_like)
    else:
        st.edit_grads(model, optimizer, lambda name, grad: grad * (name != "0.weight"))
    optimizer.step()
    assert same_bits(model[0].weight, mlp()[0].weight) != naive
    assert not same_bits(model[2].weight, mlp()[2].weight)


def test_edits_see_plain_names_and_cannot_move_pruned_entries():
    model, names = mlp(), []
    model.unused = torch.nn.Parameter(torch.ones(1))
    optimizer = sgd(model)
    handle = st.edit_grads(model, optimizer, lambda name, grad: names.append(name) or grad + 1)
    pruned = ~st.sparsify(model, optimizer, st.methods.magnitude(0.5)).masks["0.weight"]
    train(model, optimizer, 1)
    handle.remove()
    train(model, optimizer, 1)
    assert names == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert not optimizer.state[stored(model[0])]["momentum_buffer"][pruned].any()


@pytest.mark.parametrize("fused", [False, True])
def test_edits_see_unscaled_gradients_and_no_skipped_step(fused):
    tensor, seen = torch.zeros(2, requires_grad=True), []
    optimizer = torch.optim.SGD([tensor], lr=1.0, fused=fused)
    scaler = torch.amp.GradScaler("cpu")
    st.edit_grads({"t": tensor}, optimizer, lambda _, grad: seen.append(grad.tolist()) or grad + 1)
    for factor in (2.0, float("inf"), 3.0):
        optimizer.zero_grad()
        scaler.scale(factor * tensor.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert seen == [[2, 2], [3, 3]]
    assert tensor.tolist() == [-7, -7]


def test_edits_follow_each_evaluation_of_a_closure():
    model, events = mlp(), []
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    model.register_forward_hook(lambda *_: events.append("forward"))
    st.edit_grads({"w": model[0].weight}, optimizer, lambda _, grad: events.append("edit") or grad)
    train(model, optimizer, 1)
    assert events == ["forward", "edit"] * 3


def test_with_two_optimizers_each_gradient_is_edited_once():
    first, second = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizers = [torch.optim.SGD([weight], lr=1.0) for weight in (first, second)]
    st.edit_grads({"a": first, "b": second}, optimizers, lambda _, grad: 2 * grad)
    (first + second).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert (first.item(), second.item()) == (-2, -2)


@pytest.mark.parametrize("wrong", [None, torch.ones(1), torch.ones(4, dtype=torch.float64)])
def test_a_wrong_result_names_the_tensor_and_changes_nothing(wrong):
    model = mlp()
    optimizer = sgd(model)
    st.edit_grads(model, optimizer, lambda name, grad: wrong if name == "2.bias" else 0 * grad)
    with pytest.raises(st.UsageError, match=r"'2\.bias'"):
        train(model, optimizer, 1)
    assert model[0].weight.grad.any()
    assert same_bits(model[2].weight, mlp()[2].weight)
