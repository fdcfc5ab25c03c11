"""Queues of work on a GPU. The work of different streams can run at the same time."""

from contextlib import AbstractContextManager, nullcontext

import torch


class Stream:
    """A CUDA stream that begins behind the current one's work. Other devices have only one queue.

    A tensor that is made on one stream may be read on another only after the first one's `wait`.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def current(self) -> AbstractContextManager[object]:
        """A block whose operations are queued on this stream."""
        return nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def wait(self) -> None:
        """Return once all its work is done. It raises if the device has failed."""
        if self._stream is not None:
            self._stream.synchronize()


def wait_for_current(device: torch.device) -> None:
    """Do what `Stream.wait` does, for the stream on which operations are now queued."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
