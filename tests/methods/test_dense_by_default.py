"""Embeddings, routers and adapters stay dense, and every matrix but an embedding is counted."""

import peft
import pytest
import torch
import transformers
from torch import nn

import sparsetrain as st
from tests.support.language_models import language_model

METHOD = st.methods.magnitude(0.5, "uniform")


def left_dense(model):
    """The last two parts of the names of the matrices without a mask."""
    names = [name for name, tensor in model.named_parameters() if tensor.dim() > 1]
    masks = st.sparsify(model, None, METHOD).masks
    return {".".join(name.split(".")[-2:]) for name in names if name not in masks}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "routers"),
    [
        ("Mixtral", {"gate.weight"}),
        ("Phimoe", {"router.weight"}),
        ("Qwen2Moe", {"gate.weight", "shared_expert_gate.weight"}),
        ("JetMoe", {"layer.weight"}),
    ],
)
def test_the_routers_of_transformers(family, routers):
    config = getattr(transformers, f"{family}Config")(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=8,
        num_hidden_layers=1,
        tie_word_embeddings=False,
    )
    config.moe_intermediate_size = config.shared_expert_intermediate_size = 8
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert left_dense(model) == {"embed_tokens.weight", "lm_head.weight", *routers}


@pytest.mark.parametrize("name", ["gate", "router", "chooser"])
def test_a_router_of_ones_own_is_dense_and_counted_and_an_experts_gate_is_none(name):
    def expert():
        return nn.ModuleDict({"gate": nn.Linear(4, 2), "up": nn.Linear(4, 2)})

    model = nn.ModuleDict({name: nn.Linear(4, 2), "experts": nn.ModuleList([expert(), expert()])})
    sparsifier = st.sparsify(model, None, METHOD)
    assert len(sparsifier.masks) == 4
    assert sparsifier.report().sparsity == 16 / 40
    sparsifier.remove()
    assert list(st.sparsify(model, None, METHOD, include=name).masks) == [f"{name}.weight"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"]),
        peft.PromptEncoderConfig(
            task_type="CAUSAL_LM",
            num_virtual_tokens=2,
            encoder_reparameterization_type="LSTM",
            encoder_hidden_size=4,
            encoder_num_layers=2,
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_only_the_blocks_of_an_adapted_model_are_masked(config):
    expected = list(st.sparsify(language_model("llama"), None, METHOD).masks)
    masks = st.sparsify(peft.get_peft_model(language_model("llama"), config), None, METHOD).masks
    assert [
        name[name.find("model.layers") :].replace(".base_layer", "") for name in masks
    ] == expected


def test_a_matrix_of_no_known_layer_is_counted_and_a_table_is_not():
    model = nn.Linear(4, 4)
    for name, shape in (("mixing", (4, 4)), ("pos_embed", (9, 4)), ("summary", (1, 2, 4))):
        model.register_parameter(name, nn.Parameter(torch.ones(shape)))
    with pytest.warns(st.SparsetrainWarning, match="50% .* such as mixing. They"):
        report = st.sparsify(model, None, METHOD).report()
    assert report.sparsity == 8 / 32
    assert str(report).count("not masked or counted") == 2
