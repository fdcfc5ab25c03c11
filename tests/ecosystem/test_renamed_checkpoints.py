"""Trainer saves some families under other names than their parameters have."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import sparsetrain as st
from sparsetrain.integrations.transformers import SparsityCallback
from tests.support.comparisons import assert_same_tensors
from tests.support.tiny_families import tiny


def trainer(family, folder, **more):
    draws = torch.Generator().manual_seed(0)
    if family == "vit":
        model = tiny(family, "ImageClassification")
        images = torch.randn(8, 3, 32, 32, generator=draws)
        rows = [{"pixel_values": image, "labels": n % 2} for n, image in enumerate(images)]
    else:
        model, texts = tiny(family), torch.randint(12, (8, 6), generator=draws)
        rows = [{"input_ids": text, "labels": text} for text in texts]
    arguments = transformers.TrainingArguments(
        folder,
        **{"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True},
        **{"learning_rate": 0.01, "report_to": [], "disable_tqdm": True, **more},
    )
    callback = SparsityCallback(st.methods.rigl(0.5, interval=1))
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[callback]
    )


@pytest.mark.parametrize("family", ["vit", "mixtral"])
def test_a_resume_is_identical(family, isolated):
    (whole := trainer(family, "whole")).train()
    expected = {name: tensor.clone() for name, tensor in whole.model.state_dict().items()}
    for resumed in (trainer(family, "resumed"), whole):
        resumed.train(resume_from_checkpoint="whole/checkpoint-2")
        assert_same_tensors(dict(resumed.model.state_dict()), expected)


def test_the_best_checkpoint_is_loaded_whole(isolated):
    worst = {"metric_for_best_model": "loss", "greater_is_better": True}
    each = {"eval_strategy": "steps", "eval_steps": 2}
    (first := trainer("mixtral", "out", load_best_model_at_end=True, **worst, **each)).train()
    assert first.state.best_model_checkpoint.endswith("checkpoint-2")
    best = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-2")
    assert_same_tensors(st.plain_state_dict(first.model), dict(best.state_dict()))


def test_a_checkpoint_under_unknown_names_is_refused(isolated):
    trainer("vit", "out").train()
    path = "out/checkpoint-2/model.safetensors"
    save_file({k.replace("query", "q"): v.clone() for k, v in load_file(path).items()}, path)
    with pytest.raises(st.UsageError, match="would not resume as it was saved"):
        trainer("vit", "again").train(resume_from_checkpoint="out/checkpoint-2")
