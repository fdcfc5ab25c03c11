"""Embeddings, routers and adapters stay dense, and every matrix but an embedding is counted."""

import peft
import pytest
import torch
import transformers
from torch import nn

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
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


def with_copies(*names, is_tied=False):
    model = language_model("llama")
    if is_tied:
        model.lm_head.weight = model.model.embed_tokens.weight
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=list(names))
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_copy_that_runs_is_masked_and_counted_as_the_layer_that_it_copies(is_tied):
    def counts(model):
        report = st.sparsify(model, None, METHOD).report()
        rows = [row for row in report.layers if row.is_layer_weight and "lora_" not in row.name]
        return [(row.kept, row.total, row.masked) for row in rows]

    model = with_copies("down_proj", "lm_head", "embed_tokens", is_tied=is_tied)
    assert counts(model) == counts(language_model("llama"))
    weight = model.merge_and_unload().model.layers[0].mlp.down_proj.weight
    assert weight.count_nonzero() == weight.numel() // 2


@pytest.mark.parametrize("include", [None, "*down_proj"])
def test_a_state_that_masked_the_unused_original_goes_on_so(include):
    old, new = with_copies("down_proj"), with_copies("down_proj")
    globs = ["*original_module"]
    globs += ["*modules_to_save"] if include else ["*base_layer", "*[kvo]_proj", "*[ep]_proj"]
    masks = st.sparsify(old, None, METHOD, include=globs).masks
    sparsifier = st.sparsify(new, None, METHOD, include=include)
    assert not any("original_module" in name for name in sparsifier.masks)
    new.load_state_dict(old.state_dict())
    assert_same_tensors(sparsifier.masks, masks)


class TokenEmbedding(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight


class PredictionHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform, self.dense = nn.Linear(4, 4), nn.Linear(9, 1)
        self.decoder = nn.Linear(3, 9)


def tied_by_hand():
    head = nn.Linear(4, 9)
    return {"words": TokenEmbedding(head.weight), "out": head}


class Named(nn.ModuleDict):
    def get_output_embeddings(self):
        return self["scores"]


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"out": nn.ModuleList([nn.Linear(4, 9), nn.Linear(4, 9)])},
        lambda: {"extra_head": nn.Sequential(nn.Linear(4, 9)), "out": nn.Linear(4, 9)},
        lambda: {"inner": Named({"scores": nn.ModuleList([nn.Linear(4, 7), nn.Linear(4, 5)])})},
        lambda: {"lm_head": nn.Linear(4, 7)},
        lambda: {"tgt": nn.Embedding(8, 4), "out": nn.Linear(4, 8)},
        lambda: {"words": TokenEmbedding(nn.Parameter(torch.ones(12, 4))), "out": nn.Linear(4, 12)},
        tied_by_hand,
    ],
)
def test_every_head_of_a_language_model_is_dense(parts):
    model = nn.ModuleDict({"source": nn.Embedding(9, 4), "up": nn.Linear(4, 9)})
    model = nn.Sequential(model, nn.ModuleDict(parts()))
    assert list(st.sparsify(model, None, METHOD).masks) == ["0.up.weight"]


def test_both_pieces_of_a_head_are_dense_and_a_classifier_is_no_head():
    model = nn.Sequential(nn.Embedding(9, 4), PredictionHead())
    assert list(st.sparsify(model, None, METHOD).masks) == ["1.transform.weight"]
    tables = {"tokens": nn.Embedding(20, 4), "token_types": nn.Embedding(9, 4)}
    model = nn.ModuleDict({**tables, "classifier": nn.Linear(4, 9)})
    assert list(st.sparsify(model, None, METHOD).masks) == ["classifier.weight"]
