"""Comparing tensors bit for bit."""

import torch


def same_bits(first, second):
    as_bytes = [
        each.detach().reshape(-1).contiguous().view(torch.uint8) for each in (first, second)
    ]
    return first.shape == second.shape and torch.equal(*as_bytes)


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not same_bits(first[name], second[name])] == []
