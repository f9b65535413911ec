"""A DLPack tensor as a NumPy array on the same memory, and the checks that NumPy and CuPy leave out.

NumPy refuses bfloat16, so it is shown those as uint16.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sketchtune.errors import Error
from sketchtune.ir import dtypes

# From dlpack.h: two type codes, two flags, and for each name of a capsule, how many bytes into its struct the DLTensor
# lies. Only the versioned struct has flags.
_UINT, _BFLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2
_VERSIONED, _FLAGS_OFFSET = b"dltensor_versioned", 24
_TENSOR_OFFSETS = {b"dltensor": 0, _VERSIONED: 32}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 2),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def share(tensor: Any) -> NDArray[Any]:
    try:
        return np.from_dlpack(tensor)
    except (BufferError, RuntimeError):
        return np.from_dlpack(_AsBits(tensor)).view(dtypes.numpy("bfloat16"))


def dl_tensor(capsule: object) -> _DLTensor:
    """Return a view of the leading fields of a capsule's DLTensor. Each export has a struct of its own."""
    name = _name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError("its capsule is used up")
    return _DLTensor.from_address(_pointer(capsule, name) + _TENSOR_OFFSETS[name])


def shape(tensor: Any) -> tuple[int, ...]:
    """Return the shape that a tensor exports, on whatever device."""
    try:
        capsule = tensor.__dlpack__(max_version=(1, 0))
    except TypeError:  # It is from before DLPack 1.0.
        capsule = tensor.__dlpack__()
    exported = dl_tensor(capsule)
    return tuple(exported.shape[: exported.ndim])


def element_type(capsule: object) -> "ctypes.Array[ctypes.c_uint8]":
    """Return a writable view of the type code and the bit width of a capsule's tensor."""
    kind: ctypes.Array[ctypes.c_uint8] = dl_tensor(capsule).dtype
    return kind


def flags(capsule: object) -> ctypes.c_uint64:
    """Return a view of the flags of a versioned capsule."""
    return ctypes.c_uint64.from_address(_pointer(capsule, _VERSIONED) + _FLAGS_OFFSET)


class Checked:
    """Wraps a DLPack tensor, and refuses its export if it has no memory, or is read-only but will be written."""

    def __init__(self, name: str, tensor: Any, is_written: bool) -> None:
        self._name, self._tensor, self._is_written = name, tensor, is_written

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        exported = dl_tensor(capsule)
        # PyTorch exports a null pointer for a wrapper such as MaskedTensor, and NumPy would allocate in its place.
        if not exported.data and all(exported.shape[: exported.ndim]):
            raise Error(
                f"argument {self._name} is a {type(self._tensor).__name__} with no memory of its own; "
                "pass a plain tensor that holds its values"
            )
        if self._is_written and (_name(capsule) != _VERSIONED or flags(capsule).value & (_READ_ONLY | _IS_COPIED)):
            raise Error(
                f"argument {self._name} is read-only or is shared only as a copy, but the program writes to it; "
                "pass a writable tensor that has DLPack 1.0 or later"
            )
        return capsule


class _AsBits:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        if list(kind := element_type(capsule)) != [_BFLOAT, 16]:
            raise BufferError("NumPy lacks its dtype or its device")
        kind[0] = _UINT
        return capsule
