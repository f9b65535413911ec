"""Reading a file's weights apart from the rest gives what `onnx` gives."""

import io
import random

import ml_dtypes
import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from sketchtune.importers.onnx.file import load
from sketchtune.importers.onnx.wire import read_model

TEXT = "g (float[2] x) => (float[2] y) <float[2] listed = {1, 2}> { y = Add(x, listed) }"
WEIGHTS = {
    "odd": np.arange(3, dtype="int8"),
    "wide": np.arange(200.0).reshape(4, 50),
    "scalar": np.float16(3),
    "half": np.ones(5, ml_dtypes.bfloat16),
    "flags": np.array([True, False]),
    "empty": np.zeros((0, 3), "float32"),
    "packed": np.arange(3).astype(ml_dtypes.int4),
}


def test_weights_of_every_kind_are_read_aligned(save):
    model, weights = load(str(path := save(TEXT, **WEIGHTS)))
    wanted = onnx.load(path)
    assert list(weights) == [tensor.name for tensor in wanted.graph.initializer]
    for tensor in wanted.graph.initializer:
        np.testing.assert_array_equal(weights[tensor.name], onnx.numpy_helper.to_array(tensor), strict=True)
        assert weights[tensor.name].flags.aligned
    wanted.graph.ClearField("initializer")
    assert model == wanted


def test_a_damaged_file_is_read_as_protobuf_reads_it_or_not_at_all(save):
    whole, rng = save(TEXT, odd=WEIGHTS["odd"], scalar=WEIGHTS["scalar"]).read_bytes(), random.Random(0)
    changed = [whole[:at] + rng.randbytes(1) + whole[at + 1 :] for at in range(len(whole))]
    for data in [whole[:end] for end in range(len(whole))] + changed:
        try:
            wanted = onnx.ModelProto.FromString(data)
        except DecodeError:
            with pytest.raises(DecodeError):
                read_model(io.BytesIO(data))
        else:
            model, initializers = read_model(io.BytesIO(data))
            found = [b"" if raw is None else raw.tobytes() for _, raw in initializers]
            assert found == [tensor.raw_data for tensor in wanted.graph.initializer]
            assert model.graph.node == wanted.graph.node
