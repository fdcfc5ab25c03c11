"""FSDP2, ZeRO and process groups, on two gloo ranks that run support/sharding_worker.py."""

import re
import subprocess

import pytest
import torch

from tests.support import ROOT
from tests.support.processes import torchrun

pytestmark = pytest.mark.slow


def test_the_manuals_recipe_runs(tmp_path):
    page = (ROOT / "docs/frameworks.md").read_text(encoding="utf-8")
    script = re.search(r"# sharded\.py.*?(?=```)", page, re.DOTALL)[0]
    (tmp_path / "sharded.py").write_text(script, encoding="utf-8")
    subprocess.run(torchrun("sharded.py"), check=True)


def test_every_check_holds_on_both_ranks():
    subprocess.run(torchrun("-m", "tests.support.sharding_worker"), check=True)
    for rank in range(2):
        outcomes = torch.load(f"rank{rank}.pt")
        assert len(outcomes) > 20
        assert not any(outcomes.values()), "\n".join(f"{n}: {f}" for n, f in outcomes.items() if f)
