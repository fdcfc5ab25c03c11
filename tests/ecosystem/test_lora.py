"""PEFT's LoRA under masks: the model that is scored is the one that every way of merging gives."""

import copy
import json
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import sparsetrain as st
from tests.support.language_models import language_loss, language_model, tokens, train_on_tokens

HALF = st.methods.magnitude(0.5, "uniform")
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
CASES = {
    "linear": ("llama", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.2}),
    "transposed": ("gpt2", {"target_modules": ["c_fc"], "fan_in_fan_out": True}),
    "embedding": ("llama", {"target_modules": ["embed_tokens"]}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": EXPERTS}),
    "transposed experts": ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS}),
}


def lora(**options):
    return peft.LoraConfig(
        r=2, **{"target_modules": ["q_proj"], "init_lora_weights": False} | options
    )


def adapted(method=HALF, config=None, **options):
    sparsifier = st.sparsify(model := language_model("llama"), None, method, **options)
    return peft.get_peft_model(model, config or lora()), sparsifier


def logits(model):
    return model.eval()(input_ids=tokens()).logits.detach()


def adam(model):
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)


def gradients(model):
    model.zero_grad()
    torch.manual_seed(0)
    language_loss(model.train()).backward()
    return [p.grad for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize(("wraps_first", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
@pytest.mark.parametrize("case", CASES)
def test_every_merge_is_the_scored_model_with_its_zeros(case, wraps_first, dtype):
    kind, options = CASES[case]
    model, config = language_model(kind).to(dtype), peft.LoraConfig(r=2, **options)
    include = "*embed_tokens*weight" if case == "embedding" else None
    wrapped = peft.get_peft_model(model, config) if wraps_first else None
    sparsifier = st.sparsify(model, None, HALF, include=include)
    wrapped = wrapped or peft.get_peft_model(model, config)
    before = logits(wrapped)
    train_on_tokens(wrapped.train(), adam(wrapped), 2)
    scored = logits(wrapped)
    assert not torch.equal(scored, before)
    with wrapped.disable_adapter():
        assert torch.equal(logits(wrapped), before)

    baked = st.bake(wrapped)
    assert torch.equal(logits(baked), scored)
    torch.testing.assert_close(st.plain_state_dict(wrapped), baked.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(copy.deepcopy(wrapped).merge_and_unload(safe_merge=True)), scored)
    if dtype == torch.float32:
        wrapped.merge_adapter()
        assert torch.equal(logits(wrapped), scored)
        wrapped.unmerge_adapter()
        torch.testing.assert_close(logits(wrapped), scored)
    stock = baked.merge_and_unload()
    assert torch.equal(logits(stock), scored)
    torch.testing.assert_close(logits(wrapped.merge_and_unload()), scored)
    assert not any(stock.get_parameter(n)[~mask].any() for n, mask in sparsifier.masks.items())


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("is_convolution", [False, True])
@pytest.mark.parametrize("backend", ["masked", "sparse"])
def test_outputs_and_gradients_are_those_of_a_plain_version(is_convolution, dropout, backend):
    base = nn.Conv2d(4, 6, 3) if is_convolution else nn.Linear(5, 6)
    model, inputs = nn.Sequential(base), torch.randn(3, 4, 5, 5)
    kept = st.sparsify(model, None, HALF, backend=backend).masks["0.weight"]
    config = lora(target_modules=["0"], lora_alpha=6, lora_dropout=dropout, lora_bias=True)
    wrapped = peft.get_peft_model(model, config)
    down, up = model[0].lora_A.default, model[0].lora_B.default
    apply = functional.conv2d if is_convolution else functional.linear
    delta = 3 * (up.weight.flatten(1) @ down.weight.flatten(1)).view_as(kept) * kept
    torch.manual_seed(1)
    dropped = functional.dropout(inputs, dropout)
    expected = apply(inputs, base.weight, base.bias) + apply(dropped, delta, 3 * up.bias)
    torch.manual_seed(1)
    found = wrapped(inputs)
    torch.testing.assert_close(found, expected)
    factors = [down.weight, up.weight, up.bias]
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().mean(), factors) for y in (found, expected))
    )
    torch.testing.assert_close(wrapped.eval()(inputs), wrapped.merge_and_unload()(inputs))


def test_no_tensor_of_a_weights_size_is_kept_for_the_backward_pass():
    st.sparsify(model := nn.Sequential(nn.Linear(64, 64)), None, HALF)
    wrapped, sizes = peft.get_peft_model(model, lora(target_modules=["0"])), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        wrapped(torch.randn(2, 64, requires_grad=True)).sum().backward()
    assert max(sizes) == 2 * 64


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("case", ["linear", "experts"])
def test_gradient_checkpointing_changes_no_gradient(case, is_reentrant):
    kind, options = CASES[case]
    st.sparsify(model := language_model(kind), None, HALF)
    wrapped = peft.get_peft_model(model, lora(**options))
    expected = gradients(wrapped)
    assert all(gradient.any() for gradient in expected)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    torch.testing.assert_close(gradients(wrapped), expected)


def test_a_compiled_model_masks_the_product_too():
    st.sparsify(model := nn.Sequential(nn.Linear(8, 8)), None, HALF)
    wrapped, inputs = peft.get_peft_model(model, lora(target_modules=["0"])), torch.randn(2, 8)
    output = torch.compile(wrapped, backend="eager")(inputs)
    output.sum().backward()
    assert torch.equal(output, st.bake(wrapped)(inputs))


def test_an_offloaded_model_masks_the_product_too():
    model, _ = adapted()
    expected = logits(model)
    assert torch.equal(logits(accelerate.cpu_offload(model, "cpu")), expected)


def test_several_adapters_run_together_or_one_for_each_example():
    model, _ = adapted()
    model.add_adapter("b", lora())
    alone = {}
    for name in ("default", "b"):
        model.set_adapter(name)
        alone[name] = logits(model)
    names = ["b", "default", "default", "b"]
    mixed = model(input_ids=tokens(), adapter_names=names).logits
    torch.testing.assert_close(mixed, torch.stack([alone[n][row] for row, n in enumerate(names)]))
    model.base_model.set_adapter(["default", "b"])
    assert torch.equal(logits(model), logits(model.merge_and_unload()))


@pytest.mark.parametrize("name", ["gmp", "rigl", "dpf", "sste"])
def test_masks_that_change_take_the_product_with_them(name):
    model = peft.get_peft_model(language_model("llama"), lora())
    method = getattr(st.methods, name)(0.5, interval=2)
    sparsifier = st.sparsify(model, optimizer := adam(model), method, total_steps=8)
    first = sparsifier.masks
    train_on_tokens(model, optimizer, 8)
    assert name == "sste" or any(not mask.equal(first[n]) for n, mask in sparsifier.masks.items())
    scored = logits(model)
    torch.testing.assert_close(logits(copy.deepcopy(model).merge_and_unload()), scored)
    sparsifier.remove()
    assert torch.equal(logits(model), scored)


def test_a_schedule_ranks_the_weight_with_its_product():
    model = nn.Sequential(nn.Linear(2, 1, bias=False))
    model[0].weight.data = torch.tensor([[1.0, 2.0]])
    peft.get_peft_model(model, peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"]))
    model[0].lora_A.default.weight.data = torch.tensor([[3.0, 0.0]])
    model[0].lora_B.default.weight.data.fill_(1)
    st.sparsify(model, optimizer := adam(model), st.methods.magnitude(0.5, at=1))
    optimizer.step()
    assert model(torch.eye(2)).flatten().tolist() == [4.0, 0.0]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lora(use_dora=True), "DoRA"),
        (peft.LoHaConfig(target_modules=["q_proj"]), "loha"),
        (peft.LoKrConfig(target_modules=["q_proj"]), "lokr"),
        (peft.OFTConfig(target_modules=["q_proj"], oft_block_size=8), "oft"),
        (peft.VeraConfig(target_modules=["q_proj"], r=2), "vera"),
        (peft.AdaLoraConfig(target_modules=["q_proj"], total_step=4), "adalora"),
    ],
)
def test_tuners_whose_merge_would_differ_are_refused_in_either_order(config, name):
    with pytest.raises(st.UsageError, match=name):
        adapted(config=config)
    model = peft.get_peft_model(language_model("llama"), config)
    with pytest.raises(st.UsageError, match=name):
        st.sparsify(model, None, HALF)
    st.sparsify(model, None, HALF, include="*up_proj")


def test_ia3_keeps_the_zeros_by_itself():
    targets = {"target_modules": ["q_proj", "down_proj"], "feedforward_modules": ["down_proj"]}
    model, _ = adapted(config=peft.IA3Config(**targets, init_ia3_weights=False))
    torch.testing.assert_close(logits(model), logits(model.merge_and_unload()))


@pytest.mark.filterwarnings("ignore:save_pretrained writes only the adapter")
@pytest.mark.parametrize("target", ["q_proj", "embed_tokens"])
def test_a_saved_adapter_loads_under_its_own_masks_and_nowhere_else(target):
    include = f"*{target}"
    model, _ = adapted(config=lora(target_modules=[target]), include=include)
    model.save_pretrained("adapter", save_embedding_layers=False)
    copy.deepcopy(model).unload().save_pretrained("base")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    with pytest.raises((ValueError, NotImplementedError), match="trained under the masks"):
        peft.PeftModel.from_pretrained(copy.deepcopy(base), "adapter")
    st.sparsify(other := copy.deepcopy(base), None, st.methods.random(0.5), include=include)
    with pytest.raises(st.UsageError, match="other masks"):
        peft.PeftModel.from_pretrained(other, "adapter")
    st.sparsify(base, None, st.methods.fixed(st.nonzero_masks(base, include=include)))
    native = copy.deepcopy(base)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, "adapter")), logits(model))
    native.load_adapter("adapter")
    assert torch.equal(logits(native), logits(model))


def test_an_adapter_that_was_trained_without_masks_runs_as_it_was_and_is_not_merged():
    sparsifier = st.sparsify(model := language_model("llama"), None, HALF)
    (stock := peft.get_peft_model(st.bake(model), lora())).save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(model, "adapter")
    assert torch.equal(logits(loaded), logits(stock))
    with pytest.raises(st.UsageError, match="trained without the masks"):
        loaded.merge_and_unload()
    with pytest.warns(st.SparsetrainWarning, match="only the adapter"):
        loaded.save_pretrained("again")
    assert json.loads(Path("again/adapter_config.json").read_text())["init_lora_weights"] is False
    sparsifier.remove()
    torch.testing.assert_close(logits(loaded.merge_and_unload()), logits(stock))


def test_a_state_from_before_products_were_masked_resumes_with_dense_ones():
    model, sparsifier = adapted()
    masked, state = logits(model), sparsifier.state_dict()
    with model.disable_adapter():
        stock = peft.get_peft_model(st.bake(model).unload(), lora())
    stock.load_state_dict({k: v for k, v in model.state_dict().items() if "lora_" in k}, False)
    sparsifier.load_state_dict({k: v for k, v in state.items() if k != "dense_adapters"})
    assert torch.equal(logits(model), logits(stock))
    assert sparsifier.state_dict()["dense_adapters"] == "default"
    sparsifier.load_state_dict(state)
    assert torch.equal(logits(model), masked)


@pytest.mark.filterwarnings("ignore:.*rows to fit them on")
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("magnitude", "linear"),
        ("wanda", "transposed"),
        ("sparsegpt", "linear"),
        ("wanda", "experts"),
    ],
)
def test_a_trained_adapter_is_pruned_as_its_merged_model_is(name, case):
    kind, options = CASES[case]
    if case == "experts":  # Only a new one can stay on them while they are calibrated.
        trained = peft.get_peft_model(language_model(kind), lora(**options))
        with pytest.raises(st.UsageError, match="Merge it first"):
            st.sparsify(trained, None, st.methods.wanda(0.5), calibration=[tokens()])
    config = lora(**options, init_lora_weights=case == "experts")
    wrapped = peft.get_peft_model(language_model(kind), config)
    merged = copy.deepcopy(wrapped).merge_and_unload()
    calibration = None if name == "magnitude" else [{"input_ids": tokens()}]
    for model in (wrapped, merged):
        st.sparsify(model, None, getattr(st.methods, name)(0.5), calibration=calibration)
    torch.testing.assert_close(logits(wrapped), logits(merged), rtol=0, atol=1e-4)
    assert all(gradient is not None for gradient in gradients(wrapped))


@pytest.mark.parametrize("is_dense", [False, True])
def test_adapters_that_are_combined_by_svd_give_their_sum(is_dense, tmp_path):
    peft.get_peft_model(language_model("llama"), lora()).save_pretrained(tmp_path)
    model, _ = adapted()
    model.add_adapter("masked", lora())
    model.load_adapter(tmp_path, "dense")
    names = ["dense"] if is_dense else ["default", "masked"]
    model.base_model.set_adapter(names)
    expected = logits(model)
    model.add_weighted_adapter(names, [1.0] * len(names), "sum", "svd", svd_rank=4)
    model.set_adapter("sum")
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-5)
    with pytest.raises(st.UsageError, match="some without"):
        model.add_weighted_adapter(["dense", "masked"], [1.0, 1.0], "mixed", "cat")
