"""A run whose length is given in FLOPs."""

import pytest

from tests.support import QUICK, TOY_CONVNET, refusal, run
from tests.support.run_files import stages


def test_a_dense_length_in_flops_by_hand():
    """The network has 256×15 + 15×5 + 5×4 weights, and each costs 6 FLOPs for each example."""
    step = 6 * (256 * 15 + 15 * 5 + 5 * 4) * 32
    result = stages(run(*QUICK, "train.drop_last=true", f"train.flops={10.2 * step}"))["train"]
    assert (result["steps"], result["training_flops"]) == (10, 10 * step)


@pytest.mark.parametrize("method", ["static", "rigl", "gmp", "acdc", "granet", "dpf", "topkast"])
def test_methods_meet_at_equal_cost(method):
    line = (*TOY_CONVNET, "train.backend=masked", f"method={method}", "method.budget=erk")
    result = stages(run(*line, "method.sparsity=0.6", "train.flops=1.5e8"))["train"]
    assert result["training_flops"] == pytest.approx(1.5e8, rel=1.5 / result["steps"])


def test_a_cost_that_misses_its_forecast_is_announced(capsys):
    run(*QUICK, "optim=torch", "optim.name=LBFGS", "optim.max_iter=3", "train.flops=4e6")
    assert "times train.flops=4e+06" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("method=str train.flops=1e8", "learns its sparsity"),
        ("+exp=lottery train.flops=1e8", "is for +exp=train"),
        ("train.flops=10", "is about 0 steps"),
        ("schedule.hold=9", "of a run of only 8"),
    ],
)
def test_a_length_that_cannot_be_is_refused(line, message, capsys):
    assert message in refusal(capsys, *QUICK, *line.split())
