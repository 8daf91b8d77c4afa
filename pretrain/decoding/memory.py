"""Give freed memory back, and turn running out of it into one message."""

import ctypes
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pretrain.errors import UserError

# The CPU's allocator, mmap and CUDA's libraries raise a plain RuntimeError.
_NO_MEMORY = re.compile(
    r"can't allocate memory|cannot allocate memory|not enough memory|out of memory|bad_alloc"
    r"|_STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)
_ASKED = re.compile(r"tried to allocate ([\d.]+) ?(bytes|[KMGT]iB)", re.IGNORECASE)


def release_freed_memory() -> None:
    """Return the heap's free pages to the system. Only glibc keeps them, and has this call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def memory_guard(doing: str, advice: str) -> Iterator[None]:
    """Report a failed allocation as "the GPU ran out of memory while `doing`; `advice`"."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or _NO_MEMORY.search(text)):
            raise
        traceback.clear_frames(error.__traceback__)  # or the message would keep the tensors
        where = "the GPU" if re.search("CUDA|CUBLAS|CUDNN|HIP", text) else "this machine"
        size = ""
        if asked := _ASKED.search(text):
            amount = f"{int(asked[1]) / 2**30:,.2f} GiB" if asked[2] == "bytes" else None
            size = f" (it needed {amount or ' '.join(asked.groups())} more)"
        raise UserError(f"{where} ran out of memory while {doing}{size}; {advice}") from None
