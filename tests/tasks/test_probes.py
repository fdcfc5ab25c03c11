"""The probes refuse a model whose scores would mean nothing, and no sound one."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from sparsetrain import UsageError, data, models, tasks
from sparsetrain.job.probes import check_sound
from tests.support.comparisons import assert_same_tensors
from tests.support.tables import table, written
from tests.support.tiny_families import tiny

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def probe_language(model):
    Path("a.txt").write_text("Each token follows from those before it, and from no other. " * 3)
    windows = data.text(test="a.txt", length=24)
    check_sound(model, tasks.CausalLM(windows), windows)


def probe_texts(model):
    texts = ["a", "so bad", "a good film", "a very, very good film"]
    rows = data.labelled_text(test=written("a.csv", table(zip(texts, "abab", strict=True))))
    check_sound(model, tasks.Classification(rows), rows)


def probe_images(*layers):
    images = data.fashion_mini()
    model = nn.Sequential(nn.Conv2d(1, 2, 3), *layers, nn.Flatten(), nn.Linear(2 * 26 * 26, 10))
    check_sound(model, tasks.Classification(images), images)


class Words(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.embedding, self.compute = nn.Embedding(256, 256), compute

    def forward(self, input_ids, attention_mask=None):
        return self.compute(self.embedding, input_ids, attention_mask)


class AlwaysDropout(nn.Module):
    def forward(self, inputs):
        return functional.dropout(inputs)


@DTYPES
@pytest.mark.parametrize("family", ["llama", "mixtral", "mamba"])
def test_a_causal_model_passes_and_nothing_is_disturbed(family, dtype, isolated):
    model = tiny(family, vocab_size=256).to(dtype).train()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    probe_language(model)
    assert model.training
    assert torch.equal(generator, torch.get_rng_state())
    assert_same_tensors(dict(model.state_dict()), dict(before))


@DTYPES
@pytest.mark.parametrize("spread", [0.02, 0.5])
def test_an_encoder_is_no_language_model(dtype, spread, isolated):
    sizes = {"vocab_size": 256, "initializer_range": spread}
    with pytest.raises(UsageError, match=r"sees the future.*is_decoder"):
        probe_language(tiny("bert", **sizes).to(dtype))
    probe_language(tiny("bert", is_decoder=True, **sizes).to(dtype))


def test_a_model_of_ones_own_may_not_look_ahead(isolated):
    probe_language(models.gpt((24,), 256))
    probe_language(Words(lambda embed, tokens, _: functional.dropout(embed(tokens))))
    for peeking in (
        lambda embed, tokens, _: embed(tokens.roll(-1, 1)),
        lambda embed, tokens, _: embed(tokens) + 1e-2 * embed(tokens).mean(1, keepdim=True),
    ):
        with pytest.raises(UsageError, match="sees the future"):
            probe_language(Words(peeking))


def test_a_classifier_may_not_read_padding(isolated):
    probe_texts(Words(lambda embed, tokens, mask: (embed(tokens) * mask[..., None]).sum(1)))
    with pytest.raises(UsageError, match="change with the padding"):
        probe_texts(Words(lambda embed, tokens, _: embed(tokens).mean(1)))


@DTYPES
def test_a_decoder_must_know_the_padding(dtype, isolated):
    sizes = {"head": "SequenceClassification", "vocab_size": 256}
    probe_texts(tiny("mixtral", pad_token_id=0, **sizes).to(dtype))
    with pytest.raises(UsageError, match="padded with the token 0, and the model expects 5"):
        probe_texts(tiny("mixtral", pad_token_id=5, **sizes).to(dtype))


def test_an_image_may_not_depend_on_its_neighbours():
    probe_images(nn.BatchNorm2d(2), nn.Dropout())
    probe_images(AlwaysDropout())
    with pytest.raises(UsageError, match="other examples in its batch"):
        probe_images(nn.BatchNorm2d(2, track_running_stats=False))
