"""How long `data=shards` takes to start, on shards in the layout of timm/imagenet-1k-wds."""

import io
import json
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from timing import run_chosen

from sparsetrain import data

SHARDS, SAMPLES_PER_SHARD = 8, 1250


def _write_shards(root: Path) -> None:
    """Each JPEG is of about ImageNet's mean size, 110 kB, and ends in bytes of its own."""
    noise = np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8)
    Image.fromarray(noise).save(jpeg := io.BytesIO(), "jpeg", quality=75)
    for shard in range(SHARDS):
        with tarfile.open(root / f"validation-{shard:02}.tar", "w") as archive:
            for number in range(shard * SAMPLES_PER_SHARD, (shard + 1) * SAMPLES_PER_SHARD):
                contents = {
                    "cls": b"%d" % (number % 1000),
                    "jpg": jpeg.getvalue() + b"%d" % number,
                    "json": json.dumps({"label": number % 1000}).encode(),
                }
                for ending, content in contents.items():
                    entry = tarfile.TarInfo(f"{number:08}.{ending}")
                    # As in WebDataset's files, the fraction of a second needs a second header.
                    entry.size, entry.mtime = len(content), 1.5
                    archive.addfile(entry, io.BytesIO(content))


def index() -> None:
    with tempfile.TemporaryDirectory() as root:
        _write_shards(Path(root))
        began = time.process_time()
        data.shards(root, workers=0, cache=f"{root}/.cache")
        taken = (time.process_time() - began) * 100_000 / (SHARDS * SAMPLES_PER_SHARD)
    print(f"Indexing: {taken:.0f} s of one core for 100,000 samples")


if __name__ == "__main__":
    run_chosen(__doc__, index)
