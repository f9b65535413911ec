"""PyTorch's tensors as arrays on the same memory, and the order of their dimensions in that memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array

# PyTorch has hardly any operators for the wider unsigned types.
DTYPES = {getattr(torch, name): name for name in dtypes.DTYPES if name not in ("uint16", "uint32", "uint64")}


def why_unreadable(tensor: torch.Tensor) -> str | None:
    """Return why a kernel cannot read or write a tensor like this one, or None if it can."""
    if tensor.device.type != "cpu":
        return f"a tensor is on {tensor.device.type}"
    if tensor.dtype not in DTYPES:
        return f"a tensor is of {tensor.dtype}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "a tensor is sparse or nested"
    return "a tensor is a lazy negation" if tensor.is_neg() else None


def borrowed(tensor: torch.Tensor, keeps_alive: bool = False) -> Array:
    """Return a read-only array on a tensor's memory.

    `Tensor.numpy` and DLPack would ask for leave to write, which counts as a change of a weight.
    """
    size = tensor.element_size()
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride()))
    memory = (ctypes.c_char * (span * size if tensor.numel() else 0)).from_address(tensor.const_data_ptr())
    memory.owner = tensor if keeps_alive else None  # type: ignore[attr-defined]
    strides = [stride * size for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtypes.numpy(DTYPES[tensor.dtype]), memoryview(memory).toreadonly(), 0, strides)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Return the dimensions from the outermost in memory to the innermost. Those that are broadcast stay in place."""
    sizes, strides = ([hint(n) for n in numbers] for numbers in (tensor.shape, tensor.stride()))
    stored = iter(sorted((d for d in range(tensor.ndim) if strides[d]), key=lambda d: (-strides[d], sizes[d] == 1)))
    return [next(stored) if strides[dim] else dim for dim in range(tensor.ndim)]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor fills its memory from the start, without gaps or repeats."""
    step: Any = 1
    for dim in reversed(memory_order(tensor)):
        if hint(tensor.shape[dim]) != 1 and hint(tensor.stride(dim)) != hint(step):
            return False
        step = step * tensor.shape[dim]
    return bool(statically_known_true(tensor.storage_offset() == 0))


def hint(size: int | torch.SymInt) -> int:
    """Return the value that a size had when its graph was traced, without making the graph depend on that value."""
    return size if isinstance(size, int) else int(size.node.hint if size.node.has_hint() else 2)
