"""The block kernels compile for real GPUs, and fit their shared memory. This needs no GPU."""

import pytest
import torch

from sparsetrain.kernels.blocks.tuning import SIDES

pytest.importorskip("triton")
from tests.support.triton_targets import kernels_of_a_step

pytestmark = pytest.mark.slow
#: The most that one program may have, in KiB. 8.6 and 8.9 run the code of 8.0 with less.
SHARED_MEMORY = {80: min(163, 99), 90: 227}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize(
    ("side", "dtype", "stored", "has_bias"),
    [
        *((side, torch.bfloat16, torch.float32, side != 128) for side in SIDES),
        (128, torch.float16, torch.float16, True),
    ],
    ids=str,
)
def test_a_step_compiles(capability, side, dtype, stored, has_bias):
    kernels = kernels_of_a_step(capability, side, dtype, stored, has_bias)
    assert len(kernels) == 5
    for kernel in kernels:
        code = kernel.asm["ptx"]
        assert f".target sm_{capability}" in code
        assert kernel.metadata.shared <= 1024 * SHARED_MEMORY[capability]
        assert "atom." not in code
        assert not kernel.metadata.global_scratch_size  # A launch would then need an allocator.
        if kernel.name in ("product", "partial_gradients"):  # They use tensor cores, in a pipeline.
            assert ("wgmma" if capability == 90 else "mma.sync") in code
            assert "cp.async" in code
        assert ("cp.async.bulk.tensor" in code) == ((kernel.name, capability) == ("product", 90))
    # So nothing is compiled for a last short batch, or in the middle of a capture.
    for tokens in (1, 4096):
        assert kernels_of_a_step(capability, side, dtype, stored, has_bias, tokens) == kernels
