"""Recognising that memory has run out, and naming what helps. It does not load PyTorch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

#: What the allocators of CUDA, ROCm, XPU and MPS, cuBLAS and cuDNN, and the CPU's allocator say.
_SIGNS = re.compile(r"out of memory|_STATUS_\w*ALLOC\w*_FAILED|DefaultCPUAllocator")
_REMEDY = "sparsetrain_remedy"

IN_A_RUN = (
    "Raise train.accumulate, which keeps the batch size, or set train.precision=bf16, or lower "
    "train.batch_size or the size of the model or its inputs. If nothing trains, set "
    "train.streaming=true."
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and _SIGNS.search(str(error)) is not None


@contextmanager
def if_memory_runs_out(remedy: str) -> Iterator[None]:
    """End the message of such an error with `remedy`, unless an inner block has named its own.

    The error keeps its type, so that code which retries with a smaller batch still catches it.
    """
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and _REMEDY not in vars(error):
            vars(error)[_REMEDY] = remedy
            if type(error).__str__ is BaseException.__str__:  # NumPy builds its own from `args`.
                error.args = (f"{error} {remedy}".lstrip(),)
        raise


def explanation(error: BaseException) -> str:
    """A short message that ends with the remedy. CUDA's own goes on for a paragraph."""
    remedy = vars(error).get(_REMEDY, IN_A_RUN)
    first_line = str(error).removesuffix(remedy).strip().partition("\n")[0]
    facts = ". ".join(first_line.split(". ")[:3]).rstrip(".")
    return f"There is not enough memory{f' ({facts})' if facts else ''}. {remedy}"
