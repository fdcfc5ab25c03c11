"""The sample has checkpoints that 453cb6b wrote after 5 steps, and its weights 5 steps later."""

import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import sparsetrain as st
from sparsetrain.integrations.distributed_checkpoint import UpgradingPlanner
from tests.support.small_models import mlp, sgd, train

SAMPLE = Path(__file__).parents[1] / "samples" / "release_2_distributed.tar.xz"
METHODS = {"gmp": st.methods.gmp(0.5, interval=2), "dpf": st.methods.dpf(0.5, interval=2)}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", METHODS)
def test_training_goes_on_from_a_released_distributed_checkpoint(name):
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(filter="data")
    st.sparsify(model := mlp(1), optimizer := sgd(model), METHODS[name], total_steps=10)
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    checkpoint.load(state, checkpoint_id=name, planner=UpgradingPlanner())
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    train(model, optimizer, 5, first=5)
    torch.testing.assert_close(st.plain_state_dict(model), load_file(f"{name}.safetensors"))
