"""metrics.jsonl: every logged row, exactly once."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from sparsetrain.base import files
from sparsetrain.records import schemas
from sparsetrain.records.schemas import LoggedRow

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    """Read the logged rows. A last line that a run is still writing is left out."""
    if not path.exists():
        return
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            row = _parsed(line)
            if line.strip() and (row is not None or line.endswith("\n")):
                schemas.check(LoggedRow, row, f"Line {number} of {path}", "Delete it to go on.")
                yield row


def _parsed(line: str | bytes) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(line)
    return None


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_steps: dict[str, int] = {}
        self.count = 0
        if path.exists() and not (content := path.read_bytes()).endswith(b"\n"):
            last_line = content.rfind(b"\n") + 1
            if _parsed(content[last_line:]) is None:  # A row that a crash cut short.
                os.truncate(path, last_line)
            else:  # An editor has dropped the newline.
                files.write_bytes(path, content + b"\n")
        self._scan()

    def rows(self) -> Iterator[Row]:
        return read_rows(self._path)

    def append(self, row: Row) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(row))
        self._note(row)

    def amend_final_row(self, stage: str, outdated: Collection[str], values: Row) -> None:
        """Give a finished stage's last row these values, in place of the `outdated` keys."""
        rows = [
            {key: value for key, value in row.items() if key not in outdated} | values
            if row["stage"] == stage and row["final"]
            else row
            for row in self.rows()
        ]
        files.write_text(self._path, "".join(map(_line, rows)))

    def flush(self) -> None:
        """Put the rows on disk, before a checkpoint vouches for them."""
        with self._path.open("a") as file:
            os.fsync(file.fileno())

    def forget_after(self, stage: str, step: int) -> None:
        """Drop the rows that a stage which resumes from `step` will log again."""
        if self._last_steps.get(stage, step) > step:
            kept = [row for row in self.rows() if row["stage"] != stage or row["step"] <= step]
            files.write_text(self._path, "".join(map(_line, kept)))
            self._scan()

    def _scan(self) -> None:
        self._last_steps, self.count = {}, 0
        for row in self.rows():
            self._note(row)

    def _note(self, row: Row) -> None:
        self._last_steps[row["stage"]] = row["step"]
        self.count += 1


def _line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
