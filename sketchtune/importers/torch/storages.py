"""Hooking a storage and letting it be resized, which PyTorch's C++ interface can do and its Python one cannot.

Both are inline methods of `c10::StorageImpl`, so they are done on its fields, once probes have confirmed the layout.
"""

import ctypes
from ctypes import c_bool, c_int64, c_void_p
from functools import cache

import torch

# PyTorch calls a storage's materializer before it gives leave to write, and then clears it. This one does nothing.
IDLE_HOOK = ctypes.cast(ctypes.CDLL(None).labs, c_void_p).value


class Fields(ctypes.Structure):
    """Those of a `c10::StorageImpl`, after its table of methods and its reference counts."""

    _fields_ = (
        ("data", c_void_p),
        ("deleter", c_void_p),
        ("context", c_void_p),
        ("device", c_int64),
        ("nbytes", c_int64),
        ("has_symbolic_size", c_bool),
        ("is_resizable", c_bool),
        ("is_from_cuda", c_bool),
        ("checks_writes", c_bool),
        ("refusals", c_bool * 3),
        ("materializer", c_void_p),
        ("allocator", c_void_p),
    )


def fields_of(storage: torch.UntypedStorage) -> Fields:
    """Return a storage's fields, which are valid for as long as it lives."""
    return Fields.from_address(storage._cdata + 16)


def _copy_of_fields(tensor: torch.Tensor) -> Fields:
    return Fields.from_buffer_copy(fields_of(tensor.untyped_storage()))


@cache
def usual_fields() -> Fields | None:
    """Return the fields of a storage that PyTorch has allocated, or None if this version lays them out otherwise."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        own, lent = torch.empty(24, dtype=torch.uint8, device="cpu"), torch.frombuffer(bytearray(8), dtype=torch.uint8)
        usual, foreign = _copy_of_fields(own), _copy_of_fields(lent)
        torch._lazy_clone(own)  # gives it a materializer
        hooked, address = _copy_of_fields(own), own.data_ptr()
        states = [
            (each.nbytes, each.is_resizable, bool(each.allocator), each.checks_writes, bool(each.materializer))
            for each in (usual, foreign, hooked, _copy_of_fields(own))
        ]
    plain = (24, True, True, False, False)
    is_known = states == [plain, (8, False, False, False, False), (24, True, True, True, True), plain]
    return usual if is_known and usual.data == address else None


@cache
def lenders_deleter() -> int:
    """Return the deleter of every storage whose memory another library owns, as after `from_numpy` or `from_dlpack`."""
    return int(_copy_of_fields(torch.frombuffer(bytearray(8), dtype=torch.uint8)).deleter)


def resizable(tensor: torch.Tensor) -> torch.Tensor:
    """Let a tensor on memory that nothing else uses grow as any other does: PyTorch then moves it to its own."""
    if not (usual := usual_fields()):
        return tensor.clone()
    fields = fields_of(tensor.untyped_storage())
    fields.allocator, fields.is_resizable = usual.allocator, True
    return tensor
