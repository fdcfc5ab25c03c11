"""Tokenising a text in pieces, with the tokens that tokenising it whole would give.

A tokenizer needs over a hundred bytes of memory for each character, so a corpus must be cut up. A
piece by itself would get other tokens at its ends: the tokenizer may put a space before it, or the
cut may divide a token. So each piece is tokenised behind the end of the one before it, whose tokens
are then dropped. Each seam is checked, and two pieces that disagree are tokenised as one.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from sparsetrain.errors import UsageError

Encode = Callable[[Sequence[str]], list[list[int]]]
"""Gives the tokens of each text, without those that a tokenizer adds around a text."""

#: Pieces start at multiples of this many characters. It has many divisors, so that a long run of
#: digits or of one letter is grouped in a piece as it is in the whole text.
_PIECE = 60_480
#: How many characters are looked at on each side of a cut.
_CONTEXT = 1_000
_CUTS_TRIED = 24
_PIECES_AT_ONCE = 8  # The tokenizer gives each a thread.
_END_OF_WORD = re.compile(r"(?<=\S)\s")


class _Piece(NamedTuple):
    context: str
    """The end of the piece before it."""
    context_tokens: list[int]
    text: str


def tokens_in_pieces(
    texts: Iterable[str], encode: Encode, may_cut_words: bool
) -> Iterator[list[int]]:
    """Yield the tokens of the text that `texts` add up to.

    Args:
        texts: The text, divided anywhere.
        encode: The tokenizer.
        may_cut_words: False for a tokenizer that chooses all the tokens of a word together, so that
            the end of a long word can change its start.
    """
    encoded = _encoded(_pieces(texts, encode, may_cut_words), encode)
    held, held_tokens = next(encoded)
    for piece, tokens in encoded:
        # The context's own start is a false one, so only its second half can be compared.
        shared = piece.context_tokens[len(piece.context_tokens) // 2 :]
        if held_tokens[-len(shared) :] == shared and _starts_with(tokens, piece.context_tokens):
            yield held_tokens[len(held.context_tokens) :]
            held, held_tokens = piece, tokens
            continue
        held = held._replace(text=held.text + piece.text)
        (held_tokens,) = encode([held.context + held.text])
        if not _starts_with(held_tokens, held.context_tokens):
            raise UsageError(
                f"This tokenizer's tokens for {held.context[-40:]!r} depend on text far behind it, "
                "so it cannot read a text in pieces. Name another in data.tokenizer."
            )
    yield held_tokens[len(held.context_tokens) :]


def _encoded(pieces: Iterator[_Piece], encode: Encode) -> Iterator[tuple[_Piece, list[int]]]:
    while some := list(islice(pieces, _PIECES_AT_ONCE)):
        yield from zip(some, encode([piece.context + piece.text for piece in some]), strict=True)


def _pieces(texts: Iterable[str], encode: Encode, may_cut_words: bool) -> Iterator[_Piece]:
    buffer, start = "", _PIECE  # The buffer begins with the context, and the next one at `start`.
    context_length, context_tokens = 0, list[int]()
    for text in texts:
        buffer += text
        while len(buffer) >= start + 3 * _CONTEXT:
            if (found := _cut(buffer[start : start + 3 * _CONTEXT], encode, may_cut_words)) is None:
                start += _PIECE
                continue
            own = buffer[context_length : start + found[0]]
            yield _Piece(buffer[:context_length], context_tokens, own)
            buffer, start, (context_length, context_tokens) = buffer[start:], _PIECE, found
    yield _Piece(buffer[:context_length], context_tokens, buffer[context_length:])


def _cut(text: str, encode: Encode, may_cut_words: bool) -> tuple[int, list[int]] | None:
    """Find a place in the middle third whose earlier tokens the later text does not change."""
    ends = (match.start() for match in _END_OF_WORD.finditer(text, _CONTEXT, 2 * _CONTEXT))
    places = list(islice(ends, _CUTS_TRIED))
    if may_cut_words:
        places += range(_CONTEXT, _CONTEXT + _CUTS_TRIED)
    (whole,) = encode([text])
    for place in places:
        (before,) = encode([text[:place]])
        if 1 < len(before) < len(whole) and _starts_with(whole, before):
            return place, before
    return None


def _starts_with(tokens: list[int], start: list[int]) -> bool:
    return tokens[: len(start)] == start
