"""The buffers of a script: parameters, allocations and views, from their declarations."""

import ast
import re
from dataclasses import replace
from typing import Any

from sketchtune.errors import Error
from sketchtune.ir.expr import Buffer
from sketchtune.ir.index import Index, Var
from sketchtune.ir.sizes import size_of
from sketchtune.language.script.buffers import Alias, ScriptBuffer, memory_of, region_of, strides_of
from sketchtune.language.script.forms import Declaration, Loops, Match, ScalarType, SizeVariable, Unmatched, named
from sketchtune.language.script.interpreter import Interpreter
from sketchtune.language.value import Value, as_tuple, dtype_name, shape_of, to_index

_DECLARING = ("Buffer", "alloc_buffer", "decl_buffer", "buffer_decl", "sblock_alloc_buffer", "allocate")
_SHAPE_ARGUMENT = {**dict.fromkeys(_DECLARING, 0), "match_buffer": 1}


class Declarations:
    def __init__(self, interpreter: Interpreter) -> None:
        self.interpreter = interpreter
        self.parameters: dict[Unmatched, Buffer | None] = {}
        self._places: dict[Unmatched, ast.arg] = {}
        self._in_shapes: set[Var] = set()

    def read_signature(self, function: ast.FunctionDef) -> None:
        source, names, spec = self.interpreter.source, self.interpreter.names, function.args
        if spec.vararg or spec.kwarg or spec.kwonlyargs or spec.defaults:
            raise source.error(function, "a program takes plain parameters, with no defaults, *args or **keywords")
        args, in_shapes = [*spec.posonlyargs, *spec.args], _names_in_shapes(function)
        # An integer parameter that is part of a shape is a size: `specialize` fixes it, and no call passes it.
        sizes = [a for a in args if a.arg in in_shapes and getattr(a.annotation, "attr", "").startswith("int")]
        names.update({arg.arg: SizeVariable(arg.arg) for arg in sizes})
        for stmt in function.body:  # TVM prints `n = T.int32()` below a signature that uses `n`
            match stmt:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(attr="int32" | "int64"), given) as call):
                    match given:
                        case [] | [ast.Call(ast.Name("range"))]:
                            values = self.interpreter.value(call).values if given else None
                            self.interpreter.sizes[name] = SizeVariable(name, values)
        types = {arg: self.interpreter.value(arg.annotation) if arg.annotation else Unmatched for arg in args}
        for arg in (arg for arg in args if arg not in sizes):
            try:
                self._parameter(arg, types[arg])
            except Exception as error:
                raise source.error(arg, error) from None

    def _parameter(self, arg: ast.arg, kind: object) -> None:
        names, slot = self.interpreter.names, Unmatched()
        if arg.arg in names:
            raise Error(f"two parameters are named {arg.arg}; rename one")
        self._places[slot] = arg
        if isinstance(kind, Declaration):
            self.parameters[slot] = buffer = self.buffer(arg.arg, kind)
            names[arg.arg] = ScriptBuffer(buffer)
        elif isinstance(kind, ScalarType):
            self.parameters[slot] = buffer = Buffer(arg.arg, (), kind.dtype_name, scalar=True)
            names[arg.arg] = ScriptBuffer(buffer)[()]
        elif kind is Unmatched or isinstance(kind, Unmatched):
            self.parameters[slot], names[arg.arg] = None, slot
        else:
            kinds = 'a T.Buffer((m, n), "float32"), a T.handle, or a scalar such as T.float32'
            raise Error(f"a parameter is {kinds}, not {named(kind)}")

    def signature(self) -> tuple[Buffer, ...]:
        buffers: dict[str, Buffer] = {}
        for slot, buffer in self.parameters.items():
            place = self._places[slot]
            if buffer is None:
                raise self.interpreter.source.error(place, f"{place.arg} has no shape; use T.Buffer or T.match_buffer")
            if buffers.setdefault(buffer.name, buffer) is not buffer:
                raise self.interpreter.source.error(place, f"two parameters are named {buffer.name}; rename one")
        return tuple(buffers.values())

    def buffer(self, name: str, declared: Declaration) -> Buffer:
        shape = shape_of(declared.shape, self._size)
        self._in_shapes.update(*(size_of(extent).vars for extent in shape))
        if not isinstance(declared.scope, str) or declared.data is not None:
            raise Error(f"{name} must have a string for its scope, and no data=; for a view, use T.match_buffer")
        dtype, scope = dtype_name("float32" if declared.dtype is None else declared.dtype), declared.scope or "global"
        sizes = declared.sizes and tuple(size_of(extent) for extent in shape_of(declared.sizes, self._size))
        if sizes and (declared.strides or len(sizes) != len(shape) or any(n.hi > m for n, m in zip(sizes, shape))):
            raise Error(f"the sizes of {name} must lie within its shape, and it cannot have strides as well")
        dense = Buffer(name, shape, dtype, scope, sizes=sizes or None)
        self._settle_layout(declared, ScriptBuffer(dense))
        strides = [to_index(stride) for stride in declared.strides or ()]
        if strides in ([], strides_of(dense)):
            return dense
        steps = tuple(stride.const for stride in strides)
        if any(stride.terms for stride in strides) or not _keeps_apart(steps, shape):
            raise Error(
                f"the strides of {name} must be one constant for each dimension, under which no elements overlap"
            )
        return Buffer(name, shape, dtype, scope, steps)

    def on_data(self, name: str, declared: Declaration) -> ScriptBuffer:
        """Read a declaration with `data=`: a handle parameter's buffer, or another spelling of a buffer's elements."""
        own = replace(declared, data=None, elem_offset=None)
        if declared.byte_offset is not None:
            raise Error(f"{name} cannot have a byte_offset; give its elem_offset")
        if isinstance(declared.data, Unmatched) and declared.elem_offset is None:
            return ScriptBuffer(self.match(name, Match(declared.data, own)))
        base, buffer = memory_of(declared.data), self.buffer(name, own)
        if buffer.dtype != base.dtype:
            raise Error(f"{name} must have the dtype of {base.name}, which is {base.dtype}; T.reinterpret its elements")
        offset = to_index(0 if declared.elem_offset is None else declared.elem_offset)
        is_same = (buffer.shape, strides_of(buffer), offset) == (base.shape, strides_of(base), Index(0))
        return ScriptBuffer(base) if is_same else Alias(buffer, base, offset)

    def match(self, name: str, match: Match) -> Buffer:
        """Read a `T.match_buffer`, which gives a handle parameter its buffer or makes a view of a region."""
        declared = match.declaration
        if isinstance(match.source, Unmatched):
            if self.parameters.get(match.source, True):
                raise Error("this handle has a buffer already; match each parameter once")
            self.parameters[match.source] = buffer = self.buffer(name, declared)
            return buffer
        window = region_of(match.source, exact=True)
        stated = as_tuple(declared.shape)
        for size, actual in zip(reversed(stated), reversed(window.sizes)):
            self._settle(size, Value(size_of(actual)))
        shape, base = shape_of(stated, self._size), window.buffer
        if list(map(size_of, (1,) * (len(window.sizes) - len(shape)) + shape)) != list(map(size_of, window.sizes)):
            raise Error(f"{name} has the shape {shape}, but its region of {base.name} has {window.sizes}")
        if declared.dtype is not None and dtype_name(declared.dtype) != base.dtype:
            raise Error(f"{name} must have the dtype of {base.name}, which is {base.dtype}")
        view = Buffer(name, shape, base.dtype, base.scope, window=window)
        self._settle_layout(declared, ScriptBuffer(view))
        return view

    def _size(self, size: Any) -> Index:
        if isinstance(size, Loops):  # what `range` gives within a script
            raise Error("a size that varies is a variable, such as n = T.int32(range(1, 513)); put that in the shape")
        return to_index(self.interpreter.quoted_size(size) if isinstance(size, str) else size)

    def _settle_layout(self, declared: Declaration, buffer: ScriptBuffer) -> None:
        self._settle(declared.elem_offset, buffer.elem_offset)
        for stated, actual in zip(declared.strides or (), buffer.strides):
            self._settle(stated, actual)

    def _settle(self, stated: object, actual: Value) -> None:
        """Bind a size variable to its actual value, if it only names a stride, an offset or the size of a view."""
        if (
            isinstance(stated, SizeVariable)
            and stated.expr == stated.variable.index
            and stated.variable not in self._in_shapes
        ):
            stated.expr = actual.expr


def _keeps_apart(strides: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    reach = 0
    for stride, extent in sorted(zip(strides, shape)):
        if extent > 1 and stride <= reach:
            return False
        reach += stride * max(extent - 1, 0)
    return len(strides) == len(shape)


def _names_in_shapes(function: ast.FunctionDef) -> set[str]:
    shapes: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Attribute(attr=name)) if name in _SHAPE_ARGUMENT:
                shapes += node.args[_SHAPE_ARGUMENT[name] :][:1] + [k.value for k in node.keywords if k.arg == "shape"]
            case ast.Subscript(ast.Attribute(attr="Buffer")):
                shapes.append(node.slice)
    words = (getattr(node, "id", getattr(node, "value", None)) for shape in shapes for node in ast.walk(shape))
    return {name for word in words if isinstance(word, str) for name in re.findall(r"\w+", word)}
