"""Compiling the kernels with Numba, and the threads on which they run."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

Kernel = Callable[..., Any]
prange: Any = numba.prange
#: For such an index, Numba emits no test of whether it counts from the end.
unsigned: Any = np.uint64

if sys.platform == "darwin":
    # There Numba's OpenMP would be a second copy beside PyTorch's, which is reported to crash.
    numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]

_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_FINGERPRINT = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def _compiler(**options: Any) -> Callable[[Kernel], Kernel]:
    options |= {"nogil": True, "error_model": "numpy"}

    def compile_on_first_call(function: Kernel) -> Kernel:
        # Numba notices an edit to a function's own file, but not to the files of those that it
        # calls. It names a cache file after the function, so the name covers all sources.
        function.__qualname__ += f"_{_FINGERPRINT}"
        compiled: Any
        try:
            compiled = numba.njit(cache=True, **options)(function)
            _process.cache = Path(compiled.stats.cache_path)
        except RuntimeError:  # Numba has found no folder that it may write to.
            compiled = numba.njit(**options)(function)
        kernel: Kernel = compiled
        return kernel

    return compile_on_first_call


# Only other kernels call these, so they need no entry from Python, which is slow to compile.
_INNER = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
#: Compiles a function that makes or returns an array, and so needs Numba's runtime.
allocating = _compiler(**_INNER, _nrt=True)
#: Compiles a function without counting references to its arrays. Threads would fight over those
#: counts at every call.
helper = _compiler(**_INNER, _nrt=False)
#: Compiles a helper into its callers, where passing its tuples of arrays would cost too much.
inlined = _compiler(**_INNER, _nrt=False, forceinline=True)
#: Compiles loops that LLVM vectorises by itself. It may reorder sums, but always in the same way.
loops = _compiler(**_INNER, _nrt=False, fastmath={"reassoc", "contract"})
#: Compiles a function that Python calls, and whose `prange` loops run on several threads.
threaded = _compiler(parallel=True, no_cfunc_wrapper=True)


class _Process:
    cache: Path | None = None
    threads = 0
    has_lost_threads = False

    def after_fork(self) -> None:
        self.has_lost_threads = self.threads > 0


_process = _Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.after_fork)


def can_run_kernels() -> bool:
    """False in a process that was forked after the kernels' threads had started.

    Threads do not survive a fork, and Numba ends a child process that asks for them.
    """
    return not _process.has_lost_threads


def thread_count() -> int:
    """Give Numba as many threads as PyTorch has, and return how many parts to split work into.

    Call it before a threaded kernel, even one that needs no count. Results depend on the number of
    parts, and not on which thread runs them.
    """
    if (count := torch.get_num_threads()) != _process.threads:
        if not _process.threads:
            _announce_compilation()
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(count)  # Starting Numba resets the OpenMP pool that we share.
        _process.threads = count
    return count


def _announce_compilation() -> None:
    log = logging.getLogger(__name__)
    if _process.cache is None:
        log.warning(
            "Compiling the sparse kernels. No cache folder can be written, so every process does "
            "this again. Set NUMBA_CACHE_DIR to keep them."
        )
    elif not any(_process.cache.glob(f"*{_FINGERPRINT}*")):
        log.info("Compiling the sparse kernels. This happens once.")
