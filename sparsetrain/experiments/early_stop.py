"""Where early stopping would have ended a stage. Training itself always runs to the end."""

from collections.abc import Iterable, Sequence

from sparsetrain.base.measures import Measure
from sparsetrain.records.metrics_log import Row


class EarlyStop:
    """Follows a stage's rows for the first with the best validation loss.

    For a task that has no measure named `loss`, it follows the leading one.
    """

    def __init__(self, measures: Sequence[Measure], earlier_rows: Iterable[Row]) -> None:
        leading = measures[0]
        self._followed = next((m for m in measures if m.key == "loss"), leading).on("validation")
        self._keys = (
            "step",
            self._followed.key,
            *(leading.on(s).key for s in ("validation", "test")),
        )
        self._best: Row | None = None
        for row in earlier_rows:
            self.see(row)

    def would_move_to(self, row: Row) -> bool:
        key = self._followed.key
        return key in row and (
            self._best is None or self._followed.is_better(row[key], self._best[key])
        )

    def see(self, row: Row) -> None:
        if self.would_move_to(row):
            self._best = row

    def result(self) -> Row:
        best = self._best or {}
        return {f"early_stop_{key}": best[key] for key in self._keys if key in best}
