import copy
import itertools

import pytest
import torch
from torch import nn

from sparsetrain.sparsity.structure.resizing import replace_tensors


def without_first_head(model, prefix=""):
    """Silence the first of four heads of size 2, and return a copy from which it is deleted."""
    model.get_parameter(f"{prefix}out_proj.weight").data[:, :2] = 0
    tensors = {}
    for name, tensor in model.get_submodule(prefix[:-1]).state_dict().items():
        if name.startswith(("out_proj.weight", "bias_")):
            tensors[prefix + name] = tensor[..., 2:]
        elif name != "out_proj.bias":
            tensors[prefix + name] = tensor[torch.arange(len(tensor)) % 8 >= 2]
    narrow = copy.deepcopy(model)
    replace_tensors(narrow, tensors.items())
    return narrow


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 5, "vdim": 5, "add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_attention_with_fewer_heads_gives_what_pytorchs_gives(options):
    stock = nn.MultiheadAttention(8, 4, **options)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.5)
    narrow = without_first_head(stock)
    assert (narrow.num_heads, narrow.head_dim, narrow.embed_dim) == (3, 2, 8)
    for batch, need_weights in itertools.product([(), (2,)], [True, False]):
        query, key = torch.randn(*batch, 3, 8), torch.randn(*batch, 6, stock.kdim)
        if batch and not stock.batch_first:
            query, key = query.transpose(0, 1), key.transpose(0, 1)
        given = {
            "attn_mask": torch.ones(3, 6, dtype=torch.bool).triu(2),
            "key_padding_mask": (torch.arange(6) == 1).expand(*batch, 6),
            "need_weights": need_weights,
            "average_attn_weights": False,
        }
        found, expected = (module(query, key, key, **given) for module in (narrow, stock))
        torch.testing.assert_close(found[0], expected[0])
        if need_weights:
            torch.testing.assert_close(found[1], expected[1][..., 1:, :, :])


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_leaves_its_fused_kernel():
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 4, 16, batch_first=True), 2).eval()
    narrow = without_first_head(stock, "layers.1.self_attn.")
    tokens, padding = torch.randn(2, 5, 8), (torch.arange(5) == 4).expand(2, 5)
    found, expected = (model(tokens, src_key_padding_mask=padding) for model in (narrow, stock))
    torch.testing.assert_close(found[:, :4], expected[:, :4])
