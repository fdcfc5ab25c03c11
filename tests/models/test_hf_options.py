"""`model.options` act as they would in the model's config.json."""

import pytest
import torch
import transformers

from sparsetrain import UsageError, models
from tests.support.tiny_families import tiny

SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.mark.parametrize(
    ("family", "options", "kinds"),
    [
        ("qwen3", {"num_hidden_layers": 1}, [FULL]),
        ("qwen3", {"num_hidden_layers": 3}, [FULL] * 3),
        ("gemma2", {"num_hidden_layers": 1}, [SLIDING]),
        ("gemma2", {"num_hidden_layers": 3}, [SLIDING, FULL, SLIDING]),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            [FULL, SLIDING],
        ),
    ],
)
def test_what_a_config_derives_follows_the_options(family, options, kinds, isolated):
    tiny(family).save_pretrained("source")
    models.hf(name="source", options=options).save_pretrained("saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
    assert loaded.config.layer_types == kinds
    assert len(loaded.model.layers) == len(kinds)


@pytest.mark.parametrize("pretrained", [True, False])
def test_the_arguments_of_from_pretrained_act(pretrained, isolated):
    tiny("llama").save_pretrained("source")
    options = {"attn_implementation": "eager", "dtype": "bfloat16"}
    model = models.hf(name="source", pretrained=pretrained, options=options)
    assert model(torch.tensor([[1, 2]]), output_attentions=True).attentions[0].dtype == (
        torch.bfloat16
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sliding_window": 4}, "makes None of the option sliding_window=4"),
        ({"rope_theta": 5}, "inside of rope_parameters"),
        ({"attn_implementation": "someone/kernel"}, "would download code"),
        ({"dtype": "bfloat16"}, "and model.dtype for float16"),
        ({"dtype": "bf16"}, "not bf16"),
    ],
)
def test_an_option_that_cannot_act_is_refused(options, message, isolated):
    tiny("qwen3").save_pretrained("source")
    with pytest.raises(UsageError, match=message):
        models.hf(name="source", options=options, dtype="float16")
