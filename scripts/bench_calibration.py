"""SparseGPT's time and memory. DistilGPT-2 is downloaded, and calibrates on Tiny Shakespeare.

`depth` prunes random models of 2, 4 and 8 blocks on 16 windows. Calibration holds the statistics of
one block at a time, so apart from the masks its memory grows by only about half a byte for each
weight.
"""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
from timing import in_turn, median_ratio, peak_memory, reset_peak_memory, run_chosen, seconds

import sparsetrain as st
from sparsetrain import data, models
from sparsetrain.sparsity.calibration import sparsegpt

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.plain_sparsegpt import plain_sparsegpt

NAME = "distilbert/distilgpt2"
#: The four matrices of one of its blocks, as (outputs, inputs).
SHAPES = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]


def solver() -> None:
    """Against the paper's algorithm, which goes column by column and updates by blocks of 128."""
    problems = []
    for outputs, inputs in SHAPES:
        rows = torch.randn(4096, inputs)
        problems.append((torch.randn(outputs, inputs), rows.T @ rows / len(rows)))
    for label, pattern in (("50%", None), ("2:4", (2, 4))):

        def ours(pattern: tuple[int, int] | None = pattern) -> None:
            for weight, hessian in problems:
                forced, upper = torch.zeros_like(weight).bool(), sparsegpt.factor(hessian, 0.01, "")
                halves = [each.numel() // 2 for each in weight.split(128, 1)]
                sparsegpt.solve(weight, upper, forced, pattern or halves, 128, pattern is not None)

        def plain(pattern: tuple[int, int] | None = pattern) -> None:
            for weight, hessian in problems:
                plain_sparsegpt(weight, hessian, 0.5, pattern)

        times = in_turn({"ours": ours, "plain": plain}, rounds=3, warmup=1)
        ratio = median_ratio(times["plain"], times["ours"])
        print(f"The solver at {label}: {ratio:.1f}× the plain one's speed")


def _pruned(blocks: int | None, windows: int) -> dict[str, float]:
    """In a process of its own. With a number of `blocks`, the model is a new one of that depth."""
    options = None if blocks is None else {"n_layer": blocks}
    model = models.hf(name=NAME, pretrained=blocks is None, options=options).eval()
    batches = data.tiny_shakespeare(256, NAME).test.windows[:windows].split(4)
    with torch.no_grad():
        forward = seconds(lambda: [model.transformer(batch) for batch in batches])
    before, made = reset_peak_memory(), []
    method = st.methods.sparsegpt(0.5)
    taken = seconds(lambda: made.append(st.sparsify(model, None, method, calibration=batches)))
    extra = peak_memory() - before
    masks = sum(layer.total for layer in made[0].report().layers if layer.masked)
    return {"seconds": taken, "passes": taken / forward, "extra": extra / 1e6, "masks": masks / 1e6}


def _in_new_processes(*cases: tuple[int | None, int]) -> list[dict[str, float]]:
    # Otherwise the C library keeps freed memory, and the peak would count that too.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return pool.starmap(_pruned, cases, chunksize=1)


def distilgpt2() -> None:
    (found,) = _in_new_processes((None, 32))
    print(
        f"DistilGPT-2 on 32 windows of 256 tokens: {found['seconds']:.0f} s, as long as "
        f"{found['passes']:.1f} passes through its blocks, and "
        f"{found['extra']:.0f} MB extra at the peak"
    )


def depth() -> None:
    depths = (2, 4, 8)
    for blocks, found in zip(depths, _in_new_processes(*((n, 16) for n in depths)), strict=True):
        print(
            f"{blocks} blocks: {found['extra'] - found['masks']:.0f} MB extra at the peak, beside "
            f"{found['masks']:.0f} MB of masks"
        )


if __name__ == "__main__":
    run_chosen(__doc__, solver, distilgpt2, depth)
