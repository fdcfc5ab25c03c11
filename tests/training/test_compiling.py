import pytest
import torch
from torch.nn.utils import parametrizations, parametrize

import sparsetrain as st
from sparsetrain.sparsity.masking.install import posing_as_stock
from tests.support import TOY_CONVNET, refusal, run, torch_probes
from tests.support.run_files import assert_same_run
from tests.support.small_models import mlp, stored
from tests.support.trainers import MLP, RIGL, finished, trainer

pytestmark = pytest.mark.slow

EVEN = ("train.drop_last=true", "train.backend=masked", "train.steps=8")


@pytest.mark.parametrize("method", ["rigl", "gmp", "dpf", "str", "movement"])
def test_mask_updates_cause_no_recompile(method):
    overrides = (*TOY_CONVNET, f"method={method}", *EVEN, "train.steps=12")
    with torch_probes.counted_compilations() as counter:
        compiled = trainer(*overrides, "train.compile=counting")
        first = compiled.sparsifier.masks
        list(compiled.steps())
    assert counter.frame_count == 1
    assert any(not torch.equal(m, first[name]) for name, m in compiled.sparsifier.masks.items())
    torch.testing.assert_close(compiled.model.state_dict(), finished(*overrides).model.state_dict())


def test_a_lottery_compiles_once():
    lottery = ("+exp=lottery", *TOY_CONVNET, *EVEN, "lottery.rounds=2")
    with torch_probes.counted_compilations() as counter:
        run(*lottery, "train.compile=counting")
    assert counter.frame_count == 1
    assert_same_run("out", run(*lottery, out="eager"))


def test_inductor_in_the_mode_of_cuda_graphs_trains_as_eager_does():
    eager = finished(*MLP, *RIGL, *EVEN)
    with torch_probes.recompiles_forbidden():
        compiled = finished(*MLP, *RIGL, *EVEN, "train.compile=reduce-overhead")
    torch.testing.assert_close(compiled.model.state_dict(), eager.model.state_dict())


def test_a_compiled_pass_ignores_what_was_written_to_pruned_entries():
    made = trainer(*MLP, *RIGL, *EVEN, "train.compile=eager")
    stored(made.model.fc1).data.add_(1)
    inputs = torch.randn(2, 4, 8, 8)
    assert torch.equal(made.forward(inputs), made.model(inputs))
    with pytest.raises(RuntimeError):
        made.forward(torch.randn(2, 3))
    assert parametrize.is_parametrized(made.model.fc1)
    assert type(made.model.fc1) is not torch.nn.Linear


def test_a_layer_with_a_parametrization_of_the_users_is_left_as_it_is():
    model = mlp()
    st.sparsify(model, None, st.methods.magnitude(0.5))
    parametrizations.weight_norm(model[0], "bias")
    with posing_as_stock([model[0], model[2]]):
        assert [type(model[n]) is torch.nn.Linear for n in (0, 2)] == [False, True]


def test_cuda_graphs_refuse_micro_batches(capsys):
    overrides = ("train.compile=reduce-overhead", "train.accumulate=2")
    assert "train.accumulate=1" in refusal(capsys, *MLP, *overrides)
