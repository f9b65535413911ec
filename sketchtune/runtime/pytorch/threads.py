"""Running kernels on PyTorch's own threads, so that the two never fight for the cores."""

import ctypes
from functools import cache

import torch

from sketchtune.runtime.native import runtime


def share_threads() -> None:
    """Call this on the thread that is about to run a kernel for PyTorch."""
    torch.get_num_threads()  # which gives a new thread's team the size that `torch.set_num_threads` has set
    _share_team()


@cache
def _share_team() -> None:
    runtime().share_team(ctypes.CDLL(torch._C.__file__))  # A look-up there also searches what it is linked with.
