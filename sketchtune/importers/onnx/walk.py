"""One pass over a model's nodes, which hands each to the graph builder, replaces it by its body, or refuses it.

A refusal does not end the pass, so that the user learns of every one at once.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from sketchtune.errors import Error
from sketchtune.importers.onnx import definitions, levels, scans, slices
from sketchtune.importers.onnx.dtypes import dtype_of
from sketchtune.importers.onnx.file import domain_of, opsets, to_array
from sketchtune.models.dims import Mismatch
from sketchtune.models.graph import Node, TensorType
from sketchtune.models.graph_builder import GraphBuilder
from sketchtune.models.operators import OPERATORS
from sketchtune.models.operators.registry import Implementation
from sketchtune.models.shape_values import SHAPE_ELEMENTS

MAX_DEPTH = 32  # of functions and branches within each other; exporters nest modules some ten deep
MAX_KEY_BYTES = 4096  # of a node whose result is remembered; a larger one holds weights
_TYPE_ATTRIBUTES = {OPERATORS["BitCast"]: "to", OPERATORS["Cast"]: "to", OPERATORS["EyeLike"]: "dtype"}
_TYPED_BY_LAST_INPUT = OPERATORS["OneHot"], OPERATORS["Range"]  # which becomes a setting, and so loses its type
_NONE_YET = Implementation(lambda *inputs, **attributes: NotImplemented)  # until a node's implementation is chosen


@dataclass(frozen=True)
class Scope:
    """The context of the nodes of a graph, a branch or a function's body."""

    opsets: Mapping[str, int]
    names: dict[str, str] = field(default_factory=dict)  # from the scope's names for values to the builder's
    prefix: str = ""  # of its nodes' names
    owner: Node | None = None  # the standard operator that it defines, whose name its nodes take
    depth: int = 0


@dataclass
class Walk:
    builder: GraphBuilder
    path: str  # of the model's file
    functions: Mapping[str, onnx.FunctionProto]
    custom: Mapping[str, Implementation]
    seen: set[str] = field(default_factory=set)  # the operators met so far
    unequal: list[tuple[Any, Any]] = field(default_factory=list)  # the sizes that refused nodes need to be equal
    # Layers repeat, and so does their arithmetic on shapes: the values and the types that earlier nodes gave.
    _values: dict[Hashable, list[str]] = field(default_factory=dict)
    _types: dict[Hashable, list[TensorType | None]] = field(default_factory=dict)

    def translate(self, protos: Iterable[onnx.NodeProto], scope: Scope) -> None:
        for position, proto in enumerate(protos):
            inputs = tuple(scope.names.get(name, "") for name in proto.input)
            self.seen.add(operator := operator_of(proto.op_type, proto))
            key = self._value_key(proto, inputs, scope)
            if (results := self._values.get(key)) is None:
                outputs = tuple(name and self.builder.names.fresh(name) for name in proto.output)
                name = scope.prefix + (proto.name or f"{proto.op_type}_{position}")
                labels = (scope.owner.name, scope.owner.operator) if scope.owner else (name, operator)
                results = self._translated(proto, Node(*labels, inputs, outputs, _NONE_YET), scope)
                if key and all(map(self.builder.is_known, results)):
                    self._values[key] = results
            scope.names.update((name, result) for name, result in zip(proto.output, results) if name)

    def _value_key(self, proto: onnx.NodeProto, inputs: tuple[str, ...], scope: Scope) -> Hashable:
        """Return what decides a node's outputs if they depend only on constants and sizes, or else None."""
        if proto.op_type in ("Shape", "Size") and not domain_of(proto) and all(map(self.builder.types.get, inputs)):
            return _kind(proto, scope), *map(self.builder.types.get, inputs)
        is_known = all(map(self.builder.is_known, inputs)) and proto.ByteSize() <= MAX_KEY_BYTES
        has_body = is_known and any(attribute.HasField("g") for attribute in proto.attribute)
        return (_kind(proto, scope), *inputs) if is_known and not has_body else None

    def _translated(self, proto: onnx.NodeProto, node: Node, scope: Scope) -> list[str]:
        try:
            return self._translate_node(proto, node, scope)
        except Error as error:
            self.unequal += error.unequal if isinstance(error, Mismatch) else []
            where = f"in its definition, {proto.op_type}: " if scope.owner else ""
            return self.builder.refuse(node, *(where + str(problem) for problem in error.args))

    def _translate_node(self, proto: onnx.NodeProto, node: Node, scope: Scope) -> list[str]:
        """Translate one node, and return the values that stand for its outputs."""
        if missing := [name for name in proto.input if name and name not in scope.names]:
            raise Error(f"it reads {missing[0]!r}, which no earlier node gives")
        if scope.depth > MAX_DEPTH:
            raise Error(f"functions and branches are nested more than {MAX_DEPTH} deep")
        operator, schema = operator_of(proto.op_type, proto), definitions.schema_of(proto, scope.opsets)
        node = replace(node, settings={attribute.name: self._attribute(attribute) for attribute in proto.attribute})
        node = node if operator in self.custom else levels.in_bytes(operator, node, self.builder)
        builder, inputs = self.builder, dict(zip(proto.input, node.inputs))
        types = {own: builder.types[name] for own, name in inputs.items() if name in builder.types}
        constants = {own: builder.constants[name]() for own, name in inputs.items() if name in builder.constants}
        typed = all(name in types for name in proto.input if name)

        if schema and typed and (folded := self._fold(proto, node, scope, types, constants)):
            return folded
        if operator == "If" and constants:
            branch = "then_branch" if next(iter(constants.values())).all() else "else_branch"
            return self._inline_graph(branch, node, scope, ())
        if operator == "Scan" and operator not in self.custom:
            step = partial(self._inline_graph, "body", node, scope)
            return scans.unrolled(node, builder, scope.opsets[""], step) if typed else builder.refuse(node)
        if (
            schema
            and typed
            and not schema.deprecated
            and operator not in ("If", "Loop", "Scan")
            and "bits" not in node.settings
        ):
            # These types stand if the node is refused, and let the nodes after it be checked in full.
            small = {own: array for own, array in constants.items() if array.size <= SHAPE_ELEMENTS}
            key = _kind(proto, scope), *((types.get(own), own in small and small[own].tobytes()) for own in proto.input)
            if key not in self._types:
                self._types[key] = list(map(definitions.infer_types(schema, proto, types, small).get, proto.output))
            builder.types |= {name: type for name, type in zip(node.outputs, self._types[key]) if type}

        for implementation in filter(None, (self.custom.get(operator), OPERATORS.get(operator))):
            if (results := self._add(node, implementation, scope)) is not None:
                return results
        if function := self.functions.get(operator):
            return self._inline(function, proto, node, replace(scope, prefix=f"{node.name}/"))
        is_defined = schema and (schema.has_function or schema.has_context_dependent_function)
        if not typed and (is_defined or operator in ("If", "Shape", "Size")):
            return builder.refuse(node)
        if operator == "If":
            raise Error(
                f"it is supported only on constants, but its condition {builder.why_not_constant(node.inputs[0])}"
            )
        if not is_defined:
            raise Error("the operator is not supported")
        given, made = [types.get(name) for name in proto.input], [builder.types.get(name) for name in node.outputs]
        function = definitions.definition(schema, proto, scope.opsets[domain_of(proto)], given, made)
        return self._inline(function, proto, node, replace(scope, owner=node))

    def _add(self, node: Node, implementation: Implementation, scope: Scope) -> list[str] | None:
        if (name := _TYPE_ATTRIBUTES.get(implementation, "")) in node.settings:
            node = replace(node, settings={**node.settings, name: dtype_of(node.settings[name])})
        if implementation in _TYPED_BY_LAST_INPUT and (last := self.builder.types.get(("", *node.inputs)[-1])):
            node = replace(node, settings={**node.settings, "dtype": last.dtype})
        node = replace(node, implementation=implementation)
        node = slices.with_moving_bounds(node, self.builder) if implementation is OPERATORS["Slice"] else node
        return self.builder.add(node, scope.opsets.get("", 0))

    def _fold(
        self,
        proto: onnx.NodeProto,
        node: Node,
        scope: Scope,
        types: Mapping[str, TensorType],
        constants: Mapping[str, NDArray[Any]],
    ) -> list[str] | None:
        """Return the outputs of a standard node as constants, if they do not depend on what the model's inputs hold."""
        match proto.op_type, node.outputs, list(types.values()):
            case "Constant", [name], [] if isinstance(value := node.settings.get("value"), np.ndarray):
                return [self.builder.set_constant(name, value)]
            case "Shape", [name], [type]:
                sizes = type.dims[node.settings.get("start") : node.settings.get("end")]
                return [self.builder.set_sizes(node, name, sizes)]
            case "Size", [name], [type]:
                return [self.builder.set_sizes(node, name, prod(type.dims))]
        arrays = None
        if proto.op_type == "CastLike" and proto.input[0] in constants:
            like = np.zeros((), types[proto.input[1]].dtype)
            constants = {**constants, proto.input[1]: like}
            node = replace(node, inputs=(node.inputs[0], self.builder.add_constant("like", like)))
        has_body = any(isinstance(value, onnx.GraphProto) for value in node.settings.values())
        if len(constants) == len(types) and not has_body:
            if implementation := OPERATORS.get(operator_of(proto.op_type, proto)):
                with suppress(Error):  # onnx.reference may know attributes and types that the library does not
                    return self._add(node, implementation, scope)
            arrays = definitions.reference_outputs(proto, scope.opsets, constants) if all(proto.output) else None
        return [self.builder.set_constant(name, array) for name, array in zip(node.outputs, arrays or ())]

    def _inline(self, function: onnx.FunctionProto, caller: onnx.NodeProto, node: Node, outer: Scope) -> list[str]:
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, node.inputs))
        versions = {**outer.opsets, **opsets(function.opset_import)}
        scope = replace(outer, opsets=versions, names=names, depth=outer.depth + 1)
        protos = definitions.body(function, caller)
        for proto in protos:
            proto.input[:] = [name if names.get(name) != "" else "" for name in proto.input]
        self.translate(protos, scope)
        return _results(function.output[: len(node.outputs)], scope, node)

    def _inline_graph(self, attribute: str, node: Node, scope: Scope, inputs: Sequence[str]) -> list[str]:
        graph = node.settings.get(attribute, onnx.GraphProto())
        given = {own.name: name for own, name in zip(graph.input, inputs)}
        inner = replace(scope, names=scope.names | given, depth=scope.depth + 1)
        for tensor in graph.initializer:
            inner.names[tensor.name] = self.builder.add_constant(tensor.name, to_array(tensor, self.path))
        self.translate(graph.node, inner)
        return _results([output.name for output in graph.output], inner, node)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            match value:
                case list():
                    return tuple(map(plain, value))
                case bytes():
                    return value.decode(errors="replace")
                case onnx.TensorProto():
                    return to_array(value, self.path)
            return value

        if attribute.ref_attr_name:
            raise Error(f"the attribute {attribute.name!r} refers to another, outside any function")
        return plain(onnx.helper.get_attribute_value(attribute))


def _kind(proto: onnx.NodeProto, scope: Scope) -> Hashable:
    """Return all that a node says but for names."""
    attributes = (attribute.SerializeToString() for attribute in proto.attribute)
    return operator_of(proto.op_type, proto), scope.opsets.get(domain_of(proto)), *map(bool, proto.output), *attributes


def operator_of(name: str, message: onnx.NodeProto | onnx.FunctionProto) -> str:
    """Return an operator's qualified name, which starts with its domain unless that is the standard one."""
    qualified = f"{domain}.{name}" if (domain := domain_of(message)) else name
    return f"{qualified}:{message.overload}" if message.overload else qualified


def _results(names: Sequence[str], scope: Scope, node: Node) -> list[str]:
    results = [scope.names.get(name, "") for name in names]
    if len(results) < len(node.outputs) or any(wanted and not found for wanted, found in zip(node.outputs, results)):
        raise Error("its body does not give all its outputs")
    return results
