"""Where early stopping would have ended a stage. Training itself always runs to the end."""

from collections.abc import Iterable

from sparsetrain.records.metrics_log import Row

_KEYS = ("step", "validation_loss", "validation_accuracy", "test_accuracy")


class EarlyStop:
    """Follows a stage's rows for the first one with the lowest validation loss."""

    def __init__(self, earlier_rows: Iterable[Row]) -> None:
        self._best: Row | None = None
        for row in earlier_rows:
            self.see(row)

    def would_move_to(self, row: Row) -> bool:
        return "validation_loss" in row and (
            self._best is None or row["validation_loss"] < self._best["validation_loss"]
        )

    def see(self, row: Row) -> None:
        if self.would_move_to(row):
            self._best = row

    def result(self) -> Row:
        return {f"early_stop_{key}": self._best[key] for key in _KEYS} if self._best else {}
