"""Timing several ways to compute the same thing."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


@torch.no_grad()
def median_seconds(
    calls: Sequence[Callable[[], object]], budget: float, burst: int = 1
) -> list[float]:
    """Return each call's median time, from about `budget` seconds of timings for each.

    The calls are timed in turn, so that a change in the machine's load or clock affects all alike.
    One timing is of `burst` calls in a row, of which the host queues one while a GPU runs another.
    """

    def run(call: Callable[[], object], count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    times: list[list[float]] = [[] for _ in calls]
    for round in range(200):
        if round >= 3 and burst * sum(map(sum, times)) >= budget * len(calls):
            break
        for call, seen in zip(calls, times, strict=True):
            run(call, 1)  # This compiles kernels, builds indices and fills the processor's caches.
            seen.append(run(call, burst))
    return [statistics.median(seen) for seen in times]
