"""What is written to a masked weight acts on its kept entries, as on a stock module."""

import copy
import gc
import io
import weakref

import accelerate
import peft
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_loss, language_model, train_on_tokens
from tests.support.small_models import batch, loss_of, mlp, sgd, stored, train

METHODS = {
    "magnitude": st.methods.magnitude(0.5),
    "rigl": st.methods.rigl(0.5, interval=2),
    "dpf": st.methods.dpf(0.5, end=0),
    "edge_popup": st.methods.edge_popup(),
    "str": st.methods.str(logit=-2.0),
}


def add_to_data(layer):
    layer.weight.data += 1


def set_data(layer):
    layer.weight.data = torch.full((12, 8), 3.0)


@torch.no_grad()
def write_to_views(layer):
    layer.weight[0] = 2
    layer.weight[1:].T[2].fill_(4)
    layer.weight.data.view(-1)[-9:].mul_(5)


def assign_a_parameter(layer):
    layer.weight = nn.Parameter(torch.full((12, 8), 3.0))


WRITES = [
    *(add_to_data, set_data, write_to_views, assign_a_parameter, nn.Linear.reset_parameters),
    *(lambda layer: nn.init.normal_(layer.weight), lambda layer: nn.init.orthogonal_(layer.weight)),
]


def sparsified(name, model=None):
    model = mlp() if model is None else model
    optimizer = sgd(model)
    return model, optimizer, st.sparsify(model, optimizer, METHODS[name], total_steps=20)


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("copied", [False, True])
def test_a_write_gives_the_stock_result_on_the_kept_entries(name, write, copied):
    model, _, sparsifier = sparsified(name)
    model, stock = copy.deepcopy(model) if copied else model, st.bake(model)
    for twin in (model, stock):
        torch.manual_seed(3)
        write(twin[0])
    kept = sparsifier.masks["0.weight"]
    torch.testing.assert_close(model[0].weight[kept], stock[0].weight[kept])
    if (name, write) != ("str", assign_a_parameter):  # STR's mask follows from the new values.
        assert not model[0].weight[~kept].any()


@pytest.mark.parametrize("name", ["magnitude", "rigl", "dpf"])
def test_requires_grad_hooks_and_grad_are_those_of_the_parameter(name):
    model, _, sparsifier = sparsified(name)
    model.requires_grad_(False)
    model[0].weight.requires_grad = True
    model[0].weight.register_hook((seen := []).append)
    loss_of(model).backward()
    assert model[0].weight.grad is stored(model[0]).grad
    assert torch.equal(seen[0], model[0].weight.grad)
    assert model[0].weight.grad[~sparsifier.masks["0.weight"]].any() == (name == "dpf")


def test_a_loss_on_the_parameters_themselves_is_masked_too():
    model, _, sparsifier = sparsified("magnitude")
    sum(parameter.sum() for parameter in model.parameters()).backward()
    assert torch.equal(model[0].weight.grad, sparsifier.masks["0.weight"].float())


@pytest.mark.parametrize("plain", [False, True])
def test_training_goes_on_alike_after_a_load_that_assigns(plain):
    ends = []
    for assign in (False, True):
        model, _, sparsifier = sparsified("rigl")
        state = copy.deepcopy((st.bake(model) if plain else model).state_dict())
        model.load_state_dict(state, assign=assign)
        sparsifier.attach(optimizer := sgd(model))
        nn.init.constant_(model[2].weight, 0.1)
        train(model, optimizer, 6)
        ends.append(model.state_dict())
    assert_same_tensors(*ends)


@pytest.mark.parametrize("name", METHODS)
def test_fusing_batch_norm_keeps_the_function(name):
    model, _, _ = sparsified(name, nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)))
    inputs = torch.randn(8, 4, 6, 6)
    model(3 * inputs)
    fused = nn.utils.fuse_conv_bn_eval(*model.eval())
    torch.testing.assert_close(fused(inputs), model(inputs))


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["down_proj"]}, {"target_parameters": ["mlp.up_proj.weight"]}]
)
def test_an_adapter_of_the_baked_model_loads_onto_the_masked_one(options):
    st.sparsify(model := language_model("llama"), None, st.methods.magnitude(0.5, "uniform"))
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    (stock := peft.get_peft_model(st.bake(model), config)).save_pretrained("adapter")
    adapted = peft.PeftModel.from_pretrained(model, "adapter")
    torch.testing.assert_close(language_loss(adapted), language_loss(stock))


@pytest.mark.parametrize("init", ["pissa", "olora"])
@pytest.mark.parametrize("is_second", [False, True])
def test_an_adapter_that_rewrites_a_pruned_weight_is_refused_and_changes_nothing(init, is_second):
    def config(init):
        return peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=init)

    model = language_model("llama")
    adapted = peft.get_peft_model(model, config(True)) if is_second else None
    st.sparsify(model, None, st.methods.magnitude(0.5, "uniform"))
    before = language_loss(model)
    with pytest.raises(st.UsageError, match="rewrites the weight"):
        adapted.add_adapter("b", config(init)) if is_second else peft.get_peft_model(
            model, config(init)
        )
    assert torch.equal(language_loss(model), before)


@pytest.mark.parametrize("name", ["magnitude", "dpf"])
def test_tying_again_changes_nothing_and_resizing_names_its_remedy(name):
    model = language_model("llama", tie_word_embeddings=True)
    sparsifier = st.sparsify(model, optimizer := sgd(model), METHODS[name], include="*")
    before = language_loss(model)
    model.tie_weights()
    assert torch.equal(language_loss(model), before)
    train_on_tokens(model, optimizer, 1)
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    with pytest.raises(st.UsageError, match=r"before st\.sparsify, or after sparsifier\.remove"):
        model.resize_token_embeddings(70, mean_resizing=False)
    sparsifier.remove()
    model.resize_token_embeddings(72, mean_resizing=False)
    assert model.lm_head.weight.shape == (72, 32)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_training_is_refused_once_a_dense_layer_has_replaced_a_masked_one(steps_before):
    model, optimizer, _ = sparsified("magnitude")
    train(model, optimizer, steps_before)
    model[2] = nn.Linear(12, 4)
    optimizer.add_param_group({"params": model[2].parameters()})
    before = model[0].weight.detach().clone()
    for _ in range(2):
        with pytest.raises(st.UsageError, match=r"2\.weight left the model"):
            train(model, optimizer, 1)
    assert torch.equal(model[0].weight, before)


def test_a_layer_that_was_excluded_may_be_replaced():
    sparsifier = st.sparsify(model := mlp(), None, st.methods.magnitude(0.5), exclude="last")
    model[2] = nn.Linear(12, 4)
    sparsifier.attach(optimizer := sgd(model))
    train(model, optimizer, 2)
    assert model[0].weight.count_nonzero() == 48


def test_a_masked_layer_may_be_deleted_unless_updates_would_still_count_it():
    model, optimizer, _ = sparsified("magnitude")
    kept = model[0].weight != 0
    del model[2]
    train(model, optimizer, 2)
    assert torch.equal(model[0].weight != 0, kept)
    model, optimizer, _ = sparsified("rigl")
    del model[2]
    with pytest.raises(st.UsageError, match=r"2\.weight left the model"):
        train(model, optimizer, 1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_baking_a_quantisation_aware_model_leaves_it_working():
    quantization = torch.ao.quantization
    model = nn.Sequential(quantization.QuantStub(), *mlp())
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    plain = st.bake(model)
    assert torch.equal(plain[1].weight != 0, sparsifier.masks["1.weight"])
    assert torch.equal(loss_of(model), loss_of(plain))


@pytest.mark.parametrize("name", METHODS)
def test_torch_func_gives_autograds_gradients_and_leaves_the_model_alone(name):
    model, _, _ = sparsified(name)
    inputs, before = batch(model)[0], copy.deepcopy(model.state_dict())
    learning = {n: p for n, p in model.named_parameters() if p.requires_grad}
    expected = dict(
        zip(learning, torch.autograd.grad(model(inputs).sum(), [*learning.values()]), strict=True)
    )

    def total(parameters, example):
        return torch.func.functional_call(model, parameters, (example,)).sum()

    detached = {n: p.detach() for n, p in learning.items()}
    by_example = torch.func.vmap(torch.func.grad(total), (None, 0))(detached, inputs)
    torch.testing.assert_close({n: g.sum(0) for n, g in by_example.items()}, expected)
    fast = {n: p.clone().requires_grad_() for n, p in detached.items()}
    gradients = torch.autograd.grad(total(fast, inputs), [*fast.values()])
    torch.testing.assert_close(list(gradients), [*expected.values()])
    other = {n: nn.Parameter(torch.ones_like(p)) for n, p in learning.items()}
    total(other, inputs)
    total({"0.parametrizations.weight.0.mask": torch.zeros(12, 8) > 0}, inputs)
    assert all(parameter.all() for parameter in other.values())
    assert_same_tensors(model.state_dict(), before)


def test_gradients_stay_masked_when_a_load_swaps_the_parameters(request):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    ends = []
    for swaps in (False, True):
        torch.__future__.set_swap_module_params_on_conversion(swaps)
        model, optimizer, _ = sparsified("rigl")
        model.double().float().load_state_dict(copy.deepcopy(model.state_dict()))
        train(model, optimizer, 4)
        ends.append(model.state_dict())
    assert_same_tensors(*ends)


def test_the_copy_that_peft_trains_in_full_keeps_its_mask_and_is_reported():
    sparsifier = st.sparsify(model := language_model("llama"), None, METHODS["magnitude"])
    before = sparsifier.report()
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    adapted = peft.get_peft_model(model, config)
    train_on_tokens(adapted, torch.optim.AdamW(adapted.parameters()), 2)
    head = adapted.merge_and_unload().lm_head.weight
    assert sparsifier.report() == before
    assert head.count_nonzero() == before.layers[-1].kept


def test_an_offloaded_model_computes_the_same():
    model, _, _ = sparsified("magnitude")
    inputs = batch(model)[0]
    expected = model(inputs)
    accelerate.disk_offload(model, "offload", execution_device=torch.device("cpu"))
    assert torch.equal(model(inputs), expected)
    with pytest.raises(st.UsageError, match=r"st\.bake"):
        accelerate.cpu_offload(sparsified("dpf")[0], execution_device=torch.device("cpu"))(inputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_cannot_work_names_its_remedy():
    model, _, _ = sparsified("magnitude")
    with pytest.raises(RuntimeError, match=r"st\.bake"):
        torch.save(model, io.BytesIO())
    with pytest.raises(st.UsageError, match=r"sparsifier\.remove"):
        del model[0].weight
    with pytest.raises(st.UsageError, match="Tie them before"):
        model[0].weight = sparsified("rigl")[0][0].weight
    with pytest.raises(st.UsageError, match=r"Give it st\.bake"):
        torch.ao.quantization.quantize_dynamic(model)
    with pytest.raises(st.UsageError, match=r"sparsifier\.set_masks"):
        prune.l1_unstructured(model[0], "weight", 0.5)
    assert st.bake(model).state_dict().keys() == mlp().state_dict().keys()
    with torch.device("meta"), pytest.raises(st.UsageError, match="Materialise"):
        st.sparsify(mlp(), None, st.methods.static(0.5))


def test_only_averages_of_masked_or_frozen_models_are_changed():
    masked, _, _ = sparsified("magnitude")
    assert "update_parameters" in vars(swa_utils.AveragedModel(masked))
    assert "update_parameters" not in vars(swa_utils.AveragedModel(mlp()))


@pytest.mark.parametrize("name", ["magnitude", "rigl"])
def test_a_masked_and_frozen_model_is_freed(name):
    model, optimizer, sparsifier = sparsified(name)
    st.freeze(model, optimizer, frozen={"0.weight": sparsifier.masks["0.weight"]})
    train(model, optimizer, 3)
    weight = weakref.ref(model[0].weight)
    del model, optimizer, sparsifier
    gc.collect()
    assert weight() is None
