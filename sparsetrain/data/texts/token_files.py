"""A text's tokens in a compact file, which is cached and mapped into memory."""

import hashlib
import logging
import mmap
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from sparsetrain.base import files
from sparsetrain.data.digests import Array
from sparsetrain.data.images.caching import one_at_a_time
from sparsetrain.data.texts.tokenizing import Tokenizer
from sparsetrain.errors import UsageError

logger = logging.getLogger(__name__)

#: Part of each file's key. Raise it if the same text and tokenizer would give another file.
_FORMAT = 1
#: The file is its tokens, and then their CRC-32 in this many bytes.
_CHECKSUM_BYTES = 4
_BYTES_PER_READ = 2**22
#: A text that is cut short gets other tokens at its end, and a window's digest looks beyond it.
_SPARE_TOKENS = 1_024
_CHARACTERS_WORTH_A_NOTE = 20_000_000


@dataclass(frozen=True)
class Text:
    place: str
    """What a message calls it."""
    pieces: Callable[[], Iterable[str]]
    """Reads it from its start, a piece at a time."""


class Tokens(NamedTuple):
    ids: Array
    key: str | None
    """A digest of the text and the tokenizer, under which facts about the tokens may be cached."""


def text_cache() -> Path:
    return files.cache_folder() / "texts"


def tokens_of(text: Text, tokenizer: Tokenizer, needed: int | None = None) -> Tokens:
    """Tokenise a text, unless the cache has it.

    With `needed`, only the start of a long text is read. That many tokens are then those of the
    whole text, and some more follow that may not be.
    """
    if needed is None:
        return _cached(_Reading(text, None), tokenizer, None)
    most = needed + _SPARE_TOKENS
    characters = most * tokenizer.characters_per_token
    while True:
        reading = _Reading(text, characters)
        tokens = _cached(reading, tokenizer, most + _SPARE_TOKENS)
        if len(tokens.ids) >= most or reading.characters < characters:
            return tokens
        characters *= 4


def release_pages(array: Array) -> None:
    """Take what was read of a mapped file out of the process. The system still caches it."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        owner.madvise(mmap.MADV_DONTNEED)


class _Reading:
    """Goes through a text, or its first characters, and keeps a digest of the latest pass."""

    def __init__(self, text: Text, most: int | None) -> None:
        self.text, self._most = text, most
        self.characters, self._digest = 0, hashlib.sha256()

    def pieces(self) -> Iterator[str]:
        self.characters, self._digest = 0, hashlib.sha256()
        for whole in self.text.pieces():
            piece = whole if self._most is None else whole[: self._most - self.characters]
            self.characters += len(piece)
            self._digest.update(piece.encode())
            yield piece
            if self.characters == self._most:
                return

    def digest_after(self, rest: Iterator[str]) -> str:
        for _ in rest:
            pass
        return self._digest.hexdigest()


def _cached(reading: _Reading, tokenizer: Tokenizer, most: int | None) -> Tokens:
    contents = reading.digest_after(reading.pieces())
    key = hashlib.sha256(f"{_FORMAT} {contents} {tokenizer.digest} {most}".encode()).hexdigest()
    path = text_cache() / f"tokens-{key[:32]}.bin"
    dtype = np.dtype(np.min_scalar_type(tokenizer.size - 1)).newbyteorder("<")

    def write(file: IO[bytes]) -> None:
        if reading.characters >= _CHARACTERS_WORTH_A_NOTE:
            logger.info("Tokenising %s, which is kept in %s.", reading.text.place, path.parent)
        pieces, count, checksum = reading.pieces(), 0, 0
        for some in tokenizer.stream(pieces):
            content = np.asarray(some, dtype)[: None if most is None else most - count].tobytes()
            file.write(content)
            count, checksum = count + len(content) // dtype.itemsize, zlib.crc32(content, checksum)
            if count == most:
                break
        if reading.digest_after(pieces) != contents:
            raise UsageError(f"{reading.text.place} changed while it was read. Run again.")
        file.write(checksum.to_bytes(_CHECKSUM_BYTES, "little"))

    if (ids := _opened(path, dtype)) is None:
        with one_at_a_time(path, f"tokenising {reading.text.place}"), suppress(OSError):
            if (ids := _opened(path, dtype)) is None:
                files.remove_leftovers(path.parent, path.name.__eq__)
                with files.atomic(path) as file:
                    write(file)
                ids = _opened(path, dtype)
    if ids is None:  # The cache cannot be written.
        with tempfile.TemporaryFile() as temporary:
            write(temporary)
            ids = _mapped(temporary, dtype)
    assert ids is not None
    return Tokens(ids, key)


def _opened(path: Path, dtype: "np.dtype[np.generic]") -> Array | None:
    with suppress(OSError), path.open("rb") as file:
        return _mapped(file, dtype)
    return None


def _mapped(file: IO[bytes], dtype: "np.dtype[np.generic]") -> Array | None:
    """The tokens in a file, or None if it is damaged and must be made again."""
    size, checksum = file.seek(0, 2) - _CHECKSUM_BYTES, 0
    file.seek(0)
    for start in range(0, size, _BYTES_PER_READ):
        checksum = zlib.crc32(file.read(min(_BYTES_PER_READ, size - start)), checksum)
    if file.read() != checksum.to_bytes(_CHECKSUM_BYTES, "little"):
        return None
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray(size // dtype.itemsize, dtype, content)
