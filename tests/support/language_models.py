"""Tiny, randomly initialised models of transformers, and tokens for them."""

import torch
import transformers
from torch import nn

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


class Untied(nn.Module):
    """A model of the next token whose head is its own, and is registered before its body."""

    def __init__(self, classes: int = 12, width: float = 1.0, positions: int = 10):
        super().__init__()
        hidden = max(round(32 * width), 1)
        self.tokens, self.positions = nn.Embedding(classes, 8), nn.Embedding(positions, 8)
        self.head = nn.Linear(8, classes)
        self.up, self.down = nn.Linear(8, hidden), nn.Linear(hidden, 8)

    def forward(self, input_ids, attention_mask=None):
        features = self.tokens(input_ids) + self.positions.weight[: input_ids.shape[1]]
        return self.head(features + self.down(self.up(features).relu()))


class Recurrent(Untied):
    def __init__(self, classes: int = 12):
        super().__init__(classes)
        self.memory = nn.GRU(8, 8, batch_first=True)

    def forward(self, input_ids, attention_mask=None):
        features, _ = self.memory(self.tokens(input_ids))
        return self.head(features + self.down(self.up(features).relu()))
