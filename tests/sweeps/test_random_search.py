import math
from collections import Counter

import pytest
from hypothesis import given, strategies
from scipy import stats

from sparsetrain import UsageError, sweep
from sparsetrain.config.composing import composer
from sparsetrain.sweeps.grid import make_grid
from sparsetrain.sweeps.random_search import _value_at
from tests.support import QUICK

LR = "optim.lr=tag(log,interval(0.001,0.1))"


def jobs(*overrides):
    with composer() as configs:
        return [dict(o.split("=") for o in job) for job in make_grid(overrides, configs).jobs]


def drawn(key, *overrides):
    return [float(job[key]) for job in jobs(*overrides)]


def test_more_samples_and_more_keys_keep_the_earlier_values():
    three = drawn("optim.lr", LR, "search.samples=3")
    # A release that drew other values would not find these runs again.
    assert three == [0.00287, 0.0168, 0.02]
    assert drawn("optim.lr", "optim.momentum=interval(0,1)", LR, "search.samples=5")[:3] == three
    assert drawn("optim.lr", LR, "search.samples=3", "search.seed=1") != three
    crossed = jobs(LR, "method=set,rigl", "seed=0,1", "search.samples=3")
    assert Counter(float(job["optim.lr"]) for job in crossed) == dict.fromkeys(three, 4)


def test_values_are_uniform_on_their_scale_and_keys_are_independent():
    line = (LR, "optim.momentum=interval(0.99,0.999)", "train.batch_size=int(interval(1,4))")
    points = jobs(*line, "search.samples=300")
    lrs, momenta = ([float(job[key]) for job in points] for key in ("optim.lr", "optim.momentum"))
    assert stats.kstest([math.log10(each) for each in lrs], stats.uniform(-3, 2).cdf).pvalue > 0.01
    assert stats.kstest(momenta, stats.uniform(0.99, 0.009).cdf).pvalue > 0.01
    assert abs(stats.spearmanr(lrs, momenta).statistic) < 0.15
    sizes = Counter(job["train.batch_size"] for job in points)
    assert sorted(sizes) == list("1234")
    assert stats.chisquare(list(sizes.values())).pvalue > 0.01


@given(
    strategies.floats(0, 1),
    strategies.floats(1e-9, 1e9),
    strategies.floats(1e-3, 1e3),
    strategies.booleans(),
)
def test_a_value_lies_in_its_interval(share, low, growth, is_logarithmic):
    high = low * (1 + growth)
    assert low <= _value_at(share, low, high, is_logarithmic) <= high


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (LR, "search.samples=8"),
        ("search.samples=2", "do nothing without an interval"),
        (f"{LR} search.samples=0", "at least 1"),
        (f"{LR} search.samples=2,3", "one whole number"),
        (f"{LR} search.samples=20000", "limit"),
        (f"{LR} search.sample=2", "Did you mean 'search.samples'"),
        ("optim.lr=tag(log,interval(0,1)) search.samples=2", "above 0"),
        ("optim.lr=tag(lg,interval(1,2)) search.samples=2", "only tag is log"),
        ("optim.lr=interval(2,1) search.samples=2", "lower one first"),
        ("optim.lr=interval(0,inf) search.samples=2", "finite"),
    ],
)
def test_a_wrong_search_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        jobs(*line.split())


@pytest.mark.slow
def test_raising_the_count_adds_jobs(capsys):
    for samples, summary in ((1, "1 jobs: 0 finished"), (2, "2 jobs: 1 finished, 1 to run")):
        assert sweep.main([*QUICK, LR, f"search.samples={samples}", "launcher=basic"]) == 0
        assert summary in capsys.readouterr().out
