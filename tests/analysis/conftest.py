import pytest

from sparsetrain.analysis.drawing import Plot


@pytest.fixture
def undrawn(monkeypatch):
    """For tests that read tables, and ask for a figure where they need one."""
    monkeypatch.setattr(Plot, "render", lambda _, *formats: [b""] * len(formats))
