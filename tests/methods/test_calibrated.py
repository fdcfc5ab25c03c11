import copy
import warnings
from collections import Counter

import peft
import pytest
import torch
import torchvision
import transformers
from hypothesis import given, strategies
from torch import nn

import sparsetrain as st
from sparsetrain import models
from sparsetrain.sparsity.calibration import layer_inputs, sparsegpt
from sparsetrain.sparsity.layers.names import find_slots
from tests.support.comparisons import assert_same_tensors
from tests.support.language_models import language_model, tokens, train_on_tokens
from tests.support.plain_sparsegpt import plain_sparsegpt

METHODS = [st.methods.wanda, st.methods.sparsegpt]
pytestmark = pytest.mark.filterwarnings("ignore:.*rows to fit them on")


def linear(inputs=24, outputs=6, rows=200):
    """A layer in float64, and correlated inputs for it."""
    samples = torch.randn(rows, inputs).double() @ torch.randn(inputs, inputs).double()
    return nn.Linear(inputs, outputs).double(), samples


def pruned(model, method, calibration, **options):
    model = copy.deepcopy(model)
    masks = st.sparsify(model, None, method, calibration=calibration, **options).masks
    return st.bake(model), masks


def test_wanda_by_hand():
    layer = nn.Linear(4, 2).double()
    layer.weight.data = torch.tensor([[4.0, -3, 2, 1], [0.1, 0.2, 0.3, -0.04]]).double()
    inputs = torch.tensor([[0.3, 0, 3, 6], [0.4, 1, -4, 8]])  # Their norms: 0.5, 1, 5 and 10.
    result, _ = pruned(layer, st.methods.wanda(0.5), inputs.split(1))
    assert result.weight.tolist() == (layer.weight * torch.tensor([0, 0, 1, 1])).tolist()


@pytest.mark.parametrize(
    ("pattern", "n_of_m"),
    [("unstructured", None), ("2:4", (2, 4)), ("3:6", (3, 6)), ("4:8", (4, 8))],
)
def test_sparsegpt_equals_the_plain_algorithm(pattern, n_of_m):
    layer, inputs = linear(inputs=120)
    inputs[:, 5] = 0
    method = st.methods.sparsegpt(0.5, pattern=pattern, block_size=48)
    result, _ = pruned(layer, method, inputs.split(70))
    expected = plain_sparsegpt(layer.weight.data, inputs.T @ inputs / 200, 0.5, n_of_m, block=48)
    torch.testing.assert_close(result.weight.data, expected, rtol=1e-9, atol=1e-12)


def test_with_a_diagonal_hessian_it_is_wandas_score_and_no_update():
    layer, inputs = nn.Linear(12, 5).double(), torch.diag(torch.rand(12).double() + 0.1)
    result, masks = pruned(layer, st.methods.sparsegpt(0.5, damping=0), [inputs])
    scores = layer.weight.square() * (inputs.T @ inputs).diagonal()
    assert torch.equal(masks["weight"], scores > scores.median())
    assert torch.equal(result.weight, layer.weight * masks["weight"])


@pytest.mark.parametrize("block", [4, 128])
def test_when_the_first_columns_go_the_rest_are_the_least_squares_fit(block):
    layer, inputs = linear()
    hessian, forced = inputs.T @ inputs, (torch.arange(24) < 6).expand(6, -1)
    removals = [int(each.sum()) for each in forced.split(block, 1)]
    upper = sparsegpt.factor(hessian, 0, "weight")
    weight, mask = sparsegpt.solve(layer.weight.data, upper, forced, removals, block, False)
    expected = torch.linalg.solve(hessian[6:, 6:], hessian[6:] @ layer.weight.data.T).T
    assert torch.equal(mask, ~forced)
    torch.testing.assert_close(weight[:, 6:], expected, rtol=1e-8, atol=1e-10)


@given(
    strategies.sampled_from(METHODS),
    strategies.floats(0, 0.9),
    strategies.integers(2, 40),
    strategies.integers(2, 7),
    strategies.sampled_from([torch.float32, torch.bfloat16]),
)
def test_counts_are_exact(method, sparsity, inputs, outputs, dtype):
    torch.manual_seed(0)
    options = {"block_size": 7} if method is st.methods.sparsegpt else {}
    layer, batch = nn.Linear(inputs, outputs).to(dtype), torch.randn(50, inputs)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result, masks = pruned(layer, method(sparsity, **options), [batch])
    assert (~masks["weight"]).sum() == round(sparsity * inputs * outputs)
    assert not result.weight[~masks["weight"]].any()
    if method is st.methods.wanda:
        assert masks["weight"].sum(1).max() - masks["weight"].sum(1).min() <= 1


@given(strategies.data())
def test_a_convolution_is_its_matrix_on_its_patches(data):
    axes, groups = data.draw(strategies.integers(1, 3)), data.draw(strategies.sampled_from([1, 2]))
    each = lambda low, high: tuple(data.draw(strategies.integers(low, high)) for _ in range(axes))  # noqa: E731
    padding = data.draw(strategies.sampled_from(["same", "valid", each(0, 2)]))
    mode = data.draw(strategies.sampled_from(["zeros", "reflect", "circular"]))
    stride = 1 if padding == "same" else each(1, 2)
    kind = layer_inputs.CONVOLUTIONS[axes - 1]
    layer = kind(4, 6, each(1, 3), stride, padding, each(1, 2), groups, False, mode).double()
    inputs, slot = torch.randn(2, 4, *[6] * axes).double(), find_slots(layer)["weight"]
    (rows,), matrices = (
        layer_inputs.input_rows(inputs, layer_inputs.Window.of(layer), None),
        layer_inputs.as_matrices(layer.weight, slot),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of uneven padding.
        expected = layer(inputs).transpose(0, 1).flatten(1)
    torch.testing.assert_close((matrices @ rows.mT).flatten(0, 1), expected)
    assert torch.equal(layer_inputs.as_stored(matrices, slot), layer.weight)


def block_by_block(model, blocks, batches, call):
    """Whole forward passes for each block, and the plain solver."""
    for block in blocks:
        layers = [m for m in block.modules() if type(m).__name__ in ("Linear", "Conv1D")]
        seen = {layer: [] for layer in layers}
        hooks = [
            m.register_forward_pre_hook(lambda m, a, seen=seen: seen[m].append(a[0].flatten(0, -2)))
            for m in layers
        ]
        for batch in batches:
            call(model, batch)
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            rows, weight = torch.cat(seen[layer]), layer.weight.data
            weight = weight if isinstance(layer, nn.Linear) else weight.T
            weight.copy_(plain_sparsegpt(weight, rows.T @ rows / len(rows)))


def t5():
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 3}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=64, **sizes))


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_later_blocks_see_pruned_inputs_and_every_argument(kind):
    model = (t5() if kind == "t5" else language_model(kind)).double().eval()
    batches = [{"input_ids": tokens(step)} for step in range(3)]
    if kind == "t5":
        batches = [batch | {"decoder_input_ids": tokens(9)[:, :7]} for batch in batches]
    result, masks = pruned(model, st.methods.sparsegpt(0.5), iter(batches))
    blocks = [m for m in model.modules() if type(m).__name__.endswith(("Block", "DecoderLayer"))]
    with torch.no_grad():
        block_by_block(model, blocks, batches, lambda model, batch: model(**batch))
    torch.testing.assert_close(result.state_dict(), model.state_dict(), rtol=1e-6, atol=1e-9)
    assert not any("head" in name or "embed" in name for name in masks)


def test_a_finished_block_does_not_run_again_for_every_batch(capsys):
    model, calls = models.gpt((12,), 64, layers=6, features=16), Counter()
    model.blocks[0].up.register_forward_hook(lambda *_: calls.update(["first"]))
    st.sparsify(model, None, st.methods.wanda(0.5), calibration=[tokens(n) for n in range(20)])
    assert calls["first"] <= 2 * 20 + 6  # Once dense, once pruned, and one check for each block.
    assert "Calibrating 6 of 6: blocks.5" in capsys.readouterr().err
    assert model.training


@pytest.mark.parametrize("method", METHODS)
def test_padding_is_ignored(method):
    model, texts = language_model("llama").double(), tokens()
    lengths = [12, 5, 9, 7]
    real = torch.arange(12) < torch.tensor(lengths)[:, None]
    alone = [text[None, :length] for text, length in zip(texts, lengths, strict=True)]
    expected = pruned(model, method(0.5), alone)[0].state_dict()
    for batch in ({"input_ids": texts, "attention_mask": real.long()}, (texts, real)):
        torch.testing.assert_close(pruned(model, method(0.5), [batch])[0].state_dict(), expected)


@pytest.mark.filterwarnings("ignore:.*stay dense")
@pytest.mark.parametrize("method", METHODS)
def test_two_of_four_runs_along_the_inputs_of_every_kind_of_layer(method):
    _, masks = pruned(language_model("gpt2"), method(0.5, pattern="2:4"), [tokens()])
    assert all((mask.T.reshape(-1, 4).sum(1) == 2).all() for mask in masks.values())
    _, masks = pruned(models.resnet(depth=8), method(0.5, pattern="2:4"), [torch.randn(4, 3, 8, 8)])
    assert all((mask.movedim(1, -1).reshape(-1, 4).sum(1) == 2).all() for mask in masks.values())
    assert len(masks) == 9


@pytest.mark.filterwarnings("ignore:.*stay dense")
@pytest.mark.parametrize(
    "build",
    [
        lambda: models.resnet((3, 16, 16), depth=8, width=0.5),
        lambda: nn.Sequential(
            nn.Conv2d(3, 16, 4, 4),
            nn.Flatten(2),
            torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 32).encoder.layers,
        ),
        lambda: nn.Sequential(
            nn.Conv2d(3, 6, 3, groups=3), nn.ReLU(inplace=True), nn.Conv2d(6, 4, 1)
        ),
    ],
)
def test_sparsegpt_keeps_a_vision_models_outputs_better_than_magnitude(build):
    model, images = (
        build().eval(),
        torch.randn(64, 3, 4, 4).repeat_interleave(4, 2).repeat_interleave(4, 3),
    )
    for layer in (each for each in model.modules() if isinstance(each, nn.Linear)):
        nn.init.normal_(layer.weight, std=0.2)
    fitted, masks = pruned(model, st.methods.sparsegpt(0.5), images[:48].split(16))
    plain, same = pruned(model, st.methods.magnitude(0.5, "uniform"), None)
    errors = [(each(images[48:]) - model(images[48:])).norm() for each in (fitted, plain)]
    assert errors[0] < 0.9 * errors[1]
    assert masks.keys() == same.keys()


def test_blocks_can_be_named():
    model, batches = models.gpt((12,), 64, features=16), [tokens()]
    by_block = pruned(model, st.methods.sparsegpt(0.5), batches)[0].state_dict()
    named = pruned(model, st.methods.sparsegpt(0.5, blocks="blocks.*"), batches)[0].state_dict()
    assert_same_tensors(by_block, named)
    finer = pruned(model, st.methods.sparsegpt(0.5, blocks="blocks.*.attention"), batches)[0]
    assert not torch.equal(finer.blocks[0].down.weight, by_block["blocks.0.down.weight"])


def test_training_and_lora_can_follow_under_the_masks():
    model = language_model("llama")
    optimizer = torch.optim.AdamW(model.parameters())
    masks = st.sparsify(model, optimizer, st.methods.sparsegpt(0.5), calibration=[tokens()]).masks
    train_on_tokens(model, optimizer, 2)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    train_on_tokens(
        adapted, torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad]), 2
    )
    weights = st.bake(adapted.merge_and_unload()).state_dict()
    assert all(torch.equal(weights[name] != 0, mask) for name, mask in masks.items())


def test_zeros_from_before_stay_zero():
    layer, inputs = linear()
    layer.weight.data[:, :7] = 0
    assert (
        not pruned(layer, st.methods.sparsegpt(0.5, block_size=4), [inputs])[0].weight[:, :7].any()
    )


def test_a_failed_cholesky_is_retried_and_reported():
    layer, inputs = linear(rows=3)
    with pytest.warns(
        UserWarning,
        match=r"for weight failed at damping=0, and succeeded in float64 at damping=0\.0001",
    ):
        result, _ = pruned(layer, st.methods.sparsegpt(0.5, damping=0), [inputs])
    expected = plain_sparsegpt(layer.weight.data, inputs.T @ inputs / 3, damping=1e-4)
    torch.testing.assert_close(result.weight.data, expected)
    with pytest.raises(st.UsageError, match="even with a damping of 1"):
        sparsegpt.factor(torch.tensor([[1.0, 9], [9, 1]]), 0.01, "w")


class Faulty(nn.Sequential):
    """Its first layers are pruned before the fault in its last one shows."""

    def __init__(self, fault):
        super().__init__(*(nn.Linear(8, 8) for _ in range(3)))
        self.fault = fault

    def forward(self, inputs):
        hidden = self[1](self[0](inputs))
        return hidden if self.fault == "unused" else self[2](hidden / (self.fault != "inf"))


ROWS = [torch.ones(20, 8).cumsum(0).sin()]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ("inf", {"calibration": ROWS}, "inputs of 2.weight are not finite"),
        ("unused", {"calibration": ROWS}, "No calibration input reaches 2.weight"),
        (None, {}, "needs calibration="),
        (None, {"calibration": iter([])}, "is empty"),
        (None, {"calibration": [torch.ones(0, 8)]}, "batch 0 is empty"),
        (None, {"calibration": [*ROWS, torch.ones(2, 9)]}, "cannot take calibration batch 1"),
        (None, {"calibration": [(ROWS[0], torch.ones(20))]}, "without the labels"),
        (
            None,
            {"calibration": ROWS, "optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())},
            "holds none",
        ),
    ],
)
def test_an_error_leaves_the_model_as_it_was(method, fault, options, message):
    model = Faulty(fault)
    before, options = copy.deepcopy(model.state_dict()), {"optimizer": None} | options
    with pytest.raises(st.UsageError, match=message):
        st.sparsify(model, method=method(0.5), **options)
    assert_same_tensors(model.state_dict(), before)
    assert model.training
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.methods.wanda(0.5, "global"), "no common scale"),
        (lambda: st.methods.sparsegpt(0.5, pattern="channel"), "unstructured pattern, or N:M"),
        (lambda: st.methods.wanda(0.5, "owl", pattern="2:4"), "fixes every layer's sparsity"),
        (lambda: pruned(Faulty(None), st.methods.magnitude(0.5), ROWS), "does nothing here"),
        (
            lambda: pruned(language_model("llama"), st.methods.wanda(0.5), [(tokens(), tokens())]),
            "If those are labels",
        ),
    ],
)
def test_a_combination_that_cannot_work_is_refused(make, message):
    with pytest.raises(st.UsageError, match=message):
        make()


@pytest.mark.parametrize("method", [st.methods.magnitude, *METHODS])
def test_owl_follows_its_rule_and_meets_the_sparsity(method):
    model = nn.Sequential(*(nn.Linear(10, size, bias=False) for size in (10, 10, 30))).double()
    for layer, outliers in zip(model, (0, 2, 12), strict=True):
        layer.weight.data.fill_(1).view(-1)[:outliers] = 100
    # Each layer is given inputs of equal norm, so that 0, 2 and 4% of its scores are outliers.
    model.forward = lambda inputs: [layer(inputs) for layer in model]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The scores are tied.
        masks = st.sparsify(model, None, method(0.5, "owl"), calibration=[torch.eye(10)]).masks
    rises = [0, 0.08, 0.16]
    mean = (0.08 * 100 + 0.16 * 300) / 500
    assert [m.float().mean().item() for m in masks.values()] == pytest.approx(
        [0.5 + r - mean for r in rises], abs=0.005
    )
    assert sum(int(mask.sum()) for mask in masks.values()) == 250


def test_owl_narrows_its_own_spread_to_fit_but_not_a_given_one():
    with pytest.raises(st.UsageError, match=r"spread=0\.08 would leave .* outside 0 to 1"):
        pruned(language_model("llama"), st.methods.wanda(0.97, st.parts.Owl(2, 0.08)), [tokens()])
    _, masks = pruned(language_model("llama"), st.methods.wanda(0.97, st.parts.Owl(2)), [tokens()])
    assert all(mask.any() for mask in masks.values())


@pytest.mark.parametrize("name", ["magnitude", "static", "wanda"])
@pytest.mark.parametrize("sparsity", [0.3, 0.8])
def test_the_flops_budget_removes_that_share_of_all_flops(name, sparsity):
    model, images = models.resnet(depth=8, width=0.5), torch.randn(2, 3, 16, 16)
    method, calibration = (
        getattr(st.methods, name)(sparsity, "flops"),
        [images] if name == "wanda" else None,
    )
    report = st.sparsify(
        model, None, method, exclude="first", example=images, calibration=calibration
    ).report()
    assert report.flops / report.dense_flops == pytest.approx(1 - sparsity, abs=1e-3)
    assert not report.empty_layers
    with pytest.raises(st.UsageError, match="of the model's FLOPs"):
        st.sparsify(
            st.bake(model), None, method, include="last", example=images, calibration=calibration
        )


def test_the_flops_budget_prunes_the_costlier_of_two_equal_layers_more():
    layer = nn.Conv2d(8, 8, 3, padding=1)
    model = nn.Sequential(layer, nn.AvgPool2d(2), copy.deepcopy(layer))
    masks = st.sparsify(
        model, None, st.methods.magnitude(0.5, "flops"), example=torch.ones(1, 8, 4, 4)
    ).masks
    first, second = (int(mask.sum()) for mask in masks.values())
    assert first < 288 < second
    assert 16 * first + 4 * second == pytest.approx(20 * 288, abs=8)


def test_flops_after_dead_channels_by_hand():
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    method = st.methods.magnitude(0.5, pattern="rows")
    report = st.sparsify(model, None, method, exclude="last", example=torch.ones(1, 4)).report()
    assert (report.flops, report.effective_flops) == (2 * (12 + 18), 2 * (12 + 9))
