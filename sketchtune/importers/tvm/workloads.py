"""A saved module as a function of ours. It is printed as TVMScript, so that the parser checks it as any other text."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sketchtune.errors import Error
from sketchtune.importers.tvm.nodes import Graph, Node
from sketchtune.ir import limits
from sketchtune.ir.spelling import Namer, identifier, literal
from sketchtune.language.func import PrimFunc, parse

_LENGTH_BYTES = 8  # in front of the JSON
_LOOPS = ("serial", "parallel", "vectorized", "unroll", "thread_binding")
_REDUCE = 2  # among the kinds of axes
_OPERANDS = ("a", "b", "condition", "true_value", "false_value")


def function_from_base64(text: str) -> PrimFunc:
    return function_from_json(base64.b64decode(text)[_LENGTH_BYTES:])


def function_from_json(text: str | bytes) -> PrimFunc:
    """The module's only function. TVM calls them all "main", so it is named after its last parameter."""
    functions = [function for _, function in Graph(text).root.pairs("functions")]
    if [function.kind for function in functions] != ["PrimFunc"]:
        raise Error("it is not a module of one PrimFunc")
    func = parse(Printer().function(functions[0]), filename="its script")
    return replace(func, name=func.buffers[-1].name)


class Printer:
    def __init__(self) -> None:
        self._names: dict[Node, str] = {}
        self._namer = Namer()
        self._sizes: list[str] = []
        self._room = limits.SOURCE_BYTES  # A node is printed at each use, so a short log can stand for a huge text.

    def name(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = self._namer.fresh(identifier(node.text("name", "name_hint")))
        return self._names[node]

    def function(self, node: Node) -> str:
        buffers, params, matches = dict(node.pairs("buffer_map")), [], []
        for param in node.items("params"):
            if param in buffers or param.child("ty").kind == "BufferType":
                params.append(f"{(handle := self._namer.fresh('handle'))}: T.handle")
                matches.append((buffers.get(param, param), handle))
            else:
                params.append(f"{self.name(param)}: T.{identifier(param.dtype)}")
        lines = [
            f"{self.name(buffer)} = T.match_buffer({handle}, {self._layout(buffer)})" for buffer, handle in matches
        ]
        lines += [f"T.func_attr({self._attributes(node.child('attrs'), '__dict__')})", *self._stmt(node.child("body"))]
        sizes = [f"{name} = T.int32()" for name in self._sizes]
        return "\n".join(_suite(f"def main({', '.join(params)})", [*sizes, *lines]))

    def _layout(self, buffer: Node) -> str:
        own = buffer.child("ty") if buffer.kind == "Var" else buffer
        pointer = own.child("data").child("ty", "type_annotation")
        scope = next((each.text("storage_scope") for each in (own, pointer) if "storage_scope" in each.fields), "")
        shape, strides = self._listed(own.items("shape")), self._listed(own.items("strides"))
        return f"[{shape}], {literal(own.dtype)}, strides=[{strides}], scope={literal(scope)}"

    def _stmt(self, node: Node) -> Iterator[str]:
        self._spend("pass")
        match node.kind:
            case "None":
                pass
            case "SeqStmt":
                for each in node.items("seq"):
                    yield from self._stmt(each)
            case "For":
                kind, var = _LOOPS[int(node.fields["kind"])], self.name(node.child("loop_var"))
                options = f", step={self.expr(step)}" if (step := node.child("step")) else ""
                if kind == "thread_binding":
                    options += f", thread={literal(node.child('thread_binding').text('thread_tag'))}"
                loop = f"T.{kind}({self._range(node)}{options}, annotations={self._attributes(node, 'annotations')})"
                yield from _suite(f"for {var} in {loop}", [*self._stmt(node.child("body"))])
            case "BlockRealize":
                yield from _suite(
                    f"with T.block({literal(node.child('block').text('name_hint'))})", [*self._block(node)]
                )
            case "BufferStore":
                yield f"{self._element(node)} = {self.expr(node.child('value'))}"
            case "IfThenElse":
                yield from _suite(f"if {self.expr(node.child('condition'))}", [*self._stmt(node.child("then_case"))])
                yield from _suite("else", [*self._stmt(node.child("else_case"))])
            case "LetStmt" | "Bind":
                yield f"{self.name(node.child('var'))} = {self.expr(node.child('value'))}"
                yield from self._stmt(node.child("body"))
            case "AttrStmt":
                yield f"T.attr(0, {literal(node.text('attr_key'))})"
                yield from self._stmt(node.child("body"))
            case "Evaluate":
                yield f"T.evaluate({self.expr(node.child('value'))})"
            case kind:
                raise Error(f"a statement of the kind {kind} is not supported")

    def _block(self, realize: Node) -> Iterator[str]:
        block = realize.child("block")
        for axis, value in zip(block.items("iter_vars"), realize.items("iter_values"), strict=True):
            kind = "reduce" if int(axis.fields["iter_type"]) == _REDUCE else "spatial"
            span = self._range(axis.child("dom"))
            yield f"{self.name(axis.child('var'))} = T.axis.{kind}(({span}), {self.expr(value)})"
        yield f"T.where({self.expr(realize.child('predicate'))})"
        # Only their order counts, which is that of a trace's buffer indices.
        yield f"T.reads({', '.join(self.name(each.child('buffer', 'source')) for each in block.items('reads'))})"
        for buffer in block.items("alloc_buffers"):
            yield f"{self.name(buffer)} = T.alloc_buffer({self._layout(buffer)})"
        for match in block.items("match_buffers"):
            view, source = match.child("buffer"), match.child("source")
            spans = ", ".join(self._range(span, ":") for span in source.items("region")) or "()"
            region = f"{self.name(source.child('buffer', 'source'))}[{spans}]"
            yield f"{self.name(view)} = T.match_buffer({region}, {self._layout(view)})"
        yield f"T.block_attr({self._attributes(block, 'annotations')})"
        if init := block.child("init"):
            yield from _suite("with T.init()", [*self._stmt(init)])
        yield from self._stmt(block.child("body"))

    def _range(self, node: Node, between: str = ", ") -> str:
        start = self.expr(node.child("min"))
        return f"{start}{between}{start} + {self.expr(node.child('extent'))}"

    def _element(self, node: Node) -> str:
        if node.child("predicate"):
            raise Error("an access with a predicate is not supported")
        return f"{self.name(node.child('buffer', 'source'))}[{self._listed(node.items('indices')) or '()'}]"

    def _listed(self, nodes: list[Node]) -> str:
        return ", ".join(map(self.expr, nodes))

    def expr(self, node: Node) -> str:
        match node.kind:
            case "IntImm" if node.dtype == "int32":
                return self._spend(str(node.plain))
            case "IntImm" | "FloatImm":
                number = node.plain if node.kind == "IntImm" else literal(repr(node.plain))
                return self._spend(f"T.{identifier(node.dtype)}({number})")
            case "StringImm":
                return self._spend(literal(node.plain))
            case "Var":
                self._sizes += [] if node in self._names else [self.name(node)]
                return self._spend(self.name(node))
            case "BufferLoad":
                return self._element(node)
            case "Cast":
                return f"T.Cast({literal(node.dtype)}, {self.expr(node.child('value'))})"
            case "Let":
                binding = f"{self.name(node.child('var'))}: {self.expr(node.child('value'))}"
                return f"T.Let({self.expr(node.child('body'))}, where={{{binding}}})"
            case "Call" if node.child("op").kind == "Op":
                name = identifier(node.child("op").plain.rpartition(".")[2])
                return f"T.{name}({', '.join([*map(self.expr, node.items('args')), f'dtype={literal(node.dtype)}'])})"
            case kind if operands := [node.child(name) for name in _OPERANDS if name in node.fields]:
                return f"T.{identifier(kind)}({self._listed(operands)})"
        raise Error(f"an expression of the kind {node.kind} is not supported")

    def _attributes(self, node: Node, name: str) -> str:
        """Print the attributes that are plain data. The others are for TVM's own passes."""
        items = []
        for key, value in node.pairs(name):
            with suppress(LookupError):
                items.append(f"{literal(key if isinstance(key, str) else key.plain)}: {self._data(value)}")
        return f"{{{', '.join(items)}}}"

    def _data(self, node: Node) -> str:
        match node.kind:
            case "Array":
                return self._spend(f"[{', '.join(map(self._data, node.items()))}]")
            case "IntImm" | "FloatImm":
                return self.expr(node)
            case "String" | "StringImm" | "int" | "bool" | "float":
                return self._spend(literal(node.plain))
        raise LookupError

    def _spend(self, text: str) -> str:
        self._room -= len(text)
        limits.require(limits.SOURCE_BYTES - self._room, limits.SOURCE_BYTES, "the size of its script", "split it up")
        return text


def _suite(header: str, lines: list[str]) -> list[str]:
    return [f"{header}:", *(f"    {line}" for line in lines or ["pass"])]
