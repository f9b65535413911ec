"""ONNX's integers of 2 and 4 bits. A graph holds them in bytes, and tells their operators how few bits count."""

from dataclasses import replace

from onnx import GraphProto, TensorProto

from sketchtune.errors import Error
from sketchtune.importers.onnx.dtypes import dtype_of
from sketchtune.models.graph import Node
from sketchtune.models.graph_builder import GraphBuilder

_NARROW = {"int4": ("int8", 4), "uint4": ("uint8", 4), "int2": ("int8", 2), "uint2": ("uint8", 2)}
_GATHER = "com.microsoft.GatherBlockQuantized"
_TAKE_LEVELS = ("QuantizeLinear", "DequantizeLinear", _GATHER)


def in_bytes(operator: str, node: Node, builder: GraphBuilder) -> Node:
    """Return a node that converts levels as the library takes it: with narrow constants in bytes, and types by name."""
    if operator == "com.microsoft.MatMulNBits":
        return _in_rows(node, builder)
    if operator not in _TAKE_LEVELS:
        return node
    inputs, settings = list(node.inputs), dict(node.settings)
    for position, name in enumerate(inputs):
        if name in builder.constants and builder.types[name].dtype in _NARROW:
            dtype, settings["bits"] = _NARROW[builder.types[name].dtype]
            inputs[position] = builder.add_constant(name, builder.constants[name]().astype(dtype))
            settings |= {"is_packed": False} if operator == _GATHER else {}
    for attribute in {"output_dtype", "precision"}.intersection(settings):
        if (name := _name(code := settings[attribute])) in _NARROW:
            settings[attribute], settings["bits"] = _NARROW[name]
        else:
            settings[attribute] = dtype_of(code) if code else ""
    return replace(node, inputs=tuple(inputs), settings=settings)


def _in_rows(node: Node, builder: GraphBuilder) -> Node:
    """Give the scales and zero points a row for each column of the result. Older files hold them as vectors."""
    inputs, rows = list(node.inputs), node.settings.get("N")
    for position, name in enumerate(inputs[2:4], 2):
        if rows and name in builder.constants and (array := builder.constants[name]()).size % rows == 0:
            inputs[position] = builder.add_constant(name, array.reshape(rows, -1))
    return replace(node, inputs=tuple(inputs))


def check_outputs(graph: GraphProto) -> None:
    """Refuse an output that would be given in bytes, and so in another type than the file says."""
    for output in graph.output:
        if (name := _name(output.type.tensor_type.elem_type)) in _NARROW:
            raise Error(f"the output {output.name!r} cannot be returned: the type {name} is not supported for outputs")


def _name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else ""
