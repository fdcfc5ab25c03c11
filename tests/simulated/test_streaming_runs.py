"""One-shot runs of a model that goes to the device block by block."""

import pytest
import torch

from sparsetrain.errors import UsageError
from sparsetrain.run import run
from sparsetrain.training import placement
from sparsetrain.training.settings import TrainSettings
from sparsetrain.training.trainer import Trainer
from tests.support.comparisons import assert_same_tensors
from tests.support.tiny_llamas import ONE_SHOT, saved_model

pytestmark = pytest.mark.filterwarnings("ignore:.*rows to fit them on")


@pytest.mark.parametrize(
    "words",
    [("method=sparsegpt",), ("+exp=curve", "method=wanda", "scan.sparsities=[0.5]")],
    ids=["sparsegpt", "curve"],
)
def test_a_model_too_large_for_the_device_gives_the_same_result(words, monkeypatch, capsys):
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # Those know only real devices.
    saved_model("model", dtype=torch.float32)
    whole = run(*ONE_SHOT, *words, "device=sim", "out=whole")
    places, report = set(), Trainer.report

    def noting_place(trainer):
        places.update(parameter.device.type for parameter in trainer.model.parameters())
        return report(trainer)

    monkeypatch.setattr(Trainer, "report", noting_place)
    monkeypatch.setattr(placement, "_free_bytes", lambda device: 50_000)
    streamed = run(*ONE_SHOT, *words, "device=sim", "out=streamed")
    assert places == {"cpu"}
    assert "block by block" in capsys.readouterr().out
    assert_same_tensors(streamed.weights(), whole.weights())
    for key in ("test_loss", "scan"):
        assert streamed.result().get(key) == whole.result().get(key)


def test_what_needs_the_whole_model_on_the_device_is_refused(monkeypatch):
    saved_model("model", dtype=torch.float32)
    monkeypatch.setattr(placement, "_free_bytes", lambda device: 1000)
    with pytest.raises(UsageError, match="needs gradients"):
        run(*ONE_SHOT, "method=snip", "device=sim")
    with pytest.raises(UsageError, match=r"GB free\. Use a larger GPU"):
        placement.streams_blocks(
            torch.nn.Linear(20, 20), torch.device("sim"), TrainSettings(), True
        )
