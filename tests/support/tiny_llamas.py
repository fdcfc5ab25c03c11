"""Tiny language models of transformers in a folder, and a one-shot run on them."""

from pathlib import Path

import torch
import transformers

ONE_SHOT = (
    *("train.epochs=0", "model=hf", "model.name=model", "data=text", "data.tokenizer=bytes"),
    *("data.train=train.txt", "data.test=test.txt", "data.length=16", "wandb.mode=disabled"),
)


def saved_model(folder, family="llama", dtype=torch.bfloat16, **options):
    Path("train.txt").write_text("One copy of the model is enough for pruning it. " * 3)
    Path("test.txt").write_text("Evaluating and exporting make no more of them, at any size.")
    sizes = {
        **{"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 256},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
    }
    config = transformers.AutoConfig.for_model(family, initializer_range=0.3, **sizes | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.save_pretrained(folder)
    return model.eval()
