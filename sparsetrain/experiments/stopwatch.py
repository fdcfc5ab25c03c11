"""A stage's wall time and throughput, over all the processes that have worked on it."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Stopwatch:
    """Throughput leaves out the time of evaluations, and wall time does not."""

    def __init__(self, unit: str, saved: Mapping[str, float]) -> None:
        self._rate_key, self._since = f"{unit}_per_second", time.perf_counter()
        self._totals = {
            "wall": 0.0,
            "paused": 0.0,
            "count": 0.0,
            "at_last_row": 0.0,
            **saved,
        }

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._totals["paused"] += time.perf_counter() - began

    def row(self, count: int) -> dict[str, float | None]:
        """The times for a logged row, after `count` examples or tokens since the last one."""
        totals = self.state_dict()
        training = totals["wall"] - totals["paused"]
        self._totals |= {"count": totals["count"] + count, "at_last_row": training}
        return self._figures(totals["wall"], count, training - totals["at_last_row"])

    def result(self) -> dict[str, float | None]:
        totals = self.state_dict()
        return self._figures(totals["wall"], totals["count"], totals["at_last_row"])

    def state_dict(self) -> dict[str, float]:
        return self._totals | {"wall": self._totals["wall"] + time.perf_counter() - self._since}

    def _figures(self, wall: float, count: float, training: float) -> dict[str, float | None]:
        rate = round(count / training, 2) if count and training > 0 else None
        return {"wall_seconds": round(wall, 3), self._rate_key: rate}
