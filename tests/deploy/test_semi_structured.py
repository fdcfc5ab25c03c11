"""The 2:4 export, on a GPU and on stand-ins for cuSPARSELt's two operators on the CPU."""

import copy
import io
import random
import time
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.sparse import SparseSemiStructuredTensor

import sparsetrain as st
from sparsetrain import deploy, export
from sparsetrain.deploy import semi_structured, semi_structured_trials, timing
from sparsetrain.errors import SparsetrainWarning
from tests.support import run

MODES = (torch.no_grad, torch.inference_mode, torch.enable_grad)


class Kernel:
    """It is as strict about sizes as cuSPARSELt, and as blind to strides as PyTorch's binding."""

    def __init__(self):
        self.tokens, self.spoil = [], lambda result, is_fused: result

    def compress(self, weight):
        assert weight.is_contiguous()
        assert ((weight != 0).view(-1, 4).sum(1) <= 2).all()
        return weight.flip(1)  # Only the kernel can read it.

    def multiply(self, packed, dense, bias=None, alpha=None, dtype=None, is_fused=False, *_):
        width, tokens = dense.shape
        assert width == packed.shape[1]
        assert tokens > 0
        assert tokens % 8 == dense.data_ptr() % 16 == 0
        assert dense.dtype == packed.dtype
        self.tokens.append(tokens)
        read = dense if dense.is_contiguous() else dense.as_strided(dense.shape, (1, width))
        with torch.autocast("cpu", enabled=False):
            result = packed.flip(1).float() @ read.float()
        if bias is not None:
            assert bias.dtype == packed.dtype
            result += bias.as_strided((len(packed), 1), (1, 1))
        result = self.spoil(result.to(packed.dtype), is_fused)
        return result.t().contiguous() if is_fused else result


@pytest.fixture
def kernel(monkeypatch):
    kernel, library = Kernel(), torch.library.Library("aten", "IMPL")
    library.impl("_cslt_compress", kernel.compress, "CPU")
    library.impl("_cslt_sparse_mm", kernel.multiply, "CPU")
    monkeypatch.setattr(semi_structured, "_gpu", lambda: torch.device("cpu"))
    yield kernel
    del library  # This takes its kernels away.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("kernel")
    elif torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no sparse tensor cores")
    return request.param


@pytest.fixture
def speeds(monkeypatch):
    """Sets the times, as shares of dense. A layer's is a function of the shape of its result."""

    def set_speeds(layer=lambda shape: 0.5, model=0.8, fused=0.9):
        def median_seconds(calls, budget, burst=1):
            results = [call() for call in calls]
            if burst == 1:
                return [1, model]
            ratio = layer(results[0].shape)
            return [1, ratio, ratio * fused][: len(calls)]

        monkeypatch.setattr(semi_structured_trials, "median_seconds", median_seconds)

    set_speeds()
    return set_speeds


def pruned(model, **options):
    st.sparsify(model, None, st.methods.magnitude(0.5, "uniform", pattern="2:4"), **options)
    return model


def untimed(model, dtype=torch.float16):
    with pytest.warns(SparsetrainWarning, match="converted untimed"):
        return deploy.to_semi_structured(model, dtype)


def converted_layers(model):
    weights = model.named_parameters(remove_duplicate=False)
    return [
        n.removesuffix(".weight") for n, w in weights if isinstance(w, SparseSemiStructuredTensor)
    ]


def assert_near(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(found, expected, atol=0.04 * scale, rtol=0)


def language_model(kind):
    import transformers

    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=96, n_embd=64, n_layer=1, n_head=4)
        return pruned(transformers.GPT2LMHeadModel(config), include=["*.c_*"])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    is_tied = kind == "tied"
    config = transformers.LlamaConfig(
        vocab_size=96, num_hidden_layers=1, tie_word_embeddings=is_tied, mlp_bias=is_tied, **sizes
    )
    return pruned(transformers.LlamaForCausalLM(config), include=["*_proj", "lm_head"])


@pytest.mark.slow
@pytest.mark.usefixtures("kernel")
def test_late_positions_are_rotated_as_in_the_original():
    model, positions = language_model("llama"), torch.arange(2000, 2048)[None]
    found = untimed(model, torch.bfloat16).model.rotary_emb(torch.ones(1).bfloat16(), positions)
    for ours, exact in zip(found, model.model.rotary_emb(torch.ones(1), positions), strict=True):
        assert_near(ours, exact.bfloat16())


@pytest.mark.slow
@pytest.mark.usefixtures("speeds")
@pytest.mark.parametrize("has_example", [False, True])
@pytest.mark.parametrize(
    ("kind", "dtype", "layers"),
    [("llama", torch.float16, 8), ("tied", torch.bfloat16, 8), ("gpt2", torch.float16, 4)],
)
def test_a_language_model_runs_and_generates(device, kind, dtype, layers, has_example):
    model, tokens = language_model(kind), torch.randint(96, (3, 7), device=device)
    if has_example:
        sparse = deploy.to_semi_structured(model, dtype, example={"input_ids": tokens})
    else:
        sparse = untimed(model, dtype)
    assert len(converted_layers(sparse)) == layers
    dense = st.bake(model).to(device, dtype).eval()
    for mode in MODES:
        for inputs, kept in ((tokens, 0), (tokens, 2), (tokens[:1], 1), (tokens[:1, :1], 0)):
            with mode():
                assert_near(*(m(inputs, logits_to_keep=kept).logits for m in (sparse, dense)))
    assert sparse.generate(tokens[:2], max_new_tokens=2, min_new_tokens=2).shape == (2, 9)


@pytest.mark.parametrize("fused", [0.9, 1.1])
@pytest.mark.parametrize("has_bias", [True, False])
def test_a_layer_takes_any_strides_and_gives_plain_ones(device, speeds, has_bias, fused):
    speeds(fused=fused)
    layer, draw = pruned(nn.Linear(64, 32, bias=has_bias)), random.Random(0)
    sparse = deploy.to_semi_structured(layer, example=torch.ones(8, 64))
    assert sparse.weight.fuse_transpose_cusparselt == (fused < 1)
    dense, memory = st.bake(layer).to(device).half(), torch.randn(20_000, device=device).half()
    for _ in range(100):
        shape = [*draw.choices([0, 1, 1, 2, 3, 8, 8], k=draw.randrange(4)), 64]
        strides = [*draw.choices([0, 1, 64, 64, 65, 512], k=len(shape) - 1), draw.choice([1, 1, 8])]
        inputs = memory.as_strided(shape, strides, draw.choice([0, 3, 8]))
        with draw.choice(MODES)():
            found = sparse(input=inputs)
        assert found.is_contiguous()
        assert_near(found, dense(inputs.clone()).detach())


@pytest.mark.parametrize("mode", MODES)
def test_other_code_can_read_a_weight_but_not_write_it(device, mode):
    layer = pruned(nn.Linear(64, 32))
    weight, dense = untimed(layer).weight, layer.weight.detach().to(device).half()
    inputs = torch.randn(2, 64, 64, device=device).half()
    with mode():
        for read in (
            lambda w: w.float(),
            lambda w: w.data.cpu(),
            lambda w: w.detach().clone().mul_(2),
            lambda w: w[3:9],
            lambda w: w @ inputs,
            lambda w: inputs @ w.T,
            lambda w: torch.cat([w, w]),
            lambda w: functional.linear(inputs, weight=w, bias=inputs[0, :32, 0]),
            lambda w: torch.addmm(inputs[0, 0], inputs[0, :, :32], w),
        ):
            assert_near(read(weight), read(dense))
        assert isinstance(weight.to(device, torch.float16), SparseSemiStructuredTensor)
        for write in (weight.zero_, weight.data.neg_, lambda: setattr(weight, "data", dense)):
            with pytest.raises(st.UsageError, match="cannot be written"):
                write()


def test_a_copy_works_as_a_module(device):
    model = pruned(nn.Sequential(nn.Linear(64, 32)))
    sparse, dense = untimed(model), st.bake(model).to(device).half().requires_grad_(False)
    inputs = torch.randn(3, 5, 64, device=device).half().requires_grad_()
    assert_near(*(torch.autograd.grad(m(inputs).sum(), inputs)[0] for m in (sparse, dense)))
    inputs = inputs.detach()
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(device, dtype):
            assert_near(sparse(inputs.float()), dense(inputs.float()))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        sparse(inputs[..., :32])
    torch.save(sparse, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for same in (copy.deepcopy(sparse), loaded, sparse.to(device)):
        assert converted_layers(same) == ["0"]
        assert_near(same(inputs), dense(inputs))
    (stock := nn.Sequential(nn.Linear(64, 32))).load_state_dict(sparse.state_dict())
    assert_near(stock[0].weight.detach(), model[0].weight.detach())
    assert converted_layers(sparse.float()) == []
    assert_near(sparse(inputs.float()), dense(inputs).float())


@pytest.mark.slow
def test_a_copy_compiles(device):
    sparse = untimed(pruned(nn.Sequential(nn.Linear(64, 32))))
    inputs = torch.randn(3, 5, 64, device=device).half()[:, 1:]
    assert_near(torch.compile(sparse, backend="aot_eager")(inputs), sparse(inputs))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("wide", "twin", "functional", "normed", "raw", "unused"):
            self.add_module(name, nn.Linear(64, 64))
        self.narrow = nn.Linear(64, 32)

    def forward(self, inputs):
        hidden = self.twin(self.wide(inputs.to(self.wide.weight.dtype)))
        hidden = self.normed(functional.linear(hidden, self.functional.weight))
        hidden = self.raw(hidden) * bool(self.raw.weight.data_ptr())
        return self.narrow(hidden / self.normed.weight.norm())


@pytest.mark.parametrize("mode", MODES)
def test_only_the_layers_that_gain_are_converted(kernel, speeds, mode):
    speeds(lambda shape: 0.5 if shape == (2, 20, 64) else 0.97, fused=1)
    model, inputs = pruned(Mixed()), torch.randn(2, 20, 64)
    with mode():
        sparse = deploy.to_semi_structured(model, example=inputs)
    assert converted_layers(sparse) == ["wide", "twin", "functional"]
    kernel.tokens.clear()
    assert_near(sparse(inputs).float(), model(inputs).detach())
    assert kernel.tokens == [40] * 3  # No weight was decompressed.


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize(
    ("times", "message"),
    [
        ({"layer": lambda shape: 7, "fused": 1}, r"No layer is faster.*7\.00 times as long"),
        ({"model": 1.1}, r"No layer is faster within the model.*1\.10 times as long"),
    ],
)
def test_the_copy_is_dense_and_says_so_if_nothing_gains(speeds, times, message):
    speeds(**times)
    model = Mixed()
    model.twin.weight = model.wide.weight
    with pytest.warns(SparsetrainWarning, match=message):
        dense = deploy.to_semi_structured(pruned(model), example=torch.ones(4, 64))
    assert converted_layers(dense) == []
    assert dense.twin.weight is dense.wide.weight


@pytest.mark.usefixtures("speeds")
def test_a_kernel_that_is_wrong_or_fails_is_not_used(kernel):
    def unsupported(result, is_fused):
        raise RuntimeError("operation not supported")

    model, inputs = pruned(nn.Sequential(nn.Linear(64, 32))), torch.ones(4, 64)
    kernel.spoil = lambda result, is_fused: result.flip(0) if is_fused else result
    assert not deploy.to_semi_structured(model, example=inputs)[0].weight.fuse_transpose_cusparselt
    for kernel.spoil, fault in ((lambda r, _: r.flip(0), "off by"), (unsupported, "not supported")):
        with pytest.raises(st.UsageError, match=f"In '0', the sparse kernel.*{fault}"):
            deploy.to_semi_structured(model)
        with pytest.warns(SparsetrainWarning, match=f"In '0', the sparse kernel.*{fault}"):
            assert converted_layers(deploy.to_semi_structured(model, example=inputs)) == []


@pytest.mark.usefixtures("kernel", "speeds")
def test_a_model_whose_outputs_change_is_refused():
    class Branching(nn.Sequential):
        def forward(self, inputs):
            return self[0](inputs) * (1 if type(self[0].weight) is nn.Parameter else 2)

    model = pruned(Branching(nn.Linear(64, 32)))
    with pytest.raises(st.UsageError, match="the model gives outputs that are off"):
        deploy.to_semi_structured(model, example=torch.ones(4, 64))
    for dtype, message in ((torch.float32, "not torch.float32"), (torch.ones(4, 64), "example=")):
        with pytest.raises(st.UsageError, match=message):
            deploy.to_semi_structured(model, dtype)


def test_a_timing_includes_the_wait_for_the_device(monkeypatch):
    clock = {"now": 0, "queued": 0}

    def queue(seconds):
        clock["queued"] += seconds

    def wait():
        clock.update(now=clock["now"] + clock["queued"], queued=0)

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", wait)
    monkeypatch.setattr(time, "perf_counter", lambda: clock["now"])
    assert timing.median_seconds([lambda: queue(2), lambda: queue(3)], 1, burst=4) == [2, 3]


@pytest.mark.slow
def test_the_command_says_what_it_converted(device, speeds, capsys):
    vit = ("data=fashion_mini", "model=vit", "model.layers=1", "masks.exclude=[patches]")
    method = ("method=magnitude", "method.sparsity=0.5", "method.pattern=2:4")
    run("+exp=train", *vit, *method, "train.steps=2")
    for ratio, message in ((0.5, "2:4 tensors are faster in"), (7, "No layer is faster")):
        speeds(lambda shape, ratio=ratio: ratio)
        capsys.readouterr()
        assert export.main(["out", "--format", "semi_structured", "--batch-size", "1"]) == 0
        shown = capsys.readouterr().out
        assert message in " ".join(shown.split())
        dense, sparse = (line.split() for line in shown.splitlines() if " ms " in line)
        assert "fp16" in dense
        flops_ratio = float(next(word for word in sparse if word.endswith("×"))[:-1])
        assert 0.5 <= flops_ratio < 0.6 if ratio < 1 else flops_ratio == 1


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [16, 16_384])
def test_real_timings_give_a_right_copy_and_say_if_it_is_dense(tokens):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no sparse tensor cores")
    model = pruned(nn.Sequential(nn.Linear(8192, 8192, device="cuda")))
    inputs = torch.randn(tokens, 8192, device="cuda").half()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sparse = deploy.to_semi_structured(model, example=inputs)
    assert any("No layer is faster" in str(w.message) for w in caught) != bool(
        converted_layers(sparse)
    )
    assert_near(sparse(inputs), st.bake(model).half()(inputs).detach())
