"""Encoding the tensor maps that TMA reads. Only the driver can do that, and only once the array has an address."""

import ctypes
from functools import lru_cache

import numpy as np

from sketchtune.builder.cuda.launches import TensorMap
from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.target.cuda import cupy

MAP_BYTES = 128
KEPT_MAPS = 1024  # a model's weights, and the few addresses that a memory pool hands out again and again


def constants(described: TensorMap) -> dict[str, str]:
    """The arguments of cuTensorMapEncodeTiled that are named constants, by their types. Elements are only moved."""
    return {
        "CUtensorMapDataType": f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * described.itemsize}",
        "CUtensorMapInterleave": "CU_TENSOR_MAP_INTERLEAVE_NONE",
        "CUtensorMapSwizzle": f"CU_TENSOR_MAP_SWIZZLE_{described.swizzle}B",
        "CUtensorMapL2promotion": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
        "CUtensorMapFloatOOBfill": "CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE",  # which fills with zeros
    }


@lru_cache(KEPT_MAPS)
def encode(described: TensorMap, address: int) -> Array:
    """The map as a NumPy array of one element, which CuPy passes to a kernel by value."""
    from cuda.bindings import driver

    runtime = cupy().cuda.runtime
    runtime.setDevice(runtime.getDevice())  # A thread that is new to CUDA has no context until then.
    element, *layout = (getattr(getattr(driver, kind), name) for kind, name in constants(described).items())
    wide = [list(map(driver.cuuint64_t, sizes)) for sizes in (described.shape, described.strides)]
    narrow = [list(map(driver.cuuint32_t, sizes)) for sizes in (described.box, [1] * len(described.box))]
    status, encoded = driver.cuTensorMapEncodeTiled(element, len(described.shape), address, *wide, *narrow, *layout)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Error(f"the driver refuses {described} at the address {address:#x} with {status.name}")
    return np.frombuffer(ctypes.string_at(encoded.getPtr(), MAP_BYTES), f"V{MAP_BYTES}")
