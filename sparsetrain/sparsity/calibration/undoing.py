"""Putting weights back if pruning fails half way."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

import torch
from torch import Tensor


class Undo:
    """Overwrites weights so that an error can restore them.

    The old values wait in a temporary file, so that memory does not grow with the model.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        #: Each weight that was overwritten, with the place of its old values in the file.
        self._changed: list[tuple[Tensor, int]] = []
        self._after_error: list[Callable[[], None]] = []

    @contextmanager
    def on_error(self) -> Iterator[None]:
        with ExitStack() as stack:
            self._file, self._changed = stack.enter_context(tempfile.TemporaryFile()), []
            try:
                yield
            except BaseException:  # An interrupt counts too.
                self._restore(self._file)
                raise
            finally:
                self._file, self._changed, self._after_error = None, [], []

    @contextmanager
    def in_any_case(self) -> Iterator[None]:
        """Restore the weights after the block, also if it succeeds."""
        with self.on_error():
            yield
            assert self._file is not None
            self._restore(self._file)

    def overwrite(self, weight: Tensor, values: Tensor) -> None:
        assert self._file is not None
        place = self._file.tell()
        self._file.write(_bytes_of(weight.detach().cpu().contiguous()))
        self._changed.append((weight, place))
        weight.detach().copy_(values)
        torch.clear_autocast_cache()  # Later blocks are fitted to what the new values give.

    def after_error(self, undo: Callable[[], None]) -> None:
        self._after_error.append(undo)

    def _restore(self, file: IO[bytes]) -> None:
        for undo in reversed(self._after_error):
            undo()
        for weight, place in reversed(self._changed):  # One may have been written twice.
            file.seek(place)
            old = torch.empty(weight.shape, dtype=weight.dtype)
            _bytes_of(old)[:] = file.read(old.nbytes)
            weight.detach().copy_(old)
        torch.clear_autocast_cache()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
