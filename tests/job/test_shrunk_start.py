import pytest
import torch
import transformers

from sparsetrain import deploy, export, models
from sparsetrain.analysis import load_runs
from sparsetrain.deploy import measured_formats
from tests.support import TOY_CONVNET, refusal, run
from tests.support.hub_folders import WORDS, saved_gpt2
from tests.support.run_files import assert_same_run, stages
from tests.support.trainers import interrupt

CONVNET = (*TOY_CONVNET, "train.steps=4", "train.backend=masked")
HALVED = ("method=magnitude", "method.pattern=channel", "method.sparsity=0.5")
FIGURES = (
    *("sparsity", "parameter_sparsity", "parameters", "shrunk_parameters"),
    *("inference_flops", "dense_inference_flops"),
)


def model_of(folder):
    return load_runs(folder)[0].model(allow_import=True)


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.slow
def test_a_run_goes_on_from_the_shrunk_model(monkeypatch, capsys):
    (pruned,) = stages(run(*CONVNET, *HALVED, out="pruned")).values()
    going_on = (*CONVNET, "start.run=pruned", "start.take=shrunk", "distill.teacher=pruned")
    (tuned,) = stages(run(*going_on, out="tuned")).values()
    assert [tuned[key] for key in FIGURES] == pytest.approx([pruned[key] for key in FIGURES])
    assert size_of(model_of("tuned")) == pruned["shrunk_parameters"]
    assert interrupt(monkeypatch, going_on, at=2)
    assert_same_run(run(*going_on), "tuned")

    (again,) = stages(run(*CONVNET, *HALVED, "start.run=tuned", out="again")).values()
    scoring = (*CONVNET, "train.steps=0", "start.take=shrunk")
    (last,) = stages(run(*scoring, "start.run=again", out="last")).values()
    keys = (*FIGURES, "test_loss")
    assert [last[key] for key in keys] == pytest.approx([again[key] for key in keys])
    full, quarter = (models.resnet((4, 8, 8), 4, depth=8, width=w) for w in (1 / 4, 1 / 16))
    assert (last["parameters"], size_of(model_of("last"))) == (size_of(full), size_of(quarter))
    assert "would do nothing" in refusal(capsys, *scoring, "start.run=last", "out=none")

    timed = []
    monkeypatch.setattr(
        measured_formats, "latencies", lambda exports, _: timed.extend(exports) or [1, 1]
    )
    assert export.main(["last", "--format", "shrunk", "--batch-size", "2"]) == 0
    assert [e.flops for e in timed] == [last["dense_inference_flops"], last["inference_flops"]]
    loaded, images = (
        deploy.load_shrunk("last/exports/train/shrunk.safetensors"),
        torch.rand(2, 4, 8, 8),
    )
    torch.testing.assert_close(loaded(images), model_of("again")(images))


@pytest.mark.slow
def test_a_language_model_is_exported_small_or_refused(tmp_path, capsys):
    saved_gpt2()
    (tmp_path / "text.txt").write_text(" ".join(WORDS[2:] * 40))
    text = ("data=text", "data.train=text.txt", "data.length=8", "train.batch_size=2")
    common = ("model=hf", "model.name=gpt2", *text, "train.steps=1")
    run(*common, *HALVED, out="pruned")
    assert export.main(["pruned", "--format", "hf", "--out", "small"]) == 0
    loaded, tokens = transformers.GPT2LMHeadModel.from_pretrained("small"), torch.arange(6)[None]
    assert loaded.config.n_inner == 32
    torch.testing.assert_close(loaded(tokens).logits, model_of("pruned")(tokens).logits)

    run(*common, *HALVED, "method.pattern=head", "start.run=pruned", "start.take=shrunk")
    assert transformers.AutoConfig.from_pretrained("out/model_files").n_inner is None
    assert export.main(["out", "--format", "hf"]) == 1
    assert "load_shrunk" in capsys.readouterr().err
    assert export.main(["out", "--format", "shrunk"]) == 0
    loaded = deploy.load_shrunk("out/exports/train/shrunk.safetensors")
    block = loaded.transformer.h[0]
    assert (block.attn.num_heads, block.mlp.c_fc.nf, loaded.config.use_cache) == (1, 32, True)
    torch.testing.assert_close(loaded(tokens).logits, model_of("out")(tokens).logits)
