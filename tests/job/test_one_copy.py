"""A pretrained model is loaded once, as `from_pretrained` has it, and is never copied."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional

import sparsetrain as st
from sparsetrain import data, export, tasks
from sparsetrain.errors import UsageError
from sparsetrain.job import memory_check
from sparsetrain.job.model_dtype import DtypeChoice
from sparsetrain.run import run
from sparsetrain.sparsity.parts import prune
from sparsetrain.tasks import causal_lm
from sparsetrain.training.settings import TrainSettings
from tests.support.comparisons import assert_same_tensors
from tests.support.tiny_llamas import ONE_SHOT, saved_model

load = transformers.AutoModelForCausalLM.from_pretrained


def windows():
    tokens = torch.tensor(list(Path("test.txt").read_bytes()))
    return tokens[: len(tokens) // 16 * 16].view(-1, 16)


def loss_of(model):
    return pytest.approx(model(windows(), labels=windows()).loss.item(), rel=1e-5)


def edit_config(**changes):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_one_shot_run_and_its_export_copy_no_matrix(monkeypatch):
    saved_model("model")
    copied, copy = [], torch.nn.Parameter.__deepcopy__

    def noting(parameter, memo):
        copied.extend([parameter.shape] * (parameter.dim() > 1 and not parameter.is_meta))
        return copy(parameter, memo)

    built, build = [], transformers.LlamaForCausalLM.__init__

    def counting(model, *args, **kwargs):
        build(model, *args, **kwargs)
        built.append(model)

    monkeypatch.setattr(torch.nn.Parameter, "__deepcopy__", noting)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "__init__", counting)
    pruned = run(*ONE_SHOT, "method=wanda", "method.pattern=2:4")
    assert sum(not model.lm_head.weight.is_meta for model in built) == 1
    assert pruned.config["model"]["dtype"] == "bfloat16"
    assert export.main([str(pruned.path), "--out", "shipped"]) == 0
    assert not copied
    shipped = load("shipped")
    assert shipped.dtype == torch.bfloat16
    assert shipped.config.use_cache
    assert_same_tensors(dict(shipped.state_dict()), pruned.weights())
    assert pruned.result()["test_loss"] == loss_of(shipped)


def test_a_head_that_the_checkpoint_keeps_apart_stays_so_in_later_runs():
    model = saved_model("model", dtype=torch.float32, tie_word_embeddings=False)
    edit_config(tie_word_embeddings=True)
    first = run(*ONE_SHOT, "out=first")
    second = run(*ONE_SHOT, "start.run=first")
    for saved in (first, second):
        assert saved.result()["test_loss"] == loss_of(model)
    assert_same_tensors(dict(second.model().state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("stored", "steps", "trains_weights", "precision", "expected"),
    [
        ("bfloat16", 0, True, "fp32", "bfloat16"),
        ("float16", 0, True, "fp32", "float16"),
        ("float64", 0, True, "fp32", "float32"),
        ("bfloat16", 5, True, "bf16", "float32"),
        ("bfloat16", 5, False, "fp32", "bfloat16"),
        ("float16", 5, False, "fp32", "float32"),
        ("float16", 5, False, "fp16", "float16"),
    ],
)
def test_auto_is_the_checkpoints_dtype_where_that_is_safe(
    stored, steps, trains_weights, precision, expected
):
    choice = DtypeChoice(TrainSettings(steps=steps, precision=precision), trains_weights, False)
    assert choice.settled("auto", lambda: stored) == expected
    if stored != expected and stored != "float64":
        with pytest.raises(UsageError, match=f"model.dtype={stored}"):
            choice.check(stored)


def test_a_model_beyond_the_memory_is_refused_before_it_is_loaded(monkeypatch, tmp_path):
    saved_model("model")
    edit_config(hidden_size=8192, intermediate_size=32768, num_hidden_layers=4)
    (tmp_path / "job").mkdir()
    (tmp_path / "job/memory.max").write_text("2000000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    (tmp_path / "groups").write_text("0::/job/step\n")
    monkeypatch.setattr(memory_check, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(memory_check, "_OWN_GROUPS", tmp_path / "groups")
    monkeypatch.setattr("psutil.swap_memory", lambda: type("Swap", (), {"total": 0}))
    with pytest.raises(UsageError, match=r"3\.2 billion.* may have 2\.0 GB.*dtype=bfloat16"):
        run(*ONE_SHOT, "model.dtype=float32")


def text_task():
    return tasks.CausalLM(data.text(test="test.txt", tokenizer="bytes", length=16))


@pytest.mark.parametrize("family", ["gemma2", "cohere"])
def test_scores_and_gradients_in_pieces_are_those_of_the_whole(family, monkeypatch):
    changes = {"final_logit_softcapping": 1.0} if family == "gemma2" else {"eos_token_id": 1}
    model, batch = saved_model("model", family, torch.float32, **changes), windows()
    logits, following = model(batch).logits[:, :-1], batch[:, 1:]
    whole = functional.cross_entropy(logits.mT, following, reduction="sum")
    monkeypatch.setattr(causal_lm, "_PASS_ON_CPU", (32, 1 << 20))
    monkeypatch.setattr(causal_lm, "_PIECE_ON_CPU", 5 * 256)
    monkeypatch.setattr(causal_lm, "_PIECE_ON_ACCELERATOR", 5 * 256)
    task, sizes = text_task(), []
    with torch.no_grad(), model.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0]))):
        sums = task.evaluator().sums(model, batch)
    assert sizes == [2, 1]
    assert sums["loss"].item() == pytest.approx(whole.item(), rel=1e-6)
    assert sums["right"] == (logits.argmax(-1) == following).sum()
    weight = model.lm_head.weight
    found, wanted = (torch.autograd.grad(x, weight) for x in (task.loss(model, batch), whole))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_token_that_the_head_lacks_is_refused_only_if_it_occurs():
    Path("test.txt").write_text("abcdefghijklmnop")  # The highest is the byte 112.
    task, batch = text_task(), windows()
    loss = task.loss(lambda _: torch.zeros(1, 16, 113), batch)
    assert loss.item() == pytest.approx(15 * math.log(113))
    with pytest.raises(UsageError, match="needs 113 logits"):
        task.loss(lambda _: torch.zeros(1, 16, 112), batch)


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
def test_a_large_model_is_ranked_layer_by_layer_to_the_same_masks(pattern, monkeypatch):
    found = []
    for most in (1 << 30, 0):
        monkeypatch.setattr(prune, "_MOST_SCORES", most)
        model = saved_model("model")  # In bfloat16 many weights are equal.
        masks = st.sparsify(model, None, st.methods.magnitude(0.5, "global", pattern=pattern)).masks
        found.append(masks)
        stored = dict(model.named_parameters())
        assert all(torch.equal(stored[name] != 0, mask) for name, mask in masks.items())
    assert_same_tensors(*found)
