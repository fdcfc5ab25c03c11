"""A tiny model with random weights, of any family of transformers."""

import torch
import transformers

from tests.support.hub_folders import WORDS

_SIZES = {
    **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32},
    **{"vocab_size": len(WORDS), "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": None},
    **{"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 16, "ffn_dim": 16, "word_embed_proj_dim": 16},
    **{"image_size": 32, "patch_size": 16, "initializer_range": 0.2},
}


def tiny(family, head="CausalLM", **changes):
    stock = transformers.AutoConfig.for_model(family)
    sizes = {key: value for key, value in _SIZES.items() if hasattr(stock, key)}
    config = transformers.AutoConfig.for_model(family, **sizes | changes)
    torch.manual_seed(1)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
