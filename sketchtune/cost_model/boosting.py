"""XGBoost's trees, through its C interface: importing its Python package would take longer than a whole first batch.

They keep to one thread, since OpenMP's others would go on spinning while kernels are timed.
"""

import ctypes
import json
import runpy
import weakref
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from sketchtune.errors import Error
from sketchtune.forks import no_fork
from sketchtune.ir.dtypes import Array

_PREDICT = {"type": 1, "training": False, "iteration_begin": 0, "iteration_end": 0, "strict_shape": False}  # margins


class Trees:
    """A sum of regression trees."""

    def __init__(self, parameters: Mapping[str, object], *data: "_Matrix") -> None:
        self._handle = ctypes.c_void_p()
        handles = (ctypes.c_void_p * len(data))(*(matrix.handle for matrix in data))
        _call("XGBoosterCreate", handles, ctypes.c_uint64(len(data)), ctypes.byref(self._handle))
        weakref.finalize(self, _call, "XGBoosterFree", self._handle)
        for name, value in {"nthread": 1, **parameters}.items():
            _call("XGBoosterSetParam", self._handle, name.encode(), str(value).encode())

    @classmethod
    def grow(
        cls,
        rows: Array,
        gradients: Callable[[Array], tuple[Array, Array]],
        parameters: Mapping[str, object],
        rounds: int,
    ) -> Self:
        """`gradients` gives the loss's first and second derivative at each row's present prediction."""
        matrix = _Matrix(rows)
        trees = cls({"base_score": 0, **parameters}, matrix)
        for number in range(rounds):
            both = [np.ascontiguousarray(each, np.float32)[:, None] for each in gradients(trees._predict(matrix))]
            _call("XGBoosterTrainOneIter", trees._handle, matrix.handle, number, *map(_interface, both))
        return trees

    @classmethod
    def from_bytes(cls, saved: bytes) -> Self:
        trees = cls({})
        _call("XGBoosterLoadModelFromBuffer", trees._handle, saved, ctypes.c_uint64(len(saved)))
        _call("XGBoosterSetParam", trees._handle, b"nthread", b"1")
        return trees

    def to_bytes(self) -> bytes:
        size, start = ctypes.c_uint64(), ctypes.c_void_p()
        _call("XGBoosterSaveModelToBuffer", self._handle, b'{"format": "ubj"}', ctypes.byref(size), ctypes.byref(start))
        return ctypes.string_at(start, size.value)

    def predict(self, rows: Array) -> Array:
        return self._predict(_Matrix(rows))

    def _predict(self, matrix: "_Matrix") -> Array:
        shape, rank, values = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_void_p()
        results = map(ctypes.byref, (shape, rank, values))
        _call("XGBoosterPredictFromDMatrix", self._handle, matrix.handle, json.dumps(_PREDICT).encode(), *results)
        return np.frombuffer(ctypes.string_at(values, 4 * matrix.count), np.float32).astype(np.float64)


class _Matrix:
    def __init__(self, rows: Array) -> None:
        rows = np.ascontiguousarray(rows, np.float32)
        self.handle, self.count = ctypes.c_void_p(), len(rows)
        _call(
            "XGDMatrixCreateFromDense", _interface(rows), b'{"missing": NaN, "nthread": 1}', ctypes.byref(self.handle)
        )
        weakref.finalize(self, _call, "XGDMatrixFree", self.handle)


def _interface(array: Array) -> bytes:
    return json.dumps(array.__array_interface__).encode()


def _call(name: str, *args: Any) -> None:
    if getattr(_library(), name)(*args):
        raise Error(f"XGBoost failed: {_library().XGBGetLastError().decode()}")


@cache
def _library() -> ctypes.CDLL:
    if not (spec := find_spec("xgboost")) or not spec.origin:
        raise Error("the cost model needs XGBoost; pip install xgboost-cpu")
    with no_fork():
        library = ctypes.CDLL(runpy.run_path(str(Path(spec.origin).with_name("libpath.py")))["find_lib_path"]()[0])
    library.XGBGetLastError.restype = ctypes.c_char_p
    return library
