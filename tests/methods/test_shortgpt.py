"""ShortGPT's influences, and that masked, shrunk and saved models compute the same."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import sparsetrain as st
from sparsetrain import deploy, export, models
from sparsetrain.analysis import load_runs
from sparsetrain.sparsity.parts import shortgpt
from tests.support import run
from tests.support.hub_folders import WORDS, saved_gpt2
from tests.support.run_files import stages
from tests.support.tiny_families import tiny

TOKENS = torch.randint(2, len(WORDS), (3, 9), generator=torch.Generator().manual_seed(0))
SLIDING = {
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}


class Residual(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
        self.first.weight.data, self.second.weight.data = torch.eye(2), torch.tensor(matrix)

    def forward(self, inputs):
        return inputs + self.second(self.first(inputs))


@pytest.fixture
def influences(monkeypatch):
    found, measure = [], shortgpt.influences
    monkeypatch.setattr(shortgpt, "influences", lambda *a: found.append(measure(*a)) or found[-1])
    return found


@pytest.mark.filterwarnings("ignore:These keep pruned channels")
def test_the_hand_worked_influence(influences):
    # The first block takes (1, 0) to (1, 1), and (0, 1) to (0, 3). The second only doubles them.
    model = nn.Sequential(Residual([[0.0, 0], [1, 2]]), Residual([[1.0, 0], [0, 1]]))
    st.sparsify(model, None, st.methods.shortgpt(0.5), calibration=torch.eye(2).split(1))
    assert influences == [pytest.approx({"0": 0.1464, "1": 0}, abs=1e-4)]
    assert model(torch.eye(2)).tolist() == [[1, 1], [0, 3]]
    assert len(deploy.shrink(model, torch.eye(2))) == 1


def test_padding_is_left_out(influences):
    mask = (torch.arange(12) < 9).long().expand(3, -1)
    for given in (TOKENS, {"input_ids": nn.functional.pad(TOKENS, (0, 3)), "attention_mask": mask}):
        st.sparsify(tiny("llama"), None, st.methods.shortgpt(0.5), calibration=[given])
    assert influences[0] == pytest.approx(influences[1], abs=1e-5)


def dropped(model, example, **options):
    """Drop a third of the blocks, and check the shrunk model's size against the report."""
    method = st.methods.shortgpt(1 / 3)
    sparsifier = st.sparsify(model, None, method, calibration=[example], example=example, **options)
    report, smaller = sparsifier.report(), deploy.shrink(model, example)
    counted = st.sparsify(
        copy.deepcopy(smaller), None, st.methods.dense(), example=example
    ).report()
    assert (report.flops, report.shrunk_parameters) == (counted.flops, counted.parameters)
    assert (report.unit_sparsity, report.empty_layers) == (pytest.approx(1 / 3), [])
    return smaller


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {}),
        ("qwen3_moe", {}),
        ("gemma2", SLIDING),
        ("gemma3_text", SLIDING),
        ("gpt_neox", {}),
    ],
)
def test_a_language_model_loses_a_block_and_stays_a_stock_one(family, options):
    full = tiny(family, num_hidden_layers=3, **options)
    model = copy.deepcopy(full)
    smaller = dropped(model, TOKENS) if not options else None
    if options:  # Only a block before the others moves them to other places.
        for name, parameter in model.named_parameters():
            parameter.data *= ".0." not in name
        smaller = deploy.shrink(model, TOKENS)
    smaller.save_pretrained("small")
    deploy.save_shrunk(smaller, "file")
    greedy = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    text = model.generate(TOKENS, use_cache=False, **greedy)
    loaded = type(full).from_pretrained("small"), deploy.load_shrunk("file", full)
    for each in (smaller, deploy.load_shrunk("file"), *loaded):
        assert each.config.num_hidden_layers == 2
        torch.testing.assert_close(each(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)
        assert each.generate(TOKENS, use_cache=True, **greedy).equal(text)


def test_t5_keeps_the_blocks_that_hold_its_position_bias():
    model = tiny("t5", "Seq2SeqLM", num_hidden_layers=3, num_decoder_layers=3, d_ff=8)
    example = {"input_ids": TOKENS, "decoder_input_ids": TOKENS[:, :4]}
    with pytest.raises(st.UsageError, match=r"block\.0 \(later blocks use"):
        st.sparsify(model, None, st.methods.shortgpt(0.8), calibration=[example])
    dropped(model, example).save_pretrained("small")
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained("small")
    torch.testing.assert_close(loaded(**example).logits, model(**example).logits)


def test_image_models_lose_blocks_too():
    images = torch.randn(2, 3, 32, 32)
    dropped(tiny("vit", "ImageClassification", num_hidden_layers=3), images).save_pretrained("vit")
    model = models.resnet(depth=14, width=0.25).eval()
    deploy.save_shrunk(dropped(model, images), "file")
    loaded = deploy.load_shrunk("file", models.resnet(depth=14, width=0.25))
    torch.testing.assert_close(loaded(images), model(images))


@pytest.mark.parametrize(
    ("build", "sparsity", "cause"),
    [
        (lambda: tiny("bert", "MaskedLM"), 0.5, r"layer\.1 \(with zero weights it does not return"),
        (lambda: tiny("llama"), 0.1, "none of the 2 blocks"),
        (lambda: tiny("llama"), 0.9, "keeps one"),
        (lambda: nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 4)), 0.5, "no blocks"),
    ],
)
def test_what_cannot_be_dropped_is_refused_and_left_as_it_was(build, sparsity, cause):
    before = copy.deepcopy((model := build()).state_dict())
    with pytest.raises(st.UsageError, match=cause):
        st.sparsify(model, None, st.methods.shortgpt(sparsity), calibration=[TOKENS])
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.slow
def test_a_run_is_exported_shallow_and_goes_on_from_that(tmp_path):
    saved_gpt2()
    (tmp_path / "text.txt").write_text(" ".join(WORDS[2:] * 40))
    text = ("data=text", "data.train=text.txt", "data.length=8", "train.batch_size=2")
    common = ("model=hf", "model.name=gpt2", *text)
    first_only = ("method=shortgpt", "method.sparsity=0.9", "masks.include=[transformer.h.0]")
    (pruned,) = stages(run(*common, *first_only, "train.steps=1", out="pruned")).values()
    (tuned,) = stages(
        run(*common, "start.run=pruned", "start.take=shrunk", "train.steps=0")
    ).values()
    keys = ("sparsity", "inference_flops", "test_loss")
    assert [tuned[key] for key in keys] == pytest.approx([pruned[key] for key in keys])
    assert export.main(["pruned", "--format", "hf", "--out", "small"]) == 0
    loaded = transformers.GPT2LMHeadModel.from_pretrained("small")
    stored = load_runs("out")[0].model(allow_import=True)
    assert len(loaded.transformer.h) == len(stored.transformer.h) == 1
    torch.testing.assert_close(loaded(TOKENS).logits, stored(TOKENS).logits)


def residual_network():
    torch.manual_seed(0)
    blocks = [Residual(torch.randn(2, 2).tolist()) for _ in range(3)]
    for block in blocks:
        block.first, block.second = nn.Linear(2, 8), nn.Linear(8, 2)
    return nn.Sequential(*blocks)


@pytest.mark.parametrize("order", ["flap blocks", "blocks flap", "blocks magnitude"])
@pytest.mark.parametrize("by_masks", [False, True])
def test_the_report_counts_dropped_blocks_and_pruned_units_together(order, by_masks):
    model, inputs, masks = residual_network(), torch.randn(16, 2), {}
    methods = {
        "flap": st.methods.flap(0.5),
        "blocks": st.methods.shortgpt(1 / 3),
        "magnitude": st.methods.magnitude(0.5, pattern="channel"),
    }
    for name in order.split():
        if masks:
            model = residual_network() if by_masks else st.bake(model)
        method = methods[name].under(masks) if masks and by_masks else methods[name]
        given = {"example": inputs} if name == "magnitude" else {"calibration": [inputs]}
        masks = (sparsifier := st.sparsify(model, None, method, **given)).masks
    # Two blocks of four neurons are left, each with two matrices of 8 entries and 6 of biases.
    report, smaller = sparsifier.report(example=inputs), deploy.shrink(model, inputs)
    assert report.shrunk_parameters == sum(p.numel() for p in smaller.parameters()) == 44
    assert report.flops == 64


def test_a_dropped_block_takes_its_adapters_along():
    config = peft.LoraConfig(r=1, target_modules=["first", "second"])
    model, inputs = peft.get_peft_model(residual_network(), config), torch.randn(16, 2)
    report = st.sparsify(model, None, st.methods.shortgpt(1 / 3), calibration=[inputs]).report()
    smaller = deploy.shrink(model, inputs)  # The zeros of lora_B are no pruned channels to warn of.
    assert report.shrunk_parameters == sum(p.numel() for p in smaller.parameters()) == 2 * (42 + 20)
