"""Taking the weights out of an ONNX file as it is read, in protobuf's wire format.

Protobuf would copy each weight three times, and hold two copies of them all. Here each is read once, into its array.
"""

import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

_VARINT, _SIZED = 0, 2  # two of the wire types, which are the last three bits of a field's tag
_FIXED_BYTES = {1: 8, 5: 4}  # of the others
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _SIZED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _SIZED
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _SIZED


class Initializer(NamedTuple):
    tensor: onnx.TensorProto  # without its `raw_data`
    raw_data: NDArray[np.uint8] | None


def read_model(file: BinaryIO) -> tuple[onnx.ModelProto, list[Initializer]]:
    """Return a model without the initialisers of its main graph, and those. A damaged file is a `DecodeError`."""
    end, model, graph, initializers = file.seek(0, os.SEEK_END), bytearray(), bytearray(), []
    file.seek(0)
    for graph_end in _fields(file, end, _GRAPH, model):
        for tensor_end in _fields(file, graph_end, _INITIALIZER, graph):
            tensor, raw_data = bytearray(), None
            for data_end in _fields(file, tensor_end, _RAW_DATA, tensor):
                raw_data = np.empty(data_end - file.tell(), np.uint8)
                if file.readinto(raw_data) < len(raw_data):  # type: ignore[attr-defined]
                    raise DecodeError
            initializers.append(Initializer(onnx.TensorProto.FromString(bytes(tensor)), raw_data))
    parsed = onnx.ModelProto.FromString(bytes(model))
    parsed.graph.MergeFromString(bytes(graph))
    return parsed, initializers


def _fields(file: BinaryIO, end: int, wanted: int, others: bytearray) -> Iterator[int]:
    """Go through a message. Stop at the start of each field with the `wanted` tag, and yield where that field ends.

    The caller reads that field. All other fields are appended to `others`.
    """
    while (start := file.tell()) < end:
        kind = (tag := _varint(file)) & 7
        if kind not in (_VARINT, _SIZED, *_FIXED_BYTES):
            raise DecodeError
        length = _FIXED_BYTES.get(kind) or _varint(file) * (kind == _SIZED)
        if (stop := file.tell() + length) > end:
            raise DecodeError
        if tag == wanted:
            yield stop
        else:
            file.seek(start)
            others += file.read(stop - start)


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        for byte in file.read(1):
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
    raise DecodeError
