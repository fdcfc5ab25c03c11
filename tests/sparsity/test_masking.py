import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import swa_utils

import sparsetrain as st
from tests.support.comparisons import assert_same_tensors, same_bits
from tests.support.small_models import batch, coin_flips, convnet, loss_of, mlp, sgd, stored, train
from tests.support.torch_probes import gradient_hooks, step_hooks


def half_pruned(model=None, method=None, **options):
    model = mlp() if model is None else model
    optimizer = sgd(model)
    method = method or st.methods.magnitude(0.5)
    return model, optimizer, st.sparsify(model, optimizer, method, **options)


def test_zeros_stay_zero_where_zeroing_the_gradient_fails():
    def moved_zeros(protect):
        model = mlp()
        optimizer = sgd(model)
        train(model, optimizer, 3)
        zeros = coin_flips(model[0].weight)
        model[0].weight.data[zeros] = 0
        protect(model, optimizer, zeros)
        train(model, optimizer, 3)
        return int(model[0].weight[zeros].count_nonzero())

    assert moved_zeros(lambda m, _, zeros: m[0].weight.register_hook(lambda g: g * ~zeros)) > 0
    assert (
        moved_zeros(lambda m, o, _: st.sparsify(m, o, st.methods.fixed(st.nonzero_masks(m)))) == 0
    )


def test_torch_masks_are_adopted_with_the_optimizer_intact():
    model = mlp()
    model[0].weight.data[0, 0] = 0  # Zero, yet kept.
    kept = coin_flips(model[0].weight)
    kept[0, 0] = True
    prune.custom_from_mask(model[0], "weight", kept)
    optimizer = sgd(model)
    with pytest.raises(st.UsageError, match="take_torch_masks"):
        st.sparsify(model, optimizer, st.methods.magnitude(0.5))
    st.sparsify(model, optimizer, st.methods.fixed(st.take_torch_masks(model)))
    train(model, optimizer, 2)
    assert torch.equal(model[0].weight != 0, kept)


@pytest.mark.slow
def test_global_masks_match_torch_on_resnet18():
    ours, theirs = (torchvision.models.resnet18() for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    layers = {n: m for n, m in theirs.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)}
    prune.global_unstructured(
        [(m, "weight") for m in layers.values()], prune.L1Unstructured, amount=0.9
    )
    masks = st.sparsify(ours, None, st.methods.magnitude(0.9)).masks
    assert_same_tensors(masks, {f"{n}.weight": m.weight_mask.bool() for n, m in layers.items()})


def test_masks_and_frozen_sets_are_state_that_is_never_trained():
    naive = mlp()
    naive[0].mask = coin_flips(naive[0].weight)
    assert naive.to("meta")[0].mask.device.type == "cpu"
    assert not any("mask" in key for key in naive.state_dict())

    model = mlp()
    model[0].requires_grad_(False)
    model, optimizer, sparsifier = half_pruned(model)
    st.freeze(model, optimizer, frozen={"0.bias": coin_flips(model[0].bias)})
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in mlp().parameters())
    assert sum(value.dtype == torch.bool for value in model.state_dict().values()) == 3
    before = model[0].weight.clone()
    train(model, optimizer, 2)
    assert same_bits(model[0].weight, before)
    assert not stored(model[0]).requires_grad
    model.to("meta")
    assert {buffer.device.type for buffer in model.buffers()} == {"meta"}
    assert sparsifier.masks["0.weight"].is_meta


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_masks_follow_dtype_and_memory_format(dtype):
    model, optimizer, sparsifier = half_pruned(convnet())
    model(batch(model)[0])
    model.to(dtype).to(memory_format=torch.channels_last)
    train(model, optimizer, 2)
    assert model[4].weight.dtype == dtype
    assert model[4].weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(model[4].weight != 0, sparsifier.masks["4.weight"])


@pytest.mark.parametrize("clip", [False, True])
def test_pruned_entries_stay_zero_after_a_non_finite_gradient(clip):
    model, optimizer, sparsifier = half_pruned()
    (loss_of(model) * float("inf")).backward()
    pruned = ~sparsifier.masks["0.weight"]
    assert not stored(model[0]).grad[pruned].any()
    if clip:  # Spreads NaN over every entry of the gradient.
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert not stored(model[0])[pruned].any()
    assert not model[0].weight[pruned].any()


def test_writes_last_inside_editing():
    model, _, sparsifier = half_pruned()
    kept = sparsifier.masks["0.weight"]
    with st.editing(model):
        nn.init.ones_(model[0].weight)
        torch.manual_seed(5)
        model[2].reset_parameters()
    torch.manual_seed(5)
    assert torch.equal(model[2].weight, nn.Linear(12, 4).weight * sparsifier.masks["2.weight"])
    assert torch.equal(stored(model[0]), kept.float())
    model[0].weight = torch.full((12, 8), 2.0)
    assert torch.equal(stored(model[0]), 2 * kept.float())


@pytest.mark.parametrize("method", [st.methods.static(0.5), st.methods.rigl(0.5)])
def test_copies_are_independent_at_any_point(method):
    model, optimizer, sparsifier = half_pruned(method=method, total_steps=40)
    train(model, optimizer, 2)
    loss_of(model).backward()
    twin, baked = copy.deepcopy(model), st.bake(model)
    before = model[0].weight.clone()
    with parametrize.cached():
        with torch.no_grad():
            model[0].weight.sum()
        stored(twin[0]).data.mul_(2)
        assert torch.equal(twin[0].weight, 2 * before)
        assert model[0].weight.requires_grad
    twin.zero_grad()
    loss_of(twin).backward()
    assert not stored(twin[0]).grad[~sparsifier.masks["0.weight"]].any()
    parametrize.remove_parametrizations(twin[0], "weight")
    train(model, optimizer, 2)
    assert not torch.equal(model[0].weight, before)
    assert same_bits(baked[0].weight, before)


@pytest.mark.slow
def test_a_baked_model_loads_where_sparsetrain_is_never_imported():
    model, optimizer, _ = half_pruned(convnet())
    st.freeze(model, optimizer, frozen={"1.weight": coin_flips(model[1].weight)})
    train(model, optimizer, 2)
    baked, inputs = st.bake(model.eval()), batch(model)[0]
    assert list(baked.state_dict()) == list(convnet().state_dict())
    for ours, stock in zip(baked.modules(), convnet().modules(), strict=True):
        assert vars(ours).keys() == vars(stock).keys()
    torch.save((baked, convnet(1), inputs, model(inputs).detach()), "saved.pt")
    script = """
import sys, torch
sys.modules["sparsetrain"] = None
baked, stock, inputs, outputs = torch.load("saved.pt", weights_only=False)
stock.load_state_dict(baked.state_dict(), strict=True)
assert torch.equal(stock.eval()(inputs), outputs)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_using_the_library_loads_no_framework_and_nothing_of_the_runners():
    """`import sparsetrain` alone loads next to nothing, so this uses every public name."""
    script = """
import sys, torch, sparsetrain as st
for name in st.__all__:
    getattr(st, name)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
st.sparsify(model, optimizer, st.methods.rigl(0.5, interval=1), total_steps=9)
model(torch.ones(4)).sum().backward()
optimizer.step()
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"hydra", "wandb", "matplotlib", "numba", "torchvision"}
    assert not loaded & {"transformers", "lightning", "peft", "accelerate", "timm"}


def test_dense_checkpoints_load_strictly_into_a_masked_model():
    model, optimizer, sparsifier = half_pruned()
    st.freeze(model, optimizer, frozen={"0.bias": coin_flips(model[0].bias)})
    dense = mlp(7).state_dict()
    model.load_state_dict(dense)
    assert torch.equal(stored(model[0]), dense["0.weight"] * sparsifier.masks["0.weight"])
    assert_same_tensors(dense, mlp(7).state_dict())


def test_loading_a_masked_state_brings_its_masks():
    source = half_pruned(mlp(1))[0]
    model, optimizer, _ = half_pruned(mlp(2))
    train(model, optimizer, 1)
    model.load_state_dict(source.state_dict())
    assert same_bits(model[0].weight, source[0].weight)


def test_nothing_piles_up_over_100_updates():
    model, optimizer, sparsifier = half_pruned(
        method=st.methods.rigl(0.5, interval=1), total_steps=999
    )

    def census():
        gc.collect()
        tensors = sum(type(thing) in (torch.Tensor, nn.Parameter) for thing in gc.get_objects())
        hooks = len(step_hooks(optimizer)), len(gradient_hooks(stored(model[0])))
        return tensors, hooks, len(model[0].parametrizations.weight)

    train(model, optimizer, 2)
    before = census()
    for step in range(100):
        train(model, optimizer, 1, first=step)
        sparsifier.set_masks(sparsifier.masks)
        sparsifier.attach(optimizer)
    assert census() == before
    with pytest.raises(st.UsageError, match=r"'0\.weight' is already masked"):
        st.sparsify(model, optimizer, st.methods.magnitude(0.5))


@pytest.mark.parametrize(
    "method", [st.methods.rigl(0.5), st.methods.edge_popup(), st.methods.str()]
)
def test_remove_leaves_a_stock_model_that_trains_on(method):
    model = mlp()
    parameters = list(model.parameters())
    model, optimizer, sparsifier = half_pruned(model, method, total_steps=40)
    train(model, optimizer, 3)
    before = model[0].weight.clone()
    sparsifier.remove()
    assert type(model[0]) is nn.Linear
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert torch.equal(model[0].weight, before)
    assert not step_hooks(optimizer)
    train(model, optimizer, 2)
    assert model[0].weight.all()
    torch.save(model, io.BytesIO())


@pytest.mark.parametrize("moment", ["before forward", "before backward", "after backward"])
def test_set_masks_acts_on_the_very_next_step(moment):
    model, optimizer, sparsifier = half_pruned()
    train(model, optimizer, 2)
    old, new = sparsifier.masks["0.weight"], coin_flips(model[0].weight)

    def reach(now):
        if now == moment:
            sparsifier.set_masks({"0.weight": new})

    optimizer.zero_grad()
    reach("before forward")
    loss = loss_of(model)
    reach("before backward")
    loss.backward()
    reach("after backward")
    assert not stored(model[0]).grad[~new].any()
    optimizer.step()
    assert not stored(model[0])[~new].any()
    assert bool(stored(model[0])[new & ~old].any()) == (moment != "after backward")


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"2.weight": torch.ones(12, 4, dtype=torch.bool)}, r"'2\.weight' has shape \(12, 4\)"),
        ({"2.weight": torch.ones(4, 12)}, r"'2\.weight' must be a bool tensor"),
        ({"2.wieght": torch.ones(4, 12, dtype=torch.bool)}, r"'2\.wieght'.*'2\.weight'"),
    ],
)
def test_wrong_masks_name_the_tensor_and_change_nothing(wrong, message):
    masks = {"0.weight": torch.zeros(12, 8, dtype=torch.bool), **wrong}
    model = mlp()
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, None, st.methods.fixed(masks))
    with pytest.raises(st.UsageError, match=message):
        st.freeze(model, None, frozen=masks)
    assert_same_tensors(model.state_dict(), mlp().state_dict())
    sparsifier = st.sparsify(model, None, st.methods.magnitude(0.5))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(st.UsageError, match=message):
        sparsifier.set_masks(masks)
    assert_same_tensors(model.state_dict(), before)


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({}, ["0.weight", "4.weight", "9.weight"]),
        ({"exclude": ["first", "last"]}, ["4.weight"]),
        ({"include": "4"}, ["4.weight"]),
        ({"include": ["9.*", "1.weight"]}, ["1.weight", "9.weight"]),
        ({"include": "*.bias", "exclude": ["[015].*"]}, ["4.bias", "9.bias"]),
    ],
)
def test_selection(selection, expected):
    assert list(half_pruned(convnet(), **selection)[2].masks) == expected


@pytest.mark.parametrize("key", ["include", "exclude"])
def test_a_selector_that_matches_nothing_lists_the_nearest_names(key):
    with pytest.raises(st.UsageError, match=r"'0\.wieght' matches no tensor.*'0\.weight'"):
        half_pruned(**{key: ["0.wieght"]})


def test_names_are_plain_under_torch_compile():
    compiled = torch.compile(mlp(), backend="eager")
    assert list(half_pruned(compiled)[2].masks) == ["0.weight", "2.weight"]
    assert type(st.bake(compiled)) is nn.Sequential


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.DataParallel(mlp()), "DistributedDataParallel"),
        (lambda: nn.Sequential(nn.LazyLinear(3)), "lazy"),
        (lambda: parametrizations.weight_norm(nn.Linear(3, 3)), "computed from other tensors"),
        (lambda: nn.Embedding(3, 3), "No tensor is left"),
    ],
)
def test_what_cannot_be_masked_is_refused(make, message):
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(make(), None, st.methods.magnitude(0.5))


def test_an_optimizer_of_another_model_is_refused():
    with pytest.raises(st.UsageError, match="none of this model's"):
        st.sparsify(mlp(), sgd(mlp()), st.methods.magnitude(0.5))


SEQUENCE = (3, 5, 8)
STOCK_MODULES = {
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (3, 4, 7)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (3, 4, 5, 5)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (3, 2, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (3, 4, 5, 5)),
    "lstm": (lambda: nn.LSTM(8, 6, 2, bidirectional=True, batch_first=True), SEQUENCE),
    "gru": (lambda: nn.GRU(8, 6), SEQUENCE),
    "cell": (lambda: nn.RNNCell(8, 6), (3, 8)),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), SEQUENCE),
    "embedding": (lambda: nn.Embedding(9, 4, padding_idx=0), None),
}


@pytest.mark.parametrize(
    "method", [st.methods.static(0.6, "uniform"), st.methods.rigl(0.6, "uniform")]
)
@pytest.mark.parametrize("name", STOCK_MODULES)
def test_stock_modules(name, method):
    make, shape = STOCK_MODULES[name]
    inputs = torch.arange(9) if shape is None else torch.randn(shape)

    def output(module):
        result = module(inputs)
        return result[0] if isinstance(result, tuple) else result

    model, optimizer, sparsifier = half_pruned(make(), method, include="*weight*", total_steps=8)
    for _ in range(4):
        optimizer.zero_grad()
        (output(model) - 1).sin().mean().backward()
        optimizer.step()
    twin, stock = copy.deepcopy(model), make()
    stock.load_state_dict(st.bake(model).state_dict())
    for key, mask in sparsifier.masks.items():
        assert mask.sum() == mask.numel() - round(0.6 * mask.numel())
        assert not stock.get_parameter(key)[~mask].any()
    with torch.no_grad():  # Attention takes another path here.
        for version in (model, twin, st.bake(model)):
            torch.testing.assert_close(output(version.eval()), output(stock.eval()))
    assert sparsifier.report(inputs).masked_sparsity == pytest.approx(0.6, abs=0.5 / 36)


def test_a_tied_weight_has_one_mask_everywhere():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6))
    model[1].weight = model[0].weight
    model, optimizer, sparsifier = half_pruned(model, include="1")
    model(torch.arange(6)).square().sum().backward()
    optimizer.step()
    ((name, mask),) = sparsifier.masks.items()
    assert name == "0.weight"
    assert torch.equal(model[0].weight != 0, mask)
    assert torch.equal(model[1].weight != 0, mask)
    sparsifier.set_masks({"1.weight": ~mask})
    baked = st.bake(model)
    assert baked[0].weight is baked[1].weight
    assert not baked[0].weight.any()


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.9)])
def test_averaged_models_keep_the_live_mask(average, use_buffers):
    model, optimizer, sparsifier = half_pruned(method=st.methods.set(0.5), total_steps=20)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=use_buffers)
    history = []
    for step in range(5):
        train(model, optimizer, 1, first=step)
        averaged.update_parameters(model)
        history.append(model[0].weight.detach().clone())
    shares = [0.2] * 5 if average is None else [0.9**4, *(0.1 * 0.9**age for age in (3, 2, 1, 0))]
    expected = sum(share * weight for share, weight in zip(shares, history, strict=True))
    torch.testing.assert_close(averaged.module[0].weight, expected * sparsifier.masks["0.weight"])


def test_a_model_first_run_in_inference_mode_still_trains():
    model, optimizer, sparsifier = half_pruned()
    with torch.inference_mode():
        model(batch(model)[0])
    train(model, optimizer, 2)
    assert torch.equal(model[0].weight != 0, sparsifier.masks["0.weight"])


def test_a_foreign_state_is_refused_whole():
    sparsifier = half_pruned(method=st.methods.snfs(0.5), total_steps=50)[2]
    other = half_pruned(mlp(1))[2].state_dict()
    before = sparsifier.masks
    with pytest.raises(st.UsageError, match="another method"):
        sparsifier.load_state_dict(other)
    with pytest.raises(st.UsageError, match="format"):
        sparsifier.load_state_dict({**other, "format": 99})
    assert_same_tensors(sparsifier.masks, before)


@pytest.mark.parametrize("use", ["alone", "views", "twice", "grad", "hook", "later hook"])
def test_a_large_gradient_is_masked_for_all_who_see_it_and_for_no_one_else(use):
    layer, other = nn.Linear(256, 256), torch.zeros(256, 256, requires_grad=True)
    mask = st.sparsify(layer, None, st.methods.magnitude(0.5)).masks["weight"]
    dense, seen = torch.randn(256, 256), []
    if use == "hook":
        layer.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    if use == "later hook":
        layer.weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad.clone()))
    for _ in range(passes := 2 if use == "twice" else 1):
        both = (layer.weight.t() + other.t()).t() if use == "views" else layer.weight * 1 + other
        loss = (both * dense).sum()
        if use == "grad":
            seen += torch.autograd.grad(loss, layer.weight, retain_graph=True)
            batched = {"retain_graph": True, "is_grads_batched": True}
            seen += torch.autograd.grad(loss, layer.weight, torch.ones(1), **batched)[0]
        loss.backward()
    assert all(torch.equal(found, dense * mask * passes) for found in (layer.weight.grad, *seen))
    assert torch.equal(other.grad, dense * passes)


def test_a_large_masks_copy_as_numbers_makes_room_for_the_dense_gradient():
    layer, inputs = nn.Linear(1024, 1024), torch.randn(2, 1024)
    st.sparsify(layer, optimizer := sgd(layer), st.methods.rigl(0.5, interval=2), total_steps=9)
    layer(inputs).sum().backward()
    optimizer.step()
    gate = weakref.ref(layer.parametrizations.weight[0].resting.gate)
    layer(inputs).sum().backward()
    assert gate() is None
