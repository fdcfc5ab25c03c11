"""Turning text into numbers."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsetrain.data.digests import Array
from sparsetrain.data.texts.seams import tokens_in_pieces
from sparsetrain.errors import UsageError, described, import_extra

Columns = Sequence[Sequence[str]]
"""One column of texts, or the two columns of sentence pairs."""
#: It stands between the texts of a pair, since no UTF-8 text has this byte.
_SEPARATOR_BYTE = b"\xff"


class Encoded(NamedTuple):
    tokens: list[list[int]]
    types: list[list[int]] | None = None
    """For pairs, which text each token belongs to, if the tokenizer tells its model that."""


class Bytes:
    """Each byte of UTF-8 is a token, so that any text has the same vocabulary."""

    size, padding, marks_pairs = 256, 0, True
    digest, characters_per_token = "bytes", 1
    bos, needs_bos = None, False
    start: tuple[int, ...] = ()

    def stream(self, pieces: Iterable[str]) -> Iterator[Array]:
        return (np.frombuffer(piece.encode(), np.uint8) for piece in pieces)

    def spell(self, token: int) -> str:
        """A character of several bytes is spelt as one letter, at its first byte."""
        return chr(token) if token < 0x80 else "x" * (token >= 0xC0)

    def sentences(self, columns: Columns, length: int) -> Encoded:
        if len(columns) == 1:
            return Encoded([list(text.encode()[:length]) for text in columns[0]])
        _check_room(length, added=1, texts=2)
        room, joined = length - 1, []
        for first, second in zip(*(map(str.encode, column) for column in columns), strict=True):
            first = first[: max(room - len(second), room // 2)]  # The longer one is cut first.
            joined.append(list(first + _SEPARATOR_BYTE + second[: room - len(first)]))
        return Encoded(joined)


class Pretrained:
    """A tokenizer of transformers, by its name on the hub or from a folder."""

    characters_per_token = 6
    """More than most texts have, as a first guess at how much must be read."""

    def __init__(self, name: str) -> None:
        transformers = import_extra("transformers", "text", "A model's tokenizer")
        try:
            self.of_transformers: Any = transformers.AutoTokenizer.from_pretrained(
                str(Path(name).expanduser()) if name.startswith("~") else name,
                trust_remote_code=False,
            )
        except Exception as error:  # The hub's errors derive from those of its HTTP client.
            raise UsageError(f"{name} gave no tokenizer. {described(error)}") from None
        self.size = len(self.of_transformers)
        # From a folder without a tokenizer's files, transformers makes one that knows no word.
        if self.size <= len(self.of_transformers.all_special_ids):
            raise UsageError(f"{name} has no tokenizer. Name one in data.tokenizer, or use bytes.")
        known = (self.of_transformers.pad_token_id, self.of_transformers.eos_token_id, 0)
        self.padding: int = next(token for token in known if token is not None)
        self.marks_pairs: bool = (
            self.of_transformers.num_special_tokens_to_add(pair=True) > 0
            or "token_type_ids" in self.of_transformers.model_input_names
        )

    @property
    def bos(self) -> int | None:
        token: int | None = self.of_transformers.bos_token_id
        return token

    @cached_property
    def needs_bos(self) -> bool:
        """Whether its model fails on a text without a BOS. Most models only do a little worse."""
        names = type(self.of_transformers).__name__
        with suppress(OSError, ValueError):  # A tokenizer's folder need not describe a model.
            configs = import_extra("transformers", "text", "A model's tokenizer").PretrainedConfig
            names += str(
                configs.get_config_dict(self.of_transformers.name_or_path)[0].get("model_type")
            )
        return self.bos is not None and "gemma" in names.lower()

    @property
    def start(self) -> tuple[int, ...]:
        """The tokens that the tokenizer puts before a text."""
        return self._around_a_text[0]

    @cached_property
    def _around_a_text(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        known_word = self.spell(next(n for n in range(self.size) if n not in self._special))
        probe = self.of_transformers(
            f"a {known_word}", return_special_tokens_mask=True, verbose=False
        )
        ids, is_added = probe["input_ids"], probe["special_tokens_mask"]
        before, after = (len(list(takewhile(bool, flags))) for flags in (is_added, is_added[::-1]))
        return tuple(ids[:before]), tuple(ids[max(len(ids) - after, before) :])

    @cached_property
    def _special(self) -> set[int]:
        return set(self.of_transformers.all_special_ids)

    @cached_property
    def digest(self) -> str:
        """Follows from all that decides a text's tokens, and not from where the files are."""
        tokenizer = self.of_transformers
        facts = [type(tokenizer).__name__, self._around_a_text, tokenizer.split_special_tokens]
        facts += [version(package) for package in ("transformers", "tokenizers")]
        if tokenizer.is_fast:
            facts.append(tokenizer.backend_tokenizer.to_str())
        else:
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save_pretrained(folder)
                saved = sorted(path for path in Path(folder).iterdir() if path.is_file())
                facts += [path.read_bytes() for path in saved]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def stream(self, pieces: Iterable[str]) -> Iterator[Sequence[int]]:
        """Yield the tokens that the tokenizer would give for all the pieces as one text."""
        model = (
            self.of_transformers.backend_tokenizer.model if self.of_transformers.is_fast else None
        )
        yield self.start
        yield from tokens_in_pieces(pieces, self._bare, may_cut_words=type(model).__name__ == "BPE")
        yield self._around_a_text[1]

    def _bare(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self.of_transformers(
            list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        return list(encoded["input_ids"])

    def spell(self, token: int) -> str:
        return str(self.of_transformers.decode([token]))

    def sentences(self, columns: Columns, length: int) -> Encoded:
        is_pair = len(columns) == 2
        _check_room(
            length, self.of_transformers.num_special_tokens_to_add(pair=is_pair), len(columns)
        )
        encoded = self.of_transformers(*map(list, columns), truncation=True, max_length=length)
        return Encoded(encoded["input_ids"], encoded.get("token_type_ids") if is_pair else None)


Tokenizer = Bytes | Pretrained


def load_tokenizer(name: str | None) -> Tokenizer:
    return Bytes() if name in (None, "bytes") else Pretrained(str(name))


def _check_room(length: int, added: int, texts: int) -> None:
    if length < added + texts:
        raise UsageError(
            f"data.length={length} leaves no room for the text beside the {added} tokens that the "
            f"tokenizer adds. Set it to {added + texts} or more."
        )
