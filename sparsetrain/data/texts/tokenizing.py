"""Turning text into numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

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

    def stream(self, text: str) -> Tensor:
        return torch.from_numpy(np.frombuffer(text.encode(), np.uint8).astype(np.int64))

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

    def __init__(self, name: str) -> None:
        transformers = import_extra("transformers", "text", "A model's tokenizer")
        try:
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                str(Path(name).expanduser()) if name.startswith("~") else name,
                trust_remote_code=False,
            )
        except Exception as error:  # The hub's errors derive from those of its HTTP client.
            raise UsageError(f"{name} gave no tokenizer. {described(error)}") from None
        self.size = len(self._tokenizer)
        # From a folder without a tokenizer's files, transformers makes one that knows no word.
        if self.size <= len(self._tokenizer.all_special_ids):
            raise UsageError(f"{name} has no tokenizer. Name one in data.tokenizer, or use bytes.")
        known = (self._tokenizer.pad_token_id, self._tokenizer.eos_token_id, 0)
        self.padding: int = next(token for token in known if token is not None)
        self.marks_pairs: bool = (
            self._tokenizer.num_special_tokens_to_add(pair=True) > 0
            or "token_type_ids" in self._tokenizer.model_input_names
        )

    def stream(self, text: str) -> Tensor:
        return torch.tensor(self._tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token]))

    def sentences(self, columns: Columns, length: int) -> Encoded:
        is_pair = len(columns) == 2
        _check_room(length, self._tokenizer.num_special_tokens_to_add(pair=is_pair), len(columns))
        encoded = self._tokenizer(*map(list, columns), truncation=True, max_length=length)
        return Encoded(encoded["input_ids"], encoded.get("token_type_ids") if is_pair else None)


def load_tokenizer(name: str | None) -> Bytes | Pretrained:
    return Bytes() if name in (None, "bytes") else Pretrained(str(name))


def _check_room(length: int, added: int, texts: int) -> None:
    if length < added + texts:
        raise UsageError(
            f"data.length={length} leaves no room for the text beside the {added} tokens that the "
            f"tokenizer adds. Set it to {added + texts} or more."
        )
