import time

from sparsetrain.cli.progress import Pace


def test_the_time_left_does_not_count_compiling(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    pace, estimates = Pace(), []
    for seconds in [30, 8, *[0.5] * 20, 25, 0.5]:
        clock[0] += seconds
        pace.count_step()
        estimates.append(pace.time_for(120))
    assert estimates[0] == ""
    assert set(estimates[1:]) == {"", "0:01:00 left"}
