"""What the `onnx` package knows of an operator: the types that it gives, its value on constants, and its definition."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from sketchtune.errors import Error
from sketchtune.importers.onnx.dtypes import from_proto, to_proto
from sketchtune.importers.onnx.file import domain_of
from sketchtune.ir import dtypes
from sketchtune.models.dims import Dim
from sketchtune.models.graph import TensorType

NEVER_FOLDED = frozenset(
    ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
)


def schema_of(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:  # an OpSchema, whose stub is incomplete, or None
    domain = domain_of(node)
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(domain, 0), domain)
    except onnx.defs.SchemaError:
        return None


def infer_types(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    types: Mapping[str, TensorType],
    constants: Mapping[str, NDArray[Any]],
) -> dict[str, TensorType]:
    """Return the outputs' types, where ONNX can infer them. A node that breaks ONNX's rules is an `Error`."""
    protos = {name: to_proto(type) for name, type in types.items()}
    # Some operators allow int32 axes, but their inference does not.
    sizes = {name: array for name, array in constants.items() if array.dtype != "int32"}
    data = {name: onnx.numpy_helper.from_array(array, name) for name, array in sizes.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, protos, data)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, RuntimeError) as error:
        given = ", ".join(f"{type.dtype} {type.dims}" for type in types.values())
        raise Error(f"it is not valid for inputs of {given}: {str(error).strip()}") from None
    named = {repr(size): size for type in types.values() for size in type.dims if isinstance(size, Dim)}
    return {name: type for name, proto in found.items() if (type := from_proto(proto, named))}


def reference_outputs(
    node: onnx.NodeProto, opsets: Mapping[str, int], constants: Mapping[str, NDArray[Any]]
) -> list[NDArray[Any]] | None:
    """Return the outputs of a standard node on constant inputs, or None if `onnx.reference` cannot compute them."""
    from onnx.reference import ReferenceEvaluator

    if node.op_type in NEVER_FOLDED:
        return None
    names = [onnx.ValueInfoProto(name=name) for name in (*constants, *filter(None, node.output))]
    # Given a node alone, the evaluator would take the newest opset.
    graph = onnx.helper.make_graph([node], "fold", names[: len(constants)], names[len(constants) :])
    try:
        with warnings.catch_warnings(action="ignore"):
            results = ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, dict(constants))
    except MemoryError:
        raise
    except Exception:  # it raises anything; the node is then checked, and run or refused, like any other
        return None
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        return None
    return [np.asarray(result) for result in results]


def definition(
    schema: Any,
    node: onnx.NodeProto,
    opset: int,
    inputs: Sequence[TensorType | None],
    outputs: Sequence[TensorType | None],
) -> onnx.FunctionProto:
    """Return the function that defines a standard operator. For half floats, it is the float32 one between casts."""
    halves = [type.dtype if type and type.dtype in dtypes.HALVES else None for type in inputs]
    wide = [type and TensorType(type.shape, dtypes.widened(type.dtype)) for type in inputs]
    function = _definition(schema, node, opset, wide)
    if half := next(filter(None, halves), None):
        nodes = list(function.node)
        for position, name in enumerate(function.input[: len(halves)]):
            if halves[position]:
                function.input[position] = f"{name} as given"
                nodes.insert(0, _cast(function.input[position], name, "float32"))
        for position, (name, type) in enumerate(zip(function.output, outputs)):
            if node.output[position] and (dtype := type.dtype if type else half) in dtypes.HALVES:
                function.output[position] = f"{name} rounded"
                nodes.append(_cast(name, function.output[position], dtype))
        del function.node[:]
        function.node.extend(nodes)
    return function


def _cast(source: str, result: str, dtype: str) -> onnx.NodeProto:
    return onnx.helper.make_node("Cast", [source], [result], to=to_proto(TensorType((), dtype)).tensor_type.elem_type)


def _definition(
    schema: Any, node: onnx.NodeProto, opset: int, types: Sequence[TensorType | None]
) -> onnx.FunctionProto:
    """Return the standard's function for this opset and these input types, with the defaults of its attributes."""
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        text = schema.get_function_with_opset_version(version)
    else:
        protos = [(to_proto(type) if type else onnx.TypeProto()).SerializeToString() for type in types]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), protos)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise Error("the standard has no definition of it for these attributes and types")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function


def body(function: onnx.FunctionProto, caller: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return the nodes of a function, with the caller's attributes in place of the references to them."""
    given = {attribute.name: attribute for attribute in (*function.attribute_proto, *caller.attribute)}

    def resolve(node: onnx.NodeProto) -> None:
        for attribute in list(node.attribute):
            for inner in attribute.g.node:
                resolve(inner)
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)

    nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in function.node]
    for node in nodes:
        resolve(node)
    return nodes
