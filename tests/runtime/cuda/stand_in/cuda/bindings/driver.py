"""A stand-in for the driver's encoding of tensor maps. A map holds its number in a list of what it was made from."""

import ctypes
from enum import Enum
from types import SimpleNamespace

import numpy as np

from sketchtune.builder.cuda.launches import TensorMap

CUresult = Enum("CUresult", ["CUDA_SUCCESS", "CUDA_ERROR_INVALID_VALUE"])
CUtensorMapDataType = SimpleNamespace(**{f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * n}": n for n in (1, 2, 4, 8)})
CUtensorMapSwizzle = SimpleNamespace(**{f"CU_TENSOR_MAP_SWIZZLE_{n}B": n for n in (32, 64, 128)})
CUtensorMapInterleave = SimpleNamespace(CU_TENSOR_MAP_INTERLEAVE_NONE=0)
CUtensorMapL2promotion = SimpleNamespace(CU_TENSOR_MAP_L2_PROMOTION_L2_128B=2)
CUtensorMapFloatOOBfill = SimpleNamespace(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE=0)
cuuint32_t = cuuint64_t = int
_made = []


def cuTensorMapEncodeTiled(itemsize, rank, address, shape, strides, box, steps, interleave, swizzle, promotion, fill):
    assert rank == len(shape) == len(strides) + 1 == len(box) == steps.count(1)
    if any(size % 16 for size in (address, *strides)) or max(box) > 256 or box[0] * itemsize > swizzle:
        return CUresult.CUDA_ERROR_INVALID_VALUE, None
    words = np.full(16, len(_made), np.uint64)
    _made.append((TensorMap(None, itemsize, tuple(shape), tuple(strides), tuple(box), swizzle), address))
    return CUresult.CUDA_SUCCESS, SimpleNamespace(getPtr=lambda: words.ctypes.data)


def decode(argument):
    """What a map describes, and the bytes of that array."""
    described, address = _made[argument.view(np.uint64)[0]]
    steps = described.itemsize, *described.strides
    size = described.itemsize + sum((extent - 1) * step for extent, step in zip(described.shape, steps))
    return described, np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
