"""The peak memory of a whole run on 10 MB and on 100 MB of text, with nothing cached. Linux only.

The text is Tiny Shakespeare's words in a random order, and the tokenizer is DistilGPT-2's, which is
downloaded. A run trains a tiny model for two steps or only calibrates one, and scores
eight windows.
"""

import gzip
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from timing import peak_memory, run_chosen

from sparsetrain import data, run

MEGABYTES = (10, 100)
TOKENIZER = "data.tokenizer=distilbert/distilgpt2"
COMMON = (*("+exp=train", "data=text", "data.test_windows=8", "wandb.mode=disabled", "device=cpu"),)
TRAINING = (
    "model=gpt",
    "model.features=16",
    "model.heads=2",
    "train.batch_size=2",
    "train.steps=2",
)


def _documents(megabytes: int) -> Iterator[str]:
    plays = data.tiny_shakespeare()
    assert plays.class_names is not None
    tokens = next(plays.test.batches([plays.test.evaluation_order()])).flatten().tolist()
    words = "".join(plays.class_names[token] for token in tokens).split(" ")
    draw, size = random.Random(megabytes), 0
    while size < megabytes * 10**6:
        yield (document := " ".join(draw.choices(words, k=400)))
        size += len(document)


def _write(path: Path, megabytes: int) -> None:
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        for document in _documents(megabytes):
            row = json.dumps({"text": document}) if ".json" in path.suffixes else document
            file.write(f"{row}\n")


def _measured(folder: str, overrides: list[str]) -> tuple[int, float]:
    """In a process of its own."""
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"], began = folder, time.perf_counter()
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        assert not run.main([*COMMON, *overrides])
    return peak_memory(), time.perf_counter() - began


def _compare(label: str, name: str, *overrides: str) -> None:
    peaks = []
    for megabytes in MEGABYTES:
        with tempfile.TemporaryDirectory() as folder:
            _write(Path(folder, name), megabytes)
            _write(Path(folder, "test.txt"), 1)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                task = pool.submit(_measured, folder, [f"data.train={name}", *overrides])
                peak, taken = task.result()
        peaks.append(peak / 1e6)
        print(f"{label}, {megabytes} MB: a peak of {peaks[-1]:,.0f} MB, in {taken:.0f} s")
    print(f"{label}: ten times the text adds {peaks[1] - peaks[0]:,.0f} MB", flush=True)


def as_bytes() -> None:
    _compare("Bytes", "train.txt", *TRAINING)


def with_tokenizer() -> None:
    _compare("A tokenizer, on a gzipped shard", "train.json.gz", TOKENIZER, *TRAINING)


def calibrating() -> None:
    import transformers  # Not at the top, where it would add to the peak of a run on bytes.

    wanda = ("train.epochs=0", "method=wanda", "train.calibration_examples=8", "data.test=test.txt")
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=256)
    with tempfile.TemporaryDirectory() as folder:
        transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        model = ("model=hf", f"model.name={folder}", TOKENIZER)
        _compare("Only calibrating, on a gzipped shard", "train.json.gz", *model, *wanda)


if __name__ == "__main__":
    # The tokenizer's download is kept, though each run has a cache of its own.
    os.environ.setdefault("HF_HOME", str(Path("~/.cache/huggingface").expanduser()))
    run_chosen(__doc__, as_bytes, with_tokenizer, calibrating)
