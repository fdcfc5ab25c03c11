"""The rows of a JSON Lines file or a JSON list, read one at a time."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from sparsetrain.errors import UsageError

_NO_SPACE = re.compile(r"\S")
#: A value or an error this near to the end of what has been read may be a token that was cut short.
_LONGEST_TOKEN = 16


class JsonRow(NamedTuple):
    where: str
    """Such as `line 7` or `item 3`."""
    value: Any
    characters: int


def json_rows(pieces: Iterable[str], place: str, wanted: Collection[str]) -> Iterator[JsonRow]:
    """Yield the values that follow each other in a file, or the items if it is one list."""
    reader = _Reader(iter(pieces), place, wanted)
    if not reader.peek():
        raise UsageError(f"{place} is empty.")
    if reader.peek() != "[":
        while reader.peek():
            yield JsonRow(f"line {reader.line:,}", *reader.value(may_be_a_line=True))
        return
    first_line, count = reader.line, 0
    reader.skip()
    while reader.peek() != "]":
        if count:
            if reader.peek() != ",":
                raise reader.invalid(reader.line, "Expecting ',' delimiter")
            reader.skip()
        count += 1
        yield JsonRow(f"item {count:,}", *reader.value(may_be_a_line=False))
    reader.skip()
    if reader.peek():
        raise no_object(f"{place}, line {first_line:,}")
    if not count:
        raise UsageError(f"{place} has no rows.")


def no_object(where: str) -> UsageError:
    return UsageError(f'{where} is no object such as {{"text": "…"}}.')


class _Reader:
    def __init__(self, pieces: Iterator[str], place: str, wanted: Collection[str]) -> None:
        self._pieces, self._place, self._wanted = pieces, place, wanted
        self._text, self._at, self.line = "", 0, 1
        # Numbers stay as they are written, since a float would merge long ids and rewrite 1.50.
        self._decoder = json.JSONDecoder(
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            object_pairs_hook=self._without_repeats,
        )

    def peek(self) -> str:
        """Go to the next character that is no space, and return it. At the end there is none."""
        while (found := _NO_SPACE.search(self._text, self._at)) is None:
            self._go_to(len(self._text))
            if not self._read_more():
                return ""
        self._go_to(found.start())
        return found[0]

    def skip(self) -> None:
        self._at += 1

    def value(self, may_be_a_line: bool) -> tuple[Any, int]:
        """Read the next value. Returns it, and how many characters it took."""
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated string") or self._is_near_end(error.pos)
                if is_cut and self._read_more():
                    continue
                # The decoder notices that a line was cut short only in the next one.
                start = self._text[self._at : self._at + 2]
                is_a_line = may_be_a_line and start[:1] == "{" and start != "{\n"
                later = 0 if is_a_line else self._text.count("\n", self._at, error.pos)
                raise self.invalid(self.line + later, error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise UsageError(
                    f"{self._place}, line {self.line:,} is nested too deeply."
                ) from None
            if not (self._is_near_end(end) and self._read_more()):
                length = end - self._at
                self._go_to(end)
                return value, length

    def invalid(self, line: int, fault: str) -> UsageError:
        return UsageError(f"{self._place}, line {line:,} is not valid JSON: {fault}.")

    def _is_near_end(self, position: int) -> bool:
        return position > len(self._text) - _LONGEST_TOKEN

    def _go_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long value is not parsed again and again."""
        unread, more, length = self._text[self._at :], [], 0
        for piece in self._pieces:
            more.append(piece)
            if (length := length + len(piece)) > len(unread):
                break
        if length:
            self._text, self._at = "".join([unread, *more]), 0
        return length > 0

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            if twice := [name for name in self._wanted if keys.count(name) > 1]:
                raise UsageError(
                    f"{self._place}, line {self.line:,} has the key {twice[0]!r} twice."
                )
        return record
