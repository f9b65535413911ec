"""Expressions and buffers as Python objects with operators, for `te` lambdas, TVMScript and its macros."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes, limits, ops
from sketchtune.ir.expr import Buffer, Expr, Extern, Handle, Load
from sketchtune.ir.index import Index, Symbolic
from sketchtune.ir.ops import as_index
from sketchtune.ir.sizes import is_fixed
from sketchtune.ir.spelling import Speller


def _binary(name: str) -> tuple[Callable[[Value, Any], Value], Callable[[Value, Any], Value]]:
    return (lambda a, b: infix(name, a, b)), (lambda a, b: infix(name, b, a))


class Value:
    """A scalar expression. It knows its depth and size, so that one past the limits is refused as it is made.

    Floats that are made of integers and Python numbers alone, as `0.1 * i` is, have no precision of their own. They
    are float32 in `expr`. `precise` is the same value with those in float64, and takes its place beside a float64.
    """

    __array_ufunc__ = None  # makes `np.float32(2) * value` come here

    precise: Expr | None = None

    def __init__(self, expr: Expr, *parts: object, precise: Expr | None = None) -> None:
        """`parts` are the operands of `expr`, whose depths and sizes are known and need no new walk."""
        measured = [part for part in parts if isinstance(part, Value)]
        if isinstance(expr, Index) or not measured:
            measured = [Value(child) for child in ops.children(expr)]
        self.expr = expr
        if precise is not None and precise != expr:
            self.precise = precise
        self.depth: int = 1 + max((part.depth for part in measured), default=0)
        self.size: int = 1 + sum(part.size for part in measured)
        fix = "use a reduction, or compute a part of it in a stage of its own"
        limits.require(self.depth, limits.EXPRESSION_DEPTH, "the depth of this expression", fix)
        limits.require(self.size, limits.EXPRESSION_SIZE, "the size of this expression", fix)

    @property
    def dtype(self) -> str:
        return ops.index_dtype(self.expr) if isinstance(self.expr, Index) else self.expr.dtype

    def astype(self, dtype: str) -> Value:
        return cast(self, dtype)

    def equal(self, other: Any) -> Value:
        return apply("eq", self, other)

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __mod__, __rmod__ = _binary("floormod")
    __pow__, __rpow__ = _binary("pow")
    __and__, __rand__ = _binary("bitand")
    __or__, __ror__ = _binary("bitor")
    __xor__, __rxor__ = _binary("bitxor")
    __lshift__, __rlshift__ = _binary("shl")
    __rshift__, __rrshift__ = _binary("shr")
    __lt__, __gt__ = _binary("lt")[0], _binary("gt")[0]
    __le__, __ge__ = _binary("le")[0], _binary("ge")[0]
    __eq__, __ne__ = _binary("eq")[0], _binary("ne")[0]  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __pos__(self) -> Value:
        return self

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("not" if self.dtype == "bool" else "bitnot", self)

    def __bool__(self) -> bool:
        raise Error(
            "Python's `if`, `and`, `or`, `not`, `min`, `max` and `a < b < c` cannot take an expression here; "
            "use if_then_else, all, any, min or max from te or T"
        )

    def __float__(self) -> float:
        raise Error(
            "Python's `float` and the functions of `math` cannot take an expression; "
            "use .astype, or exp, sqrt and the others from te or T"
        )

    def __repr__(self) -> str:
        return Speller().expr(self.expr)


class Array:
    """A buffer that can be subscripted."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.name = buffer.name
        self.dtype = buffer.dtype
        self.ndim = len(buffer.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(Value(size.size) if isinstance(size, Symbolic) else size for size in self.buffer.shape)

    def __getitem__(self, key: Any) -> Any:
        items = as_tuple(key)
        if len(items) != self.ndim:
            raise Error(f"{self.name} has {self.ndim} dimensions but is given {len(items)} indices")
        load = Load(self.buffer, tuple(map(to_index, items)))
        if not any(map(_has_weak_floats, items)):
            return Value(load)
        precise = Load(self.buffer, tuple(to_index(_precise(item)) for item in items))
        return Value(precise) if self.dtype == "float64" else Value(load, precise=precise)

    def __iter__(self) -> Iterator[Any]:
        # Python would otherwise subscript it with 0, 1, 2, ... for ever.
        raise Error(f"{self.name} is one tensor, not a sequence; put it in a list, or subscript it")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name}, shape={self.shape}, dtype={self.dtype})"


def operand(value: object) -> ops.Operand:
    """Convert a Python object to an operand for `ops`."""
    match value:
        case Value():
            if value.dtype not in dtypes.DTYPES:
                raise Error(f"a value of type {value.dtype!r} can only be passed to an intrinsic")
            return value.expr
        case np.generic() if value.dtype.kind == "f" or value.dtype.name in dtypes.DTYPES:
            return operand(value.item())
        case bool() | int() | float():
            return value
        case Handle():
            return Extern("value_of", (value,), "int32")
        case Array() if not value.ndim:
            return Load(value.buffer, ())
        case Array():
            raise Error(f"{value.name} is a whole tensor where a number is needed; subscript it")
    raise Error(f"expected a number or an expression, not {describe(value)}")


def as_tuple(value: object) -> tuple[Any, ...]:
    """The items of a tuple or a list; any other value is a tuple of one."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def describe(value: object) -> str:
    name = type(value).__name__.lstrip("_").lower()
    return "None" if value is None else f"{'an' if name.startswith(tuple('aeio')) else 'a'} {name}"


def apply(name: str, *args: object) -> Value:
    operands = list(map(operand, args))
    precise = [operand(_precise(arg)) for arg in args]
    if any(getattr(each, "dtype", None) == "float64" for each in operands):
        return Value(ops.op(name, *precise), *args)
    expr = ops.op(name, *operands)
    if "float32" in (expr.dtype, *(getattr(each, "dtype", None) for each in operands)) and all(map(_is_weak, args)):
        first = name in ops.CHOICES  # which is the condition
        precise[first:] = [ops.cast(each, "float64") for each in precise[first:]]
    elif any(map(_has_weak_floats, args)):
        # Beside a float of a stated type, the precision is settled.
        precise = [plain if dtypes.is_float(getattr(plain, "dtype", "")) else x for x, plain in zip(precise, operands)]
    else:
        return Value(expr, *args)
    return Value(expr, *args, precise=ops.op(name, *precise))


def _precise(value: Any) -> Any:
    """Return the form of a value that is combined with a float64: `precise`, if it has one."""
    return Value(value.precise, value) if _has_weak_floats(value) else value


def _has_weak_floats(value: object) -> bool:
    return isinstance(value, Value) and value.precise is not None


def _is_weak(value: object) -> bool:
    """Whether an operand has no float type of its own."""
    if isinstance(value, Value) and value.precise is not None and value.precise.dtype == "float64":
        return True
    return not isinstance(value, Value | Array) or not dtypes.is_float(value.dtype)


def infix(name: str, a: object, b: object) -> Value:
    """Apply one of Python's binary operators: `&` and `|` join conditions, and a small whole power is a product."""
    if name in ("bitand", "bitor") and all(getattr(x, "dtype", None) == "bool" for x in (a, b)):
        name = name.removeprefix("bit")
    if name == "pow" and type(b) is int and 2 <= b <= 4:
        return apply("mul", a if b == 2 else infix("pow", a, b - 1), a)
    return apply(name, a, b)


def cast(value: object, dtype: object) -> Value:
    name = "index" if dtype == "index" else dtype_name(dtype)
    expr = ops.cast(operand(value), name)
    if not isinstance(value, Value) or value.precise is None:
        return Value(expr, value)
    if name == "float64":
        return Value(ops.cast(value.precise, name), value)
    is_settled = dtypes.is_float(name) and dtypes.is_float(value.dtype)
    return Value(expr, value, precise=None if is_settled else ops.cast(value.precise, name))


def dtype_name(dtype: Any) -> str:
    """The name of an element type, given as that name, or as NumPy's or PyTorch's type."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        dtype = np.dtype(dtype).name
    elif type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    name = getattr(dtype, "dtype_name", dtype)  # `T.float32`
    if isinstance(name, str) and (name := {"float": "float32", "int": "int32"}.get(name, name)) in dtypes.DTYPES:
        return name
    raise Error(f"unknown dtype {dtype!r}; the dtypes are {', '.join(dtypes.DTYPES)}")


def to_index(value: object) -> Index:
    """A subscript, a size or a bound as an index."""
    expr = operand(value)
    if isinstance(expr, float) or (not isinstance(expr, int) and dtypes.is_float(expr.dtype)):
        raise Error("an index or a size must be an integer; divide with //, or cast it")
    return Index(int(expr)) if isinstance(expr, int) else as_index(expr)


def extent_of(size: Index) -> int:
    """The inverse of `size_of`: a number, or a `Symbolic` over size variables."""
    if not is_fixed(size):
        raise Error("a size must be made of constants and size variables, not of loop variables or loaded values")
    if size.terms:
        return Symbolic(size)
    if size.const < 0:
        raise Error(f"a size cannot be negative, and this one is {size.const}")
    limits.require(size.const, limits.ELEMENTS, "this size", "use a smaller one")
    return size.const


def shape_of(sizes: object, convert: Callable[[Any], Index] = to_index) -> tuple[int, ...]:
    items = as_tuple(sizes)
    limits.require(len(items), limits.RANK, "the number of dimensions", "merge some")
    if any(size is None or isinstance(size, range) for size in items):
        raise Error(
            'a size that varies is a variable, such as n = te.var("n") or n = T.int32(); put that in the shape, '
            "and give the finished program its range: func.specialize(n=range(1, 513))"
        )
    shape = tuple(extent_of(convert(size)) for size in items)
    known = prod(size for size in shape if size < Symbolic.BOUND)
    limits.require(known, limits.ELEMENTS, "the number of elements", "use a smaller shape")
    return shape
