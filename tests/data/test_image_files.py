"""Each image is read as the picture that it shows, or refused by name."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, features

from sparsetrain import UsageError, data

PICTURE = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)


@pytest.fixture(autouse=True)
def two_classes():
    for folder in ("train/a", "train/b", "val/b"):
        Path("root", folder).mkdir(parents=True)
        Image.fromarray(PICTURE).save(f"root/{folder}/z.png")


def in_ink(shade):
    return Image.fromarray(np.dstack([np.full((8, 8, 3), shade, np.uint8), PICTURE]))


def with_a_clear_palette_entry():
    image = Image.fromarray((PICTURE > 99).astype(np.uint8)).convert("P")
    image.putpalette([0, 0, 0] * 2)
    image.info["transparency"] = 1
    return image


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("unit.tif", Image.fromarray(PICTURE / np.float32(255)), PICTURE),
        ("float.tif", Image.fromarray(PICTURE.astype(np.float32)), PICTURE),
        ("int32.tif", Image.fromarray(PICTURE.astype(np.int32)), PICTURE),
        ("uint16.tif", Image.fromarray(PICTURE.astype(np.uint16)), PICTURE),
        ("full16.tif", Image.fromarray(PICTURE.astype(np.uint16) * 257), PICTURE),
        ("black_ink.png", in_ink(0), 255 - PICTURE),
        ("grey_ink.png", in_ink(0).convert("LA"), 255 - PICTURE),
        ("white_ink.png", in_ink(255), PICTURE),
        ("palette.png", with_a_clear_palette_entry(), (PICTURE > 99) * 255),
    ],
)
def test_a_picture_survives_its_mode(name, image, expected):
    image.save(f"root/train/a/{name}")
    assert data.folder("root").train.images[0].tolist() == [expected.tolist()] * 3


@pytest.mark.parametrize(
    ("values", "mode"),
    [
        (PICTURE.astype(np.float32) - 100, "F"),
        (np.full((8, 8), np.nan, np.float32), "F"),
        (PICTURE.astype(np.uint16) * 16, "I;16"),
        (PICTURE.astype(np.int32) << 20, "I"),
    ],
)
def test_an_unknown_range_is_refused(values, mode):
    Image.fromarray(values).save("root/train/a/scan.tif")
    with pytest.raises(UsageError, match=rf"scan\.tif has the mode {mode} "):
        data.folder("root")


def test_16_bit_colour_with_8_bit_values_is_refused():
    def chunk(kind, body):
        return (
            len(body).to_bytes(4, "big") + kind + body + zlib.crc32(kind + body).to_bytes(4, "big")
        )

    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in PICTURE)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0))
    content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    Path("root/train/a/deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)
    with pytest.raises(UsageError, match=r"deep\.png has the mode 16-bit RGB"):
        data.folder("root")


def test_images_that_are_black_get_a_warning():
    Image.fromarray(PICTURE % 8 // 4).save("root/train/a/mask.png")
    with pytest.warns(UserWarning, match=r"1 of the 3 images .* solid black.*mask\.png"):
        data.folder("root")


def test_images_whose_white_is_1_are_refused():
    for name in ("a/z", "b/z"):
        Image.fromarray(PICTURE % 8 // 4).save(f"root/train/{name}.png")
    with pytest.raises(UsageError, match="values are 0 and 1, so save them with 255 as white"):
        data.folder("root")


def test_whatever_pillow_reads_is_used():
    formats = {"a.jfif": "JPEG", "b.tga": "TGA", "no_ending": "PNG", "c.jpg_large": "JPEG"}
    formats |= {"d.avif": "AVIF"} if "avif" in features.get_supported() else {}
    for name, kind in formats.items():
        Image.fromarray(PICTURE).save(f"root/train/a/{name}", kind)
    for name in ("Thumbs.db", "weights.h5", "paper.pdf"):
        Path("root/train/a", name).write_text("no image")
    found = data.folder("root")
    assert len(found.train) == len(formats) + 2
    assert (found.train.images.float() - torch.tensor(PICTURE)).abs().max() < 16
    assert "Passed over 3 in root/train" in found.note


@pytest.mark.parametrize("link", ["val/a", "train/a/more", "train/a/x.png", "test"])
def test_a_dangling_link_is_named(link):
    Path("root", link).symlink_to("/no/such/disk")
    for load in (data.folder, data.imagenet):
        with pytest.raises(UsageError, match=f"root/{link} leads to /no/such/disk"):
            load("root")


def test_a_link_that_goes_in_a_circle_is_named():
    Path("root/train/a/again").symlink_to("..")
    with pytest.raises(UsageError, match="again leads to a folder that holds it"):
        data.folder("root")


@pytest.mark.parametrize("size", [8, 100])
@pytest.mark.parametrize("place", ["train/b", "val/b"])
@pytest.mark.parametrize(
    ("dtype", "dark", "bright"), [(np.uint16, 200, 60_000), (np.float32, 1, 200)]
)
def test_a_dark_image_is_not_given_a_white_of_its_own(size, place, dtype, dark, bright):
    Image.fromarray(np.full((8, 8), bright, dtype)).save("root/train/a/bright.tif")
    Image.fromarray(np.full((8, 8), dark, dtype)).save(f"root/{place}/dark.tif")
    for _ in range(2):  # The second time, what could be decoded is cached.
        with pytest.raises(UsageError, match=r"dark\.tif has .* as white, but in .*bright\.tif"):
            data.folder("root", size)
