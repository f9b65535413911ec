"""Memory straight from the system, which costs nothing until it is touched."""

import mmap
from contextlib import suppress

import numpy as np

from sketchtune.ir.dtypes import Array

HUGE_PAGE = 2 << 20  # bytes
MAP_NORESERVE = 0x4000  # Linux's number, which Python names only from 3.13 on


def zero_pages(count: int, sparse: bool = False) -> Array:
    """Return so many bytes of zeros. They lie in huge pages where whole ones fit, which spares most TLB misses.

    Memory that is `sparse` fills up from many places at once, and gets small pages so as to take only what it uses.
    """
    try:
        memory = mmap.mmap(-1, count + HUGE_PAGE, mmap.MAP_PRIVATE | MAP_NORESERVE)
    except (OSError, OverflowError):
        raise MemoryError(f"{count:,} bytes") from None
    raw = np.frombuffer(memory, np.uint8)
    start = -raw.ctypes.data % HUGE_PAGE
    with suppress(OSError):  # A kernel may be built without them.
        memory.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE, start, count - count % HUGE_PAGE)
    return raw[start : start + count]
