"""PyTorch's attention with fewer heads than fill its width, which the stock class cannot have."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class NarrowAttention(nn.MultiheadAttention):
    """An `nn.MultiheadAttention` in which `num_heads * head_dim` is less than `embed_dim`.

    It has the stock module's arguments, results and state dict keys.
    """

    @classmethod
    def adopt(cls, attention: nn.MultiheadAttention) -> None:
        """Turn a stock module, whose tensors have lost some heads, into one of this class."""
        attention.__class__ = cls
        # This keeps an enclosing TransformerEncoderLayer off its fused kernel, which would take
        # the head size from the width.
        attention._qkv_same_embed_dim = False

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is a hint about attn_mask, so it needs that mask too.")
        is_batched, batch_axis = query.dim() == 3, 0 if self.batch_first else 1
        inputs = [x.movedim(batch_axis, 0) if is_batched else x[None] for x in (query, key, value)]
        query, key, value = self._heads(inputs)
        mask = self._additive_mask(attn_mask, key_padding_mask, query, key)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (query * self.head_dim**-0.5) @ key.mT
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout)
            mixed = weights @ value
            weights = weights.mean(1) if average_attn_weights else weights
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        merged = mixed.transpose(1, 2).flatten(2)
        output = functional.linear(merged, self.out_proj.weight, self.out_proj.bias)
        if is_batched:
            return output.movedim(0, batch_axis), weights
        return output[0], None if weights is None else weights[0]

    def _heads(self, inputs: list[Tensor]) -> list[Tensor]:
        """Project the queries, keys and values, each to (batch, heads, tokens, head_dim)."""
        weights: Any = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        if self.in_proj_weight is not None:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        learned_tokens = (None, self.bias_k, self.bias_v)
        heads = []
        for place, tokens in enumerate(inputs):
            tokens = functional.linear(tokens, weights[place], biases[place])
            if (learned := learned_tokens[place]) is not None:
                tokens = torch.cat([tokens, learned.expand(tokens.shape[0], 1, -1)], 1)
            if self.add_zero_attn and place > 0:
                tokens = functional.pad(tokens, (0, 0, 0, 1))
            heads.append(tokens.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2))
        return heads

    def _additive_mask(
        self, by_pair: Tensor | None, by_key: Tensor | None, query: Tensor, key: Tensor
    ) -> Tensor | None:
        masks = []
        if by_pair is not None:
            is_by_head = by_pair.dim() == 3
            masks.append(by_pair.unflatten(0, query.shape[:2]) if is_by_head else by_pair)
        if by_key is not None:
            masks.append(by_key.reshape(query.shape[0], 1, 1, -1))
        total = None
        for mask in masks:
            if mask.dtype == torch.bool:
                mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask, -torch.inf)
            total = mask if total is None else total + mask
        if total is None:
            return None
        # Every query may see the learned token and the token of zeros.
        return functional.pad(total, (0, key.shape[2] - total.shape[-1])).to(query.dtype)
