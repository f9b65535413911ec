"""From what a caller passes to a model to NumPy arrays that its kernels can read."""

from collections.abc import Sequence

import numpy as np

from sketchtune.ir import dtypes
from sketchtune.ir.dtypes import Array
from sketchtune.ir.expr import Buffer
from sketchtune.runtime.arguments import any_array
from sketchtune.runtime.model.plan import Plan, Port


def dense_arrays(plan: Plan, inputs: Sequence[object]) -> tuple[Array, ...]:
    return tuple(map(dense_array, plan.inputs, inputs))


def dense_array(port: Port, given: object) -> Array:
    """Return an input in row-major order and aligned, on the same memory if it can. Its shape is not checked."""
    array = any_array(Buffer(port.name, (), port.dtype), given, False)
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = np.array(array, order="C")
    dtype = dtypes.numpy(port.dtype)
    return array.view(dtype) if array.dtype == dtype else array  # int64 has two spellings, which are equal
