"""Turning text into numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsetrain.errors import UsageError, described, import_extra


class Bytes:
    """Each byte of UTF-8 is a token, so that any text has the same vocabulary."""

    size, padding = 256, 0

    def stream(self, text: str) -> Tensor:
        return torch.tensor(list(text.encode()), dtype=torch.long)

    def sentences(self, texts: Sequence[str], length: int) -> list[list[int]]:
        return [list(text.encode())[:length] for text in texts]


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
        self.padding: int = next(each for each in known if each is not None)

    def stream(self, text: str) -> Tensor:
        return torch.tensor(self._tokenizer(text, verbose=False)["input_ids"], dtype=torch.long)

    def sentences(self, texts: Sequence[str], length: int) -> list[list[int]]:
        return list(self._tokenizer(list(texts), truncation=True, max_length=length)["input_ids"])


def load_tokenizer(name: str | None) -> Bytes | Pretrained:
    return Bytes() if name in (None, "bytes") else Pretrained(str(name))
