import pytest

from sparsetrain.kernels import costs


@pytest.fixture
def always_sparse(monkeypatch):
    """The layers of a test are too small for the kernels to win."""
    monkeypatch.setattr(costs, "linear_wins", lambda *_, **__: True)
    monkeypatch.setattr(costs, "convolution_wins", lambda *_, **__: True)
    monkeypatch.setattr(costs, "small_batch_wins", lambda *_, **__: True)
