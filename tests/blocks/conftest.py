import pytest
import torch

from sparsetrain.kernels.blocks.support import device_obstacle


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """A GPU, or the CPU under Triton's interpreter."""
    monkeypatch.setenv("TRITON_INTERPRET", "1" if request.param == "cpu" else "0")
    if (obstacle := device_obstacle(torch.device(request.param))) is not None:
        pytest.skip(obstacle)
    return torch.empty(0, device=request.param).device
