import pytest
import torch
from torch import nn

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.small_models import convnet, sgd, train


@pytest.mark.parametrize(
    ("options", "causes"),
    [
        ({"momentum": 0.9}, ("momentum",)),
        ({"weight_decay": 0.1}, ("weight decay",)),
        ({"momentum": 0.9, "weight_decay": 0.1}, ("momentum", "weight decay")),
        ({}, None),
    ],
)
def test_it_says_why_gradient_masked_entries_moved(options, causes):
    layer = nn.Linear(3, 1, bias=False)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, **options)

    def step():
        optimizer.zero_grad()
        layer(torch.ones(3)).backward()
        optimizer.step()

    step()
    layer.weight.register_hook(lambda grad: grad * torch.tensor([0, 0, 1]))
    found = st.audit(layer, optimizer, step)
    expected = [("weight", "gradient-masked", 2, causes)] if causes else []
    assert [(d.name, d.kind, d.moved, d.causes) for d in found.drifts] == expected
    assert (causes[-1] if causes else "stayed as it was") in str(found)


def test_it_lists_zeros_idle_parameters_and_buffers():
    model = convnet()
    model.idle = nn.Parameter(torch.ones(1))
    model[9].weight.data[0] = 0
    optimizer = torch.optim.SGD([p for p in model.parameters() if p is not model[9].bias], lr=0.1)
    found = st.audit(model, optimizer, lambda: train(model, optimizer, 1))
    assert "9.weight: 8 of 8 zeros moved" in str(found)
    assert found.drifts[-1].causes == ("their gradient",)
    assert found.no_gradient == ("idle",)
    assert found.not_in_optimizer == ("9.bias",)
    assert "1.running_mean" in found.changed_buffers
    assert "never ran" in str(st.audit(model, optimizer, lambda: None))


@pytest.mark.parametrize(
    "method", [st.methods.dense(), st.methods.snfs(0.5), st.methods.topkast(0.7)]
)
@pytest.mark.parametrize("warm", [0, 2])
def test_it_leaves_no_trace(method, warm):
    def course(audited):
        model = convnet()
        optimizer = sgd(model)
        st.sparsify(model, optimizer, method, total_steps=10)
        rates = torch.optim.lr_scheduler.StepLR(optimizer, 2)

        def step():
            train(model, optimizer, 1)
            rates.step()

        for index in range(5):
            if audited and index == warm:
                st.audit(model, optimizer, step, also=[rates])
                with pytest.raises(ZeroDivisionError):
                    st.audit(model, optimizer, lambda: (step(), 1 / 0), also=[rates])
            step()
        return model.state_dict()

    assert_same_tensors(course(True), course(False))
