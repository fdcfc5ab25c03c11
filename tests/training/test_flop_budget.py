"""A run whose length is given in FLOPs."""

import pytest

from sparsetrain.training.flop_budget import warn_if_missed
from tests.support import QUICK, TOY_CONVNET, refusal, run
from tests.support.run_files import stages
from tests.support.trainers import MLP


def test_a_dense_length_in_flops_by_hand():
    """The network has 256×15 + 15×5 + 5×4 weights, and each costs 6 FLOPs for each example."""
    step = 6 * (256 * 15 + 15 * 5 + 5 * 4) * 32
    result = stages(run(*QUICK, "train.drop_last=true", f"train.flops={10.2 * step}"))["train"]
    assert (result["steps"], result["training_flops"]) == (10, 10 * step)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["static", "rigl", "gmp", "acdc", "granet", "dpf", "topkast"])
def test_methods_meet_at_equal_cost(method):
    line = (*TOY_CONVNET, "train.backend=masked", f"method={method}", "method.budget=erk")
    result = stages(run(*line, "method.sparsity=0.6", "train.flops=1.5e8"))["train"]
    assert result["training_flops"] == pytest.approx(1.5e8, rel=1.5 / result["steps"])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["rigl", "srigl"])
def test_dense_gradients_do_not_eat_the_budget(method):
    line = (*MLP, "method.sparsity=0.9", "train.backend=masked", "train.flops=3e7")
    static = stages(run(*line, "method=static", out="static"))["train"]["steps"]
    assert stages(run(*line, f"method={method}"))["train"]["steps"] >= 0.95 * static > 100


def test_a_cost_that_misses_its_forecast_is_announced():
    with pytest.warns(UserWarning, match=r"cost 1\.10 times train\.flops=1000"):
        warn_if_missed(1000, 1100, steps=50)
    warn_if_missed(1000, 1100, steps=5)  # One step fewer would be no nearer.


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("method=str train.flops=1e8", "learns its sparsity"),
        ("+exp=lottery train.flops=1e8", "is for +exp=train"),
        ("optim=torch optim.name=LBFGS optim.max_iter=3 train.flops=4e6", "several passes"),
        ("train.flops=10", "is about 0 steps"),
        ("schedule.hold=9", "of a run of only 8"),
    ],
)
def test_a_length_that_cannot_be_is_refused(line, message, capsys):
    assert message in refusal(capsys, *QUICK, *line.split())
