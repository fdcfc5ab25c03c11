"""FSDP2, ZeRO and process groups, on two gloo ranks that run support/sharding_worker.py."""

import re
import subprocess
import sys

import torch
from hypothesis import given, strategies

from sparsetrain.sparsity.parts.selection import streamed_top_count
from tests.support import ROOT


def on_two_ranks(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    return subprocess.run([*torchrun, "--local-addr=127.0.0.1", *arguments], check=False).returncode


def test_the_manuals_recipe_runs(tmp_path):
    page = (ROOT / "docs/frameworks.md").read_text(encoding="utf-8")
    script = re.search(r"# sharded\.py.*?(?=```)", page, re.DOTALL)[0]
    (tmp_path / "sharded.py").write_text(script, encoding="utf-8")
    assert on_two_ranks("sharded.py") == 0


def test_every_check_holds_on_both_ranks():
    assert on_two_ranks("-m", "tests.support.sharding_worker") == 0
    for rank in range(2):
        outcomes = torch.load(f"rank{rank}.pt")
        assert len(outcomes) > 20
        assert not any(outcomes.values()), "\n".join(f"{n}: {f}" for n, f in outcomes.items() if f)


TIED = strategies.sampled_from([0.0, -0.0, 1.0, -1.0, float("-inf"), 1 + 2**-20])
VALUES = strategies.lists(
    TIED | strategies.floats(width=32, allow_nan=False), min_size=1, max_size=6
)


@given(
    strategies.lists(VALUES, min_size=1, max_size=4),
    strategies.sampled_from([torch.float32, torch.float64]),
    strategies.integers(0, 24),
)
def test_selecting_a_layer_at_a_time_keeps_what_a_stable_sort_keeps(layers, dtype, count):
    flat = [value for layer in layers for value in layer]
    best = sorted(range(len(flat)), key=lambda index: -flat[index])[:count]
    masks = streamed_top_count(
        lambda: (torch.tensor(each, dtype=dtype) for each in layers), len(best)
    )
    assert torch.cat(list(masks)).nonzero().flatten().tolist() == sorted(best)
