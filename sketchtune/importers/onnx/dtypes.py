"""Conversions between ONNX's types and ours."""

from collections.abc import Mapping

from onnx import TensorProto, TypeProto, helper

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.models.dims import Dim
from sketchtune.models.graph import TensorType

_CODES = {
    name: TensorProto.DataType.Value({"float32": "FLOAT", "float64": "DOUBLE"}.get(name, name.upper()))
    for name in dtypes.DTYPES
}
NAMES = {code: name for name, code in _CODES.items()}


def dtype_of(code: int) -> str:
    if code not in NAMES:
        known = code in TensorProto.DataType.values()
        raise Error(f"the type {TensorProto.DataType.Name(code).lower() if known else code} is not supported")
    return NAMES[code]


def to_proto(type: TensorType) -> TypeProto:
    if type.dtype not in _CODES:
        raise Error(f"the type {'string' if type.dtype == 'object' else type.dtype} is not supported")
    return helper.make_tensor_type_proto(_CODES[type.dtype], [n if isinstance(n, int) else repr(n) for n in type.dims])


def from_proto(proto: TypeProto, named: Mapping[str, Dim]) -> TensorType | None:
    """Return the type of a tensor, or None unless its dtype is supported and each size is a number or is `named`."""
    tensor = proto.tensor_type
    sizes = [dim.dim_value if dim.HasField("dim_value") else named.get(dim.dim_param, -1) for dim in tensor.shape.dim]
    if not tensor.HasField("shape") or any(size < 0 for size in sizes) or tensor.elem_type not in NAMES:
        return None
    return TensorType(sizes, NAMES[tensor.elem_type])
