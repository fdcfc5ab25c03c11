"""What the runs of one process have in common: its signals, its data and its faults."""

import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from sparsetrain.base import streams
from sparsetrain.base.out_of_memory import is_out_of_memory
from sparsetrain.cli.messages import noting_warnings
from sparsetrain.data.dataset import Dataset, DeviceSplit, Split
from sparsetrain.data.images.streaming import FileSplit
from sparsetrain.data.texts.sentences import SentenceSplit
from sparsetrain.errors import warn
from sparsetrain.records.identity import is_ours
from sparsetrain.training.interruptions import Interruptions

#: Errors that reach whichever run has the turn, as a lack of memory does: a GPU reports an earlier
#: kernel's fault, or a signal says that some loader's worker has died.
_OF_THE_PROCESS = re.compile(
    r"CUDA (driver )?error|HIP error|CUBLAS_STATUS|CUDNN_STATUS|DataLoader worker \(pid"
)


@dataclass(frozen=True, eq=False)
class LoadedData:
    on_host: Dataset
    _on_device: Dataset
    _device: torch.device
    warnings: list[str]
    """Those that loading it gave."""

    def on_device(self) -> Dataset:
        """New splits over the same tensors, so that what one run caches in them stays its own."""
        return self._on_device.to(self._device) if _is_read_only(self.on_host) else self._on_device


class Process:
    def __init__(self) -> None:
        self.interruptions = Interruptions()
        self._in_use: weakref.WeakValueDictionary[str, LoadedData] = weakref.WeakValueDictionary()
        self._latest: LoadedData | None = None
        """It is kept for the next run, even while none uses it."""

    def data(self, key: str, load: Callable[[], Dataset], device: torch.device) -> LoadedData:
        """The data that `load` gives. It is shared by `key`, for as long as a run holds it."""
        if (loaded := self._in_use.get(key)) is not None:
            for message in loaded.warnings:
                warn(message)
            return loaded
        self._latest = None
        heard: list[str] = []
        with noting_warnings(heard.append):
            data = load()
        loaded = LoadedData(data, data.to(device), device, heard)
        if _is_read_only(data):
            streams.wait_for_current(device)  # Other runs read it on their own streams.
            self._in_use[key] = self._latest = loaded
        return loaded


def is_own_fault(error: BaseException, side_by_side: int, device: torch.device) -> bool:
    """Whether an error is surely the fault of the run that raised it, and not of one beside it."""
    if side_by_side == 1:
        return True
    return not (any(map(_is_of_the_process, _with_causes(error))) or has_failed(device))


def has_failed(device: torch.device) -> bool:
    """After some faults, such as an index out of range, CUDA refuses all work of the process."""
    try:
        streams.wait_for_current(device)
    except RuntimeError:
        return True
    return False


def _is_of_the_process(error: BaseException) -> bool:
    if is_out_of_memory(error):
        return True
    return isinstance(error, RuntimeError) and _OF_THE_PROCESS.search(str(error)) is not None


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it replaced, since a check may reword one as a `UsageError`."""
    found: BaseException | None = error
    while found is not None:
        yield found
        found = found.__context__


def _is_read_only(data: Dataset) -> bool:
    """Whether reading it leaves no trace. A user's dataset or transform may keep a state."""
    return all(map(_is_all_ours, data.splits().values()))


def _is_all_ours(split: Split) -> bool:
    is_known = isinstance(split, DeviceSplit | FileSplit | SentenceSplit)
    return is_known and is_ours(type(split).__module__) and not getattr(split, "transform", None)
