"""Doing slow work on a dataset's files once, for all the ranks and jobs that share a cache."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
from torch import Tensor

from sparsetrain.base import files
from sparsetrain.base.locks import locked
from sparsetrain.data.digests import digest

logger = logging.getLogger(__name__)


def image_cache(chosen: str | Path | None = None) -> Path:
    return files.cache_folder() / "images" if chosen is None else Path(chosen).expanduser()


def cache_file(cache: Path, kind: str, subject: object) -> Path:
    return cache / f"{kind}-{digest(subject) % 2**64:016x}.safetensors"


def stamp(path: str | Path) -> str:
    """What changes whenever a file does, or the list of a folder's entries."""
    stat = os.stat(path)  # noqa: PTH116 (A million Paths take seconds to make.)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


@contextmanager
def one_at_a_time(cached: Path, work: str) -> Iterator[None]:
    """Wait for any other process that is making `cached`, so that its result can be used."""
    lock = cached.with_suffix(".lock")
    with ExitStack() as stack:
        with suppress(OSError):  # A cache that cannot be written has nothing to wait for.
            lock.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locked(lock, timeout=2))
            except filelock.Timeout:
                logger.info("Waiting for another process, which is %s.", work)
                stack.enter_context(locked(lock))
        yield


def recalled(cached: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """What `remember` wrote, or None if that is missing or damaged, and must be made again."""
    with suppress(OSError, files.DamagedFileError):
        return files.load_tensors(cached)
    return None


def remember(cached: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    with suppress(OSError):  # It only saves time.
        files.remove_leftovers(cached.parent, cached.name.__eq__)
        files.save_tensors(cached, tensors, header)
