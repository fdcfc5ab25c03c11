"""Digests of files' bytes, which are remembered so that a large dataset is read for them once."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from sparsetrain.data.digests import digests
from sparsetrain.data.images.caching import (
    cache_file,
    image_cache,
    one_at_a_time,
    recalled,
    remember,
    stamp,
)
from sparsetrain.errors import UsageError

_READERS, _FILES_PER_TASK = 16, 256
_WORTH_A_MESSAGE = 10_000
logger = logging.getLogger(__name__)


def file_digests(paths: Sequence[str], folder: Path, cache: Path | None = None) -> Tensor:
    """Digest each of these files in `folder`. One is read unless its size and times are known."""
    memo = cache_file(image_cache(cache), "files", str(folder.resolve()))
    prefix = str(folder)
    names = digests(path.removeprefix(prefix).lstrip("/") for path in paths)
    try:
        stamps = digests(map(stamp, paths)) ^ names
        with one_at_a_time(memo, f"reading the files in {folder}"):
            # Each row has the digests of a file's name, stamp and bytes.
            stored = recalled(memo)
            known = stored[0]["files"] if stored else torch.empty(0, 3, dtype=torch.long)
            if not (is_known := torch.isin(stamps, known[:, 1])).all():
                new = (~is_known).nonzero().flatten()
                if len(new) >= _WORTH_A_MESSAGE:
                    logger.info("Reading %s files in %s, once.", f"{len(new):,}", folder)
                read = torch.tensor(_read([paths[index] for index in new.tolist()]))
                unchanged = known[~torch.isin(known[:, 0], names[new])]
                known = torch.cat([unchanged, torch.stack([names[new], stamps[new], read], 1)])
                remember(memo, {"files": known}, {"format": 1})
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    in_order, rows = known[:, 1].sort()
    return known[rows[torch.searchsorted(in_order, stamps)], 2]


def _read(paths: list[str]) -> list[int]:
    def read_from(start: int) -> list[int]:
        some = paths[start : start + _FILES_PER_TASK]
        return digests(Path(path).read_bytes() for path in some).tolist()

    with ThreadPoolExecutor(_READERS) as pool:
        parts = pool.map(read_from, range(0, len(paths), _FILES_PER_TASK))
        return [value for part in parts for value in part]
