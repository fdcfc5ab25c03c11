"""Tiny, randomly initialised models of transformers, and tokens for them."""

import torch
import transformers

_LLAMA = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4},
}


def language_model(kind, seed=0, **more):
    torch.manual_seed(seed)
    if kind == "gpt2":
        sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=1, eos_token_id=2)
    elif kind == "llama":
        config = transformers.LlamaConfig(**_LLAMA, **more)
    elif kind == "mixtral":
        config = transformers.MixtralConfig(**_LLAMA, num_local_experts=4, num_experts_per_tok=2)
    else:
        experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
        config = transformers.GptOssConfig(**_LLAMA, **experts)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(step=0):
    return torch.randint(3, 64, (4, 12), generator=torch.Generator().manual_seed(step))


def language_loss(model, step=0):
    return model(input_ids=tokens(step), labels=tokens(step)).loss


def train_on_tokens(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        language_loss(model).backward()
        optimizer.step()
