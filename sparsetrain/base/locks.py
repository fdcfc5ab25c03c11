"""File locks, which the operating system releases when their process dies."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from sparsetrain.errors import warn

#: What a file system without locks answers. 524 is the Linux kernel's own ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[bool]:
    """Yields whether the lock is held, which it is not on a file system without locks.

    Raises `filelock.Timeout` if another process keeps the lock for longer than `timeout`.
    """
    # filelock's stand-in for a lock is a marker file, which would outlive a killed process.
    lock = FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout=timeout)
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        mount = next(folder for folder in path.resolve().parents if folder.is_mount())
        warn(
            f"The file system at {mount} has no locks, so nothing stops a second process "
            "from writing there at the same time. Start each run only once."
        )
    try:
        yield lock.is_locked
    finally:
        lock.release()
