"""What the names in `T` evaluate to: descriptions, which take effect when the parser meets them in a statement."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from sketchtune.errors import Error
from sketchtune.ir import dtypes, ops
from sketchtune.ir.expr import Expr, Extern, Handle
from sketchtune.ir.index import Index, Size, Var
from sketchtune.ir.sizes import ranged_size, size_of
from sketchtune.ir.stmt import LoopKind
from sketchtune.language.script.source import Source
from sketchtune.language.value import Array, Value, cast, describe, operand


@dataclass(frozen=True)
class Span:
    """`range(start, stop, step)`, of a loop or an axis."""

    start: Any
    stop: Any
    step: Any = 1
    reduce: bool = False


@dataclass(frozen=True)
class Loops:
    spans: tuple[Span, ...]
    kind: LoopKind = "serial"
    thread: str | None = None
    annotations: Any = None


@dataclass(frozen=True)
class BlockHeader:
    name: str
    spans: tuple[Span, ...]  # the axes, in the oldest dialect


class Init:
    """The header of `with T.init():`."""


@dataclass(frozen=True)
class BlockAxis:
    span: Span
    binding: Any


@dataclass(frozen=True)
class Directive:
    """A call that is a whole statement, such as `T.where(...)`."""

    name: Literal["where", "reads", "writes", "block_attr", "func_attr", "bind", "store", "evaluate"]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Declaration:
    """A buffer's declaration, unchecked. Python evaluates annotations too, but only the parser can locate an error."""

    shape: Any
    dtype: Any = None
    data: Any = None
    strides: Any = None
    elem_offset: Any = None
    scope: Any = "global"
    align: Any = None
    offset_factor: Any = None
    buffer_type: Any = None
    axis_separators: Any = None
    layout: Any = None
    sizes: Any = None
    byte_offset: Any = None
    annotations: Any = None
    name: Any = None


@dataclass(frozen=True)
class Table:
    """What `T.allocate_const` gives."""

    values: Any
    declaration: Declaration


@dataclass(frozen=True)
class Macro:
    """A function under `@T.macro`, with the names around it. Its body is read in the place of each call."""

    definition: ast.FunctionDef
    source: Source
    outside: Mapping[str, Any]


@dataclass(frozen=True)
class Expansion:
    """A call of a macro."""

    macro: Macro
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Match:
    source: Any
    declaration: Declaration


class Unmatched:
    """A `T.handle` parameter, until `T.match_buffer` gives it a shape."""

    def __init__(self, dtype: Any = None, storage_scope: Any = None) -> None:
        """The type that it points to is the buffer's to state."""

    def __class_getitem__(cls, _: object) -> Unmatched:  # `T.Ptr[T.float32]`
        return cls()


class BufferType:
    """`T.Buffer`, called or subscripted."""

    def __call__(self, *args: Any, **options: Any) -> Declaration:
        return Declaration(*args, **options)

    def __getitem__(self, key: Any) -> Declaration:
        typed = isinstance(key, tuple) and len(key) == 2 and isinstance(key[1], str | ScalarType)
        return Declaration(*key) if typed else Declaration(key)


@dataclass(frozen=True)
class ScalarType:
    """`T.float32` and the like: an annotation, a constant or a cast; with no argument or a range, a size variable."""

    dtype_name: str

    def __call__(self, value: Any = None, *, is_size_var: bool = False) -> Value:
        match value:
            case Loops((Span(int(start), int(stop), int(step)),)) if step:  # what `range` gives within a script
                value = range(start, stop, step)
        is_size = value is None or isinstance(value, range)
        if is_size and self.dtype_name not in dtypes.INTEGERS:
            raise Error(f"a size variable is an integer; make a {self.dtype_name} a parameter, or give it a value")
        if is_size:
            return SizeVariable(values=value)
        return cast(float(value) if isinstance(value, str) else value, self.dtype_name)


class SizeVariable(Value):
    """A size, which may have a range of values. It takes the name that it is first bound to."""

    def __init__(self, name: str = "", values: range | None = None) -> None:
        self.values = values
        self.variable = Size(name) if values is None else ranged_size(name or "a size", values)
        self.variable.name = name
        super().__init__(self.variable.index)


class Counter(Value):
    """A loop variable as the script sees it: `start + var * step`, where `var` counts from 0."""

    def __init__(self, var: Var, start: Index, step: int) -> None:
        super().__init__(var.index * step + start)
        self.start, self.stop, self.step = start, Value(start + size_of(var.extent) * step), step


@dataclass(frozen=True)
class Intrinsic:
    """Any name that `T` does not define. A call of it is kept as it is written."""

    name: str

    def __getattr__(self, name: str) -> Intrinsic:
        if name.startswith("_"):
            raise AttributeError(name)
        return Intrinsic(f"{self.name}.{name}")

    @property
    def refusal(self) -> Error:
        return Error(f"T.{self.name} is not supported; write it with loops, blocks, loads, stores and math")

    def __getitem__(self, _: object) -> None:
        raise self.refusal

    def __call__(self, *args: Any, dtype: Any = None, **options: Any) -> Value:
        try:
            kept = tuple(map(_argument, args))
        except Error:
            raise self.refusal from None
        if options:
            raise self.refusal
        if dtype is None:  # `T.call_extern("float32", ...)` states it first; `T.dp4a(x, y)` has its argument's
            stated = [arg for arg in kept[:1] if arg in dtypes.DTYPES]
            dtype = [*stated, *(arg.dtype for arg in args if isinstance(arg, Value)), "int32"][0]
        dtype = getattr(dtype, "dtype_name", dtype)
        if not isinstance(dtype, str) or dtype == "index":
            raise Error(f'the dtype of T.{self.name} must be a name such as "float32"')
        return Value(Extern(self.name, kept, dtype), *args)


def named(found: object) -> str:
    """Describe a value for an error: by its name, if it is or calls what `T` does not define."""
    match found:
        case Intrinsic(name) | Value(expr=Extern(name)):
            return f"T.{name}"
        case Array():
            return f"the buffer {found.name}"
    return describe(found)


def _argument(arg: Any) -> Expr | Handle | str:
    if isinstance(arg, Value | Handle | str):
        return arg.expr if isinstance(arg, Value) else arg
    number = operand(arg)
    if isinstance(number, bool | int | float):
        return ops.const(number, {bool: "bool", int: "index"}.get(type(number), "float32"))
    return number
