"""The operators, and the constructors that keep expressions typed, folded and in normal form.

Values follow NumPy: integers wrap, `floordiv` and `floormod` round down and give 0 for a zero integer divisor, `min`
and `max` pass NaN on, `round` goes to even. `select`, `if_then_else`, `and` and `or` evaluate only what they need.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir import dtypes
from sketchtune.ir.expr import Const, Expr, Extern, Handle, Load, Op
from sketchtune.ir.index import MEMORY, Digit, Index, Opaque, Var

ARITHMETIC = ("add", "sub", "mul", "div", "floordiv", "floormod", "min", "max", "neg", "abs")
BITWISE = ("bitand", "bitor", "bitxor", "bitnot", "shl", "shr")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = ("and", "or", "not")
CHOICES = ("if_then_else", "select")
MATH = ("exp", "log", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos", "pow", "floor", "ceil", "round")
OPERATORS = (*ARITHMETIC, *BITWISE, *COMPARISONS, *LOGIC, *CHOICES, *MATH, "cast")

TRUE = Const(True, "bool")
FALSE = Const(False, "bool")

Operand = Expr | bool | int | float


def const(value: bool | int | float, dtype: str) -> Expr:
    """`value` as the nearest number of that type; integers wrap."""
    if dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            return Const(float(np.array(value, dtypes.numpy(dtype))), dtype)
    if dtype == "bool":
        return Const(bool(value), dtype)
    if isinstance(value, float) and not np.isfinite(value):
        raise Error(f"{value} is not a value of {dtype}; use a float type, or T.min_value and T.max_value")
    if dtype == "index":
        return Index(int(value))
    lo, hi = dtypes.limits(dtype)
    return Const((int(value) - lo) % (hi - lo + 1) + lo, dtype)


def cast(value: Operand, dtype: str) -> Expr:
    if isinstance(value, bool | int | float):
        return const(value, dtype)
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(value.value, dtype)
    if isinstance(value, Index) and not value.terms:
        return const(value.const, dtype)
    if dtype == "index" and (exact := _as_index(value)):
        return exact
    return _node("cast", (value,), dtype)


def index(value: Operand) -> Index:
    """An integer expression as an index."""
    result = cast(value, "index")
    assert isinstance(result, Index)
    return result


def op(name: str, *operands: Operand) -> Expr:
    """Apply an operator. A Python number takes the type of the operand beside it."""
    if name in LOGIC:
        return _logic(name, [cast(operand, "bool") for operand in operands])
    if name in CHOICES:
        condition, (then, otherwise) = cast(operands[0], "bool"), _unify(operands[1:])
        if isinstance(condition, Const):
            return then if condition.value else otherwise
        return _node(name, (condition, then, otherwise), then.dtype)
    args = _unify(operands)
    dtype = args[0].dtype
    if not dtypes.is_float(dtype):
        if name in ("floor", "ceil", "round"):
            return args[0]
        if name in MATH or name == "div":
            return op(name, *(cast(arg, "float32") for arg in args))
        if dtype == "bool" and name not in COMPARISONS and name not in ("bitand", "bitor", "bitxor", "bitnot"):
            return op(name, *(cast(arg, "int32") for arg in args))
    elif name in BITWISE:
        raise Error(f"a bit operation needs integers, not {dtype}; cast its operands")
    if dtype == "index" and (folded := _index_op(name, index(args[0]), index(args[-1]))):
        return folded
    if name == "neg" and isinstance(args[0], Const):
        return const(-args[0].value, dtype)
    return _node(name, args, "bool" if name in COMPARISONS else dtype)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    """The conditions that `all_of` would join into this one."""
    if isinstance(condition, Op) and condition.name == "and":
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    return () if condition == TRUE else (condition,)


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Op():
            return expr.args
        case Load():
            return expr.indices
        case Index():
            atoms = [atom for atom, _ in expr.terms if not isinstance(atom, Var)]
            return tuple(atom.source if isinstance(atom, Digit) else atom.expr for atom in atoms)
        case Extern():
            return tuple(arg for arg in expr.args if not isinstance(arg, Handle | str))
    return ()


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """`expr` and everything in it, parents first, left to right."""
    stack = [expr]
    while stack:
        yield (node := stack.pop())
        stack.extend(reversed(children(node)))


def variables(expr: Expr) -> frozenset[Var]:
    """The variables that `expr` depends on, with `MEMORY` if it loads."""
    if isinstance(expr, Index):
        return expr.vars
    own = MEMORY.vars if isinstance(expr, Load | Extern) else frozenset()
    return own.union(*map(variables, children(expr)))


def _unify(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    typed = [operand for operand in operands if not isinstance(operand, bool | int | float)]
    if any(isinstance(operand, Index) for operand in typed):
        # `i + T.int64(1)` is how TVM spells index arithmetic in a program with 64-bit sizes.
        typed = [x for x in typed if not (isinstance(x, Const) and x.dtype in ("int32", "int64"))]
    # A constant index is a bare integer literal, so it gives way as a Python number does.
    types = [x.dtype for x in typed if not (isinstance(x, Index) and not x.terms)]
    dtype = dtypes.promote(types[0], types[-1]) if types else "index"
    if any(isinstance(operand, float) for operand in operands) and not dtypes.is_float(dtype):
        dtype = "float32"
    elif all(isinstance(x, bool) or getattr(x, "dtype", None) == "bool" for x in operands):
        dtype = "bool"
    elif not dtypes.is_float(dtype) and dtype != "index":
        lo, hi = dtypes.limits(dtype)
        literals = [x if isinstance(x, int) else x.const for x in operands if isinstance(x, int | Index)]
        if dtype == "bool" or not all(lo <= literal <= hi for literal in literals):
            dtype = dtypes.promote(dtype, "int32" if all(abs(x) < 1 << 31 for x in literals) else "int64")
    return tuple(cast(operand, dtype) for operand in operands)


def _logic(name: str, args: list[Expr]) -> Expr:
    if name == "not":
        return Const(not args[0].value, "bool") if isinstance(args[0], Const) else Op(name, (args[0],), "bool")
    neutral = TRUE if name == "and" else FALSE
    for arg, other in (args, args[::-1]):
        if isinstance(arg, Const):
            return other if arg == neutral else arg
    return Op(name, tuple(args), "bool")


def _index_op(name: str, a: Index, b: Index) -> Expr | None:
    """The result where the index algebra or the operands' ranges give it."""
    match name:
        case "add":
            return a + b
        case "sub":
            return a - b
        case "neg":
            return -a
        case "bitnot":
            return -a - 1
        case "abs" if a.lo >= 0 or a.hi <= 0:
            return a if a.lo >= 0 else -a
        case "mul" if not a.terms or not b.terms:
            return b * a.const if b.terms else a * b.const
        case "floordiv" | "floormod" if not b.terms:
            return b if b.const == 0 else a // b.const if name == "floordiv" else a % b.const
        case "shl" | "shr" if not b.terms and 0 <= b.const < 63:
            return a * (1 << b.const) if name == "shl" else a // (1 << b.const)
        case "bitand" | "bitor" | "bitxor" if not a.terms and not b.terms:
            return Index({"bitand": a.const & b.const, "bitor": a.const | b.const, "bitxor": a.const ^ b.const}[name])
        case "min" | "max" if (gap := a - b).lo >= 0 or gap.hi <= 0:
            return a if (gap.hi <= 0) == (name == "min") else b
        case "lt" | "le" | "gt" | "ge":
            slack = (b - a if name in ("lt", "le") else a - b) - (name in ("lt", "gt"))
            return TRUE if slack.lo >= 0 else FALSE if slack.hi < 0 else None
        case "eq" | "ne" if (gap := a - b).lo == gap.hi or gap.lo > 0 or gap.hi < 0:
            return Const((gap.lo == 0) == (name == "eq"), "bool")
    return None


def _as_index(value: Expr) -> Index | None:
    """`value` if it is only an index that was cast to a type wide enough for it."""
    if isinstance(value, Op) and value.name == "cast" and value.dtype in dtypes.INTEGERS:
        (inner,), (lo, hi) = value.args, dtypes.limits(value.dtype)
        if isinstance(inner, Index) and lo <= inner.lo and inner.hi <= hi:
            return inner
    return None


def _node(name: str, args: tuple[Expr, ...], dtype: str) -> Expr:
    node = Op(name, args, dtype)
    if dtype != "index":
        return node
    return Index(0, ((Opaque(node, *value_range(node), variables(node)), 1),))


def value_range(expr: Expr) -> tuple[int, int]:
    """The least and the greatest value that an integer expression can have."""
    if isinstance(expr, Index):
        return expr.lo, expr.hi
    if isinstance(expr, Const) and not dtypes.is_float(expr.dtype):
        return int(expr.value), int(expr.value)
    widest = dtypes.limits("int64" if dtypes.is_float(expr.dtype) else expr.dtype)
    if not isinstance(expr, Op) or dtypes.is_float(expr.dtype):
        return widest
    ranges = [value_range(arg) for arg in expr.args[-2:]]
    (a_lo, a_hi), (b_lo, b_hi) = ranges[0], ranges[-1]
    match expr.name:
        case "cast":
            ends = [a_lo, a_hi]
        case "add":
            ends = [a_lo + b_lo, a_hi + b_hi]
        case "sub":
            ends = [a_lo - b_hi, a_hi - b_lo]
        case "mul":
            ends = [a_lo * b_lo, a_lo * b_hi, a_hi * b_lo, a_hi * b_hi]
        case "min":
            ends = [min(a_lo, b_lo), min(a_hi, b_hi)]
        case "max":
            ends = [max(a_lo, b_lo), max(a_hi, b_hi)]
        case "abs":
            ends = [0, -a_lo, a_hi] if a_lo < 0 < a_hi else [abs(a_lo), abs(a_hi)]
        case "select" | "if_then_else":
            ends = [a_lo, a_hi, b_lo, b_hi]
        case "floormod":
            ends = [min(b_lo + 1, 0), max(b_hi - 1, 0)]
        case "floordiv" | "shr" if b_lo >= 0:
            ends = [a_lo, 0, a_hi]
        case "bitand" if max(a_lo, b_lo) >= 0:
            ends = [0, min(hi for lo, hi in ranges if lo >= 0)]
        case "bitor" | "bitxor" if min(a_lo, b_lo) >= 0:
            ends = [0, (1 << max(a_hi, b_hi).bit_length()) - 1]
        case _:
            return widest
    return (min(ends), max(ends)) if widest[0] <= min(ends) and max(ends) <= widest[1] else widest
