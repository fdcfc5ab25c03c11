"""Windows of tokens, which stay in their file until a batch needs them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.data.dataset import Batch, DeviceSplit
from sparsetrain.data.digests import Array
from sparsetrain.data.loading import moved
from sparsetrain.data.texts.token_files import release_pages
from sparsetrain.data.value_ranges import ValueRanges

_CPU = torch.device("cpu")
#: A split of up to this many tokens is copied to an accelerator, where it takes 64 MB.
_MOST_HELD = 2**24
_TOKENS_PER_READ = 2**18


@dataclass(frozen=True, eq=False)
class WindowSplit(DeviceSplit):
    """A batch is one int64 tensor of tokens, as (windows, length)."""

    tokens: Array
    """A row for each window of the whole text, in any integer type."""
    digests: Tensor
    start: tuple[int, ...] = ()
    """The tokens that are put before each row, such as a BOS."""
    rows: Tensor | None = None
    """Those of the rows that this split has. None stands for all."""
    device: torch.device = _CPU
    held: Tensor | None = None
    """The windows on an accelerator, if they are few enough."""
    known: dict[str, str] = field(default_factory=dict)
    """Keeps the fingerprint, which reads every token, for this split and its copies on devices."""
    input_kind = "tokens"

    def __len__(self) -> int:
        return len(self.digests)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (len(self.start) + self.tokens.shape[1],)

    @property
    def windows(self) -> Tensor:
        """All the windows at once, in memory."""
        return self._read(torch.arange(len(self)))

    def example(self) -> Tensor:
        return self._read(torch.tensor([0]))

    def fingerprint(self) -> str:
        if "fingerprint" not in self.known:
            self.known["fingerprint"] = files.checksum(self._in_pieces())
        return self.known["fingerprint"]

    def example_digests(self) -> Tensor:
        return self.digests

    def value_ranges(self) -> ValueRanges:
        """No window has a target or a NaN, so none need be read."""
        of_one = vars(ValueRanges.of(None, None, 1)).values()
        return ValueRanges(*(column.expand(len(self)) for column in of_one))

    def subset(self, indices: Tensor) -> "WindowSplit":
        indices = indices.cpu()
        rows = (torch.arange(len(self)) if self.rows is None else self.rows)[indices]
        part = WindowSplit(self.tokens, self.digests[indices], self.start, rows)
        return part.to(self.device)

    def to(self, device: torch.device) -> "WindowSplit":
        if self.held is not None and device.type != "cpu":
            return replace(self, device=device, held=self.held.to(device))
        is_held = device.type != "cpu" and len(self) * self.input_shape[0] <= _MOST_HELD
        return replace(self, device=device, held=self.windows.int().to(device) if is_held else None)

    @property
    def _comes_from_host(self) -> bool:
        """Whether each batch is sent to an accelerator. A plan is then the batch itself."""
        return self.held is None and self.device.type != "cpu"

    def _plans(self, indices: Sequence[Tensor], seed: int | None) -> Iterator[Tensor]:
        if self._comes_from_host:
            return (moved(self._read(batch.cpu()), self.device) for batch in indices)
        return super()._plans(indices, seed)

    def _table(self, indices: Tensor, seed: int | None) -> Tensor:
        return indices[:, None].to(self.device)

    def _gathered(self, plan: Tensor) -> Batch:
        if self.held is not None:
            return self.held.index_select(0, plan[:, 0]).long()
        return plan if self._comes_from_host else self._read(plan[:, 0])

    def _read(self, indices: Tensor) -> Tensor:
        rows = indices if self.rows is None else self.rows[indices]
        windows = np.empty((len(rows), *self.input_shape), np.int64)
        windows[:, : len(self.start)] = self.start
        windows[:, len(self.start) :] = self.tokens[rows.numpy()]
        release_pages(self.tokens)
        return torch.from_numpy(windows)

    def _in_pieces(self) -> Iterator[Tensor]:
        count = max(_TOKENS_PER_READ // self.input_shape[0], 1)
        for first in range(0, len(self), count):
            yield self._read(torch.arange(first, min(first + count, len(self))))
