"""A DLPack tensor as a NumPy array on the same memory. NumPy refuses bfloat16, so it is shown those as uint16."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.ir import dtypes

# From dlpack.h: two type codes, and for each name of a capsule, how many bytes into its struct the type lies.
_UINT, _BFLOAT = 1, 4
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def share(tensor: Any) -> NDArray[Any]:
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        return np.from_dlpack(_AsBits(tensor)).view(dtypes.numpy("bfloat16"))


def element_type(capsule: object) -> "ctypes.Array[ctypes.c_uint8]":
    """The code and the bits of a capsule's type, in place. Each export has a struct of its own."""
    name = _name(capsule)
    if name not in _TYPE_OFFSETS:
        raise BufferError("its capsule is used up")
    return (ctypes.c_uint8 * 2).from_address(_pointer(capsule, name) + _TYPE_OFFSETS[name])


class _AsBits:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        if list(kind := element_type(capsule)) != [_BFLOAT, 16]:
            raise BufferError("NumPy lacks its dtype or its device")
        kind[0] = _UINT
        return capsule
