"""Tensor files, which are written and read in pieces."""

import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sparsetrain.base import files
from sparsetrain.models.weights import read_tensors
from sparsetrain.records.run_folder import RunFolder
from tests.support.comparisons import assert_same_tensors


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(files, "_PIECE_BYTES", 50)
    tied = torch.randn(9, 7).bfloat16()
    return {
        "tied": tied,
        "tied again": tied,
        "turned": torch.randn(5, 11).t(),
        "channels last": torch.randn(3, 4, 2, 2).to(memory_format=torch.channels_last),
        "flags": torch.rand(13) < 0.5,
        "number": torch.tensor(3),
        "empty": torch.zeros(0, 4, dtype=torch.float64),
    }


def test_the_library_reads_what_was_written_in_pieces(tensors, tmp_path):
    files.save_tensors(path := tmp_path / "file", tensors, {"format": 1})
    assert_same_tensors(load_file(path), tensors)
    loaded, header = files.load_tensors(path)
    assert_same_tensors(loaded, tensors)
    assert header == {"format": 1}
    assert files.checksum_of_file(path) == files.tensors_checksum(tensors)


def test_a_checksum_in_pieces_is_that_of_the_whole(tensors):
    turned = tensors["turned"]
    whole = zlib.crc32(turned.clone().numpy().tobytes(order="C"))
    assert files.checksum([turned]) == f"{whole:08x}"
    assert turned.untyped_storage().resizable()  # It was not lent to NumPy.


def test_large_masks_take_a_bit_for_each_entry(tmp_path):
    masks = {"a": torch.rand(1023, 1029) < 0.5, "b": torch.tensor(True).expand(3, 7)}
    RunFolder(tmp_path).save_tensors("train", "masks", masks)
    path = tmp_path / "stages/train/masks.safetensors"
    assert path.stat().st_size < 1023 * 1029 / 8 + 500
    assert np.array_equal(load_file(path)["a:bits"].numpy(), np.packbits(masks["a"].numpy()))
    assert_same_tensors(RunFolder(tmp_path).load_tensors("train", "masks"), masks)
    assert_same_tensors(read_tensors(path), masks)
