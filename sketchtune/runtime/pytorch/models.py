"""Calling a model on PyTorch's tensors: outputs are tensors, and it runs on PyTorch's threads or current stream."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from sketchtune.runtime.pytorch.threads import current_stream_of, share_threads


def on_tensors(run: Callable[[tuple[Any, ...]], Sequence[Any]], inputs: tuple[Any, ...], is_for_cpu: bool) -> list[Any]:
    device = next(each.device for each in inputs if isinstance(each, torch.Tensor))
    if is_for_cpu:
        share_threads()
    with nullcontext() if is_for_cpu or device.type != "cuda" else current_stream_of(device):
        return list(map(as_tensor, run(inputs)))


def as_tensor(array: Any) -> torch.Tensor:
    """Return a tensor on the memory of a NumPy or a CuPy array."""
    if array.dtype.name == "bfloat16":
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
