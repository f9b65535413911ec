"""Running kernels on PyTorch's own threads, so that the two never fight for the cores; or on its stream."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from sketchtune.runtime.native import runtime
from sketchtune.target.cuda import cupy


def share_threads() -> None:
    """Call this on the thread that is about to run a kernel for PyTorch."""
    torch.get_num_threads()  # which gives a new thread's team the size that `torch.set_num_threads` has set
    _share_team()


@cache
def _share_team() -> None:
    runtime().share_team(ctypes.CDLL(torch._C.__file__))  # A look-up there also searches what it is linked with.


@contextmanager
def current_stream_of(device: torch.device) -> Iterator[None]:
    """Make PyTorch's current stream on a GPU CuPy's too."""
    with cupy().cuda.Device(device.index), cupy().cuda.Stream.from_external(torch.cuda.current_stream(device)):
        yield
